"""Runs a live enrollment or a challenge, one at a time, on the daemon's own samples."""

import math
from dataclasses import asdict

import numpy as np
from msgspec.structs import replace

from ...collectors.clock import Clock
from ...models.core import registry
from ...models.core.errors import StillmeError
from ...models.core.samples import Audio, Sample
from ...models.spoken_handwriting.challenge import generate_prompt, read_fusion
from ..control.controller import Controller
from ..control.effects import RecordAudit, ReloadSignatures, SaveSignatures, Steps
from ..control.handlers import store_enrollment
from ..engine.challenge import AUDIT_BY_RESULT, CHALLENGE_MODALITIES, MAX_ATTEMPT_SECONDS, ChallengeAttempt
from ..engine.enrollment import EnrollmentSession
from ..engine.pipeline import Pipeline
from ..events.status import Activity
from ..store.installation import Installation
from ..store.state import AttemptLimiter

LEVEL_METER_RANGE_DECIBELS = 60
_ALARM_REASON = "the owner came into doubt"


class ActivityRunner:
    def __init__(self, controller: Controller, pipeline: Pipeline, clock: Clock) -> None:
        self._controller, self._pipeline, self._clock = controller, pipeline, clock
        self._session: EnrollmentSession | ChallengeAttempt | None = None
        self._modalities: tuple[str, ...] = ()
        self._start_time = 0.0
        self.latest: Activity | None = None

    @property
    def is_running(self) -> bool:
        return self._session is not None

    def start_enrollment(self, modality: str, *, adds: bool) -> Steps[int]:
        """Starts an enrollment in place of any running activity, and returns its number."""
        self._require_sensors((modality,))
        signature = self._installation.create_empty_signature(modality, should_use_stored_model=adds)
        is_confirmed = self._controller.lock_machine.is_confirmed(self._clock.wall_time())
        enrollment = EnrollmentSession(signature, self._clock.now(), is_confirmed=is_confirmed, adds=adds)
        prompt = next(iter(signature.modality.prompts), "")
        return (
            yield from self._start_activity(enrollment, (modality,), Activity(0, "enrol", modality, prompt))
        )

    def start_challenge(self, rule: str) -> Steps[int]:
        """Starts a challenge, and returns its number."""
        self._require_sensors(CHALLENGE_MODALITIES)
        if isinstance(self._session, EnrollmentSession):
            raise StillmeError("an enrollment is running; finish or cancel it first")
        rules = read_fusion(self._installation.get_custom_model_path(registry.CHALLENGE)).rules
        if rule not in rules:
            raise StillmeError(f"unknown fusion rule {rule!r}; expected one of: {', '.join(rules)}")
        with AttemptLimiter(self._controller.home).acquire_attempt(self._clock.wall_time()):
            signatures = self._installation.signature_store.load_enrolled(CHALLENGE_MODALITIES)
            attempt = ChallengeAttempt(signatures, rules[rule])
        activity = Activity(0, "challenge", text=generate_prompt())
        return (yield from self._start_activity(attempt, CHALLENGE_MODALITIES, activity))

    def push(self, sample: Sample) -> bool:
        """Takes any sample. Returns whether the activity is now complete, so that the caller finishes it."""
        session, activity = self._session, self.latest
        if not (session and activity):
            return False
        if isinstance(sample, Audio):
            activity.level = _compute_audio_level(sample)
        if isinstance(session, ChallengeAttempt):
            return session.push(sample)
        is_complete = session.push(sample, self._clock.now())
        prompts = session.signature.modality.prompts or ("",)
        activity.progress, activity.reason = session.signature.progress, session.enroller.stall_reason or ""
        activity.text = prompts[len(session.enroller.embeddings) % len(prompts)]
        return is_complete

    def check_conditions(self, *, is_screen_locked: bool) -> Steps:
        """Ends an activity that may not continue. Call it as time passes and after every change of state."""
        session, machine, now = self._session, self._controller.lock_machine, self._clock.now()
        if not session:
            return
        if not set(self._modalities) <= set(self._controller.enabled_sensors):
            yield from self.cancel_activity("consent was withdrawn")
        elif pause_reason := machine.get_pause_reason(self._clock.wall_time()):
            yield from self.cancel_activity(pause_reason)
        elif isinstance(session, ChallengeAttempt):
            if is_screen_locked or now - self._start_time > MAX_ATTEMPT_SECONDS:
                yield from self.finish_activity()
        elif machine.alarm.level:
            yield from self.cancel_activity(_ALARM_REASON)
        elif session.is_abandoned(now):
            yield from self.cancel_activity("nothing was heard for too long")
        else:
            was_exempt = session.is_exempt
            session.update_exemption(now, is_screen_locked=is_screen_locked)
            self._pipeline.enrolling_modality = self._modalities[0] if session.is_exempt else None
            if session.adds and was_exempt and not session.is_exempt:
                # The old signature would soon raise an alarm again, which would discard this enrollment.
                yield from self.finish_activity()

    def finish_activity(self) -> Steps:
        session = self._session
        try:
            if isinstance(session, EnrollmentSession):
                if self._controller.lock_machine.alarm.level:
                    raise StillmeError(_ALARM_REASON)
                yield from self._finish_enrollment(session)
            elif session:
                yield from self._finish_challenge(session)
        except (StillmeError, OSError) as error:
            yield from self.cancel_activity(str(error))

    def cancel_activity(self, reason: str) -> Steps:
        if isinstance(self._session, EnrollmentSession):
            yield RecordAudit(
                "enrolment-cancelled", f"enrolling {self._modalities[0]} was cancelled: {reason}"
            )
        self._end_activity(result="stopped", reason=reason)

    def cancel_enrollment(self, modality: str | None, reason: str) -> Steps:
        if isinstance(self._session, EnrollmentSession) and modality in (None, *self._modalities):
            yield from self.cancel_activity(reason)

    @property
    def _installation(self) -> Installation:
        return Installation(self._controller.home, self._controller.settings.effective)

    def _require_sensors(self, names: tuple[str, ...]) -> None:
        if missing := [name for name in names if name not in self._controller.enabled_sensors]:
            raise StillmeError(f"this needs the {missing[0]} sensor; turn it on first")
        if pause_reason := self._controller.lock_machine.get_pause_reason(self._clock.wall_time()):
            raise StillmeError(f"{pause_reason}; run `stillme resume` first")

    def _start_activity(
        self, session: EnrollmentSession | ChallengeAttempt, modalities: tuple[str, ...], activity: Activity
    ) -> Steps[int]:
        yield from self.cancel_activity("another was started")
        activity.number = self.latest.number + 1 if self.latest else 1
        self._session, self._modalities, self.latest = session, modalities, activity
        self._start_time = self._clock.now()
        self._pipeline.set_challenge_modalities(modalities if isinstance(session, ChallengeAttempt) else ())
        yield from self.check_conditions(is_screen_locked=False)
        return activity.number

    def _finish_enrollment(self, enrollment: EnrollmentSession) -> Steps:
        signature = enrollment.finish()
        modality = signature.modality
        size = f"{modality.count_units(signature.window_count):,} {modality.unit}"
        reason = f"added {size}" if enrollment.adds else f"enrolled from {size}"
        yield SaveSignatures()
        try:
            store_enrollment(self._installation.signature_store, [signature], adds=enrollment.adds)
            self._end_activity(result="enrolled", reason=reason, windows=signature.window_count)
        finally:
            yield ReloadSignatures()
        yield RecordAudit("enrolled", f"enrolling {modality.name} live: {reason}")

    def _finish_challenge(self, attempt: ChallengeAttempt) -> Steps:
        limiter = AttemptLimiter(self._controller.home)
        with limiter.acquire_attempt(self._clock.wall_time()):
            verdict = attempt.compute_verdict()
            limiter.record_result(self._clock.wall_time(), has_passed=verdict.result == "pass")
        self._end_activity(**asdict(verdict))
        yield RecordAudit(AUDIT_BY_RESULT[verdict.result], f"challenge {verdict.result}: {verdict.reason}")
        if verdict.result == "pass":
            yield from self._pipeline.pass_challenge()
            yield from self._controller.commit_transition()

    def _end_activity(self, **outcome: object) -> None:
        if self._session and self.latest:
            self.latest = replace(self.latest, **outcome)
        self._session, self._pipeline.enrolling_modality = None, None
        self._pipeline.set_challenge_modalities(())


def _compute_audio_level(block: Audio) -> float:
    """Returns the level meter's value, from 0 to 1."""
    power = float(np.mean((np.frombuffer(block.pcm, "<i2") / 32768) ** 2)) if block.pcm else 0
    return round(max(0, 1 + 10 * math.log10(power + 1e-12) / LEVEL_METER_RANGE_DECIBELS), 2)
