"""Runs the private Mosquitto broker that paired phones publish to.

The daemon runs it while its gait sensor is on, and `pair` and `record` then connect as clients.
Otherwise such a command runs it.
"""

import asyncio
import os
import shutil
import socket
import sys
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import msgspec
from filelock import FileLock, Timeout

from ...config.files import write_atomically
from ...config.paths import Home
from ...models.core.errors import StillmeError
from ..child import ChildProcess, child_process
from .pairing import TOPIC_ROOT, Phone, generate_password, hash_password
from .payloads import MAX_MESSAGE_BYTES

# It cannot collide with a phone's name, which never contains a dot.
SUBSCRIBER_USERNAME = "stillme.reader"
START_TIMEOUT_SECONDS = 10
APPARMOR_PROFILE = Path("/etc/apparmor.d/mosquitto")
_INSTALL_COMMAND = {
    "darwin": "brew install mosquitto",
    "win32": "winget install EclipseFoundation.Mosquitto",
}.get(sys.platform, "sudo apt-get install mosquitto (or your system's equivalent)")
_INSTALL_DIRECTORIES = ("/usr/sbin", "/usr/local/sbin", "/opt/homebrew/sbin", r"C:\Program Files\mosquitto")
# Globs, relative to the directory of the executable.
_PLUGIN_DIRECTORIES = (
    "",
    "../lib*/",
    "../lib*/*-linux-*/",
    "../lib*/mosquitto/",
    "../lib*/*-linux-*/mosquitto/",
)


class BrokerInfo(msgspec.Struct, frozen=True):
    """A running broker's loopback port, the password of SUBSCRIBER_USERNAME, and the authorized phones."""

    port: int
    password: str
    phones: dict[str, Phone]


def find_mosquitto() -> str:
    """Returns the path of the executable, or raises StillmeError."""
    fallback_path = os.pathsep.join(_INSTALL_DIRECTORIES)
    if executable := shutil.which("mosquitto") or shutil.which("mosquitto", path=fallback_path):
        return executable
    raise StillmeError(f"phones connect through Mosquitto, which is not installed. Run: {_INSTALL_COMMAND}")


def build_access_control_options(executable: Path) -> list[str]:
    """Returns the mosquitto.conf lines for the password and ACL files.

    Mosquitto 2.1 moved both options into plugins, and Mosquitto 3 supports only the plugins.
    """
    directory, lines = executable.resolve().parent, []
    for option, file_name in (("password_file", "passwords"), ("acl_file", "access")):
        paths = (
            path for prefix in _PLUGIN_DIRECTORIES for path in directory.glob(f"{prefix}mosquitto_{option}.*")
        )
        plugin = next((path.resolve() for path in paths if path.suffix in (".so", ".dll", ".dylib")), None)
        lines += (
            [f"global_plugin {plugin}", f"plugin_opt_{option} {file_name}"]
            if plugin
            else [f"{option} {file_name}"]
        )
    return lines


class PrivateBroker:
    """Configures and runs Mosquitto. A lock file limits each home to one instance."""

    def __init__(self, home: Home) -> None:
        self._directory = home.create_directory(home.broker_directory)
        self._lock = FileLock(self._directory / "lock")
        self.certificate_file, self.key_file = (
            self._directory / "stillme.crt",
            self._directory / "stillme.key",
        )

    @asynccontextmanager
    async def run_broker(self, phones: dict[str, Phone]) -> AsyncIterator[BrokerInfo]:
        """Runs a broker that authorizes exactly `phones` during the block."""
        if not self._try_acquire_lock():
            raise StillmeError("another `stillme pair` or `stillme record` is using the phone")
        try:
            info = BrokerInfo(_find_free_port(), generate_password(), phones)
            self._write_configuration(info)
            with child_process([find_mosquitto(), "-c", "mosquitto.conf"], self._directory) as process:
                await _wait_until_running(process)
                write_atomically(self._directory / "running.json", msgspec.json.encode(info))
                yield info
        finally:
            (self._directory / "running.json").unlink(missing_ok=True)
            self._lock.release()

    @asynccontextmanager
    async def join_broker(self, phones: dict[str, Phone]) -> AsyncIterator[BrokerInfo]:
        """Yields the daemon's broker, once that authorizes exactly `phones`."""
        await asyncio.to_thread(self.wait_for_phone_list, phones)
        if not (info := self._read_broker_info()):
            raise StillmeError("waiting for the daemon to start its broker")
        yield info

    def wait_for_phone_list(self, phones: Mapping[str, Phone]) -> None:
        """Blocks until no broker is running, or the running one authorizes exactly `phones`."""
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while not self._try_acquire_lock():
            if (info := self._read_broker_info()) and info.phones == phones:
                return
            if time.monotonic() > deadline:
                raise StillmeError("the running broker has not reloaded the paired phones; restart stillme")
            time.sleep(0.1)
        self._lock.release()

    def _try_acquire_lock(self) -> bool:
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            return False
        return True

    def _read_broker_info(self) -> BrokerInfo | None:
        with suppress(FileNotFoundError):
            return msgspec.json.decode((self._directory / "running.json").read_bytes(), type=BrokerInfo)
        return None

    def _write_configuration(self, info: BrokerInfo) -> None:
        password_hashes = {SUBSCRIBER_USERNAME: hash_password(info.password)}
        acl_lines = [f"user {SUBSCRIBER_USERNAME}", f"topic read {TOPIC_ROOT}/#"]
        for name, phone in info.phones.items():
            password_hashes[name] = phone.password_hash
            acl_lines += [f"user {name}", f"topic write {TOPIC_ROOT}/{name}/#"]
        lines_by_file = {
            "passwords": [f"{name}:{password_hash}" for name, password_hash in password_hashes.items()],
            "access": acl_lines,
            "mosquitto.conf": self._build_options(info),
        }
        for file_name, lines in lines_by_file.items():
            write_atomically(self._directory / file_name, "".join(f"{line}\n" for line in lines).encode())

    def _build_options(self, info: BrokerInfo) -> list[str]:
        """Returns the lines of mosquitto.conf."""
        lines = [
            # If started by root, Mosquitto would switch to a user who cannot read these files.
            *(["user root"] if sys.platform != "win32" and os.geteuid() == 0 else []),
            *("allow_anonymous false", "persistence false"),
            *build_access_control_options(Path(find_mosquitto())),
            # Above MAX_MESSAGE_BYTES, so that an oversized message is counted and its phone stays connected.
            f"max_packet_size {4 * MAX_MESSAGE_BYTES}",
            *("max_queued_messages 20000", f"memory_limit {128 * 2**20}"),
            *("log_dest stderr", "log_type error", "log_type information", "log_timestamp false"),
            "connection_messages false",
            f"listener {info.port} 127.0.0.1",
        ]
        for listener in dict.fromkeys(phone.listener for phone in info.phones.values()):
            lines += [f"listener {listener.port} {listener.address}", "max_connections 32"]
            if listener.tls:
                lines += [f"certfile {self.certificate_file.name}", f"keyfile {self.key_file.name}"]
        return lines


def _find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


async def _wait_until_running(process: ChildProcess) -> None:
    """Waits for Mosquitto's "running" log line. Otherwise raises StillmeError with its last two lines."""
    log_lines = ["it printed nothing"]
    with suppress(TimeoutError):
        async with asyncio.timeout(START_TIMEOUT_SECONDS):
            while line := (await process.read_line()).decode(errors="replace").strip():
                if line.endswith(" running"):
                    process.discard_output()
                    return
                log_lines.append(line)
    hint = " If AppArmor denies access to its files, run `stillme allow phone`." * APPARMOR_PROFILE.exists()  # noqa: ASYNC240
    raise StillmeError(f"Mosquitto did not start: {' '.join(log_lines[-2:])}{hint}")
