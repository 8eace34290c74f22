"""The settings of each output type, as documented in docs/outputs.md."""

import re
from ipaddress import ip_address
from typing import Annotated, Literal
from urllib.parse import urlsplit

from msgspec import Meta, Struct

from .values import Format, HostName, Kind, Port, Secret, Severity, TlsSettings

_NON_SCORE_KINDS: tuple[Kind, ...] = ("state", "action", "audit", "sensor", "heartbeat")
_SECRET_HEADER_PATTERN = re.compile("auth|cookie|token|secret|key|password", re.IGNORECASE)
TOPIC_ROOT = "stillme/hosts"
Topic = Annotated[
    str,
    Meta(
        pattern=r"^[^/+#$\x00-\x1f][^+#\x00-\x1f]*(?<!/)\Z", description="a topic with no wildcard or final /"
    ),
]


class Output(Struct, frozen=True, kw_only=True, tag_field="type"):
    """The settings that every output has: its type and an optional name."""

    name: (
        Annotated[
            str,
            Meta(
                pattern=r"^[\w.-]{1,40}\Z",
                description="one word of up to 40 letters, digits, dots and dashes",
            ),
        ]
        | None
    ) = None

    @property
    def type(self) -> str:
        return str(self.__struct_config__.tag)

    @property
    def label(self) -> str:
        """The output's name, or its type if it has no name. This is the key of its backlog in the outbox."""
        return self.name or self.type


class QueuedOutput(Output, frozen=True, kw_only=True):
    """The settings of an output with a stored backlog: the minimum severity and the maximum backlog size."""

    severity: Severity = "info"
    backlog: Annotated[int, Meta(ge=10, le=1_000_000)] = 100_000


class FormattedOutput(QueuedOutput, frozen=True, kw_only=True):
    """The settings of an output that lets the user choose the format and the kinds of event."""

    format: Format = "native"
    kinds: tuple[Kind, ...] = _NON_SCORE_KINDS


class FileOutput(FormattedOutput, frozen=True, kw_only=True, tag="file"):
    """The settings for writing events to a file that is rotated by size."""

    path: str
    rotate_at_megabytes: Annotated[float, Meta(ge=0.001, le=10_000)] = 10.0
    keep_files: Annotated[int, Meta(ge=1, le=1000)] = 5


class JournaldOutput(FormattedOutput, frozen=True, kw_only=True, tag="journald"):
    """The settings for writing events to systemd's journal."""

    socket: str = "/run/systemd/journal/socket"


class SyslogOutput(FormattedOutput, frozen=True, kw_only=True, tag="syslog"):
    """The settings for sending events to a syslog receiver."""

    host: HostName
    port: Port | None = None
    transport: Literal["tls", "tcp", "udp"] = "tls"
    framing: Literal["counted", "newline"] = "counted"
    facility: Annotated[int, Meta(ge=0, le=23)] = 10
    enterprise_number: Annotated[int, Meta(ge=1, le=10**9)] | None = None
    ca_file: str | None = None
    certificate_file: str | None = None
    key_file: str | None = None

    def __post_init__(self) -> None:
        check_tls(self, self.transport == "tls", "transport: tls")


class WebhookOutput(FormattedOutput, frozen=True, kw_only=True, tag="webhook"):
    """The settings for POSTing events to a URL: signed with `secret`, or in the protocol of `preset`."""

    url: str | Secret
    secret: Secret | None = None
    preset: Literal["splunk", "elasticsearch"] | None = None
    headers: dict[str, str | Secret] = {}
    ca_file: str | None = None
    certificate_file: str | None = None
    key_file: str | None = None

    def __post_init__(self) -> None:
        _check_url_and_headers(self.url, self.headers)
        if not self.secret and self.preset != "elasticsearch":
            raise ValueError("a webhook needs a `secret`, as {file: PATH} or {env: NAME}")
        if self.preset == "elasticsearch" and self.format == "cef":
            raise ValueError("Elasticsearch takes JSON; use format: ecs")


class CaepOutput(QueuedOutput, frozen=True, kw_only=True, tag="caep"):
    """The settings for pushing changes of risk level to a receiver of OpenID CAEP tokens."""

    url: str | Secret
    issuer: str
    audience: str
    signing_key: Secret
    stream_id: Annotated[str, Meta(min_length=1, max_length=255)] = "stillme"
    email: Annotated[str, Meta(pattern=r"^[^@\s]+@[^@\s]+\Z", description="an email address")] | None = None
    headers: dict[str, str | Secret] = {}
    ca_file: str | None = None
    certificate_file: str | None = None
    key_file: str | None = None

    def __post_init__(self) -> None:
        _check_url_and_headers(self.url, self.headers)


class MqttOutput(FormattedOutput, frozen=True, kw_only=True, tag="mqtt"):
    """The settings for publishing events to an MQTT broker."""

    broker: HostName
    port: Port | None = None
    topic: Topic = TOPIC_ROOT
    kinds: tuple[Kind, ...] = (*_NON_SCORE_KINDS, "score")
    home_assistant: bool = False
    username: str | None = None
    password: Secret | None = None
    tls: bool = True
    ca_file: str | None = None
    certificate_file: str | None = None
    key_file: str | None = None

    def __post_init__(self) -> None:
        check_tls(self, self.tls, "tls: true")


class PrometheusOutput(Output, frozen=True, kw_only=True, tag="prometheus"):
    """The settings for serving metrics to Prometheus."""

    address: HostName = "127.0.0.1"
    port: Port = 9477
    ca_file: str | None = None
    certificate_file: str | None = None
    key_file: str | None = None

    def __post_init__(self) -> None:
        if (self.ca_file or self.certificate_file) and not (self.certificate_file and self.key_file):
            raise ValueError("serving over TLS needs certificate_file and key_file")


AnyOutput = (
    FileOutput | JournaldOutput | SyslogOutput | WebhookOutput | CaepOutput | MqttOutput | PrometheusOutput
)


def check_tls(settings: TlsSettings, is_tls_enabled: bool, required_setting: str) -> None:
    """Raises ValueError if certificate files are configured while TLS is disabled."""
    if not is_tls_enabled and (settings.ca_file or settings.certificate_file):
        raise ValueError(f"ca_file and certificate_file need {required_setting}")


def check_url(url: str) -> None:
    """Raises ValueError unless `url` is HTTPS, or HTTP to loopback, and contains no credentials.

    The messages never quote the URL, since a path can be a secret.
    """
    try:
        parts = urlsplit(url)
        host, _ = parts.hostname or "", parts.port
        is_loopback_http = parts.scheme == "http" and (host == "localhost" or ip_address(host).is_loopback)
    except ValueError:
        parts, host, is_loopback_http = urlsplit(""), "", False
    if not host or not (parts.scheme == "https" or is_loopback_http) or not re.fullmatch("[!-~]+", url):
        raise ValueError(
            "url must be https://HOST/PATH, with no spaces; plain http is allowed only for loopback"
        )
    if "@" in parts.netloc:
        raise ValueError("url must not contain credentials; use an Authorization header from a file instead")


def _check_url_and_headers(url: str | Secret, headers: dict[str, str | Secret]) -> None:
    if isinstance(url, str):
        check_url(url)
    for name, value in headers.items():
        if not re.fullmatch("[A-Za-z0-9_-]+", name):
            raise ValueError("a header name may contain only letters, digits, - and _")
        if isinstance(value, str) and _SECRET_HEADER_PATTERN.search(name):
            raise ValueError(f"the {name} header looks secret; use {{file: PATH}} or {{env: NAME}}")
