"""Value types that several settings share."""

from typing import Annotated, Literal, Protocol

from msgspec import Meta, Struct

State = Literal["learning", "trusted", "unknown", "suspect", "untrusted", "paused"]
Kind = Literal["score", "state", "sensor", "action", "audit", "heartbeat"]
Severity = Literal["info", "low", "medium", "high"]
Format = Literal["native", "ocsf", "ecs", "cef"]
HostName = Annotated[
    str, Meta(pattern=r"^[\w.-]+$|^[0-9A-Fa-f:]+$", description="a host name or address, with no port")
]
Port = Annotated[int, Meta(ge=1, le=65_535)]


class Secret(Struct, frozen=True, omit_defaults=True):
    """A reference to a secret in a file or an environment variable. Settings never contain the secret."""

    file: str | None = None
    env: str | None = None

    def __post_init__(self) -> None:
        if bool(self.file) == bool(self.env):
            raise ValueError("a secret must be specified as {file: PATH} or {env: NAME}")


class TlsSettings(Protocol):
    """Settings with TLS file paths: the CA certificate, and the local certificate and private key."""

    @property
    def ca_file(self) -> str | None: ...

    @property
    def certificate_file(self) -> str | None: ...

    @property
    def key_file(self) -> str | None: ...


def get_mqtt_port(configured_port: int | None, *, tls: bool) -> int:
    return configured_port or (8883 if tls else 1883)
