"""Decides whether a lock screen ended because the password was entered."""

import math
import os
from collections.abc import Callable
from configparser import ConfigParser, Error
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from platformdirs import site_config_dir, user_config_dir

from .state import SessionState

DEFAULT_GRACE_SECONDS = 5.0
# A locker that exits sooner than this is assumed to have failed to start.
MIN_LOCK_SECONDS = 1.5


class GracePeriods(NamedTuple):
    """The times for which a desktop environment's lock screen unlocks without the password."""

    idle_seconds: float
    """After an automatic lock."""
    requested_seconds: float = 0
    """After a lock request."""


def read_grace_periods() -> GracePeriods:
    """Returns KDE's configured grace periods, or a default for other desktop environments.

    A standalone window manager has no built-in lock screen, and so no grace period.
    """
    desktop_name = os.environ.get("XDG_CURRENT_DESKTOP")
    directories = [*reversed(site_config_dir(multipath=True).split(os.pathsep)), user_config_dir()]
    kde_files = [Path(directory, "kscreenlockerrc") for directory in directories]
    if not desktop_name and not kde_files[-1].exists():
        return GracePeriods(0)
    if desktop_name and "KDE" not in desktop_name:
        return GracePeriods(DEFAULT_GRACE_SECONDS)
    settings = ConfigParser(strict=False, interpolation=None, allow_no_value=True)
    with suppress(Error, ValueError):
        settings.read(kde_files, encoding="utf-8")
        if not settings.getboolean("Daemon", "RequirePassword", fallback=True):
            return GracePeriods(math.inf, math.inf)
        if not settings.getboolean("Daemon", "Lock", fallback=True):
            return GracePeriods(math.inf)
        return GracePeriods(max(settings.getfloat("Daemon", "LockGrace", fallback=0), DEFAULT_GRACE_SECONDS))
    return GracePeriods(DEFAULT_GRACE_SECONDS)


class UnlockVerifier:
    """Tracks one lock at a time, from request to unlock, to decide whether the unlock needed the password."""

    def __init__(self, get_grace_periods: Callable[[], GracePeriods] = read_grace_periods) -> None:
        self._get_grace_periods = get_grace_periods
        self._previous_state = SessionState()
        self._reset_lock_state()

    def _reset_lock_state(self) -> None:
        self._was_requested: bool = False
        self._password_required_time: float = math.inf
        self._locker_grace_end_time: float = -math.inf
        self._is_signal_privileged: bool | None = None

    def update_state(self, state: SessionState, now: float) -> bool:
        """Records `state`, and returns whether it ends a lock that only the password could have ended."""
        previous_state, self._previous_state = self._previous_state, state
        self._was_requested |= state.is_lock_requested
        if state.is_locked and not previous_state.is_locked:
            self._require_password_from(now + self._get_grace_periods().idle_seconds)
        if state.has_lock_screen and self._was_requested:
            self._require_password_from(now + self._get_grace_periods().requested_seconds)
        if state.locker and not previous_state.locker:
            grace_seconds = state.locker.grace_seconds
            self._locker_grace_end_time = now + max(grace_seconds or 0, MIN_LOCK_SECONDS)
            self._require_password_from(math.inf if grace_seconds is None else now)
        if state.has_lock_screen or state.is_lock_requested:
            return False
        is_authenticated = self._is_signal_privileged
        if is_authenticated is None:
            is_authenticated = now >= max(self._password_required_time, self._locker_grace_end_time)
        self._reset_lock_state()
        return is_authenticated

    def record_unlock_signal(self, *, is_privileged: bool) -> None:
        """Records logind's Unlock signal. It counts as authentication only if root alone can request it."""
        if self._previous_state.is_input_blocked:
            self._is_signal_privileged = is_privileged

    def _require_password_from(self, start_time: float) -> None:
        self._password_required_time = min(self._password_required_time, start_time)
