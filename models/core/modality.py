"""The interface between a modality and the shared pipeline: its sample type, segmenters and limits."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from operator import attrgetter

from .samples import Sample
from .windows import (
    FLAW_DESCRIPTIONS,
    Flaw,
    PerDeviceSegmenter,
    QualityChecker,
    QualityFilteredSegmenter,
    Segmenter,
    Window,
)


@dataclass(frozen=True)
class Modality:
    """One kind of behavior by which users are recognized, such as typing."""

    name: str
    sample_type: type[Sample]
    direct: bool
    """Whether the samples necessarily come from the user who is operating the computer."""
    unit: str
    units_per_window: int
    windows_to_learn: int
    fewest_windows_to_enrol: int
    consent: str
    disjoint: Callable[[], Segmenter]
    """Creates a segmenter of whole, non-overlapping windows, for comparison and evaluation."""
    rolling: Callable[[], Segmenter]
    """Creates the segmenter whose windows the daemon scores and enrolls from."""
    create_quality_checker: Callable[[], QualityChecker] = lambda: attrgetter("flaw")
    flaw_descriptions: Mapping[Flaw, str] = field(default_factory=lambda: FLAW_DESCRIPTIONS)
    """The user-facing description of input that has each flaw."""
    idle_timeout_seconds: float | None = None
    """The time without samples that ends a window, for a sensor that emits nothing while idle."""
    alarm_weight: float = 1.0
    """The weight of one piece of evidence toward an alarm, relative to 25 keystrokes."""
    is_weak: bool = False
    """Whether scores depend strongly on the task, so that LLRs near zero must be down-weighted."""
    implies_absence: bool = False
    """Whether its samples suggest that the owner is not at the computer."""
    prompts: tuple[str, ...] = ()
    """Texts to read aloud. A modality that has prompts is never enrolled passively."""

    def count_units(self, window_count: float) -> int:
        """Converts a size in standard windows to `unit`, such as keystrokes or seconds."""
        return round(window_count * self.units_per_window)

    def create_filtered_segmenter(self, window_count: float = 1.0) -> QualityFilteredSegmenter:
        """Creates a segmenter that drops flawed input and merges pieces up to size `window_count`."""
        return QualityFilteredSegmenter(self.rolling(), self.create_quality_checker(), window_count)

    def segment_streams(
        self, streams: Iterable[Iterable[Sample]], create_segmenter: Callable[[], Segmenter] | None = None
    ) -> Iterator[Window]:
        """Yields the complete windows in one subject's `streams`, in order. The default is `disjoint`."""
        segmenter = PerDeviceSegmenter(create_segmenter or self.disjoint)
        for stream in streams:
            for sample in stream:
                if type(sample) is self.sample_type:
                    yield from segmenter.push(sample)
            yield from segmenter.interrupt()
