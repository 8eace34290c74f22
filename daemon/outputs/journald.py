"""The journald output: writes events to systemd's journal, using its native protocol."""

import socket
from collections.abc import Iterator, Sequence

import msgspec

from ...config.outputs import JournaldOutput
from ...models.core.errors import StillmeError
from ..events.describe import escape_unprintable
from ..events.event import Event
from ..events.formats import get_renderer, get_syslog_priority
from ..events.semantics import get_event_name
from .sender import TIMEOUT_SECONDS, Origin, Sender


class JournaldSender(Sender):
    """Sends each event to the journal's socket, with its fields as `STILLME_*` fields."""

    def __init__(self, settings: JournaldOutput, origin: Origin) -> None:
        self._socket_path = origin.home.resolve_path(settings.socket)
        self._render_event = get_renderer(settings.format)

    def send(self, events: Sequence[Event]) -> Iterator[Event]:
        if not self._socket_path.exists():
            raise StillmeError(f"there is no journal socket at {self._socket_path}")
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as journal_socket:
            journal_socket.settimeout(TIMEOUT_SECONDS)
            journal_socket.connect(str(self._socket_path))
            for event in events:
                journal_socket.send(self._encode_entry(event))
                yield event

    def test(self, event: Event) -> str:
        self.send_event(event)
        return "sent to the journal; see `journalctl STILLME_AUDIT=test`"

    def _encode_entry(self, event: Event) -> bytes:
        fields = {
            "MESSAGE": self._render_event(event),
            "PRIORITY": get_syslog_priority(event),
            "SYSLOG_IDENTIFIER": "stillme",
        }
        for key, value in {"event": get_event_name(event), **msgspec.to_builtins(event)}.items():
            text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
            fields[f"STILLME_{key.upper()}"] = escape_unprintable(text)
        return "".join(f"{key}={value}\n" for key, value in fields.items()).encode()


create = JournaldSender
