"""Simulated subjects for every modality. No model was trained or tuned on them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from stillme.collectors.simulated.subjects import MouseUser, Speaker, Typist, Walker, Writer
from stillme.models.core.samples import Sample

FIRST_SEED = 900


class SampleGenerator(NamedTuple):
    """One subject's input for one modality. The sizes, and the argument of `generate`, are in `unit`."""

    generate: Callable[[int], Sequence[Sample]]
    unit: str
    enrollment_size: int
    probe_size: int


def create_generators(subject_index: int) -> dict[str, SampleGenerator]:
    """Returns a subject's generators by modality. Subject 0 types about 100 words per minute."""
    seed = FIRST_SEED + subject_index
    return {
        "keystroke": SampleGenerator(
            Typist(seed, gap_ms=105 + 15 * subject_index, hold_ms=80).type_keys, "keystrokes", 1500, 10_000
        ),
        "mouse": SampleGenerator(MouseUser(seed).point_and_click, "s", 600, 600),
        "gait": SampleGenerator(Walker(seed).walk_steps, "steps", 310, 1000),
        "voice": SampleGenerator(Speaker(seed).speak_sentences, "s", 60, 120),
        "pen": SampleGenerator(Writer(seed).write_cursive, "s", 85, 120),
    }
