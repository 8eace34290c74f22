"""The settings and their defaults; default.yaml documents each one."""

from hashlib import sha256
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from .outputs import AnyOutput, check_tls
from .values import HostName, Port, State


class TrustSettings(Struct, frozen=True):
    sensitivity: Literal["relaxed", "balanced", "strict"] = "balanced"
    unknown_after_seconds: Annotated[float, Meta(ge=1, le=86_400)] = 120.0
    adapt: bool = True
    unvouched_use: Literal["auto", "always", "never"] = "auto"


class ModelSettings(Struct, frozen=True):
    keystroke: str | None = None
    mouse: str | None = None
    gait: str | None = None
    voice: str | None = None
    pen: str | None = None
    spoken_handwriting: str | None = None


class MicrophoneSettings(Struct, frozen=True):
    device: str | None = None


class PhoneSettings(Struct, frozen=True):
    broker: HostName | None = None
    port: Port | None = None
    topic: Annotated[
        str, Meta(pattern=r"^(([^/+#]*|\+)/)*([^/+#]+|\+|#)$", description="an MQTT topic filter")
    ] = "stillme/phones/#"
    tls: bool = True
    ca_file: str | None = None
    username: str | None = None
    password_file: str | None = None
    certificate_file: str | None = None
    key_file: str | None = None

    def __post_init__(self) -> None:
        check_tls(self, self.tls, "tls: true")


class KeyboardSettings(Struct, frozen=True):
    source: Literal["auto", "pynput", "evdev"] = "auto"


class ScreenLockSettings(Struct, frozen=True):
    locker: Annotated[str, Meta(pattern=r"^[^/]+\Z", description="a program's name, with no path")] | None = (
        None
    )


class Hook(Struct, frozen=True):
    command: tuple[str, ...]
    states: tuple[State, ...] = ("untrusted",)
    timeout_seconds: Annotated[float, Meta(gt=0, le=600)] = 10.0

    def __post_init__(self) -> None:
        if not self.command:
            raise ValueError("a hook's command must name a program")


class ActionSettings(Struct, frozen=True):
    notify: bool = True
    lock_when_walking_away: bool = False
    lock_on_unvouched_use: bool = False
    hooks: tuple[Hook, ...] = ()


class HistorySettings(Struct, frozen=True):
    keep_days: Annotated[float, Meta(gt=0, le=3650)] = 30.0


class IdentitySettings(Struct, frozen=True):
    host: Annotated[str, Meta(max_length=255)] | None = None
    user: Annotated[str, Meta(max_length=255)] | None = None


class Settings(Struct, frozen=True):
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    trust: TrustSettings = TrustSettings()
    models: ModelSettings = ModelSettings()
    phone: PhoneSettings = PhoneSettings()
    microphone: MicrophoneSettings = MicrophoneSettings()
    keyboard: KeyboardSettings = KeyboardSettings()
    screen_lock: ScreenLockSettings = ScreenLockSettings()
    actions: ActionSettings = ActionSettings()
    history: HistorySettings = HistorySettings()
    identity: IdentitySettings = IdentitySettings()
    outputs: tuple[AnyOutput, ...] = ()

    def __post_init__(self) -> None:
        labels = [output.label for output in self.outputs]
        if duplicates := [label for label in labels if labels.count(label) > 1]:
            raise ValueError(f"two outputs are called {duplicates[0]}; give each a unique `name`")


def compute_digest(settings: Settings) -> str:
    return sha256(msgspec.json.encode(settings)).hexdigest()
