"""The queue of one output: its event filter, its serial numbers and its size limit."""

from collections import deque
from contextlib import suppress
from itertools import islice
from threading import Lock
from typing import get_args

from msgspec.structs import replace

from ...config.outputs import AnyOutput, CaepOutput, FormattedOutput, QueuedOutput
from ...config.values import Severity
from ...models.core.errors import StillmeError
from ..events import caep
from ..events.event import Event
from ..events.semantics import ALARM_SEVERITIES, get_severity
from ..store.database import DatabaseUnavailableError
from ..store.outbox import Outbox

_MAX_UNSAVED_EVENTS = 10_000
_SEVERITIES = get_args(Severity)


def _should_deliver(settings: AnyOutput, event: Event) -> bool:
    if not isinstance(settings, QueuedOutput):
        return True
    if isinstance(settings, CaepOutput) and not caep.get_risk_level_change(event):
        return False
    if event.dropped and event.output == settings.label:
        return True
    if isinstance(settings, FormattedOutput) and event.kind not in settings.kinds:
        return False
    # Filter by the episode's peak, so that a receiver of an `opened` finding also receives its `closed`.
    severity = ALARM_SEVERITIES[event.peak] if event.finding else get_severity(event)
    return event.kind == "heartbeat" or _SEVERITIES.index(severity) >= _SEVERITIES.index(settings.severity)


class Backlog:
    """The undelivered events of one output. The daemon's loop adds them; the worker thread removes them."""

    def __init__(self, settings: AnyOutput, outbox: Outbox) -> None:
        self.settings, self.name = settings, settings.label
        self.dropped_count = 0
        self._last_removed_serial = self.last_released_serial = self._last_assigned_serial = 0
        self._unsaved_events: deque[Event] = deque()
        self._lock = Lock()
        self._is_persistent = isinstance(settings, QueuedOutput)
        # While the outbox is unreadable, the preceding events and the next free serial number are unknown.
        self._unnumbered_events: deque[Event] = deque(maxlen=_MAX_UNSAVED_EVENTS)
        self._outbox_error = ""
        self._load_serial_range(outbox)

    def __len__(self) -> int:
        return self.last_released_serial - self._last_removed_serial + len(self._unnumbered_events)

    @property
    def _capacity(self) -> int:
        return self.settings.backlog if isinstance(self.settings, QueuedOutput) else _MAX_UNSAVED_EVENTS

    def stage_event(self, event: Event, outbox: Outbox) -> list[Event]:
        """Adds `event` if it passes the filter. Returns the events to save before `release_staged_events`.

        A heartbeat is skipped unless the backlog is empty, and a score once the backlog is half full.
        """
        length_limit = {"heartbeat": 1, "score": self._capacity // 2}.get(event.kind)
        if _should_deliver(self.settings, event) and not (length_limit and len(self) >= length_limit):
            self.dropped_count += len(self._unnumbered_events) == _MAX_UNSAVED_EVENTS
            self._unnumbered_events.append(event)
        if self._outbox_error:
            self._load_serial_range(outbox)
        with self._lock:
            while self._unnumbered_events and not self._outbox_error:
                self._last_assigned_serial += 1
                self._unsaved_events.append(
                    replace(self._unnumbered_events.popleft(), serial=self._last_assigned_serial)
                )
            return list(self._unsaved_events) if self._is_persistent else []

    def release_staged_events(self, *, is_saved: bool) -> None:
        """Makes the staged events available for delivery.

        This follows the write to the outbox, since a crash before that write would reuse their serials.
        """
        with self._lock:
            self.last_released_serial = self._last_assigned_serial
            if is_saved and self._is_persistent:
                self._unsaved_events.clear()

    def trim_overflow(self, outbox: Outbox) -> int:
        """Drops the oldest events if the backlog exceeds its capacity, and returns the number dropped.

        It frees 10% of the capacity at once, so that one `output-overflow` event covers many drops.
        """
        if len(self) <= self._capacity and len(self._unsaved_events) <= _MAX_UNSAVED_EVENTS:
            return 0
        with self._lock:
            max_serial = self.last_released_serial - self._capacity * 9 // 10
            if len(self._unsaved_events) > _MAX_UNSAVED_EVENTS:
                max_serial = max(max_serial, self._unsaved_events[_MAX_UNSAVED_EVENTS // 10].serial or 0)
            dropped_count = max(max_serial - self._last_removed_serial, 0)
        self.dropped_count += dropped_count
        self.remove_events(outbox, max_serial)
        return dropped_count

    def read_oldest_events(self, outbox: Outbox, max_count: int) -> list[Event]:
        """Returns up to `max_count` released events, from the outbox and from memory, in serial order."""
        if self._outbox_error:
            raise StillmeError(self._outbox_error)
        with self._lock:
            removed_serial, released_serial = self._last_removed_serial, self.last_released_serial
            unsaved_events = list(islice(self._unsaved_events, max_count))
        is_oldest_in_memory = unsaved_events and unsaved_events[0].serial == removed_serial + 1
        saved_events = (
            outbox.read_events(self.name, removed_serial, max_count)
            if self._is_persistent and removed_serial < released_serial and not is_oldest_in_memory
            else []
        )
        events_by_serial = {
            serial: event
            for event in saved_events + unsaved_events
            if (serial := event.serial or 0) <= released_serial
        }
        if removed_serial < released_serial and not events_by_serial:
            # `stillme forget` has deleted the pending events from the outbox.
            self.remove_events(outbox, released_serial)
        return [events_by_serial[serial] for serial in sorted(events_by_serial)[:max_count]]

    def remove_events(self, outbox: Outbox, max_serial: int) -> None:
        """Removes the events up to and including `max_serial`."""
        with self._lock:
            self._last_removed_serial = max(self._last_removed_serial, max_serial)
            while self._unsaved_events and (self._unsaved_events[0].serial or 0) <= max_serial:
                self._unsaved_events.popleft()
        if self._is_persistent:
            # A failed deletion only causes duplicate deliveries after a restart.
            with suppress(StillmeError):
                outbox.remove_events(self.name, max_serial)

    def _load_serial_range(self, outbox: Outbox) -> None:
        try:
            removed_serial, last_serial = (
                outbox.read_serial_range(self.name) if self._is_persistent else (0, 0)
            )
        except DatabaseUnavailableError as error:
            self._outbox_error = str(error)
            return
        except StillmeError:
            # A corrupt outbox is left unmodified, and delivery continues from memory.
            removed_serial = last_serial = outbox.get_last_issued_serial(self.name)
        with self._lock:
            self._last_removed_serial, self._outbox_error = removed_serial, ""
            self.last_released_serial = self._last_assigned_serial = last_serial
