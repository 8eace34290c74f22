"""Scores one modality's stream against the owner's signature, and passes trusted pieces to adaptation."""

from typing import NamedTuple

from ...models.core.windows import Flaw, PerDeviceSegmenter, QualityChecker, Window
from ...models.scoring.embedding import Embedding
from .adaptation import AdaptationBuffer, AdaptationCandidate, SignatureAdapter
from .enrollment import STALLED_AFTER_WINDOWS
from .signature import ReferenceComparator, Signature


class ScoredWindow(NamedTuple):
    window: Window
    embedding: Embedding
    llr: float
    flaw: Flaw | None
    """A summary window has the flaw of its latest piece."""


class Scorer:
    def __init__(
        self, signature: Signature, check_quality: QualityChecker, migration_target: Signature | None = None
    ) -> None:
        """`migration_target` is an unfinished signature for a newer model."""
        self.modality, self._check_quality = signature.modality, check_quality
        self._adapter = SignatureAdapter(signature, migration_target)
        self._comparator = ReferenceComparator(signature)
        self.adaptation_buffer = AdaptationBuffer()
        self.segmenter = PerDeviceSegmenter(self.modality.rolling)
        self._last_flaw: Flaw | None = None
        self._consecutive_flawed_windows = 0.0

    @property
    def signature(self) -> Signature:
        return self._adapter.signature

    @property
    def is_migrating(self) -> bool:
        return self._adapter.migration_target is not None

    @property
    def stall_reason(self) -> str | None:
        """Why recent input gives no evidence, or None if it does."""
        if self._last_flaw and self._consecutive_flawed_windows > STALLED_AFTER_WINDOWS:
            return f"recent input {self.modality.flaw_descriptions[self._last_flaw]}"
        return None

    def drop_samples(self) -> None:
        """Empties the ring buffers and the adaptation buffer."""
        self.segmenter = PerDeviceSegmenter(self.modality.rolling)
        self.adaptation_buffer.clear()

    def score_window(self, window: Window) -> ScoredWindow:
        if window.role != "summary":
            self._last_flaw = self._check_quality(window)
            flawed_windows = self._consecutive_flawed_windows + window.window_count
            self._consecutive_flawed_windows = flawed_windows if self._last_flaw else 0
        embedding = self.signature.model.embed(window)
        return ScoredWindow(window, embedding, self._comparator.compute_llr([embedding]), self._last_flaw)

    def offer_for_adaptation(self, piece: ScoredWindow, t: float, *, is_confirmed: bool) -> Signature | None:
        """Buffers a trusted piece. Returns the signature that changed, if one did."""
        previous_signature, target = self.signature, self._adapter.migration_target
        migration_embedding = (
            target.model.merge_embeddings([target.model.embed(piece.window)]) if target else None
        )
        candidate = AdaptationCandidate(piece.embedding, migration_embedding, piece.llr, is_confirmed)
        released = self.adaptation_buffer.push(candidate, t)
        if changed_signature := self._adapter.adapt_signature(released) if released else None:
            self._comparator = ReferenceComparator(self.signature)
        if self.signature is not previous_signature:
            # The buffered pieces were embedded by the old model.
            self.adaptation_buffer.clear()
        return changed_signature

    def undo_recent_adaptation(self) -> list[Signature]:
        if changed_signatures := self._adapter.undo_recent_windows():
            self._comparator = ReferenceComparator(self.signature)
        return changed_signatures
