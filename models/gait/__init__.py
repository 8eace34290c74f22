"""The gait modality: walking, measured by a phone's accelerometer and gyroscope."""

from functools import partial

from ..core.modality import Modality
from ..core.samples import Imu
from ..core.windows import FLAW_DESCRIPTIONS
from .segmenter import WINDOW_STEPS, GaitSegmenter

MODALITY = Modality(
    name="gait",
    sample_type=Imu,
    direct=False,
    unit="steps",
    units_per_window=WINDOW_STEPS,
    windows_to_learn=50,
    fewest_windows_to_enrol=5,
    consent=(
        "stillme will receive the acceleration and rotation of your paired phone, to measure how you walk. "
        "The last few seconds are held in memory and are never logged, stored or sent on; other sensors, "
        "such as location, are dropped. What is stored, encrypted and on this computer only, is a biometric "
        "signature of your walk."
    ),
    disjoint=GaitSegmenter,
    rolling=partial(GaitSegmenter, emits_rejected=True),
    flaw_descriptions=FLAW_DESCRIPTIONS
    | {
        "unusable": "is not walking with the phone in a pocket or on a belt (for example running, cycling, "
        "driving or a handheld phone)"
    },
    alarm_weight=0.25,
    implies_absence=True,
)
