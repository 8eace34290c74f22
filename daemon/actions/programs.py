"""Runs a program without a shell, with a timeout.

Under the systemd unit a child would inherit NoNewPrivileges, and a screen locker could then not verify a
password. In that case this module is started as a transient unit, and runs the program. The request goes
through a pipe, so systemd neither expands the arguments nor stores the environment.
"""

import asyncio
import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress

from ...models.core.errors import StillmeError

POLL_SECONDS = 0.05
UNIT_START_TIMEOUT_SECONDS = 30
UNIT_STOP_TIMEOUT_SECONDS = 5
# These variables describe the daemon's unit, which the program is not part of.
_UNIT_VARIABLE_PREFIXES = ("NOTIFY_SOCKET", "WATCHDOG_", "MEMORY_PRESSURE_", "SYSTEMD_EXEC_PID")


def is_sandboxed() -> bool:
    """Returns whether this process runs under the systemd unit."""
    return "NOTIFY_SOCKET" in os.environ


def build_unsandboxed_command(command: Sequence[str], *options: str) -> list[str]:
    """Wraps `command` so that the user manager starts it. `options` are those of systemd-run."""
    # KillMode=process keeps what the command leaves running. systemd expands $ but not % in a transient unit.
    prefix = ["systemd-run", "--user", "--quiet", "--collect", "--property=KillMode=process", *options]
    return [*prefix, "--", command[0], *(argument.replace("$", "$$") for argument in command[1:])]


async def run_program(
    command: Sequence[str],
    input_data: bytes,
    timeout_seconds: float,
    environment: Mapping[str, str] | None = None,
) -> None:
    """Runs `command`. Raises StillmeError if it cannot start, fails, or exceeds `timeout_seconds`.

    `input_data` is its standard input, and must fit in a pipe's buffer, as an event does.
    """
    run_command = _run_in_transient_unit if is_sandboxed() else _run_as_child
    await run_command(command, input_data, timeout_seconds, environment)


async def _run_in_transient_unit(
    command: Sequence[str], input_data: bytes, timeout_seconds: float, environment: Mapping[str, str] | None
) -> None:
    variables = {
        name: value
        for name, value in (os.environ if environment is None else environment).items()
        if not name.startswith(_UNIT_VARIABLE_PREFIXES)
    }
    request = json.dumps([list(command), input_data.hex(), timeout_seconds, variables])
    runner_command = build_unsandboxed_command(
        [sys.executable, "-P", "-m", __name__], "--pipe", "--wait", "--property=UMask=0077"
    )
    try:
        runner = await asyncio.create_subprocess_exec(
            *runner_command, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
    except OSError as error:
        raise StillmeError(f"{command[0]} cannot be run: systemd-run: {error.strerror}") from None
    assert runner.stdin is not None
    assert runner.stdout is not None
    response = b""
    try:
        runner.stdin.write(f"{request}\n".encode())
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_seconds + UNIT_START_TIMEOUT_SECONDS):
                response = await runner.stdout.readline()
    finally:
        runner.stdin.close()
        with suppress(TimeoutError):
            await asyncio.wait_for(runner.communicate(), UNIT_STOP_TIMEOUT_SECONDS)
        with suppress(ProcessLookupError):
            runner.kill()
    if not response:
        raise StillmeError(
            f"{command[0]} returned no result through systemd-run; see `journalctl --user -u stillme`"
        )
    if error_message := json.loads(response):
        raise StillmeError(error_message)


async def _serve_request() -> None:
    """Runs the program that standard input describes, and prints the error message or null as JSON."""
    command, input_hex, timeout_seconds, environment = json.loads(sys.stdin.buffer.readline())
    task = asyncio.create_task(_run_as_child(command, bytes.fromhex(input_hex), timeout_seconds, environment))
    # End of file means that the daemon has cancelled the request, or has died.
    asyncio.get_running_loop().add_reader(sys.stdin, task.cancel)
    try:
        await task
        print(json.dumps(None))
    except StillmeError as error:
        print(json.dumps(str(error)))


async def _run_as_child(
    command: Sequence[str], input_data: bytes, timeout_seconds: float, environment: Mapping[str, str] | None
) -> None:
    try:
        process = _start_process(command, input_data, environment)
    except (OSError, ValueError) as error:
        raise StillmeError(f"{command[0]} cannot be run: {getattr(error, 'strerror', error)}") from None
    try:
        async with asyncio.timeout(timeout_seconds):
            # Polled, because asyncio's own subprocesses do not work with every event loop on Windows.
            while process.poll() is None:  # noqa: ASYNC110
                await asyncio.sleep(POLL_SECONDS)
    except TimeoutError:
        raise StillmeError(f"{command[0]} was stopped after {timeout_seconds:g} s") from None
    finally:
        # If the program has exited, its background processes, such as a locker, must keep running.
        if process.returncode is None:
            _kill_process_tree(process)
    if process.returncode:
        raise StillmeError(f"{command[0]} ended with status {process.returncode}")


def _start_process(
    command: Sequence[str], input_data: bytes, environment: Mapping[str, str] | None
) -> subprocess.Popen[bytes]:
    process = subprocess.Popen(
        command,
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        env=environment,
        start_new_session=True,
    )
    assert process.stdin is not None
    with suppress(BrokenPipeError), process.stdin as pipe:
        pipe.write(input_data)
    return process


def _kill_process_tree(process: subprocess.Popen[bytes]) -> None:
    with suppress(OSError):
        if sys.platform == "win32":
            subprocess.run(
                ["taskkill", "/F", "/T", "/PID", str(process.pid)], capture_output=True, check=False
            )
        else:
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.wait()


if __name__ == "__main__":
    with suppress(asyncio.CancelledError):
        asyncio.run(_serve_request())
