import subprocess
import sys

import psutil
import pytest

from harness import wait_until

PARENT_SCRIPT = """
import asyncio
from stillme.collectors import child

async def main():
    child.HAS_PARENT_DEATH_SIGNAL = False
    with child.child_process(["sh", "-c", "echo $$; exec sleep 600"]) as process:
        print(int(await process.read_line()), flush=True)
        input()
    input()

asyncio.run(main())
"""


@pytest.mark.parametrize("is_parent_killed", [True, False])
def test_without_pdeathsig_a_child_exits_when_its_parent_dies_or_its_block_ends(is_parent_killed):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", PARENT_SCRIPT], bufsize=0, **pipes) as parent:
        process = psutil.Process(int(parent.stdout.readline()))
        if is_parent_killed:
            parent.kill()
        else:
            parent.stdin.write(b"\n")
        wait_until(lambda: not process.is_running())
        parent.kill()
