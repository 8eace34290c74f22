"""One attempt at the spoken-handwriting challenge, against the stored signatures."""

from collections.abc import Sequence

from ...models.core.errors import StillmeError
from ...models.core.samples import Audio, Pen, Sample
from ...models.core.windows import PerDeviceSegmenter, Window
from ...models.spoken_handwriting.challenge import FusionRule, Verdict, evaluate_attempt
from ..events.event import Audit
from .signature import ReferenceComparator, Signature

CHALLENGE_MODALITIES = ("pen", "voice")
MAX_ATTEMPT_SECONDS = 120.0
PEN_IDLE_TIMEOUT_SECONDS = 4.0
AUDIT_BY_RESULT: dict[str, Audit] = {
    "pass": "challenge-passed",
    "fail": "challenge-failed",
    "inconclusive": "challenge-inconclusive",
}


class ChallengeAttempt:
    def __init__(self, signatures: Sequence[Signature], rule: FusionRule) -> None:
        self._signatures = {signature.modality.name: signature for signature in signatures}
        for name in CHALLENGE_MODALITIES:
            if name not in self._signatures:
                raise StillmeError(f"the challenge needs your {name} signature; run `stillme enroll {name}`")
        self._rule = rule
        self._segmenters = {
            name: PerDeviceSegmenter(self._signatures[name].modality.disjoint)
            for name in CHALLENGE_MODALITIES
        }
        self._windows: dict[str, list[Window]] = {name: [] for name in CHALLENGE_MODALITIES}
        self._start_time: float | None = None
        self._last_pen_down_time: float | None = None

    def push(self, sample: Sample) -> bool:
        """Returns whether writing has ended. Samples after MAX_ATTEMPT_SECONDS are ignored."""
        self._start_time = sample.t if self._start_time is None else self._start_time
        if isinstance(sample, Pen | Audio) and sample.t - self._start_time <= MAX_ATTEMPT_SECONDS:
            name = "pen" if isinstance(sample, Pen) else "voice"
            self._windows[name] += self._segmenters[name].push(sample)
            if isinstance(sample, Pen) and sample.down:
                self._last_pen_down_time = sample.t
        last_time = self._last_pen_down_time
        return last_time is not None and sample.t - last_time > PEN_IDLE_TIMEOUT_SECONDS

    def compute_verdict(self) -> Verdict:
        writing, speech = (
            self._windows[name] + self._segmenters[name].interrupt() for name in CHALLENGE_MODALITIES
        )
        return evaluate_attempt(writing, speech, self._compute_llr, self._rule)

    def _compute_llr(self, name: str, windows: Sequence[Window]) -> float:
        signature = self._signatures[name]
        embeddings = list(map(signature.model.embed, windows))
        return ReferenceComparator(signature, includes_recent=False).compute_llr(embeddings)
