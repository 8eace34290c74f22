"""The names of the modalities and architectures, and lazy import of a modality by name."""

from importlib import import_module
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    from .modality import Modality

MODALITIES = ("keystroke", "mouse", "gait", "voice", "pen")
PRIMARY_MODALITIES = ("keystroke", "mouse")
"""The modalities whose devices are needed for any normal use of a computer."""
CHALLENGE = "spoken_handwriting"
FUSION_RULES = ("calibrated", "sum", "weighted", "z-norm")
TAKEOVER, FUSION = "takeover", "fusion"
VAD_MODEL_NAME = "voice-detector"
ARCHITECTURES = ("default", "paper")


def get_modality(name: str) -> Modality:
    return cast("Modality", import_module(f"..{name}", __package__).MODALITY)
