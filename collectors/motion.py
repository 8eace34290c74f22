"""Aligns a phone's separately sampled sensors into IMU samples, for both live streams and files."""

import heapq
import math
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from ..models.core.samples import MAX_IMU_GAP_SECONDS, Imu

type Sensor = Literal["total", "linear", "gravity", "gyro"]
"""`total` is the acceleration including gravity: the sum of `linear` and `gravity`."""
type Vector = tuple[float, float, float]

# Far above any phone's range, in m/s² or rad/s.
MAX_READING_MAGNITUDE = 1000.0
REORDER_SECONDS = 2.5
MAX_CONTIGUOUS_INTERVAL_SECONDS = 0.075
MAX_BUFFERED_READINGS = 20_000


class Reading(NamedTuple):
    """One sensor's (x, y, z) value at time `t`, in seconds."""

    t: float
    sensor: Sensor
    value: Vector


class _ReorderBuffer:
    """Sorts one sensor's readings. It delays only those after a gap, in case the missing ones arrive late."""

    def __init__(self) -> None:
        self.released: deque[Reading] = deque(maxlen=MAX_BUFFERED_READINGS)
        self.last_released_time = -math.inf
        self._max_received_time = -math.inf
        self._pending: list[Reading] = []

    def add_reading(self, reading: Reading) -> None:
        if reading.t > self.last_released_time:
            heapq.heappush(self._pending, reading)
            self._max_received_time = max(self._max_received_time, reading.t)

    def release_readings(self, *, is_final: bool) -> None:
        """Moves the pending readings that need no further delay to `released`; all of them if `is_final`."""
        pending = self._pending
        while pending and (
            is_final
            or pending[0].t - self.last_released_time <= MAX_CONTIGUOUS_INTERVAL_SECONDS
            or self._max_received_time - pending[0].t > REORDER_SECONDS
            or len(pending) > MAX_BUFFERED_READINGS
        ):
            reading = heapq.heappop(pending)
            if reading.t > self.last_released_time:
                self.released.append(reading)
                self.last_released_time = reading.t

    def interpolate_value(self, t: float) -> Vector | None:
        """Returns the value at `t`, or None in a gap. `t` must not decrease or pass `last_released_time`."""
        released = self.released
        while len(released) > 1 and released[1].t <= t:
            released.popleft()
        start_time, _, (x, y, z) = released[0]
        if start_time >= t:
            return (x, y, z) if start_time == t else None
        end_time, _, (next_x, next_y, next_z) = released[1]
        if end_time - start_time > MAX_IMU_GAP_SECONDS:
            return None
        fraction = (t - start_time) / (end_time - start_time)
        return x + fraction * (next_x - x), y + fraction * (next_y - y), z + fraction * (next_z - z)


class MotionAligner:
    """Sorts and deduplicates readings, and merges them into IMU samples at the accelerometer's timestamps."""

    def __init__(self) -> None:
        self._buffers = {sensor: _ReorderBuffer() for sensor in ("total", "linear", "gravity", "gyro")}
        self._last_sample_time = -math.inf

    def add_readings(self, readings: Iterable[Reading]) -> None:
        for reading in readings:
            self._buffers[reading.sensor].add_reading(reading)

    def pop_samples(self, *, is_final: bool = False) -> Iterator[Imu]:
        """Yields the IMU samples that are complete. If `is_final`, it does not wait for late readings."""
        for buffer in self._buffers.values():
            buffer.release_readings(is_final=is_final)
        total, linear, gravity, gyro = self._buffers.values()
        is_gravity_separate = (
            min(linear.last_released_time, gravity.last_released_time)
            > total.last_released_time + REORDER_SECONDS
        )
        accelerometer, end_time = (
            (linear, min(gyro.last_released_time, gravity.last_released_time))
            if is_gravity_separate
            else (total, gyro.last_released_time)
        )
        while accelerometer.released and accelerometer.released[0].t <= end_time:
            t, _, accel = accelerometer.released.popleft()
            if t <= self._last_sample_time:
                continue
            angular_velocity = gyro.interpolate_value(t)
            gravity_value = gravity.interpolate_value(t) if is_gravity_separate else (0.0, 0.0, 0.0)
            if angular_velocity and gravity_value:
                self._last_sample_time = t
                total_accel = (
                    accel[0] + gravity_value[0],
                    accel[1] + gravity_value[1],
                    accel[2] + gravity_value[2],
                )
                yield Imu(t, total_accel, angular_velocity)
