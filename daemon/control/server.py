"""The daemon's side of its two sockets: the control socket, and the state socket, which takes no command."""

import asyncio
import socket
import struct
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, suppress
from hmac import compare_digest

import msgspec
from msgspec.structs import replace

from ...config.paths import Home
from ...models.core.errors import RefusedError, StillmeError
from ..connections import ConnectionPool, StreamHandler, close_stream, create_stream_factory
from ..events.event import Doubt, Event, State
from .commands import AnyCommand, Watch
from .controller import Caller
from .endpoint import HAS_UNIX_SOCKETS, Endpoint
from .protocol import (
    MAX_COMMAND_BYTES,
    MAX_HEADER_BYTES,
    PROTOCOL_VERSION,
    TIMEOUT_SECONDS,
    Reply,
    RequestHeader,
    format_version_mismatch,
)

MAX_WATCHERS = 64
MAX_EVENT_BACKLOG_BYTES, MAX_STATE_BACKLOG_BYTES = 2**20, 2**16
_COMMAND_DECODER: msgspec.json.Decoder[AnyCommand] = msgspec.json.Decoder(AnyCommand)


class StateMessage(msgspec.Struct, frozen=True):
    """One line of the state socket."""

    state: State
    trust: float
    age: float | None
    reason: str
    doubt: Doubt | None
    armed: bool
    protecting: bool
    line: str
    """The text of `stillme status --line`."""
    absence: bool
    """Whether the computer was left unattended, with no sign of the owner since."""


class _Listener:
    """One socket, with its connections and those of them that have subscribed to its messages."""

    def __init__(self, endpoint: Endpoint, max_backlog_bytes: int, max_body_bytes: int = 0) -> None:
        self._endpoint, self._max_backlog_bytes, self._secret = endpoint, max_backlog_bytes, ""
        self.pool = ConnectionPool(max_body_bytes)
        self.subscribers: list[asyncio.StreamWriter] = []

    @property
    def requires_secret(self) -> bool:
        return bool(self._secret)

    def matches_secret(self, secret: bytes) -> bool:
        return compare_digest(secret, self._secret.encode())

    @contextmanager
    def bind_socket(self) -> Iterator[None]:
        """Lets clients connect. They wait in the kernel's queue until `accept_clients`."""
        self._socket, self._secret = self._endpoint.listen()
        try:
            with self._socket:
                yield
        finally:
            self._endpoint.remove_file()

    def accept_clients(self, handler: StreamHandler) -> AbstractAsyncContextManager[None]:
        return self.pool.accept_connections(self._socket, create_stream_factory(handler, MAX_HEADER_BYTES))

    def broadcast_message(self, message: object) -> None:
        """Writes to every subscriber without waiting, and drops one that has stopped reading."""
        line = _encode_line(message) if self.subscribers else b""
        for writer in self.subscribers:
            if writer.transport.get_write_buffer_size() > self._max_backlog_bytes:
                writer.transport.abort()
            elif not writer.is_closing():
                writer.write(line)
        self.subscribers = [writer for writer in self.subscribers if not writer.is_closing()]


class SocketServer:
    def __init__(
        self,
        home: Home,
        execute_command: Callable[[AnyCommand, Caller], Awaitable[object]],
        get_state_message: Callable[[], StateMessage],
        on_new_watcher: Callable[[], object],
        *,
        use_unix_sockets: bool = HAS_UNIX_SOCKETS,
    ) -> None:
        self._execute_command, self._get_state_message = execute_command, get_state_message
        self._on_new_watcher = on_new_watcher
        self._control = _Listener(
            Endpoint(home, unix=use_unix_sockets), MAX_EVENT_BACKLOG_BYTES, MAX_COMMAND_BYTES
        )
        self._state = _Listener(
            Endpoint(home, read_only=True, unix=use_unix_sockets), MAX_STATE_BACKLOG_BYTES
        )
        self._last_state: StateMessage | None = None
        self.bind_control_socket = self._control.bind_socket

    @asynccontextmanager
    async def accept_clients(self) -> AsyncIterator[None]:
        """Serves both sockets during the block. The control socket must be bound."""
        with self._state.bind_socket():
            async with (
                self._state.accept_clients(self._serve_state_client),
                self._control.accept_clients(self._serve_control_client),
            ):
                yield

    def publish_event(self, event: Event) -> None:
        """Sends the event to the watchers, and any change of state to the state socket's clients."""
        self._control.broadcast_message(event)
        if self._state.subscribers:
            self._publish_state(self._get_state_message())

    def _publish_state(self, message: StateMessage) -> None:
        previous, self._last_state = (
            self._last_state,
            replace(message, age=None, trust=round(message.trust, 2)),
        )
        if previous != self._last_state:
            self._state.broadcast_message(message)

    async def _serve_control_client(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            command = await self._read_command(reader, writer.transport)
            self._control.pool.protect_connection(writer.transport)
            reply = Reply(PROTOCOL_VERSION, await self._execute_command(command, _identify_caller(writer)))
            if isinstance(command, Watch):
                self._add_watcher(writer)
                return
        except (StillmeError, OSError) as error:
            text = str(error).encode(errors="backslashreplace").decode()
            reply = Reply(PROTOCOL_VERSION, error=text, refused=isinstance(error, RefusedError))
        writer.write(_encode_line(reply))
        await close_stream(writer)

    def _add_watcher(self, writer: asyncio.StreamWriter) -> None:
        if len(self._control.subscribers) >= MAX_WATCHERS:
            raise StillmeError(f"the daemon already has {MAX_WATCHERS} watchers")
        writer.write(_encode_line(Reply(PROTOCOL_VERSION)))
        self._control.subscribers.append(writer)
        self._on_new_watcher()

    async def _read_command(
        self, reader: asyncio.StreamReader, transport: asyncio.WriteTransport
    ) -> AnyCommand:
        with suppress(ValueError, RecursionError, TimeoutError, ConnectionError, EOFError):
            async with asyncio.timeout(TIMEOUT_SECONDS):
                header = msgspec.json.decode(await reader.readline(), type=RequestHeader)
                if self._control.matches_secret(header.secret.encode()):
                    if header.version != PROTOCOL_VERSION:
                        raise StillmeError(format_version_mismatch(PROTOCOL_VERSION, header.version))
                    return _COMMAND_DECODER.decode(
                        await self._control.pool.read_body(reader, transport, header.size)
                    )
        raise StillmeError("the daemon did not understand the request")

    async def _serve_state_client(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, ValueError):
            secret = (
                await asyncio.wait_for(reader.readline(), TIMEOUT_SECONDS)
                if self._state.requires_secret
                else b""
            )
            if self._state.matches_secret(secret.strip()):
                self._publish_state(message := self._get_state_message())
                writer.write(_encode_line(message))
                self._state.subscribers.append(writer)
                self._state.pool.protect_connection(writer.transport)
                while await reader.read(MAX_HEADER_BYTES):
                    pass
        await close_stream(writer)
        self._state.subscribers = [
            subscriber for subscriber in self._state.subscribers if subscriber is not writer
        ]


def _encode_line(message: object) -> bytes:
    return msgspec.json.encode(message) + b"\n"


def _identify_caller(writer: asyncio.StreamWriter) -> Caller:
    connection = writer.get_extra_info("socket")
    if sys.platform != "linux" or connection.family != socket.AF_UNIX:
        return Caller()
    pid, uid, _gid = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return Caller(pid, is_root=uid == 0)
