"""Creates a modality's live collector, and imports its libraries on demand."""

from importlib import import_module
from typing import cast

from ..config.paths import Home
from ..config.settings import Settings
from .collector import Collector

# "PACKAGE" or "PACKAGE:FACTORY": FACTORY is in collectors/PACKAGE/collector.py and defaults to `create`.
_PACKAGES = {
    "keystroke": "input:create_keyboard_collector",
    "mouse": "input:create_mouse_collector",
    "gait": "phone",
    "voice": "microphone",
    "pen": "input:create_tablet_collector",
}


def create_collector(modality: str, settings: Settings, home: Home) -> Collector:
    package, _, factory_name = _PACKAGES[modality].partition(":")
    module = import_module(f".{package}.collector", __package__)
    return cast(Collector, getattr(module, factory_name or "create")(settings, home))
