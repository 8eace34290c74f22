"""The alarm level, and the state machine for confirmation, arming, locking, pauses and guests.

It does no I/O. Times are seconds since 1970, passed by the caller.
"""

from typing import Any, Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from ..events.event import Audit, Doubt

CONFIRMATION_SECONDS = 120.0
MAX_GUEST_SECONDS = 8 * 3600.0
# Two overruled locks within this time suspend locking for as long.
OVERRULE_WINDOW_SECONDS = 3600.0
# The keyboard is not captured during a password prompt, so failed prompts must not extend that gap.
MAX_FAILED_PROMPT_SECONDS = 60.0
CLOCK_TOLERANCE_SECONDS = 1.0
_TIME_FIELDS = ("resume_at", "guest_until", "confirmed_at", "overruled_at", "suspended_at")

AuthorizationLevel = Literal["unarmed", "armed", "guest", "doubt", "confirmed"]
"""A column of the policy table: how far the sender of a command counts as the owner."""
type Decision = Literal["owner", "unvouched", "suspect", "untrusted"]
"""Who is at the computer, by direct evidence alone or by too long a lack of it."""


class Alarm:
    """The only holder of the alarm level, shared by the detector and the lock state machine.

    The level only rises, until evidence identifies the owner or a password is checked.
    """

    def __init__(self, level: Doubt | None = None) -> None:
        self.level = level

    def apply_decision(self, decision: Decision) -> None:
        if decision == "owner":
            self.clear()
        elif self.level != "untrusted":
            self.level = "untrusted" if decision == "untrusted" else "suspect"

    def clear(self) -> None:
        self.level = None


class LockState(Struct, frozen=True):
    """A snapshot of the state machine. All of it is stored, under these field names."""

    armed: bool = False
    paused: bool = False
    resume_at: float | None = None
    guest_until: float | None = None
    doubt: Doubt | None = None
    confirmed_at: float | None = None
    locked_for: str | None = None
    """The modality whose alarm locked the screen."""
    question: str | None = None
    """The modality about which "was that you?" is open."""
    overruled_at: float | None = None
    """When the owner last unlocked after a lock for a takeover."""
    suspended_at: float | None = None
    """When locking was suspended after two overruled locks."""
    unwatched_seconds: float = 0
    """The total duration of failed password prompts since the last confirmation."""
    guest_may_remain: bool = False
    """Whether guest mode ended with no sign of the owner since."""
    clock_reference: tuple[float, float] | None = None
    """The wall clock and the steady clock at a moment when the times above were valid."""


class LockScreen(NamedTuple):
    cause: str


class Notice(NamedTuple):
    """An automatic transition, to be audited and shown to the owner."""

    audit: Audit
    text: str


class AskOwner(NamedTuple):
    """Asks whether the takeover that this modality detected was the owner."""

    modality: str


type LockEffect = LockScreen | Notice | AskOwner


class LockStateMachine:
    """Each transition returns the effects for the caller to apply."""

    def __init__(self, state: LockState) -> None:
        self.alarm = Alarm(state.doubt)
        self._state = replace(state, doubt=None)

    @property
    def state(self) -> LockState:
        return replace(self._state, doubt=self.alarm.level)

    def is_confirmed(self, now: float) -> bool:
        return not self.alarm.level and _is_within(self._state.confirmed_at, now, CONFIRMATION_SECONDS)

    def has_guest(self, now: float) -> bool:
        end_time = self._state.guest_until
        return end_time is not None and 0 < end_time - now <= MAX_GUEST_SECONDS + CLOCK_TOLERANCE_SECONDS

    def get_suspension_end(self, now: float) -> float | None:
        start_time = self._state.suspended_at
        if start_time is not None and _is_within(start_time, now, OVERRULE_WINDOW_SECONDS):
            return start_time + OVERRULE_WINDOW_SECONDS
        return None

    def get_open_question(self, now: float) -> str | None:
        return self._state.question if self._was_recently_overruled(now) else None

    def get_authorization_level(self, now: float) -> AuthorizationLevel:
        if self.is_confirmed(now):
            return "confirmed"
        if self.alarm.level:
            return "doubt"
        if self.has_guest(now) or self._state.guest_may_remain:
            return "guest"
        return "armed" if self._state.armed else "unarmed"

    def get_pause_reason(self, now: float) -> str | None:
        """Returns why nothing may be captured, or None if capture may run."""
        if self.has_guest(now):
            return "a guest has the computer"
        resume_at = self._state.resume_at
        is_paused = self._state.paused and (resume_at is None or now < resume_at)
        return "the owner paused capture" if is_paused else None

    def arm(self) -> list[LockEffect]:
        return self._update_state(armed=True, suspended_at=None, locked_for=None)

    def disarm(self) -> list[LockEffect]:
        return self._update_state(armed=False)

    def pause(self, now: float, seconds: float | None) -> list[LockEffect]:
        return self._update_state(paused=True, resume_at=seconds and now + seconds)

    def resume(self, now: float) -> list[LockEffect]:
        if self._state.guest_until is not None:
            self._update_state(guest_may_remain=not self.is_confirmed(now))
        return self._update_state(paused=False, resume_at=None, guest_until=None)

    def reset(self, *, is_armed: bool) -> None:
        self._state = LockState(armed=is_armed)

    def admit_guest(self, now: float, seconds: float) -> list[LockEffect]:
        return self._update_state(guest_until=now + min(seconds, MAX_GUEST_SECONDS), confirmed_at=None)

    def withdraw_sensor(self, now: float) -> list[LockEffect]:
        should_lock = self._state.armed and not self.is_confirmed(now)
        return [LockScreen("a sensor being turned off")] if should_lock else []

    def apply_decision(
        self, decision: Decision, modality: str, now: float, *, lock_unvouched: bool = False
    ) -> list[LockEffect]:
        """Follows a decision of the detector. Input means an open screen, so every alarm requests a lock."""
        if decision == "owner":
            return self._update_state(locked_for=None)
        self._update_state(confirmed_at=None)
        if (decision == "untrusted" or (decision == "unvouched" and lock_unvouched)) and self._can_lock(now):
            self._update_state(locked_for=modality)
            return [LockScreen("a takeover" if decision == "untrusted" else "use that nobody vouched for")]
        return []

    def recognize_owner(self) -> list[LockEffect]:
        """Follows conclusive evidence for the owner."""
        return self._update_state(guest_may_remain=False)

    def record_owner_departure(self, now: float) -> list[LockEffect]:
        return [LockScreen("the owner walking away")] if self._can_lock(now) else []

    def confirm(self, now: float) -> list[LockEffect]:
        """Follows a password check by the system."""
        alarm_modality, is_second_overrule = self._state.locked_for, self._was_recently_overruled(now)
        self.alarm.clear()
        self._update_state(confirmed_at=now, locked_for=None, unwatched_seconds=0, guest_may_remain=False)
        if not alarm_modality:
            return []
        self._update_state(question=alarm_modality, overruled_at=now)
        if not is_second_overrule:
            return [AskOwner(alarm_modality)]
        self._update_state(suspended_at=now)
        text = "You unlocked twice within an hour after stillme locked the screen. "
        text += "It will not lock again for an hour, or until you run `stillme arm`."
        return [Notice("stood-down", text), AskOwner(alarm_modality)]

    def record_failed_confirmation(self, prompt_seconds: float) -> list[LockEffect]:
        self._update_state(unwatched_seconds=self._state.unwatched_seconds + prompt_seconds)
        should_lock = self._state.armed and self._state.unwatched_seconds >= MAX_FAILED_PROMPT_SECONDS
        return [LockScreen("password prompts that went unanswered")] if should_lock else []

    def close_question(self) -> list[LockEffect]:
        return self._update_state(question=None)

    def record_lock_screen(self) -> list[LockEffect]:
        return self._end_guest_mode("the screen was locked")

    def correct_deadlines(self, now: float, steady_time: float) -> None:
        """Moves the stored times back as far as the wall clock was set back, so that nothing is prolonged."""
        reference_time, reference_steady_time = self._state.clock_reference or (now, steady_time)
        # The steady clock restarts at a reboot. Either way, at least this much time has passed.
        min_elapsed = steady_time - (reference_steady_time if steady_time >= reference_steady_time else 0)
        if (step := now - reference_time - min_elapsed) < -CLOCK_TOLERANCE_SECONDS:
            times = {name: getattr(self._state, name) for name in _TIME_FIELDS}
            shifted_times = {name: value + step for name, value in times.items() if value is not None}
            self._update_state(clock_reference=(now, steady_time), **shifted_times)

    def set_clock_reference(self, now: float, steady_time: float) -> None:
        self.correct_deadlines(now, steady_time)
        self._update_state(clock_reference=(now, steady_time))

    def advance_time(self, now: float) -> list[LockEffect]:
        if not self.is_confirmed(now):
            self._update_state(confirmed_at=None)
        if self._state.resume_at is not None and now >= self._state.resume_at:
            self._update_state(paused=False, resume_at=None)
        if self._state.guest_until is None or self.has_guest(now):
            return []
        effects = self._end_guest_mode("its time is up")
        return [*effects, LockScreen("the guest's time being up")] if self._state.armed else effects

    def _was_recently_overruled(self, now: float) -> bool:
        return _is_within(self._state.overruled_at, now, OVERRULE_WINDOW_SECONDS)

    def _can_lock(self, now: float) -> bool:
        return self._state.armed and not self.get_suspension_end(now)

    def _end_guest_mode(self, reason: str) -> list[LockEffect]:
        if self._state.guest_until is None:
            return []
        self._update_state(guest_until=None, guest_may_remain=True)
        return [Notice("guest-ended", f"Guest mode has ended: {reason}.")]

    def _update_state(self, **fields: Any) -> list[LockEffect]:
        self._state = replace(self._state, **fields)
        return []


def _is_within(start_time: float | None, now: float, seconds: float) -> bool:
    """False for a `start_time` in the future too, so that setting the clock back prolongs nothing."""
    return start_time is not None and 0 <= now - start_time < seconds
