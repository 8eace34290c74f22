"""The demo scenario: a simulated owner enrolls and keeps working, then an intruder takes over."""

from collections.abc import Callable, Iterator, Sequence

from ...models.core.samples import Sample
from .subjects import MouseUser, Speaker, Typist, Walker, Writer

_SCENE_GAP_SECONDS = 5

type _SampleGenerator = Callable[[int, float], Sequence[Sample]]
"""Takes a length in the modality's unit (keystrokes, steps or seconds) and a start time."""


def generate_demo_scenes() -> Iterator[tuple[str, Sequence[Sample]]]:
    """Yields the caption and samples of each scene. Timestamps continue from one scene to the next."""
    owner_typist, intruder_typist = Typist(1, gap_ms=170, hold_ms=85), Typist(2, gap_ms=210, hold_ms=115)
    owner_mouse = MouseUser(1, stroke_ms=300, hold_ms=70)
    intruder_mouse = MouseUser(2, stroke_ms=480, hold_ms=130)
    owner_walker, intruder_walker = Walker(1), Walker(2)
    owner_writer, intruder_writer = Writer(1, loops_per_second=4.8), Writer(2, loops_per_second=3.4)
    owner_speaker, intruder_speaker = Speaker(1, pitch_hz=115), Speaker(2, pitch_hz=200)

    scenes: Sequence[tuple[str, _SampleGenerator, int]] = (
        ("The simulated owner types, and stillme learns the rhythm.", owner_typist.type_keys, 1500),
        ("The owner points and clicks, and stillme learns the movement.", owner_mouse.point_and_click, 640),
        ("The owner walks with their phone, and stillme learns the gait.", owner_walker.walk_steps, 306),
        ("The owner writes on a tablet, and stillme learns the handwriting.", owner_writer.write_cursive, 90),
        ("The owner enrolls their voice by reading prompts.", owner_speaker.speak_sentences, 60),
        (
            "The owner takes the challenge, writing a text while saying it.",
            _create_challenge_generator(owner_writer, owner_speaker),
            16,
        ),
        ("The owner walks around.", owner_walker.walk_steps, 20),
        ("The owner continues typing.", owner_typist.type_keys, 250),
        ("The owner uses the mouse.", owner_mouse.point_and_click, 25),
        ("A simulated intruder arrives, carrying the owner's phone.", intruder_walker.walk_steps, 20),
        ("The intruder takes the mouse.", intruder_mouse.point_and_click, 25),
        ("The intruder takes the keyboard.", intruder_typist.type_keys, 300),
        (
            "The intruder tries the challenge.",
            _create_challenge_generator(intruder_writer, intruder_speaker),
            16,
        ),
    )
    start_time = 0.0
    for caption, generate_samples, length in scenes:
        samples = generate_samples(length, start_time)
        start_time = samples[-1].t + _SCENE_GAP_SECONDS
        yield caption, samples


def _create_challenge_generator(writer: Writer, speaker: Speaker) -> _SampleGenerator:
    """Returns a function that generates simultaneous pen and audio samples, in time order."""
    return lambda seconds, start: sorted(
        [*writer.write_cursive(seconds, start), *speaker.speak_sentences(seconds, start)],
        key=lambda sample: sample.t,
    )
