"""The state of the desktop session, and the interface to each operating system's session."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, NoReturn, Protocol, TypedDict, Unpack

UNOBSERVED_LOCK_MESSAGE = "the screen may be locked by an unknown locker; if it is not, run `stillme resume`"


class Locker(NamedTuple):
    """A running screen locker or screen saver."""

    name: str
    grace_seconds: float | None
    """The time for which it unlocks without a password. None for a saver, which may never require one."""


@dataclass(frozen=True)
class SessionState:
    is_locked: bool = False
    """The operating system reports the session as locked."""
    is_lock_requested: bool = False
    """A lock was requested, and no lock screen has been detected yet."""
    is_lock_unobserved: bool = False
    """stillme's own lock request timed out. An undetectable locker may be running."""
    locker: Locker | None = None
    is_saver_active: bool = False
    """A screen saver reports on D-Bus that it is active."""
    is_active: bool = True
    """The session is in the foreground."""
    is_suspending: bool = False
    session_id: str | None = None
    """The logind session ID."""

    @property
    def has_lock_screen(self) -> bool:
        """Whether a lock screen, or a screen saver that may be one, is displayed."""
        return self.is_locked or self.is_saver_active or self.locker is not None

    @property
    def is_input_blocked(self) -> bool:
        """Whether input cannot reach this desktop. light-locker locks by switching to the login screen."""
        return self.has_lock_screen or not self.is_active

    @property
    def requires_password(self) -> bool:
        """Whether a lock screen is known to be displayed, and not just a screen saver."""
        return self.is_locked or (self.locker is not None and self.locker.grace_seconds is not None)

    @property
    def pause_reason(self) -> str | None:
        """The reason why capture must pause, or None if it may run."""
        if self.has_lock_screen or self.is_lock_requested:
            return f"the screen is locked by {self.locker.name}" if self.locker else "the screen is locked"
        if self.is_lock_unobserved:
            return UNOBSERVED_LOCK_MESSAGE
        if self.is_suspending:
            return "the computer is going to sleep"
        return None if self.is_active else "this desktop is not in the foreground"


class StateChanges(TypedDict, total=False):
    """New values for some fields of SessionState."""

    is_locked: bool
    is_lock_requested: bool
    is_lock_unobserved: bool
    locker: Locker | None
    is_saver_active: bool
    is_active: bool
    is_suspending: bool
    session_id: str | None


class StateCallback(Protocol):
    def __call__(self, **changes: Unpack[StateChanges]) -> object: ...


class Session(Protocol):
    """The operating system's interface to the desktop session."""

    async def follow(self, on_state: StateCallback, on_unlock_signal: Callable[[bool], object]) -> NoReturn:
        """Passes the current state, then each change, to `on_state`. Raises StillmeError if it is unknown.

        The argument of `on_unlock_signal` is True if only root can have caused the signal.
        """

    async def lock(self) -> None:
        """Requests a screen lock. Only a later state change shows whether it succeeded."""
