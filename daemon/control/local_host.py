"""Executes a command in the caller's own process, for when no daemon runs."""

import logging
import os
import time
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from datetime import date
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from ...collectors import clock
from ...config.paths import Home
from ...config.settings import Settings
from ...models.core import registry
from ...models.core.errors import NotRunningError, StillmeError
from ..engine.lock_state import AskOwner, LockScreen, LockStateMachine
from ..events.describe import escape_unprintable
from ..events.enrichment import EventEnricher
from ..events.event import SCHEMA_VERSION, Event, Kind, Overview, get_utc_timestamp
from ..events.readiness import Readiness, assess_readiness
from ..events.status import LOCK_QUESTION_MESSAGE
from ..outputs.backlog import Backlog
from ..outputs.dispatcher import enqueue_event
from ..store.history import History
from ..store.installation import Installation
from ..store.outbox import Outbox
from ..store.state import read_lock_state, read_usage_statistics, record_lock_result
from . import commands
from .authorization import SettingsGate
from .controller import Caller, Controller
from .effects import ApplySettings, Effect, Notify, RecordAudit, ReportStoreFailure, Steps, run_steps

if TYPE_CHECKING:
    from ...collectors.session.monitor import SessionMonitor

log = logging.getLogger(__name__)


def create_standalone_event(kind: Kind, **fields: Any) -> Event:
    """Returns an event outside any daemon's sequence."""
    t = round(clock.now(), 6)
    return Event(SCHEMA_VERSION, 0, kind, t, "unknown", 0.5, time=get_utc_timestamp(), **fields)


def read_settings_gate(home: Home) -> SettingsGate:
    """Returns the settings as a daemon would see them now. This changes nothing, so it needs no lock."""
    gate = SettingsGate(home)
    level = LockStateMachine(read_lock_state(home)).get_authorization_level(time.time())
    gate.review(level)
    gate.require_usable(level)
    return gate


def read_effective_settings(home: Home) -> Settings:
    return read_settings_gate(home).effective


def open_installation(home: Home, columns: str | None = None) -> Installation:
    """Opens the home for a command that captures or enrolls, which pending edits must not influence."""
    return Installation(home, read_effective_settings(home), columns)


class LocalHost:
    """Applies the controller's effects in a process that holds the control lock and captures nothing."""

    def __init__(self, home: Home) -> None:
        self._home, self._controller = home, Controller(home, is_daemon=False)

    def execute_command(self, command: commands.AnyCommand, *, as_root: bool) -> object:
        for problem in self._controller.repaired_files:
            self._apply_effect(Notify(problem))
            self._apply_effect(RecordAudit("store-failed", problem, ok=False))
        caller = Caller(os.getpid(), as_root)
        steps = self._controller.execute_command(command, caller, self._execute_session_command)
        result = run_steps(steps, self._apply_effect)
        if isinstance(result, Coroutine):
            import asyncio

            return asyncio.run(result)
        return result

    def _execute_session_command(self, command: commands.Command, _caller: Caller) -> Steps[object]:
        yield from ()
        match command:
            case commands.GetReadiness():
                return self._get_readiness()
            case commands.TryLock():
                return self._lock_screen()
            case commands.Confirm():
                return self._check_password()
        raise NotRunningError

    def _apply_effect(self, effect: Effect) -> None:
        """Ignores the effects on capture and scoring, since neither runs here."""
        match effect:
            case Notify(text) | RecordAudit("settings-rejected" | "policy-rejected", text):
                log.warning("%s", escape_unprintable(text))
            case RecordAudit(audit, reason, ok) | ApplySettings(audit=RecordAudit(audit, reason, ok)):
                self._store_event(create_standalone_event("audit", audit=audit, reason=reason, ok=ok))
            case ReportStoreFailure(error):
                log.warning("a change was not stored: %s", escape_unprintable(str(error)))
            case AskOwner():
                log.warning("%s", LOCK_QUESTION_MESSAGE)
            case LockScreen(cause):
                self._lock_and_record(cause)

    def _get_readiness(self) -> Readiness:
        from ..store.signatures import SignatureStore

        enabled_sensors = self._controller.enabled_sensors
        signatures = SignatureStore(self._home).load_enrolled(enabled_sensors)
        unenrolled = set(enabled_sensors) - {signature.modality.name for signature in signatures}
        overview = Overview(
            dict.fromkeys(enabled_sensors, "off"),
            learning=not signatures or not unenrolled.isdisjoint(registry.PRIMARY_MODALITIES),
            **read_usage_statistics(self._home).compute_totals(date.today()),
        )
        profiles = [profile for signature in signatures for profile in signature.list_profiles()]
        return assess_readiness(overview, profiles)

    async def _lock_screen(self) -> None:
        has_succeeded = False
        try:
            async with (session := self._create_session_monitor()).monitor_session():
                await session.lock_screen()
            has_succeeded = True
        finally:
            with suppress(OSError):
                record_lock_result(self._home, has_succeeded=has_succeeded)

    def _lock_and_record(self, cause: str) -> None:
        import asyncio

        try:
            # In a new thread, since a confirmation's event loop may be running in this one.
            with ThreadPoolExecutor(1) as pool:
                pool.submit(asyncio.run, self._lock_screen()).result()
            has_succeeded, reason = True, f"locked the screen because of {cause}"
        except StillmeError as error:
            has_succeeded, reason = False, str(error)
        self._store_event(create_standalone_event("action", action="lock", ok=has_succeeded, reason=reason))

    async def _check_password(self) -> None:
        from ..actions.password import check_password

        started_at = time.time()
        outcome: str | StillmeError
        try:
            async with (session := self._create_session_monitor()).monitor_session():
                outcome = await check_password(session, os.getpid())
        except StillmeError as error:
            outcome = error
        run_steps(self._controller.finish_password_check(started_at, outcome), self._apply_effect)

    def _create_session_monitor(self) -> SessionMonitor:
        from ...collectors.session.monitor import SessionMonitor

        return SessionMonitor(self._controller.settings.effective.screen_lock)

    def _store_event(self, event: Event) -> None:
        """Adds the event to the history, and to the backlogs that the daemon delivers when it next starts."""
        state, gate = self._controller.lock_machine.state, self._controller.settings
        settings = gate.effective
        event = replace(
            event,
            doubt=state.doubt,
            armed=state.armed,
            protecting=False,
            unprotected="the daemon is not running" if state.armed else None,
            policy=gate.managed.digest,
        )
        event = EventEnricher(settings).enrich_event(event)
        try:
            with closing(History(self._home)) as history, closing(Outbox(self._home)) as outbox:
                try:
                    if settings.outputs:
                        enqueue_event(event, [Backlog(output, outbox) for output in settings.outputs], outbox)
                finally:
                    history.add_events([event])
        except (StillmeError, OSError) as error:
            log.warning("this event was not stored in the history: %s", error)
