"""The managed policy: a root-owned file that overrides some settings for every user of the computer."""

import os
import sys
from hashlib import sha256
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import asdict, replace

from ..models.core.registry import MODALITIES
from .loading import SettingsError, parse_settings, read_settings_file
from .outputs import AnyOutput
from .settings import Settings

POLICY_PATH = Path(
    {"darwin": "/Library/Application Support", "win32": r"C:\ProgramData"}.get(sys.platform, "/etc"),
    "stillme",
    "policy.yaml",
)
ADMINISTRATOR_UID = 0


class ManagedTrust(Struct, frozen=True):
    sensitivity: Literal["relaxed", "balanced", "strict"] | None = None


class Policy(Struct, frozen=True):
    """The administrator's overrides. A field that is None leaves the user's setting in effect."""

    outputs: tuple[AnyOutput, ...] | None = None
    trust: ManagedTrust = ManagedTrust()
    armed: bool | None = None
    sensors: tuple[str, ...] | None = None
    """The sensors that may be enabled. Each still needs the user's consent."""

    def __post_init__(self) -> None:
        Settings(outputs=self.outputs or ())
        if unknown_sensors := {sensor.lower() for sensor in self.sensors or ()} - set(MODALITIES):
            raise ValueError(
                f"there is no sensor named {min(unknown_sensors)}; expected one of: {', '.join(MODALITIES)}"
            )

    def allows_sensor(self, sensor: str) -> bool:
        return self.sensors is None or sensor in map(str.lower, self.sensors)

    def apply_overrides(self, settings: Settings) -> Settings:
        trust = replace(settings.trust, sensitivity=self.trust.sensitivity or settings.trust.sensitivity)
        outputs = (
            settings.outputs if self.outputs is None else tuple(map(_resolve_relative_paths, self.outputs))
        )
        return replace(settings, trust=trust, outputs=outputs)

    def revert_overridden_edits(self, edited: Settings, before: Settings) -> Settings:
        """Returns `edited`, with each setting that this policy overrides reset to its value in `before`."""
        sensitivity = (before if self.trust.sensitivity else edited).trust.sensitivity
        outputs = (edited if self.outputs is None else before).outputs
        return replace(edited, trust=replace(edited.trust, sensitivity=sensitivity), outputs=outputs)

    def get_overridden_names(self) -> set[str]:
        """Returns the names of the user's settings that this policy overrides."""
        overrides = {"outputs": self.outputs, "trust.sensitivity": self.trust.sensitivity}
        return {name for name, value in overrides.items() if value is not None}


class ManagedPolicy(Struct, frozen=True):
    """A policy with its source text. `error` is set if the current policy file is unreadable or invalid."""

    policy: Policy = Policy()
    text: bytes | None = None
    error: str | None = None

    @classmethod
    def from_text(cls, text: bytes, origin: Path) -> ManagedPolicy:
        return cls(parse_settings(Policy, text, origin), text)

    @property
    def digest(self) -> str | None:
        """The first 12 hexadecimal digits of the SHA-256 of the file, as `sha256sum` prints them."""
        return None if self.text is None else sha256(self.text).hexdigest()[:12]


def read_managed_policy() -> ManagedPolicy:
    """Reads POLICY_PATH, or returns an empty policy if it does not exist.

    Raises SettingsError or OSError if the file is unreadable, invalid or writable by other users.
    """
    try:
        stat_results = {path: path.stat() for path in (POLICY_PATH, POLICY_PATH.parent)}
    except FileNotFoundError:
        return ManagedPolicy()
    for path, stat_result in stat_results.items() if os.name == "posix" else ():
        if stat_result.st_uid != ADMINISTRATOR_UID or stat_result.st_mode & 0o022:
            raise SettingsError(f"{path}: it must belong to root and must not be writable by group or others")
    return ManagedPolicy.from_text(read_settings_file(POLICY_PATH), POLICY_PATH)


def _resolve_relative_paths[Section: Struct](section: Section) -> Section:
    """Resolves file paths against the policy's directory; otherwise the user's directory would be used."""

    def resolve_value(name: str, value: object) -> object:
        if isinstance(value, Struct):
            return _resolve_relative_paths(value)
        if isinstance(value, dict):
            return {key: resolve_value("", item) for key, item in value.items()}
        is_path = isinstance(value, str) and name.endswith(("file", "path")) and not value.startswith("~")
        return str(POLICY_PATH.parent / str(value)) if is_path else value

    return replace(section, **{name: resolve_value(name, value) for name, value in asdict(section).items()})
