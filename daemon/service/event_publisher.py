"""Numbers and enriches each live event, and passes it to the outputs, the history and the log."""

import asyncio
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from datetime import UTC, date, datetime
from functools import partial
from typing import Any

from msgspec.structs import replace

from ...collectors.clock import Clock
from ...config.paths import Home
from ...config.settings import Settings
from ...models.core.errors import StillmeError
from ..control import client
from ..events.describe import escape_unprintable, format_event_line
from ..events.enrichment import EventEnricher
from ..events.event import DEGRADED_HEALTH_VALUES, Event
from ..outputs.dispatcher import Dispatcher
from ..store.database import Database
from ..store.history import History, HistoryWriter
from ..store.outbox import Outbox
from ..store.state import DailyUsage, UsageStatistics, read_usage_statistics, write_usage_statistics

FAILURE_REPORT_INTERVAL_SECONDS = 600

log = logging.getLogger(__name__)


class UsageRecorder:
    """Accumulates the daily usage statistics from which readiness is assessed."""

    def __init__(self, home: Home, clock: Clock) -> None:
        self._home, self._clock = home, clock
        self._statistics, self._is_dirty, self._counted_seconds = UsageStatistics(), False, 0.0

    def load(self) -> None:
        self._statistics, self._is_dirty = read_usage_statistics(self._home), False

    def save(self) -> None:
        if self._is_dirty:
            write_usage_statistics(self._home, self._statistics)
            self._is_dirty = False

    def count_event(self, event: Event, total_active_seconds: float) -> None:
        """Attributes the activity since the previous event to one state, since each change is an event."""
        seconds, self._counted_seconds = total_active_seconds - self._counted_seconds, total_active_seconds
        state = event.previous or event.state
        # An alarm that outlasts a pause or a restart has no new evidence, and so no shares.
        is_new_alarm = event.kind == "state" and event.state == "untrusted" and bool(event.shares)
        if (seconds and state != "learning") or is_new_alarm:
            usage = self._get_usage_to_update()
            usage.active_seconds += seconds
            usage.trusted_seconds += seconds * (state == "trusted")
            usage.alarm_count += is_new_alarm
        if event.action == "lock":
            self._statistics.lock_worked, self._is_dirty = bool(event.ok), True

    def count_overruled_alarm(self) -> None:
        self._get_usage_to_update().overruled_count += 1

    def compute_totals(self) -> dict[str, Any]:
        return self._statistics.compute_totals(date.fromtimestamp(self._clock.wall_time()))

    def _get_usage_to_update(self) -> DailyUsage:
        self._is_dirty = True
        return self._statistics.days.setdefault(date.fromtimestamp(self._clock.wall_time()), DailyUsage())


class EventPublisher:
    def __init__(
        self,
        home: Home,
        settings: Settings,
        clock: Clock,
        record_audit: Callable[..., object],
        send_warning: Callable[[str], object],
    ) -> None:
        """`record_audit` takes an audit event's fields. Both callbacks run in a later loop iteration."""
        self._home, self._settings, self._clock = home, settings, clock
        self._record_audit, self._send_warning = record_audit, send_warning
        self._loop = asyncio.get_running_loop()
        self._history, self._outbox = History(home), Outbox(home)
        self._history_writer = HistoryWriter(self._history)
        self._last_seq, open_finding = self._outbox.read_stream_position()
        self._next_report_times: dict[str, float] = {}
        self.enricher, self.usage = EventEnricher(settings, open_finding), UsageRecorder(home, clock)
        self.outputs = Dispatcher(home, self._outbox, self._schedule_audit, partial(client.get_status, home))
        self.storage_problems: dict[str, str] = {}
        """The message of each storage failure that persists, by its summary."""

    def close(self) -> None:
        self.outputs.close()
        self._history.close()
        self._outbox.close()

    def configure(self, settings: Settings) -> None:
        self._settings = settings
        self.outputs.configure(settings)

    def publish_event(
        self, event: Event, model_versions: Mapping[str, str], broadcast: Callable[[Event], object]
    ) -> Event:
        """Returns the enriched event. `broadcast` receives it before any write to disk."""
        self._last_seq += 1
        timestamp = datetime.fromtimestamp(self._clock.wall_time(), UTC).isoformat(timespec="milliseconds")
        event = self.enricher.enrich_event(replace(event, seq=self._last_seq, time=timestamp), model_versions)
        broadcast(event)
        # A heartbeat may write nothing, so its success does not show that a failure has ended.
        with self.report_storage_errors(
            "events are not being kept in the outbox", clears=event.kind != "heartbeat"
        ):
            self.outputs.publish_event(event)
        with self.report_storage_errors("events are not being kept in the history"):
            self._history_writer.add_event(event)
        if event.kind != "heartbeat" and log.isEnabledFor(level := _get_log_level(event)):
            log.log(level, "%s", format_event_line(event))
        return event

    async def check_databases(self) -> None:
        """Reports a damaged or lost history or outbox. Call it before the first event is published."""
        for database in (History(self._home), Outbox(self._home)):
            with self.report_storage_errors(f"{database.path.name} is not intact"):
                await asyncio.to_thread(_check_database, database, expects_rows=self._last_seq > 0)

    def prune_events(self) -> None:
        with self.report_storage_errors("old events cannot be deleted"):
            retention_seconds = 86_400 * self._settings.history.keep_days
            cutoff_time = self._history.prune_events(self._clock.wall_time(), retention_seconds)
            self._outbox.prune_removed_outputs(cutoff_time, self.outputs.get_output_statuses())

    @contextmanager
    def report_storage_errors(self, summary: str, *, clears: bool = True) -> Iterator[None]:
        """Reports the block's error instead of raising it. With `clears`, success ends the listed problem."""
        try:
            yield
        except (StillmeError, OSError) as error:
            self.report_storage_failure(summary, error)
        else:
            if clears:
                self.storage_problems.pop(summary, None)

    def report_storage_failure(self, summary: str, error: Exception | str | None = None) -> None:
        """Lists a failure. For each `summary`, it notifies once and limits the rate of audit events."""
        self.storage_problems[summary] = reason = escape_unprintable(
            f"{summary}: {error}" if error else summary
        )
        if summary not in self._next_report_times:
            self._loop.call_soon(self._send_warning, f"Storage problem: {reason}")
        if self._clock.now() >= self._next_report_times.get(summary, 0):
            self._next_report_times[summary] = self._clock.now() + FAILURE_REPORT_INTERVAL_SECONDS
            self._schedule_audit(audit="store-failed", ok=False, reason=reason)

    def _schedule_audit(self, **fields: object) -> None:
        """Records an audit event after the current one. Any thread may call it."""
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(partial(self._record_audit, **fields))


def _check_database(database: Database, *, expects_rows: bool) -> None:
    with closing(database):
        database.check_integrity(expects_rows=expects_rows)


def _get_log_level(event: Event) -> int:
    if event.kind == "score":
        return logging.DEBUG
    is_alarm = event.kind == "state" and event.state == "untrusted"
    is_problem = is_alarm or event.ok is False or event.health in DEGRADED_HEALTH_VALUES
    return logging.WARNING if is_problem else logging.INFO
