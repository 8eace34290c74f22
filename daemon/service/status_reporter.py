"""Derives the status, the overview and the protection state from the daemon's parts. It changes nothing."""

import math
import os
import time
from dataclasses import dataclass
from typing import Any

from ...collectors.clock import Clock
from ...collectors.session.monitor import SessionMonitor
from ...models.core.registry import MODALITIES, PRIMARY_MODALITIES
from ..control.controller import Controller
from ..control.server import StateMessage
from ..engine.pipeline import Pipeline
from ..events.event import Overview
from ..events.readiness import Readiness, assess_readiness
from ..events.status import Status, format_status_line
from ..store.live_signatures import LiveSignatures
from .activities import ActivityRunner
from .event_publisher import EventPublisher
from .sensors import SensorManager

# Sensors restart after an unlock or a change of settings, which must cause no notification.
NOTIFICATION_DELAY_SECONDS = 3.0
_KEYBOARD = PRIMARY_MODALITIES[0]


@dataclass(frozen=True)
class StatusReporter:
    clock: Clock
    controller: Controller
    pipeline: Pipeline
    sensors: SensorManager
    session: SessionMonitor
    signatures: LiveSignatures
    publisher: EventPublisher
    activities: ActivityRunner

    def get_status(self) -> Status:
        progress, stall_reasons = self.pipeline.get_progress(), self.pipeline.get_stall_reasons()
        detector, machine, now = self.pipeline.filter, self.controller.lock_machine, self.clock.wall_time()
        return Status(
            detector.state,
            round(detector.trust, 4),
            os.getpid(),
            {
                name: self.sensors.get_status(name, progress.get(name), stall_reasons.get(name))
                for name in MODALITIES
            },
            detector.reason,
            **self.get_protection_fields(),
            confirmed=machine.is_confirmed(now),
            guest_until=machine.state.guest_until,
            question=machine.get_open_question(now),
            waiting_settings=self.controller.settings.pending_edits,
            store_problems=list(self.publisher.storage_problems.values()),
            lock_problem=self.session.lock_problem,
            activity=self.activities.latest,
            session=f"{self.session.supervisor.health}: {self.session.supervisor.detail}",
            policy=self.controller.settings.managed.digest,
            policy_problem=self.controller.settings.managed.error,
            lock_answered=self.session.has_lock_succeeded,
            outputs=self.publisher.outputs.get_output_statuses(),
        )

    def get_overview(self) -> Overview:
        progress, detector = self.pipeline.get_progress(), self.pipeline.filter
        totals = self.publisher.usage.compute_totals()
        if self.session.lock_problem:
            totals["lock"] = "fails"
        return Overview(
            {name: self.sensors.get_status(name).health for name in self.controller.enabled_sensors},
            learning=detector.state == "learning"
            or any(progress.get(name, 1) < 1 for name in PRIMARY_MODALITIES),
            paused=detector.reason if detector.state == "paused" else None,
            policy_broken=bool(self.controller.settings.managed.error),
            **totals,
        )

    def get_readiness(self) -> Readiness:
        signatures = self.pipeline.get_signatures()
        profiles = [profile for signature in signatures for profile in signature.list_profiles()]
        return assess_readiness(self.get_overview(), profiles)

    def get_state_message(self) -> StateMessage:
        status, detector = self.get_status(), self.pipeline.filter
        age_seconds = self.clock.now() - detector.recognised_at
        return StateMessage(
            status.state,
            status.trust,
            round(max(age_seconds, 0), 1) if math.isfinite(age_seconds) else None,
            status.reason,
            status.doubt,
            status.armed,
            status.protecting,
            format_status_line(status),
            detector.has_unverified_absence,
        )

    def get_protection_fields(self) -> dict[str, Any]:
        """Returns the fields on the alarm and on locking that the status and every event carry."""
        state, reason = self.controller.lock_machine.state, self.find_protection_gap()
        is_protecting = state.armed and not reason
        return {
            "doubt": state.doubt,
            "armed": state.armed,
            "protecting": is_protecting,
            "unprotected": reason,
        }

    def find_protection_gap(self) -> str | None:
        """Returns why a takeover would not lock the screen although the daemon is armed, or None."""
        machine, now = self.controller.lock_machine, self.clock.wall_time()
        if not machine.state.armed:
            return None
        if pause_reason := machine.get_pause_reason(now) or self.session.state.pause_reason:
            return pause_reason
        if suspension_end := machine.get_suspension_end(now):
            end_text = time.strftime("%H:%M", time.localtime(suspension_end))
            return f"locking is suspended until {end_text}, because the owner overruled it twice"
        if detection_gap := self._find_detection_gap():
            return detection_gap
        lock_problem = self.session.lock_problem
        return lock_problem and f"the screen cannot be locked: {lock_problem}"

    def _find_detection_gap(self) -> str | None:
        names, progress = self.pipeline.get_alarm_modalities(), self.pipeline.get_progress()
        unreadable = self.signatures.errors.keys() - progress.keys()
        if _KEYBOARD in unreadable or (unreadable and not names):
            name = _KEYBOARD if _KEYBOARD in unreadable else min(unreadable)
            return f"the {name} signature cannot be read; run `stillme enroll {name}`"
        if not names:
            is_learning = any(fraction < 1 for fraction in progress.values())
            return "no signature has been learned yet" if is_learning else "no enrolled sensor is on"
        if _KEYBOARD in names:
            # With the keyboard down, the mouse alone would miss most intruders.
            names = [_KEYBOARD]
        healths = {name: self.sensors.get_status(name).health for name in names}
        enrolling = self.pipeline.enrolling_modality
        if any(health in ("up", "partial") for name, health in healths.items() if name != enrolling):
            return None
        if enrolling in names:
            return f"{enrolling} is being enrolled"
        return f"the {names[0]} sensor is {healths[names[0]]}"


class ProtectionMonitor:
    """Decides when to tell the owner that an armed daemon is not protecting: once for each lasting cause."""

    def __init__(self) -> None:
        self._reported_reason: str | None = None
        self._report_at = math.inf

    @property
    def is_pending(self) -> bool:
        return self._report_at < math.inf

    def should_report(self, reason: str | None, now: float, *, is_expected: bool) -> bool:
        """Records the current `reason`. `is_expected` marks a routine gap, such as a lock screen."""
        if reason is None:
            self._reported_reason = None
        if reason in (None, self._reported_reason) or is_expected:
            self._report_at = math.inf
            return False
        self._report_at = min(self._report_at, now + NOTIFICATION_DELAY_SECONDS)
        if now < self._report_at:
            return False
        self._reported_reason, self._report_at = reason, math.inf
        return True
