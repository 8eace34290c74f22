"""The challenge's prompts, fusion rules and verdict."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Literal

import msgspec

from ..core import registry
from ..core.arrays import Floats
from ..core.errors import StillmeError
from ..core.registry import CHALLENGE, FUSION_RULES
from ..core.windows import Window

FORMAT_VERSION = 1

MIN_SECONDS = {"pen": 15, "voice": 2}
MIN_OVERLAP_FRACTION = 0.5
"""The minimum time of simultaneous writing and speech, as a fraction of the shorter one's duration."""
MIN_FUSED_LLR = 2.0
# A recorded voice is easy to replay, so the pen threshold alone must reject impostors.
MIN_PEN_LLR = 2.0
MIN_VOICE_LLR = -2.0

# A prompt has one random word from each slot. An underscore stands for a space within a choice.
_PROMPT_SLOTS = (
    "seven twelve twenty many several eleven thirty eighty",
    "yellow quiet heavy golden little clever frozen purple gentle hungry clumsy sleepy",
    "horses rivers candles pilots tigers farmers lemons wagons monkeys doctors pencils rabbits",
    "always seldom sometimes proudly happily secretly usually eagerly",
    "follow carry visit paint admire measure borrow question gather polish",
    "another every the_only our_largest the_oldest your_second",
    "wooden narrow painted distant crooked northern broken famous",
    "window garden bridge market village engine blanket harbour mountain ladder basket castle",
    "today slowly again at_night in_winter with_care on_Friday by_morning",
)


class FusionRule(msgspec.Struct, frozen=True):
    """A weighted sum of a pen LLR and a voice LLR, plus an offset.

    Every rule is calibrated on validation subjects, so that its output is an LLR.
    """

    pen: float
    voice: float
    offset: float

    def fuse_llrs[Score: (float, Floats)](self, pen_llr: Score, voice_llr: Score) -> Score:
        return self.pen * pen_llr + self.voice * voice_llr + self.offset


class FusionModel(msgspec.Struct, frozen=True):
    """The contents of a fusion file: the rules by name, and the command and data that fitted them."""

    stillme_fusion: int
    command: str
    fitted_on: str
    rules: dict[str, FusionRule]

    def encode(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self)) + b"\n"


@dataclass(frozen=True)
class Verdict:
    """The result of one attempt at a challenge, with its reason and, if it was scored, its LLRs."""

    result: Literal["pass", "fail", "inconclusive"]
    reason: str
    llr: float | None = None
    pen_llr: float | None = None
    voice_llr: float | None = None


def generate_prompt() -> str:
    return " ".join(secrets.choice(slot.split()) for slot in _PROMPT_SLOTS).replace("_", " ").capitalize()


def read_fusion(path: Path | None = None, architecture: str = "default") -> FusionModel:
    """Reads the fusion file at `path`, or the shipped file for `architecture` if `path` is None."""
    fusion_path = path or files("stillme.models.weights") / f"{CHALLENGE}-{architecture}.json"
    try:
        fusion = msgspec.json.decode(fusion_path.read_bytes(), type=FusionModel)
    except (ValueError, RecursionError) as error:
        raise StillmeError(f"{fusion_path}: not a file from `stillme train {CHALLENGE}`: {error}") from None
    if fusion.stillme_fusion != FORMAT_VERSION or fusion.rules.keys() != set(FUSION_RULES):
        raise StillmeError(
            f"{fusion_path}: this fusion format is unknown, expected version {FORMAT_VERSION} with the rules "
            f"{', '.join(FUSION_RULES)}; upgrade stillme"
        )
    return fusion


def passes_thresholds(pen_llr: float, voice_llr: float, rule: FusionRule) -> bool:
    passes_each_modality = pen_llr >= MIN_PEN_LLR and voice_llr >= MIN_VOICE_LLR
    return passes_each_modality and rule.fuse_llrs(pen_llr, voice_llr) >= MIN_FUSED_LLR


def evaluate_attempt(
    pen_windows: Sequence[Window],
    voice_windows: Sequence[Window],
    compute_llr: Callable[[str, Sequence[Window]], float],
    rule: FusionRule,
) -> Verdict:
    """Returns the verdict on one attempt. `compute_llr` takes a modality's name and its windows.

    An attempt that is too short, or whose writing and speech overlap too little, is not scored.
    """
    for name, windows in (("pen", pen_windows), ("voice", voice_windows)):
        modality = registry.get_modality(name)
        seconds = modality.units_per_window * sum(window.window_count for window in windows)
        if seconds < MIN_SECONDS[name]:
            return Verdict(
                "inconclusive",
                f"got {int(10 * seconds) / 10} {modality.unit}, need at least {MIN_SECONDS[name]}",
            )
    overlap_seconds = sum(
        max(0, min(pen.t, voice.t) - max(pen.start, voice.start))
        for pen in pen_windows
        for voice in voice_windows
    )
    shorter_seconds = min(
        sum(window.t - window.start for window in windows) for windows in (pen_windows, voice_windows)
    )
    if overlap_seconds < MIN_OVERLAP_FRACTION * shorter_seconds:
        return Verdict("inconclusive", "the words were not spoken while they were written")
    pen_llr, voice_llr = compute_llr("pen", pen_windows), compute_llr("voice", voice_windows)
    llrs = (round(llr, 3) for llr in (rule.fuse_llrs(pen_llr, voice_llr), pen_llr, voice_llr))
    if passes_thresholds(pen_llr, voice_llr, rule):
        return Verdict("pass", "handwriting and voice match the owner", *llrs)
    return Verdict("fail", "handwriting and voice do not match the owner well enough", *llrs)
