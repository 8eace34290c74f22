"""Decides when the daemon wakes up: every second during activity, and otherwise only for a deadline."""

import asyncio
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ...collectors.directory_watch import watch_directories

TICK_SECONDS = 1.0
ACTIVITY_TIMEOUT_SECONDS = 5.0
# The pipeline ends a window only after its deadline, not at it.
DEADLINE_MARGIN_SECONDS = 1e-4


class TickScheduler:
    """The daemon's only timer."""

    def __init__(self, get_time: Callable[[], float]) -> None:
        self._get_time = get_time
        self._active_until, self._activity = -math.inf, asyncio.Event()
        self._due_times: dict[Callable[[], object], float] = {}
        self._periods: dict[Callable[[], object], float] = {}

    def add_job(self, job: Callable[[], object], period_seconds: float, *, delay_seconds: float = 0) -> None:
        self._periods[job], self._due_times[job] = period_seconds, self._get_time() + delay_seconds

    def run_due_jobs(self) -> None:
        for job, due_time in self._due_times.items():
            # Tolerate a wake-up up to TICK_SECONDS / 2 early; otherwise the job runs one tick late.
            if (now := self._get_time()) >= due_time - TICK_SECONDS / 2:
                self._due_times[job] = now + self._periods[job]
                job()

    def mark_active(self) -> None:
        """Keeps the ticks coming for ACTIVITY_TIMEOUT_SECONDS."""
        self._active_until = self._get_time() + ACTIVITY_TIMEOUT_SECONDS
        self._activity.set()

    async def wait_for_tick(self, deadline: float, *, is_busy: bool) -> None:
        """Returns just after `deadline` at the latest. A new deadline must be TICK_SECONDS away or more."""
        now = self._get_time()
        timeout_seconds = min(deadline + DEADLINE_MARGIN_SECONDS, *self._due_times.values()) - now
        if is_busy or now < self._active_until:
            await asyncio.sleep(min(TICK_SECONDS, timeout_seconds))
            return
        self._activity.clear()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._activity.wait(), timeout_seconds)


class SettingsWatcher:
    """Detects that a settings file was saved."""

    def __init__(self, *paths: Path) -> None:
        self._paths, self._has_notifications = paths, False
        self._polled_metadata = self._loaded_metadata = self._read_metadata()

    @contextmanager
    def watch_files(self, on_change: Callable[[], object]) -> Iterator[None]:
        directories = {alias.parent for path in self._paths for alias in (path.absolute(), path.resolve())}
        with watch_directories(directories, on_change) as self._has_notifications:
            yield

    @property
    def needs_polling(self) -> bool:
        """Whether the system sends no notifications, or a change awaits its second poll."""
        return not self._has_notifications or self._polled_metadata != self._loaded_metadata

    def poll_change(self) -> bool:
        """Returns True once a change has lasted two polls, since editors empty or move a file to save it."""
        previous_metadata, self._polled_metadata = self._polled_metadata, self._read_metadata()
        if self._polled_metadata != previous_metadata or self._polled_metadata == self._loaded_metadata:
            return False
        self._loaded_metadata = self._polled_metadata
        return True

    def _read_metadata(self) -> list[tuple[int, ...]]:
        metadata: list[tuple[int, ...]] = []
        for path in self._paths:
            with suppress(OSError):
                status = path.stat()
                metadata.append((status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino))
        return metadata
