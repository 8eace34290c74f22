"""The syslog output, over TLS (RFC 5425), TCP (RFC 6587) or UDP (RFC 5426)."""

import socket
import ssl
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress

from ...collectors.credentials import create_tls_context
from ...config.outputs import SyslogOutput
from ...models.core.errors import StillmeError
from ..events.event import Event
from ..events.formats import encode_syslog_message, get_renderer
from .sender import TIMEOUT_SECONDS, Origin, Sender

# Allows an ICMP "port unreachable" to arrive from the local network, and limits the send rate of a backlog.
_UDP_SEND_INTERVAL_SECONDS = 0.005
# The time allowed for detecting a receiver that closes the connection without reading.
_LINGER_SECONDS = 0.25
_DISCONNECTED_MESSAGE = (
    "the receiver disconnected before reading all messages (does it require a client certificate?)"
)
_CLOSED_FIRST_MESSAGE = f"{_DISCONNECTED_MESSAGE}: it closed its side first"
_UNEXPECTED_DATA_MESSAGE = "the receiver sent data, which a syslog receiver never does; check `transport`"


class SyslogSender(Sender):
    """Sends events to a syslog receiver, as RFC 5424 messages."""

    def __init__(self, settings: SyslogOutput, origin: Origin) -> None:
        self._settings, self._home, self._render_event = settings, origin.home, get_renderer(settings.format)
        self._address = (settings.host, settings.port or (6514 if settings.transport == "tls" else 514))
        self._tls_context: ssl.SSLContext | None = None

    def send(self, events: Sequence[Event]) -> Iterator[Event]:
        return (self._send_datagrams if self._settings.transport == "udp" else self._send_stream)(events)

    def test(self, event: Event) -> str:
        self.send_event(event)
        address = "{}:{}".format(*self._address)
        if self._settings.transport == "udp":
            return f"sent to {address}; UDP does not confirm delivery"
        return f"read by {address}"

    def close(self) -> None:
        self._tls_context = None

    def _encode_message(self, event: Event) -> bytes:
        line = self._render_event(event) or ""
        return encode_syslog_message(event, line, self._settings.facility, self._settings.enterprise_number)

    def _send_stream(self, events: Sequence[Event]) -> Iterator[Event]:
        """Sends a batch of events over a new TCP or TLS connection."""
        is_octet_counted, messages = self._settings.framing == "counted", map(self._encode_message, events)
        frames = b"".join(
            b"%d %b" % (len(message), message) if is_octet_counted else message + b"\n"
            for message in messages
        )
        if self._settings.transport == "tls":
            self._tls_context = self._tls_context or create_tls_context(self._settings, self._home)
        start_time = time.monotonic()
        with ExitStack() as stack:
            connection = stack.enter_context(socket.create_connection(self._address, TIMEOUT_SECONDS))
            round_trip_seconds = time.monotonic() - start_time
            if self._tls_context:
                tls_socket = self._tls_context.wrap_socket(connection, server_hostname=self._address[0])
                connection = stack.enter_context(tls_socket)
            connection.sendall(frames)
            _shut_down_gracefully(connection, round_trip_seconds)
        yield events[-1]

    def _send_datagrams(self, events: Sequence[Event]) -> Iterator[Event]:
        family, *_, address = socket.getaddrinfo(*self._address, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as connection:
            connection.connect(address)
            connection.settimeout(_UDP_SEND_INTERVAL_SECONDS)
            for event in events:
                connection.send(self._encode_message(event))
                with suppress(TimeoutError):
                    connection.recv(1)
                yield event


def _shut_down_gracefully(connection: socket.socket, round_trip_seconds: float) -> None:
    """Closes the sending side, and raises StillmeError unless the receiver closes its side afterwards.

    Syslog has no acknowledgments, but a receiver that closes only after the sender has read all the data.
    """
    try:
        connection.settimeout(2 * round_trip_seconds + _LINGER_SECONDS)
        with suppress(TimeoutError):
            raise StillmeError(_UNEXPECTED_DATA_MESSAGE if connection.recv(1) else _CLOSED_FIRST_MESSAGE)
        connection.settimeout(TIMEOUT_SECONDS)
        if isinstance(connection, ssl.SSLSocket):
            # Some receivers close without sending close_notify.
            with suppress(ssl.SSLEOFError, ssl.SSLZeroReturnError):
                connection.unwrap()
        connection.shutdown(socket.SHUT_WR)
        if connection.recv(1):
            raise StillmeError(_UNEXPECTED_DATA_MESSAGE)
    except TimeoutError:
        raise StillmeError(f"the receiver did not finish reading within {TIMEOUT_SECONDS:g} s") from None
    except OSError as error:
        raise StillmeError(f"{_DISCONNECTED_MESSAGE}: {error.strerror}") from None


create = SyslogSender
