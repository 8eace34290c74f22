"""Queues each event for its outputs, and delivers each queue in a separate thread."""

import math
import random
import threading
import time
from collections.abc import Callable, Collection
from contextlib import closing

from ...collectors.clock import compute_backoff
from ...config.outputs import QueuedOutput
from ...config.paths import Home
from ...config.settings import Settings
from ..events.enrichment import get_host_and_user
from ..events.event import Event
from ..events.status import OutputStatus, Status
from ..store.outbox import Outbox
from .backlog import Backlog
from .sender import Origin, RejectedError, RetryAfterError, Sender, create_sender, format_delivery_error

INITIAL_RETRY_SECONDS = 0.25
IDLE_POLL_SECONDS = 10.0
_MAX_RETRY_SECONDS = 15.0
_SHUTDOWN_TIMEOUT_SECONDS = 2.0
_MAX_BATCH_EVENTS = 200
_MIN_FAILURES_TO_REPORT = 3


class DeliveryWorker:
    """The thread that sends one output's backlog, retries after failures and reports the output's health."""

    def __init__(
        self,
        backlog: Backlog,
        origin: Origin,
        emit_audit_event: Callable[..., object],
        previous_worker: DeliveryWorker | None,
    ) -> None:
        """Starts the thread, which first joins `previous_worker`, since that may hold a port or a login.

        `emit_audit_event` takes event fields as keywords, and is called in the new thread.
        """
        self.backlog, self.settings, self.origin = backlog, backlog.settings, origin
        self._emit_audit_event, self._previous_worker = emit_audit_event, previous_worker
        self._health, self._detail, self._has_reported_down = "starting", "", False
        # Empty unless the latest event was rejected.
        self._rejection_reason = ""
        self._wake_requested, self._stop_requested = threading.Event(), threading.Event()
        self._final_serial, self._failure_count = 0, 0
        self._thread = threading.Thread(target=self._run_delivery_loop, name=backlog.name, daemon=True)
        self._thread.start()

    def get_status(self) -> OutputStatus:
        return OutputStatus(self._health, self._detail, len(self.backlog), self.backlog.dropped_count)

    def wake_thread(self) -> None:
        self._wake_requested.set()

    def request_stop(self) -> None:
        """Stops the thread after a final delivery attempt, which sends the event that explains the stop."""
        self._final_serial = self.backlog.last_released_serial
        self._stop_requested.set()
        self._wake_requested.set()

    def join(self, timeout_seconds: float) -> None:
        self._thread.join(timeout_seconds)

    def _run_delivery_loop(self) -> None:
        if self._previous_worker:
            self._previous_worker.join(_MAX_RETRY_SECONDS)
            self._previous_worker = None
        with (
            closing(Outbox(self.origin.home)) as outbox,
            closing(create_sender(self.settings, self.origin)) as sender,
        ):
            while True:
                is_final_attempt = self._stop_requested.is_set()
                self._wake_requested.clear()
                error = self._attempt_delivery(sender, outbox)
                if is_final_attempt or (
                    isinstance(error, RetryAfterError) and self._stop_requested.wait(error.delay_seconds)
                ):
                    return
                if error:
                    delay_seconds = compute_backoff(
                        self._failure_count, INITIAL_RETRY_SECONDS, _MAX_RETRY_SECONDS
                    )
                    # Jitter keeps the hosts of a fleet from all retrying at the same time.
                    self._stop_requested.wait(delay_seconds * random.uniform(0.5, 1))
                elif not self._stop_requested.is_set():
                    self._wake_requested.wait(IDLE_POLL_SECONDS)

    def _attempt_delivery(self, sender: Sender, outbox: Outbox) -> Exception | None:
        """Sends batches until the backlog is empty. Returns the error that interrupted it, if any."""
        try:
            sender.open()
            while self._send_batch(sender, outbox):
                self._set_health("up")
            if self._health != "up":
                self._set_health("ready")
        except Exception as error:  # noqa: BLE001 - no error may stop an output permanently
            sender.close()
            self._health, self._detail = "down", format_delivery_error(error)
            self._failure_count += 1
            has_long_delay = (
                isinstance(error, RetryAfterError) and (error.delay_seconds or math.inf) > _MAX_RETRY_SECONDS
            )
            if (
                self._failure_count >= _MIN_FAILURES_TO_REPORT or has_long_delay
            ) and not self._has_reported_down:
                self._has_reported_down = True
                self._emit_output_event("output-down", f"is down: {self._detail}", ok=False)
            return error
        self._failure_count = 0
        # Only with an empty backlog; otherwise the reports about a flapping receiver would keep growing it.
        if self._has_reported_down and not self._rejection_reason:
            self._has_reported_down = False
            self._emit_output_event("output-up", "has caught up")
        return None

    def _set_health(self, health: str) -> None:
        self._health, self._detail = "down" if self._rejection_reason else health, self._rejection_reason

    def _send_batch(self, sender: Sender, outbox: Outbox) -> bool:
        """Sends the oldest events, and drops one that is rejected. Returns False if there were none."""
        events = self.backlog.read_oldest_events(outbox, _MAX_BATCH_EVENTS)
        if self._stop_requested.is_set():
            events = [event for event in events if (event.serial or 0) <= self._final_serial]
        completed_serial = 0
        try:
            for event in sender.send(events) if events else ():
                completed_serial, self._rejection_reason = event.serial or 0, ""
        except RejectedError as error:
            rejected_event = next(event for event in events if (event.serial or 0) > completed_serial)
            completed_serial = rejected_event.serial or 0
            self._rejection_reason = format_delivery_error(error)
            self.backlog.dropped_count += 1
            # Reporting a rejected `output-rejected` event would loop, within one output or between two.
            if rejected_event.audit != "output-rejected":
                self._emit_output_event(
                    "output-rejected", f"rejected event {rejected_event.id}: {error}", ok=False, dropped=1
                )
        finally:
            if completed_serial:
                self._failure_count = 0
                self.backlog.remove_events(outbox, completed_serial)
        return bool(events)

    def _emit_output_event(self, audit: str, description: str, **fields: object) -> None:
        name = self.backlog.name
        self._emit_audit_event(audit=audit, output=name, reason=f"the output {name} {description}", **fields)


def enqueue_event(event: Event, backlogs: Collection[Backlog], outbox: Outbox) -> None:
    """Adds `event` to each backlog. If the outbox write fails, it raises and the event stays in memory."""
    unsaved_events = {
        backlog.name: events for backlog in backlogs if (events := backlog.stage_event(event, outbox))
    }
    is_saved = False
    try:
        if unsaved_events or event.kind != "heartbeat":
            outbox.add_events(event, unsaved_events)
        is_saved = True
    finally:
        for backlog in backlogs:
            backlog.release_staged_events(is_saved=is_saved)


class Dispatcher:
    """Runs one `DeliveryWorker` for each configured output, and distributes events to their backlogs."""

    def __init__(
        self,
        home: Home,
        outbox: Outbox,
        emit_audit_event: Callable[..., object],
        get_status: Callable[[], Status],
    ) -> None:
        """`emit_audit_event` takes event fields as keywords. Both callbacks are called from any thread."""
        self._home, self._outbox, self._emit_audit_event = home, outbox, emit_audit_event
        self._get_status = get_status
        self._workers: dict[str, DeliveryWorker] = {}
        self._stopping_workers: dict[str, DeliveryWorker] = {}

    def configure(self, settings: Settings) -> None:
        """Stops the workers of removed or changed outputs, and starts those of new or changed outputs."""
        origin = Origin(self._home, *get_host_and_user(settings), self._get_status)
        outputs = {output.label: output for output in settings.outputs}
        for name, worker in list(self._workers.items()):
            if (worker.settings, worker.origin) != (outputs.get(name), origin):
                self._stopping_workers[name] = self._workers.pop(name)
                worker.request_stop()
        for name in outputs.keys() - self._workers.keys():
            output, previous_worker = outputs[name], self._stopping_workers.pop(name, None)
            is_queued = isinstance(output, QueuedOutput)
            if previous_worker and isinstance(previous_worker.settings, QueuedOutput) == is_queued:
                backlog = previous_worker.backlog
                backlog.settings = output
            else:
                backlog = Backlog(output, self._outbox)
            self._workers[name] = DeliveryWorker(backlog, origin, self._emit_audit_event, previous_worker)

    def publish_event(self, event: Event) -> None:
        try:
            enqueue_event(event, [worker.backlog for worker in self._workers.values()], self._outbox)
        finally:
            for name, worker in self._workers.items():
                # Never for an overflow report, or two full backlogs would overflow each other indefinitely.
                if event.audit != "output-overflow" and (
                    dropped_count := worker.backlog.trim_overflow(self._outbox)
                ):
                    reason = (
                        f"the backlog of the output {name} overflowed: "
                        f"its oldest {dropped_count} events were dropped"
                    )
                    self._emit_audit_event(
                        audit="output-overflow", output=name, dropped=dropped_count, ok=False, reason=reason
                    )
                if worker.backlog:
                    worker.wake_thread()

    def get_output_statuses(self) -> dict[str, OutputStatus]:
        return {name: worker.get_status() for name, worker in sorted(self._workers.items())}

    def close(self) -> None:
        """Waits up to _SHUTDOWN_TIMEOUT_SECONDS for delivery. Remaining events are sent at the next start."""
        deadline = time.monotonic() + _SHUTDOWN_TIMEOUT_SECONDS
        for worker in self._workers.values():
            worker.request_stop()
        for worker in (*self._workers.values(), *self._stopping_workers.values()):
            worker.join(max(deadline - time.monotonic(), 0))
