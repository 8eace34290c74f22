"""Runs the command in its arguments, and kills it when stdin closes, as it does when stillme exits.

It replaces Linux's PR_SET_PDEATHSIG on other systems.
"""

import os
import subprocess
import sys
import threading


def run_command(command: list[str]) -> None:
    def kill_on_stdin_eof() -> None:
        os.read(sys.stdin.fileno(), 1)
        process.kill()

    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as process:
        threading.Thread(target=kill_on_stdin_eof, daemon=True).start()


if __name__ == "__main__":
    run_command(sys.argv[1:])
