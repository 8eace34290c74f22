"""Runs stillme commands, in this process or as subprocesses, and waits for their results."""

import json
import queue
import subprocess
import sys
import threading
import time
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from stillme.collectors.readers.native import open_native_writer
from stillme.collectors.readers.recording import read_recording
from stillme.daemon.cli import main
from stillme.daemon.control.server import SocketServer

EXECUTABLE = str(Path(sys.executable).with_name("stillme"))
WAIT_TIMEOUT_SECONDS = 40


def write_recording(path, samples, key=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    with open_native_writer(path, key) as write:
        for sample in samples:
            write(sample)
    return path


def write_sessions(directory, sessions):
    for index, session in enumerate(sessions):
        write_recording(directory / f"{index}.jsonl", session)
    return directory


def read_samples(path, key=None):
    return list(read_recording(Path(path), lambda: key))


def run_process(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)


def build_patched_program(setup_code):
    """Returns a replacement for `[EXECUTABLE]` that runs `setup_code` before it imports stillme."""
    run_main = "import sys; from stillme.daemon.cli import main; sys.exit(main(sys.argv[1:]))"
    return [sys.executable, "-P", "-c", f"{setup_code}\n{run_main}"]


def wait_until(condition):
    """Polls `condition` until it returns a truthy value, and returns that value."""
    deadline = time.monotonic() + WAIT_TIMEOUT_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition is still false after {WAIT_TIMEOUT_SECONDS} s"
        time.sleep(0.05)
    return result


def snapshot_directory(directory):
    """Returns the contents of every file under `directory`, by path."""
    contents = {}
    for path in filter(Path.is_file, directory.rglob("*")):
        # A running daemon renames its unsaved-* marker at any time.
        with suppress(FileNotFoundError):
            contents[path] = path.read_bytes()
    return contents


@dataclass
class CommandResult:
    """The exit status, stdout and stderr of a command."""

    status: int
    out: str
    err: str

    @property
    def json(self):
        """The JSON lines on stdout. Asserts exit status 0."""
        assert self.status == 0, self.err
        return [json.loads(line) for line in self.out.splitlines()]

    @property
    def error(self):
        """The single line on stderr. Asserts exit status 2."""
        assert self.status == 2
        (line,) = self.err.splitlines()
        return line


class BackgroundProcess:
    """A running command. `lines` collects its merged stdout and stderr."""

    def __init__(self, arguments, stdin):
        self.process = subprocess.Popen(
            arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        self.process.stdin.write(stdin)
        self.process.stdin.close()
        self.lines = []
        self._unread_lines = queue.Queue()
        self._reader_thread = threading.Thread(target=self._read_output, daemon=True)
        self._reader_thread.start()

    def _read_output(self):
        with self.process.stdout as output:
            for line in output:
                self.lines.append(line)
                self._unread_lines.put(line)

    def expect_line(self, *substrings):
        """Waits for the next line that contains all `substrings`, and returns it."""
        deadline = time.monotonic() + WAIT_TIMEOUT_SECONDS
        while True:
            try:
                line = self._unread_lines.get(timeout=max(0, deadline - time.monotonic()))
            except queue.Empty:
                output = "".join(self.lines)
                raise AssertionError(
                    f"timed out waiting for a line with {substrings} in:\n{output}"
                ) from None
            if all(substring in line for substring in substrings):
                return line

    def expect_event(self, **fields):
        """Waits for the next JSON event with these field values, and returns it parsed."""
        substrings = (
            json.dumps({name: value}, separators=(",", ":"))[1:-1] for name, value in fields.items()
        )
        return json.loads(self.expect_line(*substrings))

    def wait(self):
        status = self.process.wait(WAIT_TIMEOUT_SECONDS)
        self._reader_thread.join(WAIT_TIMEOUT_SECONDS)
        return status

    def stop(self):
        self.process.terminate()
        return self.wait()


class CliRunner:
    def __init__(self, capsys):
        self._capsys = capsys
        self._processes = []
        self.command_prefix = []
        self.program, self.create_collector = [EXECUTABLE], None

    def __call__(self, *arguments):
        """Runs a command in this process."""
        self._capsys.readouterr()
        try:
            status = main(list(map(str, arguments)), self.create_collector)
        except SystemExit as exit_request:
            status = exit_request.code
        return CommandResult(status, *self._capsys.readouterr())

    def start(self, *arguments, stdin="", program=None):
        """Starts a command as a subprocess, under `command_prefix`. The fixture stops it."""
        self._processes.append(
            BackgroundProcess(
                list(map(str, [*self.command_prefix, *(program or self.program), *arguments])), stdin
            )
        )
        return self._processes[-1]

    def start_daemon(self, sensor="keystroke"):
        assert self("sensors", "enable", sensor, "--yes").status == 0
        daemon = self.start("run")
        daemon.expect_line(f"{sensor} is ")
        return daemon

    def start_watcher(self):
        watcher = self.start("watch", "--json")
        watcher.expect_event(kind="heartbeat")
        return watcher

    def get_status(self):
        return self("status", "--json").json[0]

    def get_sensor_status(self, sensor):
        return self.get_status()["sensors"][sensor]

    def stop_all(self):
        """Stops every started command, and asserts that none printed a traceback."""
        for command in reversed(self._processes):
            command.stop()
        for output in ("".join(command.lines) for command in self._processes):
            assert "Traceback" not in output, output


@asynccontextmanager
async def serve_sockets(home, execute_command, on_new_watcher=lambda: None, **options):
    """Runs the daemon's socket server alone. Nothing may connect to its state socket."""
    server = SocketServer(home, execute_command, None, on_new_watcher, **options)
    with server.bind_control_socket():
        async with server.accept_clients():
            yield server
