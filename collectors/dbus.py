"""D-Bus calls and signals, with a timeout on each call and a single error type."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from typing import Any, NamedTuple

from jeepney import DBusErrorResponse, HeaderFields, MatchRule, Message, MessageType, message_bus
from jeepney.io.asyncio import open_dbus_connection
from jeepney.wrappers import unwrap_msg

from ..models.core.errors import StillmeError

# A desktop that is starting its lock screen can be busy for seconds.
TIMEOUT_SECONDS = 10


class Signal(NamedTuple):
    interface: str
    name: str
    body: tuple[Any, ...]


class Bus:
    """A connection to the system or session bus, for use by one task.

    It avoids jeepney's router, which breaks if a reply arrives just as the call times out.
    """

    def __init__(self, connection: Any) -> None:
        self._connection = connection
        self._signals: deque[Signal] = deque()

    async def call(self, message: Message, timeout_seconds: float = TIMEOUT_SECONDS) -> tuple[Any, ...]:
        """Sends a method call and returns the body of its reply. Signals that arrive first are queued."""
        serial = next(self._connection.outgoing_serial)
        async with asyncio.timeout(timeout_seconds):
            await self._connection.send(message, serial=serial)
            while (reply := await self._receive_message()).header.fields.get(
                HeaderFields.reply_serial
            ) != serial:
                pass
        return tuple(unwrap_msg(reply))

    async def subscribe(self, rule: MatchRule) -> None:
        await self.call(message_bus.AddMatch(rule))

    async def receive_signal(self) -> Signal:
        """Waits for the next signal."""
        while not self._signals:
            await self._receive_message()
        return self._signals.popleft()

    async def _receive_message(self) -> Message:
        message = await self._connection.receive()
        if message.header.message_type == MessageType.signal:
            fields = message.header.fields
            self._signals.append(
                Signal(fields[HeaderFields.interface], fields[HeaderFields.member], message.body)
            )
        return message


@asynccontextmanager
async def connect_bus(bus_type: str, purpose: str) -> AsyncIterator[Bus]:
    """Connects to the "SYSTEM" or "SESSION" bus. Failures raise StillmeError("cannot {purpose}: ...")."""
    connection = None
    try:
        async with asyncio.timeout(TIMEOUT_SECONDS):
            connection = await open_dbus_connection(bus_type)
    except OSError, EOFError, KeyError, RuntimeError, ValueError, asyncio.InvalidStateError:
        raise StillmeError(f"cannot {purpose}: the {bus_type.lower()} D-Bus is not available") from None
    finally:
        # Connecting still uses the router, which can suppress a cancellation.
        if (task := asyncio.current_task()) and task.cancelling():
            if connection:
                connection.writer.close()
            raise asyncio.CancelledError
    try:
        with closing(connection.writer):
            yield Bus(connection)
    except (OSError, EOFError, DBusErrorResponse) as error:
        raise StillmeError(
            f"cannot {purpose}: {getattr(error, 'name', None) or 'no reply from D-Bus'}"
        ) from None
