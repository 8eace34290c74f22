"""Embeddings: a model's output for windows. Signatures and probes consist of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ..core.arrays import Floats
from .gmm import Alignment


@dataclass(frozen=True, slots=True)
class Embedding:
    """A model's output for one window: the encoder's vector, the GMM alignment of its frames, or both."""

    vector: Floats = field(repr=False)
    """[dimension]; empty if the model has no encoder."""
    window_count: float
    """The size of the window, in standard windows."""
    valid_fraction: float = 1.0
    """The fraction of the window's time steps that the model could use."""
    alignment: Alignment | None = None
    """The window's frames, aligned to the UBM. Frames resemble the raw samples, so they are never stored."""
    statistics: Floats | None = field(default=None, repr=False)
    """The sufficient statistics [2, component, feature] that a signature stores instead of `alignment`."""
    source: str | None = None
    """The ID of the device that produced the window."""

    @property
    def weight(self) -> float:
        """The size of the valid part of the window, in standard windows. It is always positive."""
        return self.window_count * max(self.valid_fraction, 0.02)


def sum_window_counts(embeddings: Sequence[Embedding]) -> float:
    return round(sum(embedding.window_count for embedding in embeddings), 6)
