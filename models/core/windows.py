"""Windows of samples, and segmenter wrappers that separate devices and drop flawed input."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol

import numpy as np

from .arrays import Floats
from .samples import Sample

type Flaw = Literal["unusable", "repeat", "machine"]
FLAW_DESCRIPTIONS: dict[Flaw, str] = {
    "unusable": "is not of a kind that can be verified",
    "repeat": "repeats earlier input exactly",
    "machine": "looks machine-made",
}
MAX_SOURCES = 32


@dataclass(frozen=True, slots=True)
class Window:
    """A segment of one device's samples, in the form that a model takes as input."""

    t: float
    """The time of the last sample, in seconds."""
    data: Floats = field(repr=False)
    """The raw input of a bundle's graph, one row per time step. The layout is stable across versions."""
    window_count: float = 1.0
    """The size, in standard windows."""
    role: Literal["whole", "piece", "summary"] = "whole"
    """A whole window is used as evidence and also produces a score event. In a modality with finer
    segments, pieces are the evidence, and overlapping summaries produce the score events."""
    flaw: Flaw | None = None
    start: float = math.nan
    """The time of the first sample, in seconds. Only the challenge's modalities set it."""
    source: str | None = None
    """The ID of the device that produced the samples."""


type QualityChecker = Callable[[Window], Flaw | None]
"""Returns the flaw of a window, if it has one. It may keep state about earlier windows."""


class Segmenter(Protocol):
    """Collects samples in a bounded buffer, and emits windows when they are complete."""

    def push(self, sample: Any) -> list[Window]: ...

    def interrupt(self) -> list[Window]:
        """Ends the stream, and returns the windows that this completes. The next may use another clock."""

    def remainder(self) -> list[Window]:
        """Returns the samples after the last window as a partial window, if they suffice for enrollment."""


class PerDeviceSegmenter:
    """A segmenter that keeps one inner segmenter per device, so that no window mixes two devices."""

    def __init__(self, create_segmenter: Callable[[], Segmenter]) -> None:
        self._create_segmenter = create_segmenter
        self._segmenters: dict[str | None, Segmenter] = {}

    def push(self, sample: Sample) -> list[Window]:
        if not (segmenter := self._segmenters.get(sample.source)):
            if len(self._segmenters) == MAX_SOURCES:
                del self._segmenters[next(iter(self._segmenters))]
            segmenter = self._segmenters[sample.source] = self._create_segmenter()
        windows = segmenter.push(sample)
        return windows and _assign_source(sample.source, windows)

    def interrupt(self) -> list[Window]:
        return [
            window
            for source, segmenter in self._segmenters.items()
            for window in _assign_source(source, segmenter.interrupt())
        ]

    def remainder(self) -> list[Window]:
        return [
            window
            for source, segmenter in self._segmenters.items()
            for window in _assign_source(source, segmenter.remainder())
        ]


def _assign_source(source: str | None, windows: list[Window]) -> list[Window]:
    return windows if source is None else [replace(window, source=source) for window in windows]


class QualityFilteredSegmenter:
    """A segmenter that drops flawed windows, and merges each device's pieces up to size `window_count`."""

    def __init__(
        self, segmenter: Segmenter, check_quality: QualityChecker, window_count: float = 1.0
    ) -> None:
        self._segmenter, self._check_quality, self._window_count = segmenter, check_quality, window_count
        self._pieces_by_source: dict[str | None, list[Window]] = {}
        self.rejected_window_counts: dict[Flaw, float] = defaultdict(float)
        """The total size of the input dropped for each flaw, in standard windows."""
        self.last_flaw: Flaw | None = None
        """The flaw of the most recently checked window, if it had one."""

    def push(self, sample: Sample) -> list[Window]:
        windows = self._segmenter.push(sample)
        return windows and self._filter_windows(windows)

    def interrupt(self) -> list[Window]:
        return self._filter_windows(self._segmenter.interrupt())

    def remainder(self) -> list[Window]:
        windows = self._filter_windows(self._segmenter.remainder())
        return windows + [self._merge_pieces(source) for source in list(self._pieces_by_source)]

    def _filter_windows(self, windows: list[Window]) -> list[Window]:
        accepted = []
        for window in (window for window in windows if window.role != "summary"):
            self.last_flaw = self._check_quality(window)
            if self.last_flaw:
                self.rejected_window_counts[self.last_flaw] += window.window_count
            elif window.role == "whole":
                accepted.append(window)
            else:
                (pieces := self._pieces_by_source.setdefault(window.source, [])).append(window)
                if sum(piece.window_count for piece in pieces) > self._window_count - 1e-6:
                    accepted.append(self._merge_pieces(window.source))
        return accepted

    def _merge_pieces(self, source: str | None) -> Window:
        pieces = self._pieces_by_source.pop(source)
        data = np.concatenate([piece.data for piece in pieces])
        window_count = sum(piece.window_count for piece in pieces)
        return Window(pieces[-1].t, data, round(window_count, 6), source=source)
