"""Converts MQTT messages to one stream of IMU samples on `clock.now`, and reports the sensor's health."""

import asyncio
import math
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from itertools import batched
from statistics import median

from ...models.core.samples import MAX_IMU_GAP_SECONDS, MAX_SOURCE_LENGTH, Imu
from ...models.core.units import UnitChecker
from .. import clock
from ..collector import Sink
from ..motion import REORDER_SECONDS, MotionAligner, Reading, Sensor
from .payloads import parse_payload

MIN_RATE_HZ = 15
RATE_WINDOW_SECONDS = 3.0
# A longer interval between readings is a pause in the recording, and does not count toward the rate.
MAX_READING_INTERVAL_SECONDS = 2.0
MIN_READING_INTERVAL_SECONDS = 0.0005

CLOCK_JUMP_SECONDS = 30.0
MAX_BATCH_SECONDS = 120.0
MAX_TRACKED_SPANS = 256
MAX_TRACKED_SESSIONS = 32
READINGS_PER_CHUNK = 512
NO_DATA_TIMEOUT_SECONDS = 12.0
# A large message takes over 100 ms to score, and a lock needs many iterations of the event loop.
TIME_SLICE_SECONDS = 0.002
# SensorSpot can publish each sensor to a separate topic.
_SENSOR_SUFFIX_PATTERN = re.compile(r"/(accelerometer|linear_acceleration|gravity|gyroscope)$")


class _RateMonitor:
    """Detects a missing sensor or a sampling rate below MIN_RATE_HZ.

    It updates `problem` every RATE_WINDOW_SECONDS of the phone's clock, regardless of the batch size.
    """

    def __init__(self) -> None:
        self.problem: str | None = None
        self._last_times: dict[Sensor, float] = {}
        self._intervals: dict[Sensor, list[float]] = {}
        self._total_seconds: dict[Sensor, float] = defaultdict(float)

    def add_readings(self, readings: list[Reading]) -> None:
        for t, sensor, _ in readings:
            interval = t - self._last_times.get(sensor, t)
            self._last_times[sensor] = t
            if MIN_READING_INTERVAL_SECONDS < interval <= MAX_READING_INTERVAL_SECONDS:
                self._intervals.setdefault(sensor, []).append(interval)
                self._total_seconds[sensor] += interval
        if max(self._total_seconds.values(), default=0) >= RATE_WINDOW_SECONDS:
            rates_hz = {sensor: 1 / median(intervals) for sensor, intervals in self._intervals.items()}
            self.problem = _find_rate_problem(rates_hz)
            self._intervals.clear()
            self._total_seconds.clear()


def _find_rate_problem(rates_hz: dict[Sensor, float]) -> str | None:
    if "gyro" not in rates_hz:
        return "no gyroscope readings: switch Gyroscope on in the app"
    if "total" not in rates_hz and "linear" not in rates_hz:
        return "no acceleration readings: switch Accelerometer on in the app"
    if "total" not in rates_hz and "gravity" not in rates_hz:
        return "no gravity readings: switch Gravity on in the app"
    required_sensors: tuple[Sensor, ...] = (
        ("gyro", "total") if "total" in rates_hz else ("gyro", "linear", "gravity")
    )
    if min(rates_hz[sensor] for sensor in required_sensors) < MIN_RATE_HZ:
        return (
            f"under {MIN_RATE_HZ} readings a second: set the sampling rate to 50 or 100 Hz "
            "(in SensorSpot, 10000 to 20000 microseconds)"
        )
    return None


class _PhoneStream:
    """Converts one phone's readings to samples, without duplicates even if its clock restarts or jumps."""

    def __init__(self) -> None:
        self._aligner = MotionAligner()
        self._emitted_spans: deque[list[float]] = deque(maxlen=MAX_TRACKED_SPANS)
        self._last_median_time = 0.0

    def add_readings(self, readings: list[Reading]) -> Iterator[Iterator[Imu]]:
        """Yields the new samples in chunks of READINGS_PER_CHUNK. Exhaust each chunk before the next."""
        readings = sorted(readings)
        # The median, so that one outlier timestamp is not mistaken for a clock jump.
        median_time = readings[len(readings) // 2].t
        if abs(median_time - self._last_median_time) > CLOCK_JUMP_SECONDS:
            if self._find_emitted_span(median_time):
                return
            yield self.flush()
            self._aligner = MotionAligner()
        self._last_median_time = median_time
        for chunk in batched(readings, READINGS_PER_CHUNK, strict=False):
            self._aligner.add_readings(
                reading for reading in chunk if abs(reading.t - median_time) < MAX_BATCH_SECONDS
            )
            yield self._remove_duplicates(self._aligner.pop_samples())

    def flush(self) -> Iterator[Imu]:
        return self._remove_duplicates(self._aligner.pop_samples(is_final=True))

    def _find_emitted_span(self, t: float) -> list[float] | None:
        """Returns the [start, end] span of earlier samples that contains `t`, if there is one."""
        return next((span for span in self._emitted_spans if span[0] <= t <= span[1]), None)

    def _remove_duplicates(self, samples: Iterator[Imu]) -> Iterator[Imu]:
        """Yields the samples that are outside every emitted span, and adds them to the spans."""
        spans, duplicate_end_time = self._emitted_spans, -math.inf
        for sample in samples:
            if sample.t <= duplicate_end_time:
                continue
            if spans and 0 < sample.t - spans[-1][1] <= MAX_IMU_GAP_SECONDS:
                spans[-1][1] = sample.t
            elif span := self._find_emitted_span(sample.t):
                duplicate_end_time = span[1]
                continue
            else:
                spans.append([sample.t, sample.t])
            yield sample


class Receiver:
    """Converts messages to samples. It is reused across connections, to recognize retransmitted data."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._streams: dict[tuple[str, str], _PhoneStream] = {}
        self._phone_topic, self._stream = "", _PhoneStream()
        self._rate_monitor, self._unit_checker = _RateMonitor(), UnitChecker()
        self._last_message_time = self._last_emit_time = -math.inf
        # The last sample's timestamp on each clock, and their difference.
        self._phone_time = self._local_time = self._offset_seconds = -math.inf
        self._slice_deadline = -math.inf

    async def receive_message(self, topic: str, payload: bytes, *, is_retained: bool, now: float) -> None:
        batch = None if is_retained else parse_payload(payload)
        await self._yield_to_event_loop()
        if batch is None:
            self._sink.drop()
        elif batch.readings:
            phone_topic = _SENSOR_SUFFIX_PATTERN.sub("", topic)
            if phone_topic != self._phone_topic and now - self._last_message_time < REORDER_SECONDS:
                # Two phones' readings must not be interleaved; the one that is already sending has priority.
                self._sink.drop()
                return
            await self._select_stream(phone_topic, batch.session_id, now)
            self._last_message_time = now
            self._rate_monitor.add_readings(batch.readings)
            for samples in self._stream.add_readings(batch.readings):
                await self._yield_to_event_loop()
                await self._emit_samples(samples, now)

    def count_dropped_message(self) -> None:
        self._sink.drop()

    async def update_health(self, now: float) -> None:
        """Flushes an idle stream, and reports the sensor's health.

        The health depends on samples, not on the connection, which a sleeping phone keeps open.
        """
        if now - self._last_message_time > REORDER_SECONDS:
            await self._emit_samples(self._stream.flush(), now)
        problem = self._unit_checker.error or self._rate_monitor.problem
        if problem and now - self._last_message_time < NO_DATA_TIMEOUT_SECONDS:
            self._sink.report("partial", problem)
        elif now - self._last_emit_time < NO_DATA_TIMEOUT_SECONDS:
            self._sink.report("up", f"receiving from {self._phone_topic[:200]}")
        else:
            self._sink.report("waiting", "connected, no data", is_idle=True)

    async def _select_stream(self, phone_topic: str, session_id: str, now: float) -> None:
        """Makes the session's stream the current one, and evicts the least recently used beyond the limit."""
        stream = self._streams.pop((phone_topic, session_id), None) or _PhoneStream()
        self._streams[phone_topic, session_id] = stream
        if stream is not self._stream:
            await self._emit_samples(self._stream.flush(), now)
            self._phone_topic, self._stream, self._phone_time = phone_topic, stream, -math.inf
            self._rate_monitor = _RateMonitor()
            if len(self._streams) > MAX_TRACKED_SESSIONS:
                del self._streams[next(iter(self._streams))]

    async def _emit_samples(self, samples: Iterable[Imu], now: float) -> None:
        source = self._phone_topic[-MAX_SOURCE_LENGTH:]
        for sample in samples:
            self._unit_checker.push(sample)
            if self._unit_checker.error:
                continue
            if not 0 < sample.t - self._phone_time <= MAX_IMU_GAP_SECONDS:
                # To preserve intervals, the offset changes only at a gap, and never closes that gap.
                self._offset_seconds = max(now, self._local_time + 2 * MAX_IMU_GAP_SECONDS) - sample.t
            self._phone_time, self._local_time = sample.t, round(sample.t + self._offset_seconds, 6)
            self._last_emit_time = now
            self._sink.emit(Imu(self._local_time, sample.accel, sample.gyro, source=source))
            await self._yield_to_event_loop()

    async def _yield_to_event_loop(self) -> None:
        """Lets other tasks run if the current time slice has expired."""
        if clock.now() >= self._slice_deadline:
            await asyncio.sleep(0)
            self._slice_deadline = clock.now() + TIME_SLICE_SECONDS
