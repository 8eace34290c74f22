import asyncio
import json
import os
import sys
from contextlib import suppress

import psutil
import pytest

from harness import wait_until
from stillme.daemon.actions.programs import run_program
from stillme.models.core.errors import StillmeError

# Like the user manager, it expands $ and replaces the command's environment.
FAKE_SYSTEMD_RUN = f"""#!{sys.executable}
import os, re, subprocess, sys
open(sys.argv[0] + ".log", "w").write(" ".join(sys.argv[1:]))
argv = sys.argv[sys.argv.index("--") + 1 :]
command = [re.sub(r"\\$(\\$|{{\\w+}})", lambda match: "$" * (match[1] == "$"), arg) for arg in argv]
sys.exit(subprocess.run(command, env={{"MANAGER_VARIABLE": "stale"}}).returncode)
"""


@pytest.fixture
def systemd_run(tmp_path, monkeypatch):
    (program := tmp_path / "systemd-run").write_text(FAKE_SYSTEMD_RUN)
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("NOTIFY_SOCKET", str(tmp_path / "notify"))
    return program


@pytest.fixture(params=["foreground", "unit"])
def execution_mode(request, monkeypatch):
    monkeypatch.delenv("NOTIFY_SOCKET", raising=False)
    if request.param == "unit":
        request.getfixturevalue("systemd_run")


def is_running(pid_file):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(int(pid_file.read_text())).status() != psutil.STATUS_ZOMBIE
    return False


def test_a_timeout_also_kills_the_child_processes(execution_mode, tmp_path):
    command = ["sh", "-c", '(sleep 60 & echo $! > "$0"); sleep 60', str(tmp_path / "child")]
    with pytest.raises(StillmeError, match="was stopped"):
        asyncio.run(run_program(command, b"", 1))
    wait_until(lambda: not is_running(tmp_path / "child"))


def test_background_processes_survive_a_normal_exit(execution_mode, tmp_path):
    asyncio.run(run_program(["sh", "-c", 'sleep 60 & echo $! > "$0"', str(tmp_path / "child")], b"", 30))
    assert is_running(tmp_path / "child")
    psutil.Process(int((tmp_path / "child").read_text())).kill()


def test_cancellation_kills_the_program(execution_mode, tmp_path):
    pid_file = tmp_path / "pid"

    async def start_and_cancel():
        command = ["sh", "-c", 'echo $$ > "$0"; exec sleep 600', str(pid_file)]
        task = asyncio.create_task(run_program(command, b"", 600))
        await asyncio.to_thread(wait_until, lambda: pid_file.exists() and pid_file.read_text())
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(start_and_cancel())
    wait_until(lambda: not is_running(pid_file))


def test_arguments_input_and_environment_arrive_unchanged(execution_mode, tmp_path, monkeypatch):
    monkeypatch.setenv("HOOK_TOKEN", "$secret %h")
    arguments = ["$HOME", "${HOME}", "$$", "%h", "100%", ";", "", "a\nb", "--user", "\udcff"]
    script = (
        "import json, os, sys; json.dump([sys.argv[2:], input(), dict(os.environ)], open(sys.argv[1], 'w'))"
    )
    asyncio.run(
        run_program([sys.executable, "-c", script, str(tmp_path / "out"), *arguments], b"event\n", 30)
    )
    actual_arguments, actual_input, environment = json.loads((tmp_path / "out").read_text())
    assert (actual_arguments, actual_input, environment["HOOK_TOKEN"]) == (arguments, "event", "$secret %h")
    assert environment.keys().isdisjoint({"MANAGER_VARIABLE", "NOTIFY_SOCKET"})


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        (["sh", "-c", "echo output; exit 3"], "sh ended with status 3"),
        (["sh", "-c", "kill $$"], "sh ended with status -15"),
        (["no-such-program"], "no-such-program cannot be run: No such file"),
    ],
)
def test_a_failure_is_reported(execution_mode, command, expected_message):
    with pytest.raises(StillmeError, match=expected_message):
        asyncio.run(run_program(command, b"", 30))


def test_under_the_unit_the_user_manager_starts_the_program(systemd_run):
    asyncio.run(run_program(["true"], b"", 30))
    assert {"--user", "--property=KillMode=process"} <= set(
        systemd_run.with_suffix(".log").read_text().split()
    )


def test_an_unreachable_user_manager_is_reported(systemd_run):
    systemd_run.write_text("#!/bin/sh\nexit 1\n")
    with pytest.raises(StillmeError, match="no result through systemd-run"):
        asyncio.run(run_program(["true"], b"", 30))
