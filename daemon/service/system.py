"""The daemon's calls to the operating system and its service manager."""

import asyncio
import ctypes
import os
import socket
import sys
from contextlib import suppress

from ...models.core.errors import StillmeError
from ..actions.notification import show_notification

EXIT_NOTIFICATION_TIMEOUT_SECONDS = 2
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def notify_systemd(message: str) -> None:
    """Sends an sd_notify message, if systemd started this process."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as connection:
            connection.setblocking(False)
            # A leading @ stands for the abstract namespace.
            connection.sendto(message.encode(), f"\0{address[1:]}" if address.startswith("@") else address)


def release_freed_memory() -> None:
    """Returns freed memory to the system. glibc would keep the megabytes that saving a signature takes."""
    if _malloc_trim:
        _malloc_trim(0)


def disable_core_dumps() -> None:
    """A core dump would hold the ring buffers. Child processes inherit the limit."""
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


async def notify_of_exit() -> None:
    """Tells the owner that an armed daemon is stopping."""

    async def show_warning() -> None:
        with suppress(StillmeError):
            await show_notification("stillme has stopped, so a takeover no longer locks the screen.")

    # In a task of its own, since the caller's is being cancelled.
    await asyncio.wait([asyncio.create_task(show_warning())], timeout=EXIT_NOTIFICATION_TIMEOUT_SECONDS)
