"""Watches directories with inotify, so that an idle daemon does not have to poll them."""

import asyncio
import ctypes
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# IN_ATTRIB | IN_CLOSE_WRITE | IN_MOVED_FROM | IN_MOVED_TO | IN_CREATE | IN_DELETE
_EVENT_MASK = 0x4 | 0x8 | 0x40 | 0x80 | 0x100 | 0x200


@contextmanager
def watch_directories(directories: Iterable[Path], on_change: Callable[[], object]) -> Iterator[bool]:
    """Calls `on_change` when a file in `directories` changes. Yields False if the caller must poll instead.

    For a missing directory, its nearest readable ancestor is watched.
    """
    libc = ctypes.CDLL(None) if sys.platform == "linux" else None
    if not libc or (descriptor := libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)) < 0:
        yield False
        return
    requested_directories, loop = list(directories), asyncio.get_running_loop()

    def add_watches() -> bool:
        readable_paths = (
            next(path for path in (directory, *directory.parents) if os.access(path, os.R_OK))
            for directory in requested_directories
        )
        return all(
            libc.inotify_add_watch(descriptor, bytes(path), _EVENT_MASK) >= 0 for path in readable_paths
        )

    def on_readable() -> None:
        with suppress(BlockingIOError):
            os.read(descriptor, 2**16)
        add_watches()
        on_change()

    loop.add_reader(descriptor, on_readable)
    try:
        yield add_watches()
    finally:
        loop.remove_reader(descriptor)
        os.close(descriptor)
