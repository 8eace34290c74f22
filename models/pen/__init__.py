"""The pen modality: handwriting on a tablet."""

from ..core.modality import Modality
from ..core.samples import Pen
from .segmenter import END_PAUSE_SECONDS, STANDARD_WINDOW_SECONDS, WritingSegmenter

MODALITY = Modality(
    name="pen",
    sample_type=Pen,
    direct=True,
    unit="seconds of writing",
    units_per_window=STANDARD_WINDOW_SECONDS,
    windows_to_learn=16,
    fewest_windows_to_enrol=1,
    consent=(
        "stillme will see everything that you write or draw on a pen tablet, in every program, to measure "
        "how your hand moves. The last few seconds are held in memory and are never logged, stored, sent or "
        "read as text. What is stored, encrypted and on this computer only, is a biometric signature of the "
        "motion."
    ),
    disjoint=WritingSegmenter,
    rolling=WritingSegmenter,
    idle_timeout_seconds=END_PAUSE_SECONDS,
    alarm_weight=0.45,
)
