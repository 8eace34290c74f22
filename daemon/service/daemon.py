"""Passes samples, commands and ticks to the pipeline and the controller, and applies their effects."""

import asyncio
import logging
import os
from collections.abc import Coroutine, Iterable
from contextlib import AbstractContextManager, closing
from functools import partial
from typing import TYPE_CHECKING, Literal

from msgspec.structs import replace

from ...collectors import registry as collector_registry
from ...collectors.clock import SYSTEM_CLOCK, Clock
from ...collectors.session.lock_listeners import LockListener
from ...collectors.session.monitor import SessionMonitor
from ...collectors.session.state import UNOBSERVED_LOCK_MESSAGE, Session, SessionState
from ...collectors.supervisor import Supervisor
from ...config import managed
from ...config.paths import Home
from ...config.settings import Settings
from ...models.core import registry
from ...models.core.errors import StillmeError
from ...models.core.samples import Pointer, Sample
from ..actions.password import check_password
from ..actions.reactions import ActionRunner
from ..control import commands, effects
from ..control.controller import UNKNOWN_CALLER, Caller, Controller
from ..control.effects import Effect, Steps, run_steps
from ..control.local_host import read_effective_settings
from ..control.server import SocketServer
from ..engine.challenge import CHALLENGE_MODALITIES
from ..engine.lock_state import AskOwner, LockEffect, LockScreen
from ..engine.pipeline import ModalityDecision, Pipeline, SignatureUpdate
from ..engine.presence import DepartureDetector
from ..events.event import Event, Kind
from ..events.status import LOCK_QUESTION_MESSAGE
from ..store.installation import Installation
from ..store.live_signatures import LiveSignatures
from .activities import ActivityRunner
from .event_publisher import EventPublisher
from .scheduler import SettingsWatcher, TickScheduler
from .sensors import CollectorFactory, SensorManager
from .status_reporter import ProtectionMonitor, StatusReporter
from .system import notify_of_exit, notify_systemd, release_freed_memory

if TYPE_CHECKING:
    from ..dashboard.server import DashboardServer

HEARTBEAT_INTERVAL_SECONDS, MEMORY_TRIM_INTERVAL_SECONDS, SAVE_INTERVAL_SECONDS = 10, 60, 600
MAX_CLOCK_STEP_SECONDS = 30
_UNSAVED_CHANGE = "a change could not be stored"


class Daemon:
    """Create it inside its event loop, while holding the home's control lock."""

    def __init__(
        self,
        home: Home,
        *,
        clock: Clock = SYSTEM_CLOCK,
        create_collector: CollectorFactory | None = None,
        session: Session | None = None,
        lock_listener: LockListener | None = None,
    ) -> None:
        """The keyword arguments default to the operating system's."""
        self._home, self._clock = home, clock
        self._scheduler = TickScheduler(clock.now)
        self._settings_watcher = SettingsWatcher(home.settings_file, managed.POLICY_PATH)
        self.controller = Controller(home, is_daemon=True, clock=clock)
        self._lock_machine = self.controller.lock_machine
        self._settings = settings = read_effective_settings(home)
        self._pipeline = Pipeline(settings.trust, self._lock_machine.alarm)
        self._signatures = LiveSignatures(Installation(home, settings))
        self._actions = ActionRunner(settings.actions, self._publish_action)
        self._publisher = EventPublisher(
            home, settings, clock, partial(self._publish_new_event, "audit"), self._actions.send_warning
        )
        self._activities = ActivityRunner(self.controller, self._pipeline, clock)
        self._sensors = SensorManager(
            home,
            create_collector or collector_registry.create_collector,
            self.push_sample,
            self._publish_health,
            clock,
        )
        self._session = SessionMonitor(
            settings.screen_lock,
            self._handle_session_change,
            self._publish_health,
            session=session,
            lock_listener=lock_listener,
            clock=clock,
        )
        self.reporter = StatusReporter(
            clock,
            self.controller,
            self._pipeline,
            self._sensors,
            self._session,
            self._signatures,
            self._publisher,
            self._activities,
        )
        self._server = SocketServer(
            home,
            self.execute_command,
            self.reporter.get_state_message,
            partial(self._publish_new_event, "heartbeat"),
        )
        self._dashboard: tuple[DashboardServer, asyncio.Task[None]] | None = None
        self._departure_detector, self._protection_monitor = DepartureDetector(), ProtectionMonitor()
        self._direct_sample_types: set[type[Sample]] = set()
        self._is_locking = self._is_prompting = False

    async def run(self) -> None:
        self._advance_time()
        with closing(self._publisher):
            await self._load_store()
            # The socket opens before the first event, so that nobody who has seen one finds the daemon off.
            with self._server.bind_control_socket():
                async with self._session.monitor_session():
                    await self._serve()

    async def execute_command(self, command: commands.AnyCommand, caller: Caller = UNKNOWN_CALLER) -> object:
        self._advance_time()
        self._scheduler.mark_active()
        self._session.recheck_lock_problem()
        result = self._run_steps(self.controller.execute_command(command, caller, self._execute_live_command))
        if command == commands.Answer("yes"):
            self._publisher.usage.count_overruled_alarm()
        return await result if isinstance(result, Coroutine) else result

    def push_sample(self, sample: Sample) -> None:
        if not self._session.accepts_sample(sample) or self._pipeline.filter.state == "paused":
            return
        # The arrival time counts, since a phone's clock must not be able to move ours.
        now = self._clock.now()
        self._scheduler.mark_active()
        if type(sample) in self._direct_sample_types:
            self._departure_detector.record_presence(now)
        self._apply_effects(self._pipeline.push(sample, now))
        if self._activities.push(sample):
            self._run_steps(self._activities.finish_activity())

    # The main loop.

    async def _load_store(self) -> None:
        with self._report_storage_errors():
            self._publisher.usage.load()
        if self._publisher.usage.compute_totals()["lock"] == "fails":
            self._session.lock_failure = "the latest request to lock failed; try `stillme doctor --lock`"
        self._publisher.configure(self._settings)
        await self._publisher.check_databases()
        for problem in self.controller.repaired_files:
            self._publisher.report_storage_failure(problem)
        self._load_signatures()

    async def _serve(self) -> None:
        self._publish_new_event("audit", audit="started", reason="started")
        self._scheduler.mark_active()
        self._run_steps(self.controller.review_settings())
        self._refresh_capture()
        async with self._server.accept_clients():
            try:
                notify_systemd("READY=1")
                with self._settings_watcher.watch_files(self._scheduler.mark_active):
                    await self._run_ticks()
            finally:
                self._run_steps(self._activities.cancel_activity("the daemon is stopping"))
                self._apply_effects(self._pipeline.finish())
                self._save_signatures()
                self._sensors.stop_sensors("the daemon is stopping")
                self._publish_new_event("audit", audit="stopped", reason="stopped")
                if self._lock_machine.state.armed:
                    await notify_of_exit()

    async def _run_ticks(self) -> None:
        scheduler, clock_offset = self._scheduler, self._clock.wall_time() - self._clock.now()
        scheduler.add_job(
            self._send_heartbeat, HEARTBEAT_INTERVAL_SECONDS, delay_seconds=HEARTBEAT_INTERVAL_SECONDS
        )
        scheduler.add_job(self._save_signatures, SAVE_INTERVAL_SECONDS)
        scheduler.add_job(self._publisher.prune_events, SAVE_INTERVAL_SECONDS)
        scheduler.add_job(release_freed_memory, MEMORY_TRIM_INTERVAL_SECONDS)
        while True:
            scheduler.run_due_jobs()
            await scheduler.wait_for_tick(self._pipeline.next_deadline, is_busy=self._has_pending_timeout())
            self._advance_time()
            self._session.poll_lockers()
            previous_offset, clock_offset = clock_offset, self._clock.wall_time() - self._clock.now()
            if abs(clock_offset - previous_offset) > MAX_CLOCK_STEP_SECONDS:
                self._apply_effects(self._pipeline.invalidate_evidence("the wall clock jumped"))
            if self._settings_watcher.poll_change():
                self._run_steps(self.controller.review_settings())
            self.controller.correct_deadlines()
            self._commit_transition(self._lock_machine.advance_time(self._clock.wall_time()))
            self._report_lost_protection()

    def _has_pending_timeout(self) -> bool:
        return (
            self._pipeline.filter.state in ("trusted", "suspect")
            or self._lock_machine.get_pause_reason(self._clock.wall_time()) is not None
            or self._settings_watcher.needs_polling
            or self._protection_monitor.is_pending
            or self._activities.is_running
        )

    def _advance_time(self) -> None:
        self._apply_effects(self._pipeline.advance_time(self._clock.now()))

    def _send_heartbeat(self) -> None:
        notify_systemd("WATCHDOG=1")
        self._publish_new_event("heartbeat")

    def _report_lost_protection(self) -> None:
        reason, names = self.reporter.find_protection_gap(), self._pipeline.get_alarm_modalities()
        is_starting = any(self._sensors.get_status(name).health == "starting" for name in names)
        is_expected = bool(self._session.state.pause_reason) or self._is_prompting or is_starting
        if self._protection_monitor.should_report(reason, self._clock.now(), is_expected=is_expected):
            self._publish_new_event("audit", audit="protection-lost", reason=reason)
            self._actions.send_warning(f"stillme is armed but not protecting: {reason}.")

    # Effects.

    def _run_steps[Result](self, steps: Steps[Result]) -> Result:
        return run_steps(steps, self._apply_effect)

    def _apply_effects(self, pending_effects: Iterable[Effect]) -> None:
        for effect in pending_effects:
            self._apply_effect(effect)

    def _commit_transition(self, lock_effects: list[LockEffect]) -> None:
        self._run_steps(self.controller.commit_transition(lock_effects))

    def _apply_effect(self, effect: Effect) -> None:  # noqa: C901 - one flat list
        match effect:
            case Event():
                self._publish_event(effect)
            case ModalityDecision():
                self._apply_decision(effect)
            case SignatureUpdate(signature):
                with self._report_storage_errors():
                    self._signatures.record_change(signature)
            case LockScreen(cause):
                self._start_locking(cause)
            case AskOwner():
                answer = self._answer_question
                buttons = {
                    "yes": ("Yes, learn from me", partial(answer, "yes")),
                    "no": ("No", partial(answer, "no")),
                }
                self._actions.send_notification(LOCK_QUESTION_MESSAGE, buttons, is_urgent=True)
            case effects.RecordAudit():
                self._record_audit(effect)
            case effects.Notify(text):
                self._actions.send_notification(text)
            case effects.ReportStoreFailure(error):
                self._publisher.report_storage_failure(_UNSAVED_CHANGE, error)
            case effects.TrustOwner(reason, had_alarm):
                self._apply_effects(self._pipeline.confirm_owner(reason, had_alarm=had_alarm))
                self._departure_detector.record_presence(self._clock.now())
                self._apply_effect(effects.ClearUnobservedLock())
            case effects.ApplySettings(settings, audit):
                self._publisher.enricher.configure(settings)
                self._apply_effects([audit] if audit else [])
                self._apply_settings(settings)
            case effects.CancelEnrollment(modality, reason):
                self._run_steps(self._activities.cancel_enrollment(modality, reason))
            case effects.RefreshCapture():
                self._refresh_capture()
            case effects.ClearUnobservedLock():
                # Deferred, since the session monitor reports the change to the controller.
                asyncio.get_running_loop().call_soon(self._session.clear_unobserved_lock)
            case effects.SaveSignatures():
                self._save_signatures()
            case effects.ReloadSignatures():
                self._load_signatures()

    def _apply_decision(self, output: ModalityDecision) -> None:
        lock_effects = self._lock_machine.apply_decision(
            *output, self._clock.wall_time(), lock_unvouched=self._settings.actions.lock_on_unvouched_use
        )
        is_conclusive = not (
            self._pipeline.filter.has_unverified_absence or registry.get_modality(output.modality).is_weak
        )
        if output.decision == "owner" and is_conclusive:
            self._lock_machine.recognize_owner()
        # The alarm is stored before its event is published, and acted on after it.
        with self._report_storage_errors():
            self.controller.save_lock_state()
        if output.decision != "owner":
            asyncio.get_running_loop().call_soon(self._commit_transition, lock_effects)

    def _record_audit(self, effect: effects.RecordAudit) -> None:
        if effect.audit == "forgot":
            with self._report_storage_errors():
                self._publisher.usage.load()
        elif effect.audit == "disarmed":
            self._actions.send_warning("stillme was disarmed, so a takeover no longer locks the screen.")
        self._publish_new_event("audit", audit=effect.audit, reason=effect.reason, ok=effect.ok)

    def _refresh_capture(self) -> None:
        """Runs exactly the sensors that consent, the lock state and the session allow."""
        modalities = list(map(registry.get_modality, self.controller.enabled_sensors))
        self._direct_sample_types = {
            Pointer,
            *(modality.sample_type for modality in modalities if modality.direct),
        }
        user_reason = self._lock_machine.get_pause_reason(self._clock.wall_time())
        session_reason, stop_reason = self._session.state.pause_reason, "consent was withdrawn"
        if user_reason:
            modalities = []
        elif session_reason or self._is_prompting:
            # A phone's samples are dropped, but it stays connected, since its app may not reconnect.
            modalities = [modality for modality in modalities if modality.implies_absence]
            stop_reason = "a password is being asked for"
        names, pause_reason = [modality.name for modality in modalities], user_reason or session_reason
        self._sensors.stop_sensors(pause_reason or stop_reason, excluding=names)
        self._sensors.start_sensors(names, self._settings)
        self._apply_effects(self._pipeline.pause(pause_reason) if pause_reason else self._pipeline.resume())
        self._run_steps(self._activities.check_conditions(is_screen_locked=bool(session_reason)))

    def _apply_settings(self, settings: Settings) -> None:
        logging.getLogger("stillme").setLevel(settings.log_level.upper())
        previous, self._settings = self._settings, settings
        if settings == previous:
            return
        self._publisher.configure(settings)
        self._pipeline.configure(settings.trust)
        self._actions.settings = settings.actions
        self._session.apply_settings(settings.screen_lock)
        self._signatures.installation = Installation(self._home, settings)
        if any(
            getattr(settings, name) != getattr(previous, name) for name in ("keyboard", "phone", "microphone")
        ):
            self._sensors.stop_sensors("the settings changed")
        if settings.models != previous.models:
            self._save_signatures()
            self._load_signatures()
        self._refresh_capture()
        # A new output learns the state at once.
        self._publish_new_event("heartbeat")

    def _report_storage_errors(self, *, clears: bool = False) -> AbstractContextManager[None]:
        return self._publisher.report_storage_errors(_UNSAVED_CHANGE, clears=clears)

    def _load_signatures(self) -> None:
        signatures = self._signatures.load_signatures(self.controller.enabled_sensors)
        self._apply_effects(self._pipeline.set_signatures(*signatures))
        for name in registry.MODALITIES:
            if error := self._signatures.errors.get(name):
                self._publisher.report_storage_failure(f"loading {name}", error)
            else:
                self._publisher.storage_problems.pop(f"loading {name}", None)

    def _save_signatures(self) -> None:
        with self._report_storage_errors(clears=True):
            self._signatures.flush()
            self._publisher.usage.save()

    # Commands that need the session or live samples.

    def _execute_live_command(self, command: commands.Command, caller: Caller) -> Steps[object]:
        match command:
            case commands.GetStatus():
                return self.reporter.get_status()
            case commands.GetReadiness():
                return self.reporter.get_readiness()
            case commands.GetDashboardUrl(once):
                return self._get_dashboard_url(once=once)
            case commands.TryLock():
                return self._test_lock()
            case commands.Confirm():
                return self._check_password(caller.pid or os.getpid())
            case commands.Enroll(modality, adds):
                return (yield from self._activities.start_enrollment(modality, adds=adds))
            case commands.StartChallenge(rule):
                return (yield from self._activities.start_challenge(rule))
            case commands.FinishActivity():
                yield from self._activities.finish_activity()
            case commands.CancelActivity():
                yield from self._activities.cancel_activity("it was cancelled")
        return None

    def _start_locking(self, cause: str) -> None:
        async def lock_screen() -> None:
            try:
                await self._session.lock_screen()
            finally:
                self._is_locking = False

        if not self._is_locking:
            self._is_locking = True
            self._actions.start_action(
                "lock", lock_screen(), f"locked the screen because of {cause}", is_essential=True
            )

    async def _test_lock(self) -> None:
        try:
            await self._session.lock_screen()
        except StillmeError as error:
            self._publish_action("lock", False, str(error))
            raise
        self._publish_action("lock", True, "locked the screen as a test")

    async def _check_password(self, pid: int) -> None:
        started_at = self._clock.wall_time()
        outcome: str | StillmeError = StillmeError("a password prompt is already open")
        if not self._is_prompting:
            self._is_prompting = True
            try:
                self._refresh_capture()
                outcome = await check_password(self._session, pid)
            except StillmeError as error:
                outcome = error
            finally:
                self._is_prompting = False
                self._refresh_capture()
        self._advance_time()
        self._run_steps(self.controller.finish_password_check(started_at, outcome))

    async def _answer_question(self, reply: Literal["yes", "no"]) -> None:
        if not await self.execute_command(commands.CheckAuthorization(commands.Answer(reply))):
            await self.execute_command(commands.Confirm())
        await self.execute_command(commands.Answer(reply))

    def _get_dashboard_url(self, *, once: bool) -> str:
        """Starts the dashboard at the first request, so that it costs nothing until then."""
        if not self._dashboard:
            from ..dashboard.backend import LiveBackend
            from ..dashboard.server import DashboardServer

            reporter = self.reporter
            server = DashboardServer(
                LiveBackend(
                    self.controller,
                    reporter.get_status,
                    reporter.get_readiness,
                    self.execute_command,
                    self.push_sample,
                )
            )
            self._dashboard = (server, asyncio.create_task(server.serve(), name="dashboard"))
        return self._dashboard[0].create_url(once=once)

    async def _open_challenge_page(self) -> None:
        from ..dashboard.browser import open_in_browser

        await asyncio.to_thread(open_in_browser, f"{self._get_dashboard_url(once=True)}#challenge")

    # Events.

    def _handle_session_change(self, previous: SessionState, is_password_checked: bool) -> None:
        self._advance_time()
        self._scheduler.mark_active()
        state = self._session.state
        if is_password_checked:
            self._run_steps(self.controller.confirm_owner("the screen was unlocked"))
            return
        self._commit_transition(self._lock_machine.record_lock_screen() if state.requires_password else [])
        if state.is_lock_unobserved and not previous.is_lock_unobserved:
            button = ("Resume", partial(self.execute_command, commands.Resume()))
            self._actions.send_warning(f"Capture is paused: {UNOBSERVED_LOCK_MESSAGE}.", {"resume": button})
        elif previous.is_input_blocked and not state.is_input_blocked and self._lock_machine.state.locked_for:
            button = ("Confirm", partial(self.execute_command, commands.Confirm()))
            text = "stillme could not verify that unlock. Run `stillme confirm` to end the alarm."
            self._actions.send_warning(text, {"confirm": button})

    def _publish_health(self, sensor: Supervisor) -> None:
        self._scheduler.mark_active()
        healths = (self._sensors.get_status(name).health for name in registry.PRIMARY_MODALITIES)
        self._pipeline.is_capture_degraded = any(health != "up" for health in healths)
        self._publish_new_event("sensor", modality=sensor.name, health=sensor.health, reason=sensor.detail)

    def _publish_action(self, action: str, has_succeeded: bool, reason: str) -> None:
        self._publish_new_event("action", action=action, ok=has_succeeded, reason=reason)

    def _publish_new_event(self, kind: Kind, **fields: object) -> None:
        self._publish_event(self._pipeline.create_event(kind, **fields))

    def _publish_event(self, event: Event) -> None:
        self._publisher.usage.count_event(event, self._pipeline.filter.use.active_seconds)
        event = replace(
            event,
            overview=None if event.kind == "score" else self.reporter.get_overview(),
            policy=self.controller.settings.managed.digest,
            **self.reporter.get_protection_fields(),
        )
        event = self._publisher.publish_event(
            event, self._pipeline.get_model_versions(), self._server.publish_event
        )
        if self._dashboard:
            self._dashboard[0].publish(event)
        self._actions.handle_event(event)
        if event.kind == "state" and event.state == "untrusted":
            self._save_signatures()
        elif event.kind == "state" and event.state == "suspect":
            progress = self._pipeline.get_progress()
            if all(progress.get(name) == 1 for name in CHALLENGE_MODALITIES):
                self._actions.offer_challenge(event.t, self._open_challenge_page)
        if self._settings.actions.lock_when_walking_away and self._departure_detector.detect_departure(event):
            lock_effects = self._lock_machine.record_owner_departure(self._clock.wall_time())
            asyncio.get_running_loop().call_soon(self._commit_transition, lock_effects)
