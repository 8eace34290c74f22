"""The mouse modality: pointer movement and clicks, from a mouse or a touchpad."""

from ..core.modality import Modality
from ..core.samples import Mouse
from ..core.windows import FLAW_DESCRIPTIONS
from .quality import MouseQualityChecker
from .segmenter import IDLE_TIMEOUT_SECONDS, WINDOW_SECONDS, MouseSegmenter, RollingMouseSegmenter

MODALITY = Modality(
    name="mouse",
    sample_type=Mouse,
    direct=True,
    unit="seconds of mouse use",
    units_per_window=round(WINDOW_SECONDS),
    windows_to_learn=60,
    fewest_windows_to_enrol=6,
    consent=(
        "stillme will see how you move your mouse or touchpad, click and scroll, in every program, but not "
        "where the pointer is or what it points at. The latest ten seconds of movement, and the speed alone "
        "of ten minutes, are held in memory and are never logged, stored or sent. What is stored, "
        "encrypted and on this computer only, is a biometric signature of the movement."
    ),
    disjoint=MouseSegmenter,
    rolling=RollingMouseSegmenter,
    create_quality_checker=MouseQualityChecker,
    flaw_descriptions=FLAW_DESCRIPTIONS
    | {
        "unusable": "is not pointing and clicking (for example a game, or too little movement)",
        "machine": "looks machine-made (for example by a mouse jiggler)",
    },
    idle_timeout_seconds=IDLE_TIMEOUT_SECONDS,
    is_weak=True,
)
