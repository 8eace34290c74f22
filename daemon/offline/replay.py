"""Runs a recording, or the demo's simulated subjects, through the pipeline."""

import os
import time
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from itertools import count
from typing import Literal

from msgspec.structs import replace

from ...collectors.simulated.demo_script import generate_demo_scenes
from ...config.settings import Settings, TrustSettings
from ...models.core import registry
from ...models.core.errors import StillmeError
from ...models.core.samples import Audio, Pen, Sample
from ...models.scoring.bundle import read_bundle
from ...models.scoring.model import Model
from ...models.spoken_handwriting.challenge import read_fusion
from ..engine.challenge import AUDIT_BY_RESULT, ChallengeAttempt
from ..engine.pipeline import Pipeline, PipelineOutput
from ..engine.signature import Signature
from ..events.enrichment import EventEnricher
from ..events.event import ALARM_STATES, Event
from ..store.installation import Installation


def load_enrolled_signatures(installation: Installation) -> list[Signature]:
    if signatures := installation.signature_store.load_enrolled():
        return signatures
    raise StillmeError("there is no signature to score against; make one with `stillme enroll --from REC`")


def pace_samples(samples: Iterable[Sample], speed: float) -> Iterator[Sample]:
    """Delays each sample until its time, on a clock that runs `speed` times as fast."""
    origin = None
    for sample in samples:
        origin = origin or (time.monotonic(), sample.t)
        if (delay := origin[0] + (sample.t - origin[1]) / speed - time.monotonic()) > 0:
            time.sleep(delay)
        yield sample


class Replay:
    """Runs one recording through a new pipeline, from the `unknown` state. Iterate it once."""

    def __init__(
        self,
        name: str,
        samples: Iterable[Sample],
        signatures: Sequence[Signature],
        settings: Settings,
        sequence: Iterator[int] | None = None,
    ) -> None:
        """`sequence` numbers the events."""
        self.name, self._samples, self._sequence = name, samples, sequence or count(1)
        # A file's name need not be valid UTF-8, but an event must.
        self._label = os.fsencode(name).decode(errors="backslashreplace")
        self._enricher, self._pipeline = EventEnricher(settings), Pipeline(settings.trust)
        # Copies, so that adaptation lasts only for this recording.
        self._pipeline.set_signatures(list(map(copy, signatures)))
        self._start_time: float | None = None
        self.score_count = 0
        self._seconds_to_state: dict[str, float] = {}

    def __iter__(self) -> Iterator[Event]:
        for sample in self._samples:
            self._start_time = sample.t if self._start_time is None else self._start_time
            if outputs := self._pipeline.push(sample):
                yield from self._enrich_events(outputs)
        yield from self._enrich_events(self._pipeline.finish())

    def find_unmet_expectation(
        self, expected: Literal["trusted", "untrusted"], within: float | None = None
    ) -> str | None:
        """Returns why the recording does not reach `expected` within `within` seconds, or None."""
        seconds = self._seconds_to_state
        if expected == "trusted" and (alarms := [state for state in seconds if state in ALARM_STATES]):
            return (
                f"{self.name}: expected to stay trusted, but was {alarms[0]} after {seconds[alarms[0]]:.1f} s"
            )
        # An alarm can come before the first window is full.
        if not self.score_count and not (expected == "untrusted" and expected in seconds):
            return f"{self.name}: expected {expected}, but nothing in it could be scored"
        if expected not in seconds:
            return f"{self.name}: never became {expected}"
        if within is not None and seconds[expected] > within:
            return f"{self.name}: became {expected} after {seconds[expected]:.1f} s, not within {within:g} s"
        return None

    def _enrich_events(self, outputs: Iterable[PipelineOutput]) -> Iterator[Event]:
        for event in _number_events(outputs, self._sequence):
            self.score_count += event.kind == "score"
            self._seconds_to_state.setdefault(event.state, event.t - (self._start_time or 0))
            model_versions = self._pipeline.get_model_versions()
            yield self._enricher.enrich_event(replace(event, recording=self._label), model_versions)


def generate_demo_events() -> Iterator[str | Event]:
    """Yields each demo scene's caption, and then its events."""
    signatures = [
        Signature(registry.get_modality(name), Model(read_bundle(name))) for name in registry.MODALITIES
    ]
    pipeline, sequence = Pipeline(TrustSettings()), count(1)
    pipeline.set_signatures([], signatures)
    for caption, samples in generate_demo_scenes():
        yield caption
        outputs = [output for sample in samples for output in pipeline.push(sample)]
        outputs += pipeline.advance_time(samples[-1].t + 4)
        if {Pen, Audio} <= set(map(type, samples)):
            attempt = ChallengeAttempt(signatures, read_fusion().rules["calibrated"])
            for sample in samples:
                attempt.push(sample)
            verdict = attempt.compute_verdict()
            audit, reason = AUDIT_BY_RESULT[verdict.result], f"challenge {verdict.result}: {verdict.reason}"
            outputs.append(
                pipeline.create_event("audit", audit=audit, modality=registry.CHALLENGE, reason=reason)
            )
        yield from (replace(event, simulated=True) for event in _number_events(outputs, sequence))


def _number_events(outputs: Iterable[PipelineOutput], sequence: Iterator[int]) -> Iterator[Event]:
    return (replace(output, seq=next(sequence)) for output in outputs if isinstance(output, Event))
