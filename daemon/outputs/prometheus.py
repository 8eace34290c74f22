"""The Prometheus output: a small HTTP server for /metrics."""

import asyncio
import socket
import ssl
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from http.client import HTTPException, parse_headers
from io import BytesIO, StringIO
from typing import get_args
from wsgiref.handlers import SimpleHandler
from wsgiref.types import WSGIApplication

from prometheus_client import CollectorRegistry, make_wsgi_app
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ...config.outputs import PrometheusOutput
from ...models.core.errors import NotRunningError, StillmeError
from .. import __version__
from ..connections import ConnectionPool, close_stream, create_stream_factory
from ..events.event import STATES_WITH_EVIDENCE, Event, State
from ..events.semantics import get_epoch_milliseconds
from ..events.status import Status
from .sender import TIMEOUT_SECONDS, Origin, Sender

_MAX_REQUEST_BYTES = 2**16


class _MetricsCollector(Collector):
    """Creates the metrics from the daemon's current status and from counts of past events."""

    def __init__(self, get_status: Callable[[], Status]) -> None:
        self._get_status = get_status
        self._window_counts: Counter[str] = Counter()
        self._last_evidence_times: dict[str, float] = {}
        # Each series starts at zero; otherwise Prometheus's increase() would miss its first increment.
        self._transition_counts = dict.fromkeys(get_args(State), 0)
        self._lock_count = 0

    def record_event(self, event: Event) -> None:
        if event.kind == "score" and event.modality and not event.flaw:
            self._window_counts[event.modality] += 1
            self._last_evidence_times[event.modality] = get_epoch_milliseconds(event) / 1000
        self._transition_counts[event.state] += event.kind == "state"
        self._lock_count += event.action == "lock" and bool(event.ok)

    def collect(self) -> Iterator[Metric]:
        status = self._get_status()
        sensors = {name: sensor for name, sensor in status.sensors.items() if sensor.health != "off"}
        state_flags = {state: state == status.state for state in get_args(State)}
        yield _create_gauge("build_info", "The version of stillme.", "version", {__version__: 1})
        yield _create_gauge("state", "1 for the current state.", "state", state_flags)
        if status.state in STATES_WITH_EVIDENCE:
            help_text = "The probability that the owner is present; absent without recent evidence."
            yield GaugeMetricFamily("stillme_trust_ratio", help_text, status.trust)
        yield GaugeMetricFamily("stillme_armed", "1 if the owner has enabled locking.", status.armed)
        yield GaugeMetricFamily("stillme_protecting", "1 if a takeover would lock now.", status.protecting)
        reasons = {status.unprotected: 1} if status.unprotected else {}
        yield _create_gauge(
            "unprotected_info", "Why a takeover would not lock while armed.", "reason", reasons
        )
        sensor_flags = {name: sensor.health in ("up", "waiting") for name, sensor in sensors.items()}
        yield _create_gauge("sensor_up", "1 if an enabled sensor works.", "modality", sensor_flags)
        evidence_times = dict(self._last_evidence_times)
        yield _create_gauge(
            "last_evidence_timestamp_seconds", "The time of the last evidence.", "modality", evidence_times
        )
        window_counts = dict.fromkeys(sensors, 0) | dict(self._window_counts)
        yield _create_counter("evidence_windows", "Windows used as evidence.", "modality", window_counts)
        yield _create_counter("state_changes", "Transitions to each state.", "state", self._transition_counts)
        yield CounterMetricFamily("stillme_locks", "Screen locks caused by stillme.", self._lock_count)
        output_flags = {name: output.health != "down" for name, output in status.outputs.items()}
        yield _create_gauge("output_up", "1 unless delivery fails.", "output", output_flags)
        backlog_sizes = {name: output.backlog for name, output in status.outputs.items()}
        yield _create_gauge("output_backlog_events", "Events pending delivery.", "output", backlog_sizes)
        dropped_counts = {name: output.dropped for name, output in status.outputs.items()}
        yield _create_counter(
            "events_dropped", "Events discarded without delivery.", "output", dropped_counts
        )


def _create_gauge(name: str, help_text: str, label: str, values: Mapping[str, float]) -> Metric:
    return _add_samples(GaugeMetricFamily(f"stillme_{name}", help_text, labels=[label]), values)


def _create_counter(name: str, help_text: str, label: str, values: Mapping[str, float]) -> Metric:
    return _add_samples(CounterMetricFamily(f"stillme_{name}", help_text, labels=[label]), values)


def _add_samples(family: GaugeMetricFamily | CounterMetricFamily, values: Mapping[str, float]) -> Metric:
    for label_value, value in values.items():
        family.add_metric([label_value], float(value))
    return family


class _MetricsServer:
    """Serves one request per connection. It has its own thread and loop, since a scrape blocks on status."""

    def __init__(
        self, address: tuple[str, int], tls_context: ssl.SSLContext | None, application: WSGIApplication
    ) -> None:
        family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        self._listener = socket.create_server(
            address, family=family, dualstack_ipv6=address[0] == "::" and socket.has_dualstack_ipv6()
        )
        self._tls_context, self._application = tls_context, application
        self._stop_requested: Future[None] = Future()
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._serve_until_stopped(), loop_factory=asyncio.SelectorEventLoop),
            name="metrics",
            daemon=True,
        )
        self._thread.start()

    def close(self) -> None:
        self._stop_requested.set_result(None)
        self._thread.join()

    async def _serve_until_stopped(self) -> None:
        create_protocol = create_stream_factory(self._handle_connection, _MAX_REQUEST_BYTES)
        async with ConnectionPool().accept_connections(self._listener, create_protocol):
            await asyncio.wrap_future(self._stop_requested)

    async def _handle_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # Any client can cause an error here, so none is logged.
        with suppress(OSError, EOFError, ValueError, asyncio.LimitOverrunError, HTTPException):
            async with asyncio.timeout(TIMEOUT_SECONDS):
                request_reader, response_writer = (
                    await _start_tls(writer, self._tls_context) if self._tls_context else (reader, writer)
                )
                response_writer.write(
                    self._create_response(BytesIO(await request_reader.readuntil(b"\r\n\r\n")))
                )
                await close_stream(response_writer)
        writer.transport.abort()

    def _create_response(self, request: BytesIO) -> bytes:
        method, target, protocol = request.readline().decode("latin-1").split()
        headers, (path, _, query) = parse_headers(request), target.partition("?")
        environment = {
            "REQUEST_METHOD": method,
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "SERVER_PROTOCOL": protocol,
            "HTTP_ACCEPT": headers.get("Accept", ""),
            "HTTP_ACCEPT_ENCODING": headers.get("Accept-Encoding", ""),
        }
        response = BytesIO()
        SimpleHandler(request, response, StringIO(), environment).run(self._application)
        return response.getvalue()


async def _start_tls(
    writer: asyncio.StreamWriter, context: ssl.SSLContext
) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    """Replaces StreamWriter.start_tls, which corrupts a writer that is aborted during the handshake."""
    loop, reader = asyncio.get_running_loop(), asyncio.StreamReader(_MAX_REQUEST_BYTES)
    protocol = asyncio.StreamReaderProtocol(reader)
    transport = await loop.start_tls(writer.transport, protocol, context, server_side=True)
    if transport is None or transport.is_closing():
        raise ConnectionAbortedError("the connection was closed during the TLS handshake")
    protocol.connection_made(transport)
    return reader, asyncio.StreamWriter(transport, protocol, reader, loop)


class PrometheusSender(Sender):
    """Serves /metrics, and updates its counters from the events that it is sent."""

    def __init__(self, settings: PrometheusOutput, origin: Origin) -> None:
        self._settings, self._home = settings, origin.home
        self._address_text = f"{settings.address}:{settings.port}"
        self._collector, self._get_status = _MetricsCollector(origin.get_status), origin.get_status
        self._server: _MetricsServer | None = None

    def open(self) -> None:
        if self._server:
            return
        registry = CollectorRegistry(auto_describe=False)
        registry.register(self._collector)
        try:
            address = self._settings.address, self._settings.port
            self._server = _MetricsServer(address, self._create_tls_context(), make_wsgi_app(registry))
        except OSError as error:
            raise StillmeError(f"cannot serve on {self._address_text}: {error.strerror or error}") from None

    def send(self, events: Sequence[Event]) -> Iterator[Event]:
        for event in events:
            self._collector.record_event(event)
            yield event

    def test(self, event: Event) -> str:
        with suppress(NotRunningError):
            status = self._get_status().outputs.get(self._settings.label)
            if not status or status.health in ("starting", "down"):
                raise StillmeError((status and status.detail) or "the daemon has not started serving yet")
            return f"the daemon serves /metrics on {self._address_text}; metrics carry no test event"
        self.open()
        return f"the daemon is not running, but could serve on {self._address_text}"

    def close(self) -> None:
        if self._server:
            self._server.close()
        self._server = None

    def _create_tls_context(self) -> ssl.SSLContext | None:
        settings, resolve_path = self._settings, self._home.resolve_path
        if not (settings.certificate_file and settings.key_file):
            return None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(
            resolve_path(settings.certificate_file), resolve_path(settings.key_file), password=""
        )
        if settings.ca_file:
            context.load_verify_locations(resolve_path(settings.ca_file))
            context.verify_mode = ssl.CERT_REQUIRED
        return context


create = PrometheusSender
