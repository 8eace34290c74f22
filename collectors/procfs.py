"""Reads Linux's /proc. A process that has exited, or that this user may not inspect, gives empty results.

Some functions run at every key press, so paths and PIDs are plain strings: pathlib is ten times slower.
"""

import os
import re
from contextlib import suppress

# The kernel truncates a process's name to this length.
MAX_PROCESS_NAME_BYTES = 15
# The index of `starttime` among the fields of /proc/PID/stat that follow the name.
_START_TIME_INDEX = 19
_LOOPBACK_ADDRESS_HEX = "0100007F"


def list_pids() -> list[str]:
    with suppress(OSError):
        return list(filter(str.isdecimal, os.listdir("/proc")))  # noqa: PTH208
    return []


def read_last_pid() -> str:
    """Returns the most recently allocated PID, which changes whenever a process or thread starts."""
    return _read_file("loadavg").rpartition(" ")[2]


def process_exists(pid: str) -> bool:
    return os.access(f"/proc/{pid}/cmdline", os.F_OK)


def read_process_name(pid: str) -> str | None:
    """Returns the name, of at most MAX_PROCESS_NAME_BYTES, or None if the process has exited."""
    name, fields = _read_stat(pid)
    is_zombie = fields.startswith("Z")
    return name if fields and not is_zombie else None


def read_start_ticks(pid: str) -> int | None:
    """Returns the process's start time, in clock ticks since boot."""
    _, fields = _read_stat(pid)
    return int(fields.split()[_START_TIME_INDEX]) if fields else None


def read_arguments(pid: str) -> list[str]:
    """Returns the command line. It is also empty while the process is starting or exiting."""
    command_line = _read_file(f"{pid}/cmdline")
    return command_line.removesuffix("\0").split("\0") if command_line else []


def read_environment(pid: str) -> dict[str, str]:
    return dict(entry.partition("=")[::2] for entry in _read_file(f"{pid}/environ").split("\0") if entry)


def read_uids(pid: str) -> tuple[int, int]:
    """Returns the real and the effective user ID, or (-1, -1)."""
    match = re.search(r"(?m)^Uid:\s+(\d+)\s+(\d+)", _read_file(f"{pid}/status"))
    return (int(match[1]), int(match[2])) if match else (-1, -1)


def has_loaded_library(pid: str, file_name_prefix: str) -> bool:
    return f"/{file_name_prefix}" in _read_file(f"{pid}/maps")


def find_loopback_socket_uids(local_port: int, remote_port: int) -> set[int]:
    """Returns the owners of the TCP sockets that connect `local_port` to `remote_port` on 127.0.0.1."""
    local_suffix, remote_suffix = (
        f"{_LOOPBACK_ADDRESS_HEX}:{port:04X}" for port in (local_port, remote_port)
    )
    rows = (line.split() for table in ("net/tcp", "net/tcp6") for line in _read_file(table).splitlines()[1:])
    # Suffixes, since tcp6 lists 127.0.0.1 as an IPv4-mapped address.
    return {
        int(uid)
        for _, local_address, remote_address, _, _, _, _, uid, *_ in rows
        if local_address.endswith(local_suffix) and remote_address.endswith(remote_suffix)
    }


def _read_stat(pid: str) -> tuple[str, str]:
    """Returns the name, which can contain spaces and parentheses, and the unsplit fields that follow it."""
    name, _, fields = _read_file(f"{pid}/stat").partition("(")[2].rpartition(") ")
    return name, fields


def _read_file(relative_path: str) -> str:
    with suppress(OSError), open(f"/proc/{relative_path}", "rb", buffering=0) as file:  # noqa: PTH123
        return os.fsdecode(file.read())
    return ""
