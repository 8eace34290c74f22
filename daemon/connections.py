"""Accepts connections for every listener of the daemon, with bounds on descriptors and buffered bytes."""

import asyncio
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

MAX_PROTECTED_CONNECTIONS = MAX_EVICTABLE_CONNECTIONS = 64
ACCEPT_RETRY_SECONDS = 0.1
READ_CHUNK_BYTES = 2**18

type ProtocolFactory = Callable[[], asyncio.BaseProtocol]
type StreamHandler = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]


class ConnectionPool:
    """The connections of one listener.

    A connection is evictable until it has sent a valid request. A new connection is always accepted; over
    MAX_EVICTABLE_CONNECTIONS, the evictable one that has been idle longest is aborted.
    """

    def __init__(self, max_buffered_bytes: int = 0) -> None:
        """`max_buffered_bytes` bounds the sum of the incomplete bodies that `read_body` holds."""
        self._max_buffered_bytes = max_buffered_bytes
        self._protected: set[asyncio.WriteTransport] = set()
        # The body bytes received on each connection, least recently active first.
        self._evictable: dict[asyncio.WriteTransport, int] = {}

    @asynccontextmanager
    async def accept_connections(
        self, listener: socket.socket, create_protocol: ProtocolFactory
    ) -> AsyncIterator[None]:
        """Serves `listener` during the block, then closes it and its connections."""
        with listener:
            listener.setblocking(False)
            # With a short backlog, a burst of connections makes the kernel refuse or delay the next client.
            listener.listen(socket.SOMAXCONN)
            task = asyncio.create_task(self._run_accept_loop(listener, create_protocol), name="accept")
            try:
                yield
            finally:
                task.cancel()
                for transport in (*self._protected, *self._evictable):
                    transport.close()
                await asyncio.wait([task])

    def protect_connection(self, transport: asyncio.WriteTransport) -> None:
        """Exempts a connection from eviction, unless MAX_PROTECTED_CONNECTIONS are exempt already."""
        self._remove_closed_connections()
        if len(self._protected) < MAX_PROTECTED_CONNECTIONS:
            self._evictable.pop(transport, None)
            self._protected.add(transport)

    async def read_body(
        self, reader: asyncio.StreamReader, transport: asyncio.WriteTransport, size: int
    ) -> bytearray:
        """Reads `size` bytes from an evictable connection. Raises EOFError if it ends or is evicted first.

        Over `max_buffered_bytes`, the connection with the largest incomplete body is evicted.
        """
        body = bytearray()
        while len(body) < size:
            chunk = await reader.read(min(size - len(body), READ_CHUNK_BYTES))
            if not chunk or transport.is_closing():
                raise EOFError(f"the connection ended after {len(body)} of {size} bytes")
            body += chunk
            self._evictable.pop(transport, None)
            self._evictable[transport] = len(body)
            self._enforce_limits()
        return body

    async def _run_accept_loop(self, listener: socket.socket, create_protocol: ProtocolFactory) -> None:
        # One at a time: asyncio.Server opens a whole backlog of descriptors before any can be evicted.
        loop = asyncio.get_running_loop()
        while True:
            try:
                connection, _ = await loop.sock_accept(listener)
                transport, _ = await loop.connect_accepted_socket(create_protocol, connection)
            except OSError:
                await asyncio.sleep(ACCEPT_RETRY_SECONDS)
                continue
            if transport not in self._protected:
                self._evictable.setdefault(transport, 0)
                self._enforce_limits()

    def _enforce_limits(self) -> None:
        if self._is_over_limit():
            self._remove_closed_connections()
        while self._is_over_limit():
            if len(self._evictable) > MAX_EVICTABLE_CONNECTIONS:
                transport = next(iter(self._evictable))
            else:
                transport = max(self._evictable, key=self._evictable.__getitem__)
            del self._evictable[transport]
            transport.abort()

    def _is_over_limit(self) -> bool:
        return (
            len(self._evictable) > MAX_EVICTABLE_CONNECTIONS
            or sum(self._evictable.values()) > self._max_buffered_bytes
        )

    def _remove_closed_connections(self) -> None:
        self._protected = set(filter(_has_descriptor, self._protected))
        self._evictable = {
            transport: size for transport, size in self._evictable.items() if _has_descriptor(transport)
        }


def _has_descriptor(transport: asyncio.BaseTransport) -> bool:
    # Not is_closing(): a closing transport keeps its descriptor until the peer has read its output.
    return bool(transport.get_extra_info("socket").fileno() >= 0)


def create_stream_factory(handler: StreamHandler, max_line_bytes: int) -> ProtocolFactory:
    return lambda: asyncio.StreamReaderProtocol(asyncio.StreamReader(max_line_bytes), handler)


async def close_stream(writer: asyncio.StreamWriter) -> None:
    writer.close()
    # asyncio logs a client's reset, with a traceback, unless wait_closed() has retrieved it.
    with suppress(OSError):
        await writer.wait_closed()
