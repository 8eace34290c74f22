"""Runs a child process for the duration of a `with` block."""

import asyncio
import ctypes
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import IO

MAX_LINE_BYTES = 2**20
HAS_PARENT_DEATH_SIGNAL = sys.platform == "linux"
_PR_SET_PDEATHSIG = 1
# -P prevents imports from the working directory.
_RUN_MODULE_COMMAND = (sys.executable, "-P", "-m")


class ChildProcess:
    """Reads a child process's output line by line, without blocking the event loop."""

    def __init__(self, stdout: IO[bytes]) -> None:
        self._stdout = stdout
        self._reader: asyncio.StreamReader | None = None
        self._transport: asyncio.ReadTransport | None = None

    async def read_line(self) -> bytes:
        """Returns the next line of output, or b"" at end of file."""
        if sys.platform == "win32":
            # The selector event loop cannot wait for a pipe on Windows.
            return await asyncio.to_thread(self._stdout.readline)
        if not self._reader:
            self._reader = reader = asyncio.StreamReader(MAX_LINE_BYTES)
            self._transport, _ = await asyncio.get_running_loop().connect_read_pipe(
                lambda: asyncio.StreamReaderProtocol(reader), self._stdout
            )
        return await self._reader.readline()

    def discard_output(self) -> None:
        """Discards all further output, since a full pipe would block the child."""

        async def read_until_eof() -> None:
            while await self.read_line():
                pass

        self._discard_task = asyncio.create_task(read_until_eof())

    def close(self) -> None:
        if self._transport:
            self._transport.close()


def child_process(
    command: Sequence[str], working_directory: Path | None = None
) -> AbstractContextManager[ChildProcess]:
    """Runs an external program until the `with` block ends or this process exits."""
    if HAS_PARENT_DEATH_SIGNAL:
        return _start_process(command, working_directory)
    wrapper_command = [*_RUN_MODULE_COMMAND, f"{__package__}.child_wrapper", *command]
    return _start_process(wrapper_command, working_directory, should_kill=False)


def start_capture_process(module_name: str, *arguments: str) -> AbstractContextManager[ChildProcess]:
    """Runs the capture module `module_name` as a child process until the `with` block ends."""
    return _start_process([*_RUN_MODULE_COMMAND, module_name, *arguments])


@contextmanager
def _start_process(
    command: Sequence[str], working_directory: Path | None = None, *, should_kill: bool = True
) -> Iterator[ChildProcess]:
    """Starts `command`. At the end of the block, closes its stdin and, if `should_kill`, kills it.

    Its stdout and stderr go to the caller, never to the log. Its stdin also closes if this process dies.
    """
    with subprocess.Popen(
        command,
        cwd=working_directory,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
        preexec_fn=_create_death_signal_setter() if HAS_PARENT_DEATH_SIGNAL else None,
    ) as process:
        assert process.stdin is not None
        assert process.stdout is not None
        try:
            with closing(ChildProcess(process.stdout)) as child:
                yield child
        finally:
            process.stdin.close()
            if should_kill:
                process.kill()


def _create_death_signal_setter() -> Callable[[], object]:
    """Returns a `preexec_fn` that makes Linux send the child SIGKILL when its parent dies."""
    return partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, signal.SIGKILL)
