"""Combines the system's session, locker processes and screen savers into one state, and locks the screen."""

import asyncio
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import Unpack

from ...config.settings import ScreenLockSettings
from ...models.core.errors import StillmeError
from ...models.core.samples import Key, Sample
from ..clock import SYSTEM_CLOCK, Clock
from ..collector import Sink
from ..supervisor import Supervisor
from .lock_listeners import LockListener
from .lockers import LockerScanner, find_resident_locker
from .state import Session, SessionState, StateChanges
from .unlocking import UnlockVerifier

INITIAL_STATE_TIMEOUT_SECONDS = SHUTDOWN_TIMEOUT_SECONDS = 2.0
LOCK_TIMEOUT_SECONDS = 5.0
# Longer if a known lock listener is running: light-locker must first start a second X server.
KNOWN_LISTENER_LOCK_TIMEOUT_SECONDS = 20.0
LOCKER_EXIT_POLL_SECONDS, LOCKER_START_POLL_SECONDS = 1.0, 0.1
_LOCK_TIMEOUT_MESSAGE = "a lock was requested, but no screen locker answered"


def create_system_session() -> Session:
    if sys.platform in ("darwin", "win32"):
        from .polled import PolledSession

        return PolledSession()
    from .logind import LogindSession

    return LogindSession()


class SessionMonitor:
    """Tracks whether capture may run on the user's desktop session, and locks its screen."""

    def __init__(
        self,
        settings: ScreenLockSettings,
        on_change: Callable[[SessionState, bool], object] = lambda _previous_state, _is_authenticated: None,
        on_health: Callable[[Supervisor], object] = lambda _supervisor: None,
        *,
        session: Session | None = None,
        lock_listener: LockListener | None = None,
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        """`on_change` takes the previous state, and whether the password has just unlocked the screen.

        `session` and `lock_listener` default to those of the operating system.
        """
        self.state = SessionState()
        self._clock = clock
        self.has_lock_succeeded = False
        """Whether any lock request has produced a lock screen."""
        self.lock_failure: str | None = None
        """The reason why the last lock request failed, or None after one has succeeded."""
        self.supervisor = Supervisor("session", self, lambda _sample: None, on_health)
        self._session, self._on_change = session or create_system_session(), on_change
        self._scanner = LockerScanner() if sys.platform == "linux" else None
        self._listener = lock_listener or (LockListener() if sys.platform == "linux" else None)
        self._is_internal_request = False
        """Whether the pending lock request came from `lock_screen`, and not from another program."""
        self.apply_settings(settings)
        self._unlock_verifier, self._lock_deadline, self._is_unlock_authenticated = (
            UnlockVerifier(),
            0.0,
            False,
        )
        self._initialized, self._state_changed = asyncio.Event(), asyncio.Event()

    def apply_settings(self, settings: ScreenLockSettings) -> None:
        if self._scanner:
            self._scanner.custom_name = settings.locker

    @asynccontextmanager
    async def monitor_session(self) -> AsyncIterator[None]:
        """Keeps `state` current during the block. It waits for the initial state before entering it."""
        self.poll_lockers()
        tasks: list[asyncio.Task[None]] = [asyncio.create_task(self.supervisor.run(), name="session")]
        tasks.append(asyncio.create_task(self._run_polling_loop(), name="lockers"))
        if sys.platform == "linux":
            from .savers import monitor_screen_savers

            tasks.append(asyncio.create_task(monitor_screen_savers(self._update_state), name="savers"))
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(INITIAL_STATE_TIMEOUT_SECONDS):
                    await self._initialized.wait()
            yield
        finally:
            for task in tasks:
                task.cancel()
            # Otherwise the event loop's shutdown would cancel their connections' tasks while still in use.
            await asyncio.wait(tasks, timeout=SHUTDOWN_TIMEOUT_SECONDS)

    @property
    def lock_problem(self) -> str | None:
        """The reason why a lock request is expected to fail, or None."""
        if self.supervisor.health not in ("up", "partial"):
            hint = "run stillme in your desktop session, with systemd-logind on Linux"
            return f"{self.supervisor.detail or 'the session state is unknown'}; {hint}"
        problems = (
            self.lock_failure,
            self._listener.find_problem(self._clock.now()) if self._listener else None,
        )
        return "; ".join(filter(None, problems)) or None

    def recheck_lock_problem(self) -> None:
        """Rescans at once if there is a problem, in case the user has just started a lock listener."""
        if self._listener and self._listener.find_problem(self._clock.now()):
            self._listener.rescan(self._clock.now())

    def accepts_sample(self, sample: Sample) -> bool:
        """Returns whether `sample` may be used. A key press first triggers a scan for a new locker."""
        if isinstance(sample, Key) and sample.down:
            self.poll_lockers()
        return not self.state.pause_reason

    def poll_lockers(self) -> None:
        """Updates `state.locker`, and fails a pending lock request whose deadline has passed."""
        if self._scanner:
            if self.state.is_locked or self.state.is_saver_active:
                self._scanner.discard_heuristic_matches()
            self._update_state(
                locker=self._scanner.find_running_locker(self._clock.now())
                or find_resident_locker(self.state.session_id)
            )
        if self.state.is_lock_requested and self._clock.now() > self._lock_deadline:
            self._set_lock_failure(_LOCK_TIMEOUT_MESSAGE)
            self._update_state(
                is_lock_requested=False,
                is_lock_unobserved=self._is_internal_request or self.state.is_lock_unobserved,
            )

    def clear_unobserved_lock(self) -> None:
        """Lets capture resume after `lock_screen` detected no lock screen. Never call it from a timer."""
        self._update_state(is_lock_unobserved=False)

    async def lock_screen(self) -> None:
        """Requests a lock and waits for the lock screen. Raises StillmeError if none is detected."""
        self._is_internal_request = True
        try:
            await self._session.lock()
        except StillmeError as error:
            self._is_internal_request = False
            self._set_lock_failure(str(error))
            raise
        # Do not wait for the system to signal the request; some systems never do.
        self._update_state(is_lock_requested=True)
        while self.state.is_lock_requested:
            await self._wait_for_change()
        self._is_internal_request = False
        if self.lock_failure:
            raise StillmeError(f"{self.lock_problem}. If capture stays paused, run `stillme resume`")

    async def wait_for_unlock(self) -> bool:
        """Waits until the screen is unlocked, and returns whether that required the password."""
        while self.state.is_input_blocked:
            await self._wait_for_change()
        return self._is_unlock_authenticated

    def check(self) -> None:
        """Never fails, since a session can start at any time."""

    async def run(self, sink: Sink) -> None:
        """Monitors the system's session. `supervisor` calls it, as a `Collector`."""
        try:
            await self._session.follow(self._on_system_state, self._on_unlock_signal)
        except StillmeError:
            if self.supervisor.health in ("up", "partial"):
                # The session may have ended, and the next user's input must not be captured.
                self._update_state(is_active=False)
            raise
        finally:
            self._initialized.set()

    async def _run_polling_loop(self) -> None:
        """Polls while a locker is requested or running. At other times, callers use `poll_lockers`."""
        while True:
            timeout_seconds = LOCKER_EXIT_POLL_SECONDS if self.state.locker else None
            with suppress(TimeoutError):
                async with asyncio.timeout(
                    LOCKER_START_POLL_SECONDS if self.state.is_lock_requested else timeout_seconds
                ):
                    await self._wait_for_change()
            self.poll_lockers()

    async def _wait_for_change(self) -> None:
        await self._state_changed.wait()

    def _on_system_state(self, **changes: Unpack[StateChanges]) -> None:
        self._report_health()
        if "is_suspending" in changes:
            self.poll_lockers()
        self._update_state(**changes)
        if "session_id" in changes:
            self.poll_lockers()
        self._initialized.set()

    def _on_unlock_signal(self, is_privileged: bool) -> None:
        self._unlock_verifier.record_unlock_signal(is_privileged=is_privileged)
        self._update_state(is_lock_requested=False, is_lock_unobserved=False)

    def _set_lock_failure(self, reason: str | None) -> None:
        self.lock_failure = reason
        if self.supervisor.health in ("up", "partial"):
            self._report_health()

    def _report_health(self) -> None:
        self.supervisor.report(
            "partial" if self.lock_failure else "up", self.lock_failure or "following the screen lock"
        )

    def _update_state(self, **changes: Unpack[StateChanges]) -> None:
        """Applies `changes`, completes a lock request that they fulfill, and calls `on_change`."""
        # Fast path: this runs at every key press, and the state rarely changes.
        if all(getattr(self.state, name) == value for name, value in changes.items()):
            return
        previous_state, state = self.state, replace(self.state, **changes)
        if state.is_lock_requested and not previous_state.is_lock_requested and self._listener:
            self._listener.rescan(self._clock.now())
        if state.is_input_blocked and state.is_lock_requested:
            self.has_lock_succeeded = True
            self._set_lock_failure(None)
            if self._listener:
                self._listener.record_lock_response()
            state = replace(state, is_lock_requested=False, is_lock_unobserved=False)
        elif state.requires_password:
            state = replace(state, is_lock_unobserved=False)
        if state == previous_state:
            return
        self.state = state
        if state.is_lock_requested != previous_state.is_lock_requested:
            listener_name = self._listener and self._listener.name
            self._lock_deadline = self._clock.now() + (
                KNOWN_LISTENER_LOCK_TIMEOUT_SECONDS if listener_name else LOCK_TIMEOUT_SECONDS
            )
            if self._scanner:
                (
                    self._scanner.expect_locker
                    if state.is_lock_requested
                    else self._scanner.stop_expecting_locker
                )()
        self._is_unlock_authenticated = self._unlock_verifier.update_state(state, self._clock.now())
        self._on_change(previous_state, self._is_unlock_authenticated)
        state_changed, self._state_changed = self._state_changed, asyncio.Event()
        state_changed.set()
