"""The clock that timestamps all live samples, and the mapping of device clocks to it."""

import math
import sys
import time
from collections.abc import Callable
from typing import NamedTuple


def now() -> float:
    """Returns the time in seconds on a monotonic clock that keeps running during suspend."""
    if sys.platform == "linux":
        return time.clock_gettime(time.CLOCK_BOOTTIME)
    elif sys.platform == "darwin":  # noqa: RET505 - type checkers skip other platforms only in this form
        return time.clock_gettime(time.CLOCK_MONOTONIC)
    else:
        return time.monotonic()


class Clock(NamedTuple):
    """The two clocks that the daemon reads, in seconds. Tests and benchmarks pass simulated ones."""

    now: Callable[[], float]
    wall_time: Callable[[], float]


SYSTEM_CLOCK = Clock(now, time.time)


def compute_backoff(failure_count: int, initial_seconds: float, max_seconds: float) -> float:
    """Returns the delay after `failure_count` consecutive failures. It doubles from `initial_seconds`."""
    return min(initial_seconds * 2.0 ** min(failure_count - 1, 32), max_seconds)


class DeviceClock:
    """Converts a device's timestamps to the clock of `now`, preserving the intervals between them."""

    def __init__(self, tolerance_seconds: float = 2.0) -> None:
        self._tolerance_seconds = tolerance_seconds
        self._offset_seconds = math.inf
        self._last_timestamp = -math.inf

    def place(self, device_seconds: float, arrival_time: float) -> float:
        """Converts `device_seconds`, received when `now` was `arrival_time`. The results never decrease."""
        # A device's clock can wrap, restart, or stop during suspend.
        if abs(device_seconds + self._offset_seconds - arrival_time) > self._tolerance_seconds:
            self._offset_seconds = round(arrival_time - device_seconds, 3)
        # A corrupt timestamp can be so large that rounding error alone puts it minutes in the future.
        timestamp = min(device_seconds + self._offset_seconds, arrival_time + self._tolerance_seconds)
        self._last_timestamp = max(self._last_timestamp, round(timestamp, 6))
        return self._last_timestamp
