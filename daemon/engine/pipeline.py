"""The one path from samples to trust events. It does no I/O, and its time comes from its caller."""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from ...config.settings import TrustSettings
from ...models.core.modality import Modality
from ...models.core.registry import PRIMARY_MODALITIES
from ...models.core.samples import Key, Mouse, Pointer, Sample, Screen, is_active_input
from ...models.core.windows import QualityChecker, Window
from ..events.event import ALARM_STATES, SCHEMA_VERSION, Event, Kind, State
from .enrollment import Enroller
from .lock_state import Alarm, Decision
from .scorer import ScoredWindow, Scorer
from .signature import Signature
from .trust.belief import Evidence
from .trust.filter import SENSITIVITIES, TrustFilter

_PRIMARY_DEVICE_NAMES: dict[type[Sample], str] = {Key: "keyboard", Mouse: "mouse", Pointer: "mouse"}


class ModalityDecision(NamedTuple):
    """A decision of the detector. It precedes its event, so that it can be stored first."""

    decision: Decision
    modality: str


class SignatureUpdate(NamedTuple):
    signature: Signature


type PipelineOutput = Event | ModalityDecision | SignatureUpdate
"""An event's `seq` is 0 until its publisher numbers it."""


class Pipeline:
    """Each method that changes the pipeline returns the outputs that the change caused, in order."""

    def __init__(self, settings: TrustSettings, alarm: Alarm | None = None) -> None:
        self._settings, self._alarm = settings, alarm or Alarm()
        self.filter = TrustFilter(
            SENSITIVITIES[settings.sensitivity], settings.unknown_after_seconds, self._alarm
        )
        self.enrolling_modality: str | None = None
        """A modality that is not scored, because its confirmed owner is enrolling it."""
        self.is_capture_degraded = False
        """Whether keyboard or mouse input is being missed, so that the owner could go unrecognized."""
        self._challenge_modalities: Collection[str] = ()
        self._scorers: dict[type[Sample], Scorer] = {}
        self._enrollers: dict[type[Sample], Enroller] = {}
        self._quality_checkers: dict[str, QualityChecker] = {}
        self._disabled_modalities: Sequence[Modality] = ()
        self._idle_deadlines: dict[type[Sample], float] = {}
        self._published_state: State | None = None
        """None until the first signatures are set."""
        self._now, self._should_adapt_after_unlock = -math.inf, False
        self._outputs: list[PipelineOutput] = []

    @property
    def next_deadline(self) -> float:
        """When inactivity next ends a window, if no sample comes first."""
        return min(self._idle_deadlines.values(), default=math.inf)

    def get_alarm_modalities(self) -> list[str]:
        """Returns the modalities whose evidence can raise an alarm."""
        modalities = (scorer.modality for scorer in self._scorers.values())
        return [modality.name for modality in modalities if modality.direct or not self._has_direct_modality]

    def get_progress(self) -> dict[str, float]:
        """Returns the learned fraction of each signature."""
        return {stage.signature.modality.name: stage.signature.progress for stage in self._stages}

    def get_stall_reasons(self) -> dict[str, str]:
        """Returns, by modality, why its recent input can be neither learned nor scored."""
        return {
            stage.signature.modality.name: stage.stall_reason for stage in self._stages if stage.stall_reason
        }

    def get_signatures(self) -> list[Signature]:
        """Returns the signatures that input is scored against."""
        return [scorer.signature for scorer in self._scorers.values()]

    def get_model_versions(self) -> dict[str, str]:
        return {signature.modality.name: signature.model.version for signature in self.get_signatures()}

    def create_event(self, kind: Kind, **fields: Any) -> Event:
        """Returns an event with the current time, state and trust."""
        t, trust = round(self._now, 6), round(self.filter.trust, 4)
        return Event(SCHEMA_VERSION, 0, kind, t, self.filter.state, trust, **fields)

    def configure(self, settings: TrustSettings) -> None:
        self._settings = settings
        self.filter.tune(SENSITIVITIES[settings.sensitivity], settings.unknown_after_seconds)

    def set_challenge_modalities(self, names: Collection[str]) -> None:
        """While an attempt uses these modalities they are not scored, and no evidence lowers the alarm."""
        self._challenge_modalities, self.filter.holds_doubt = names, bool(names)

    def set_signatures(
        self,
        enrolled: Sequence[Signature],
        unfinished: Iterable[Signature] = (),
        disabled_modalities: Sequence[Modality] = (),
    ) -> list[PipelineOutput]:
        """Replaces the signatures. An unfinished one beside an enrolled one is its migration target.

        `disabled_modalities` are enrolled too. Disabling a sensor neither promotes ambient evidence to
        direct, nor clears the history that detects replayed input.
        """
        pending = {signature.modality.sample_type: signature for signature in unfinished}
        modalities = (
            *(signature.modality for signature in (*enrolled, *pending.values())),
            *disabled_modalities,
        )
        self._quality_checkers = {
            modality.name: self._quality_checkers.get(modality.name) or modality.create_quality_checker()
            for modality in modalities
        }
        self._scorers, self._disabled_modalities = {}, disabled_modalities
        for signature in enrolled:
            self._add_scorer(signature, pending.pop(signature.modality.sample_type, None))
        self._enrollers = {
            sample_type: Enroller(signature, self._quality_checkers[signature.modality.name])
            for sample_type, signature in pending.items()
        }
        if self.filter.state != "paused":
            self._start_detector("the signatures changed")
        return self._take_outputs()

    def push(self, sample: Sample, arrival_time: float | None = None) -> list[PipelineOutput]:
        self._advance_time(sample.t if arrival_time is None else arrival_time)
        if isinstance(sample, Screen):
            return self._take_outputs() + self._apply_screen_change(sample)
        if self.filter.state != "paused":
            if scorer := self._scorers.get(type(sample)):
                self._push_to_scorer(scorer, sample)
            else:
                self._push_unverified(sample)
        return self._take_outputs()

    def advance_time(self, t: float) -> list[PipelineOutput]:
        self._advance_time(t)
        return self._take_outputs()

    def pause(self, reason: str) -> list[PipelineOutput]:
        """Ignores samples from now on, and drops those in the scorers' buffers."""
        if self.filter.state != "paused":
            self._drop_samples()
            self.filter.pause(reason)
            self._publish_state_change()
        return self._take_outputs()

    def resume(self) -> list[PipelineOutput]:
        if self.filter.state == "paused":
            self._start_detector("capture resumed")
        return self._take_outputs()

    def confirm_owner(self, reason: str, *, had_alarm: bool) -> list[PipelineOutput]:
        """Follows a password check by the system, which clears any alarm."""
        # Whoever raised the alarm may be handed the computer again, and must not be learned.
        self._should_adapt_after_unlock = not had_alarm
        self._drop_samples()
        self.filter.confirm(reason)
        self._publish_state_change()
        return self._take_outputs()

    def pass_challenge(self) -> list[PipelineOutput]:
        """Restores trust. The challenge's words are not checked, so it does not end `untrusted`."""
        if self.filter.state in ("suspect", "unknown"):
            self.filter.vouch("the owner passed the challenge")
            self._publish_state_change()
        return self._take_outputs()

    def invalidate_evidence(self, reason: str) -> list[PipelineOutput]:
        self.filter.lose_track(reason)
        self._publish_state_change()
        return self._take_outputs()

    def finish(self) -> list[PipelineOutput]:
        """Scores or learns what is still in the buffers, at the end of the input."""
        while self._idle_deadlines:
            self._interrupt_stream(self._idle_deadlines.popitem()[0])
        for enroller in list(self._enrollers.values()):
            if enroller.flush():
                self._update_enrollment(enroller)
        return self._take_outputs()

    @property
    def _stages(self) -> list[Scorer | Enroller]:
        return [*self._scorers.values(), *self._enrollers.values()]

    @property
    def _has_direct_modality(self) -> bool:
        """Whether a direct modality is enrolled. If none is, the ambient ones count as direct."""
        scored_modalities = (scorer.modality for scorer in self._scorers.values())
        return any(modality.direct for modality in (*scored_modalities, *self._disabled_modalities))

    def _take_outputs(self) -> list[PipelineOutput]:
        outputs, self._outputs = self._outputs, []
        return outputs

    def _add_event(self, kind: Kind, **fields: Any) -> None:
        self._outputs.append(self.create_event(kind, **fields))

    def _advance_time(self, t: float) -> None:
        if t <= self._now:
            return
        while self._idle_deadlines and min(self._idle_deadlines.values()) < t:
            sample_type = min(self._idle_deadlines, key=self._idle_deadlines.__getitem__)
            self._now = self._idle_deadlines.pop(sample_type)
            self._interrupt_stream(sample_type)
        self._now = t
        self.filter.wait_until(t)
        self._publish_state_change()

    def _apply_screen_change(self, screen: Screen) -> list[PipelineOutput]:
        if screen.locked:
            return self.pause("the screen is locked")
        if screen.without_password:
            return self.resume()
        return (
            self.confirm_owner("the screen was unlocked", had_alarm=bool(self._alarm.level)) + self.resume()
        )

    def _push_to_scorer(self, scorer: Scorer, sample: Sample) -> None:
        modality = scorer.modality
        if modality.name == self.enrolling_modality or modality.name in self._challenge_modalities:
            if modality.direct:
                self.filter.notice_touch(active=False)
            return
        self._record_sample(modality, sample)
        for window in scorer.segmenter.push(sample):
            self._score_window(scorer, window)

    def _push_unverified(self, sample: Sample) -> None:
        enroller, device_name = self._enrollers.get(type(sample)), _PRIMARY_DEVICE_NAMES.get(type(sample))
        if enroller and not (self._alarm.level or self.filter.state in ALARM_STATES):
            self._record_sample(enroller.signature.modality, sample)
            self._push_to_enroller(enroller, sample)
        elif device_name:
            self._record_input_activity(sample)
        if device_name and self._has_direct_modality and is_active_input(sample):
            self.filter.notice_unverified(device_name)
            self._publish_state_change()

    def _record_sample(self, modality: Modality, sample: Sample) -> None:
        if modality.direct:
            self._record_input_activity(sample)
        if modality.idle_timeout_seconds:
            self._idle_deadlines[modality.sample_type] = self._now + modality.idle_timeout_seconds

    def _record_input_activity(self, sample: Sample) -> None:
        if self._settings.unvouched_use == "auto":
            # A pointer sample shows that the mouse was not being captured.
            has_both_devices = Key in self._scorers and Mouse in self._scorers and type(sample) is not Pointer
            is_verifiable = has_both_devices and not self.is_capture_degraded
        else:
            is_verifiable = self._settings.unvouched_use == "always" and self._has_direct_modality
        if decision := self.filter.notice_touch(
            active=is_active_input(sample), verifiable=is_verifiable and not self.enrolling_modality
        ):
            scorer = self._scorers.get(type(sample))
            self._outputs.append(
                ModalityDecision(decision, scorer.modality.name if scorer else PRIMARY_MODALITIES[0])
            )
            self._publish_state_change()

    def _interrupt_stream(self, sample_type: type[Sample]) -> None:
        if scorer := self._scorers.get(sample_type):
            for window in scorer.segmenter.interrupt():
                self._score_window(scorer, window)
        elif (enroller := self._enrollers.get(sample_type)) and enroller.interrupt():
            self._update_enrollment(enroller)

    def _score_window(self, scorer: Scorer, window: Window) -> None:
        modality, scored, updated_signature = scorer.modality, scorer.score_window(window), None
        if window.role != "summary":
            is_direct = modality.direct or not self._has_direct_modality
            if modality.implies_absence and not is_direct:
                self.filter.notice_away()
            evidence = Evidence(
                self._now,
                modality.name,
                scored.llr,
                scored.embedding.valid_fraction,
                modality.alarm_weight,
                is_direct,
                scored.flaw,
                modality.direct,
                modality.is_weak,
            )
            if decision := self.filter.weigh(evidence):
                self._outputs.append(ModalityDecision(decision, modality.name))
            updated_signature = self._offer_for_adaptation(scorer, scored)
        if window.role != "piece":
            self._add_event("score", modality=modality.name, llr=round(scored.llr, 3), flaw=scored.flaw)
        self._publish_state_change()
        if updated_signature:
            self._outputs.append(SignatureUpdate(updated_signature))

    def _offer_for_adaptation(self, scorer: Scorer, piece: ScoredWindow) -> Signature | None:
        if self.filter.state != "trusted":
            scorer.adaptation_buffer.clear()
        elif (self._settings.adapt or scorer.is_migrating) and not piece.flaw and not scorer.modality.prompts:
            # An unlock says who is at the computer, not who carries the phone.
            is_confirmed = (
                self._should_adapt_after_unlock and self.filter.just_unlocked and scorer.modality.direct
            )
            return scorer.offer_for_adaptation(piece, self._now, is_confirmed=is_confirmed)
        return None

    def _push_to_enroller(self, enroller: Enroller, sample: Sample) -> None:
        was_stalled, signature = enroller.stall_reason, enroller.signature
        if enroller.push(sample):
            self._update_enrollment(enroller)
        elif enroller.stall_reason and not was_stalled:
            self._add_event(
                "sensor",
                modality=signature.modality.name,
                progress=signature.progress,
                reason=enroller.stall_reason,
            )

    def _update_enrollment(self, enroller: Enroller) -> None:
        signature, modality = enroller.signature, enroller.signature.modality
        if outlier_window_count := enroller.update_progress():
            size = f"{modality.count_units(outlier_window_count)} {modality.unit}"
            reason = f"discarded {size} that seem to be someone else's"
            self._add_event("audit", audit="guest-discarded", modality=modality.name, reason=reason)
        self._outputs.append(SignatureUpdate(signature))
        self._add_event("sensor", modality=modality.name, progress=signature.progress)
        if signature.progress == 1:
            del self._enrollers[modality.sample_type]
            self._add_scorer(signature)
            if self.filter.state == "learning":
                self._start_detector(f"learned the owner's {modality.name} signature")

    def _add_scorer(self, signature: Signature, migration_target: Signature | None = None) -> None:
        modality = signature.modality
        self._scorers[modality.sample_type] = Scorer(
            signature, self._quality_checkers[modality.name], migration_target
        )

    def _drop_samples(self) -> None:
        self._idle_deadlines.clear()
        for scorer in self._scorers.values():
            scorer.drop_samples()

    def _start_detector(self, reason: str) -> None:
        self.filter.start(reason, learning=not (self._scorers or self._disabled_modalities))
        self._published_state = self._published_state or self.filter.state
        self._publish_state_change()

    def _stop_adaptation(self) -> None:
        if self._alarm.level:
            self._should_adapt_after_unlock = False
        for scorer in self._scorers.values():
            scorer.adaptation_buffer.clear()
            if self.filter.state == "untrusted":
                self._outputs += map(SignatureUpdate, scorer.undo_recent_adaptation())

    def _publish_state_change(self) -> None:
        if self._published_state and self.filter.state != self._published_state:
            previous_state, self._published_state = self._published_state, self.filter.state
            if self.filter.state != "trusted":
                self._stop_adaptation()
            self._add_event(
                "state",
                previous=previous_state,
                reason=self.filter.reason,
                shares=self.filter.shares,
                evidence=self.filter.evidence,
            )
