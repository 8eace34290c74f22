"""The daemon's state files: lock state, accepted settings, challenge attempts and usage statistics."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import date, timedelta
from typing import Any

import msgspec
from filelock import FileLock, Timeout
from msgspec.structs import asdict, replace

from ...collectors.clock import compute_backoff
from ...collectors.phone.pairing import PHONES_FILE
from ...config.files import write_atomically
from ...config.paths import Home
from ...config.settings import Settings
from ...config.state_file import FORMAT_VERSION, StateFile
from ...models.core.errors import StillmeError
from ..engine.lock_state import LockState
from .consent import CONSENT_FILE
from .doubt import DOUBT_LEVELS, read_doubt_marker

_BACKOFF_THRESHOLD_FAILURES = 5
_MIN_BACKOFF_SECONDS = 30
_MAX_BACKOFF_SECONDS = 3600
_STATISTICS_PERIOD_DAYS = 14
_MIN_ACTIVE_SECONDS_PER_DAY = 300


class _StoredSwitches(LockState, frozen=True):
    version: int = FORMAT_VERSION


SWITCHES_FILE = StateFile("switches.json", _StoredSwitches, lambda: _StoredSwitches(armed=True))


def read_lock_state(home: Home) -> LockState:
    """Reads the lock state, with the higher of the doubt levels in SWITCHES_FILE and the marker file."""
    fields = asdict(SWITCHES_FILE.read(home))
    del fields["version"]
    stored_levels = (fields["doubt"], read_doubt_marker(home))
    return replace(
        LockState(**fields), doubt=next((level for level in DOUBT_LEVELS if level in stored_levels), None)
    )


def write_lock_state(home: Home, state: LockState) -> None:
    """Writes the lock state and the doubt marker, in an order such that a crash cannot lower the doubt."""
    directory = home.create_directory(home.private_directory)
    if state.doubt and not (directory / state.doubt).exists():
        write_atomically(directory / state.doubt, b"")
    SWITCHES_FILE.write(home, _StoredSwitches(**asdict(state)))
    for level in DOUBT_LEVELS:
        if level != state.doubt:
            (directory / level).unlink(missing_ok=True)


def predates_accepted_settings(home: Home) -> bool:
    """Returns whether 0.2.0 or earlier wrote SWITCHES_FILE. Those releases stored no accepted settings."""
    with suppress(OSError, ValueError):
        return "relearning" in msgspec.json.decode(
            (home.private_directory / SWITCHES_FILE.name).read_bytes(), type=dict
        )
    return False


class AcceptedSettings(msgspec.Struct, frozen=True):
    version: int = FORMAT_VERSION
    settings: Settings | None = None
    """None until settings are first accepted."""
    pending_changes: list[str] = msgspec.field(name="waiting", default=[])
    """Descriptions of the edits to the settings file that have not been accepted."""


ACCEPTED_SETTINGS_FILE = StateFile("accepted-settings.json", AcceptedSettings)


class _StoredAttempts(msgspec.Struct):
    version: int = FORMAT_VERSION
    failures: int = 0
    last_failure: float = 0


ATTEMPTS_FILE = StateFile(
    "attempts.json", _StoredAttempts, lambda: _StoredAttempts(failures=_BACKOFF_THRESHOLD_FAILURES)
)


class AttemptLimiter:
    """Rate-limits challenge attempts, with exponential backoff after consecutive failures."""

    def __init__(self, home: Home) -> None:
        self._home = home

    @contextmanager
    def acquire_attempt(self, now: float) -> Iterator[None]:
        """Holds the attempt lock. Raises StillmeError if it is taken or the backoff has not elapsed."""
        try:
            lock = FileLock(
                self._home.create_directory(self._home.private_directory) / "attempts.lock"
            ).acquire(blocking=False)
        except Timeout:
            raise StillmeError("another challenge is under way") from None
        with lock:
            stored = ATTEMPTS_FILE.read(self._home)
            if stored.failures >= _BACKOFF_THRESHOLD_FAILURES:
                backoff_seconds = compute_backoff(
                    stored.failures - _BACKOFF_THRESHOLD_FAILURES + 1,
                    _MIN_BACKOFF_SECONDS,
                    _MAX_BACKOFF_SECONDS,
                )
                # abs() prevents a clock that was set back from extending the lockout.
                if (remaining_seconds := backoff_seconds - abs(now - stored.last_failure)) > 0:
                    raise StillmeError(
                        f"{stored.failures} failed attempts in a row; "
                        f"try again in {math.ceil(remaining_seconds)} s"
                    )
            yield

    def record_result(self, now: float, *, has_passed: bool) -> None:
        failure_count = ATTEMPTS_FILE.read(self._home).failures + 1
        stored = (
            _StoredAttempts() if has_passed else _StoredAttempts(failures=failure_count, last_failure=now)
        )
        ATTEMPTS_FILE.write(self._home, stored)


class DailyUsage(msgspec.Struct):
    active_seconds: float = 0
    trusted_seconds: float = 0
    alarm_count: int = msgspec.field(name="alarms", default=0)
    overruled_count: int = msgspec.field(name="overruled", default=0)


class UsageStatistics(msgspec.Struct):
    version: int = FORMAT_VERSION
    days: dict[date, DailyUsage] = {}
    lock_worked: bool | None = None
    """Whether the latest lock request produced a lock screen, or None if there was no request."""

    def compute_totals(self, today: date) -> dict[str, Any]:
        """Returns the Overview fields that summarize the 14 days up to `today`."""
        days = [
            usage
            for day, usage in self.days.items()
            if today - timedelta(_STATISTICS_PERIOD_DAYS) < day <= today
        ]
        active_seconds = sum(usage.active_seconds for usage in days)
        return {
            "days": sum(usage.active_seconds >= _MIN_ACTIVE_SECONDS_PER_DAY for usage in days),
            "hours": round(active_seconds / 3600, 1),
            "verified": round(sum(usage.trusted_seconds for usage in days) / (active_seconds or 1), 2),
            "alarms": sum(usage.alarm_count for usage in days),
            "overruled": sum(usage.overruled_count for usage in days),
            "lock": {True: "works", False: "fails", None: "untried"}[self.lock_worked],
        }


USAGE_STATISTICS_FILE = StateFile("tally.json", UsageStatistics)


def read_usage_statistics(home: Home) -> UsageStatistics:
    return USAGE_STATISTICS_FILE.read(home)


def write_usage_statistics(home: Home, statistics: UsageStatistics) -> None:
    # Prune by count and not by date, so that a wrong clock deletes nothing.
    statistics.days = dict(list(statistics.days.items())[-2 * _STATISTICS_PERIOD_DAYS :])
    USAGE_STATISTICS_FILE.write(home, statistics)


def record_lock_result(home: Home, *, has_succeeded: bool) -> None:
    """Stores the result of a lock request that was made while no daemon is running."""
    write_usage_statistics(
        home, msgspec.structs.replace(read_usage_statistics(home), lock_worked=has_succeeded)
    )


_STATE_FILES = (
    SWITCHES_FILE,
    ACCEPTED_SETTINGS_FILE,
    CONSENT_FILE,
    PHONES_FILE,
    ATTEMPTS_FILE,
    USAGE_STATISTICS_FILE,
)


def repair_store(home: Home) -> list[str]:
    """Repairs the state files and returns a description of each problem. Requires the home's lock."""
    problems = [problem for state_file in _STATE_FILES if (problem := state_file.repair(home))]
    if (level := read_lock_state(home).doubt) and level != read_doubt_marker(home):
        problems.append(
            f"{home.private_directory / level} was missing, and is restored from {SWITCHES_FILE.name}"
        )
        with suppress(OSError):
            (home.private_directory / level).touch(0o600)
    return problems
