"""The `Sender` interface that each output type implements, its errors and its factory."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import cast

from ...config.outputs import AnyOutput
from ...config.paths import Home
from ...models.core.errors import StillmeError
from ..events.describe import escape_unprintable
from ..events.event import Event
from ..events.status import Status

TIMEOUT_SECONDS = 10.0


class RejectedError(StillmeError):
    """The receiver rejected an event permanently, so it is dropped instead of blocking later events."""


class RetryAfterError(StillmeError):
    """The receiver requested a delay of `delay_seconds` before the next attempt; None means indefinitely."""

    def __init__(self, message: str, delay_seconds: float | None) -> None:
        super().__init__(message)
        self.delay_seconds = delay_seconds


@dataclass(frozen=True)
class Origin:
    """The desktop that events come from."""

    home: Home
    host: str
    user: str
    get_status: Callable[[], Status] = field(compare=False)
    """Queries the daemon from any thread. Raises on a timeout, so that a stale score is never reported."""


class Sender:
    """Delivers events to one receiver. It is used by one thread, may block, and is reopened after errors."""

    def open(self) -> None:
        """Opens any persistent connection or server. Does nothing if that is already open."""

    def send(self, events: Sequence[Event]) -> Iterator[Event]:
        """Sends `events` in order. Yielding an event confirms its delivery and that of all earlier ones."""
        raise NotImplementedError

    def test(self, event: Event) -> str:
        """Sends a test event without affecting a running daemon's connection. Returns a success message."""
        raise NotImplementedError

    def close(self) -> None:
        """Closes any connection or server. Never raises."""

    def send_event(self, event: Event) -> None:
        list(self.send([event]))


def create_sender(settings: AnyOutput, origin: Origin) -> Sender:
    return cast(Sender, import_module(f".{settings.type}", __package__).create(settings, origin))


def format_delivery_error(error: Exception) -> str:
    """Formats `error` for users. An unexpected error shows only its type, since it may quote a secret."""
    if isinstance(error, StillmeError):
        return escape_unprintable(str(error))
    if isinstance(error, OSError):
        filename_prefix = f"{error.filename}: " if error.filename else ""
        return escape_unprintable(f"{filename_prefix}{error.strerror or error}")
    return f"{type(error).__name__} in {traceback.extract_tb(error.__traceback__)[-1].name}"
