"""The voice modality: speech from a microphone."""

from ..core.modality import Modality
from ..core.samples import Audio
from .segmenter import STANDARD_WINDOW_SECONDS, UtteranceSegmenter

_PROMPTS = (
    "The ferry left the harbor at half past six, just as the fog began to lift.",
    "My neighbor grows yellow peppers and sweet onions behind her garage.",
    "Please check whether the usual meeting room is free on Thursday afternoon.",
    "A huge wave washed the children's boots and buckets out toward the rocks.",
    "We measured the kitchen twice, and still ordered the wrong size of shelf.",
    "The orchestra played quietly while rain drummed on the old tin roof.",
    "Nobody could explain why the printer only jams when someone is in a hurry.",
    "Fresh bread, orange juice and a boiled egg make a very good breakfast.",
    "She cycled through five villages before she found a shop that was open.",
    "Those mountains look much closer on a clear, frosty morning in January.",
)

MODALITY = Modality(
    name="voice",
    sample_type=Audio,
    direct=False,
    unit="seconds of speech",
    units_per_window=STANDARD_WINDOW_SECONDS,
    windows_to_learn=10,
    fewest_windows_to_enrol=2,
    consent=(
        "stillme will listen to the microphone all the time, and compare any speech that it hears with your "
        "voice, which it learns only when you read its prompts. The last few seconds are held in memory and "
        "are never logged, stored, sent or transcribed. What is stored, encrypted and on this computer only, "
        "is a voiceprint. Other people near the microphone are heard too, but never learned."
    ),
    disjoint=UtteranceSegmenter,
    rolling=UtteranceSegmenter,
    idle_timeout_seconds=2.0,
    alarm_weight=0.7,
    prompts=_PROMPTS,
)
