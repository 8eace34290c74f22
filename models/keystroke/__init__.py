"""The keystroke modality: typing rhythm."""

from ..core.modality import Modality
from ..core.samples import Key
from ..core.windows import FLAW_DESCRIPTIONS
from .quality import KeystrokeQualityChecker
from .segmenter import MAX_GAP_SECONDS, WINDOW_EVENTS, KeystrokeSegmenter, RollingKeystrokeSegmenter

MODALITY = Modality(
    name="keystroke",
    sample_type=Key,
    direct=True,
    unit="keystrokes",
    units_per_window=WINDOW_EVENTS // 2,
    windows_to_learn=12,
    fewest_windows_to_enrol=4,
    consent=(
        "stillme will see every key that you press, in every program, to measure your typing rhythm, and "
        "will notice when the mouse moves, but not where. The latest 250 key events, and the timing alone of "
        "10,000 keystrokes, are held in memory and are never logged, stored or sent. What is stored, "
        "encrypted and on this computer only, is a biometric signature of the rhythm."
    ),
    disjoint=KeystrokeSegmenter,
    rolling=RollingKeystrokeSegmenter,
    create_quality_checker=KeystrokeQualityChecker,
    flaw_descriptions=FLAW_DESCRIPTIONS
    | {
        "unusable": "is not prose (for example arrow keys, numbers, a game or key mashing)",
        "machine": "looks machine-made, or comes through software that releases each key at once",
    },
    idle_timeout_seconds=MAX_GAP_SECONDS,
)
