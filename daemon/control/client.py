"""Sends commands to the daemon if it runs, and otherwise executes them here, under the control lock."""

import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

import msgspec

from ...config.paths import Home
from ...models.core.errors import NotRunningError, RefusedError, StillmeError
from ..events.event import Event
from ..events.status import Status
from .commands import AnyCommand, Confirm, GetStatus, Watch
from .endpoint import Endpoint
from .protocol import PROTOCOL_VERSION, TIMEOUT_SECONDS, Reply, RequestHeader, format_version_mismatch

# For `watch`, this is several missed heartbeats.
RESPONSE_TIMEOUT_SECONDS = 60.0
# Longer than a password prompt can stay open.
CONFIRMATION_TIMEOUT_SECONDS = 200.0
RETRY_SECONDS = 0.02
_TIMEOUTS_BY_COMMAND: dict[type, float] = {GetStatus: TIMEOUT_SECONDS, Confirm: CONFIRMATION_TIMEOUT_SECONDS}


def send_command(home: Home, command: AnyCommand, *, as_root: bool = False) -> Any:
    """Executes the command, and returns its result. `as_root` says that root is acting as the user."""
    deadline = time.monotonic() + CONFIRMATION_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with suppress(NotRunningError):
            return send_request(Endpoint(home), command)
        with try_control_lock(home) as is_acquired:
            if is_acquired:
                from .local_host import LocalHost

                return LocalHost(home).execute_command(command, as_root=as_root)
        time.sleep(RETRY_SECONDS)
    raise StillmeError("another stillme process holds the store and does not answer; end it and try again")


@contextmanager
def try_control_lock(home: Home) -> Iterator[bool]:
    """Tries once to acquire the lock that permits changing the store, and yields whether it did."""
    from filelock import FileLock, Timeout

    lock = FileLock(home.create_directory(home.private_directory) / "daemon.lock")
    with ExitStack() as stack:
        with suppress(Timeout):
            stack.enter_context(lock.acquire(blocking=False))
        yield lock.is_locked


def is_running(home: Home) -> bool:
    try:
        Endpoint(home).connect()[0].close()
    except FileNotFoundError, ConnectionRefusedError:
        return False
    return True


def get_status(home: Home) -> Status:
    """Returns the running daemon's status. Raises NotRunningError if there is none."""
    return msgspec.convert(send_request(Endpoint(home), GetStatus()), Status)


def watch_events(home: Home) -> Iterator[Event]:
    """Yields the running daemon's events until it exits."""
    with closing(_stream_response(Endpoint(home), Watch())) as lines:
        _parse_reply(next(lines, None))
        for line in lines:
            yield msgspec.json.decode(line, type=Event)


def send_request(endpoint: Endpoint, command: AnyCommand) -> Any:
    """Sends a command to the running daemon. Raises NotRunningError if there is none."""
    with closing(_stream_response(endpoint, command)) as lines:
        return _parse_reply(next(lines, None))


def _parse_reply(line: bytes | None) -> Any:
    if line is None:
        raise StillmeError("the daemon closed the connection without an answer")
    reply = msgspec.json.decode(line, type=Reply)
    if reply.version != PROTOCOL_VERSION:
        raise StillmeError(format_version_mismatch(reply.version, PROTOCOL_VERSION))
    if reply.error:
        raise (RefusedError if reply.refused else StillmeError)(reply.error)
    return reply.result


def _stream_response(endpoint: Endpoint, command: AnyCommand) -> Generator[bytes]:
    """Sends the command, and yields each complete line that the daemon writes."""
    try:
        body = msgspec.json.encode(command)
        connection, secret = endpoint.connect()
    except UnicodeError:
        raise StillmeError("a name in this command is not valid Unicode") from None
    except FileNotFoundError, ConnectionRefusedError:
        raise NotRunningError from None
    header = msgspec.json.encode(RequestHeader(PROTOCOL_VERSION, secret, len(body)))
    with connection, connection.makefile("rb") as lines:
        connection.settimeout(_TIMEOUTS_BY_COMMAND.get(type(command), RESPONSE_TIMEOUT_SECONDS))
        try:
            # A daemon of another version replies to the header, and then closes the connection.
            with suppress(ConnectionError):
                connection.sendall(header + b"\n" + body)
            yield from (line for line in lines if line.endswith(b"\n"))
        except TimeoutError, ConnectionError:
            raise StillmeError("the daemon does not answer") from None
