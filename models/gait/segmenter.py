"""Segments a phone's IMU samples into windows of six steps.

A raw window is [samples, 6] at 50 Hz: acceleration x, y, z (m/s², including gravity), then angular velocity
x, y, z (rad/s).
"""

import math
from collections import deque

import numpy as np

from ..core.arrays import Floats, resample
from ..core.samples import MAX_IMU_GAP_SECONDS, Imu
from ..core.windows import Window
from .quality import (
    MAX_STRIDE_SAMPLES,
    MIN_STRIDE_SAMPLES,
    RATE_HZ,
    compute_vertical_acceleration,
    estimate_stride_samples,
    is_steady,
    is_walking,
)

WINDOW_STEPS = 6
_WINDOW_STRIDES = WINDOW_STEPS // 2
_MAX_INPUT_RATE_HZ = 1000
# Other motion occasionally passes the walking checks, so after it up to this many consecutive windows must
# pass before one is emitted.
_MAX_HOLDOFF_WINDOWS = 4

_INITIAL_ANALYSIS_SAMPLES = _WINDOW_STRIDES * (MIN_STRIDE_SAMPLES + 4)
_EXTENDED_ANALYSIS_SAMPLES = 2 * MAX_STRIDE_SAMPLES
_SKIP_SAMPLES = RATE_HZ // 2


class GaitSegmenter:
    """Emits non-overlapping windows of six walking steps.

    The buffer is analyzed only when it is long enough for a window. If it has no steady strides, its oldest
    samples are dropped.
    """

    def __init__(self, *, emits_rejected: bool = False) -> None:
        """If `emits_rejected`, steady motion that is not walking is emitted as an "unusable" piece."""
        self._emits_rejected = emits_rejected
        self._buffer: deque[tuple[float, ...]] = deque(
            maxlen=(_WINDOW_STRIDES * MAX_STRIDE_SAMPLES // RATE_HZ + 2) * _MAX_INPUT_RATE_HZ
        )
        self.interrupt()

    def interrupt(self) -> list[Window]:
        self._buffer.clear()
        self._last_sample_time, self._holdoff_windows = -math.inf, 0
        self._start_window(math.inf)
        return []

    def push(self, sample: Imu) -> list[Window]:
        gap_seconds = sample.t - self._last_sample_time
        if gap_seconds < 1 / _MAX_INPUT_RATE_HZ:
            return []
        if gap_seconds > MAX_IMU_GAP_SECONDS:
            self._buffer.clear()
            self._start_window(sample.t)
        self._last_sample_time = sample.t
        self._buffer.append((sample.t, *sample.accel, *sample.gyro))
        # The 0.1 ms tolerance keeps timestamp rounding from shifting a window by one sample.
        is_ready = sample.t - self._start_time > self._required_samples / RATE_HZ - 1e-4
        return self._analyze_buffer() if is_ready else []

    def remainder(self) -> list[Window]:
        return []

    def _start_window(self, t: float) -> None:
        """Starts the next candidate window at `t`, keeping one earlier sample for interpolation."""
        self._start_time, self._required_samples = t, _INITIAL_ANALYSIS_SAMPLES
        while len(self._buffer) > 1 and self._buffer[1][0] <= t:
            self._buffer.popleft()

    def _analyze_buffer(self) -> list[Window]:
        """Extracts a window from the buffer, or requests more samples, or advances the start time."""
        rows = np.array(self._buffer)
        motion = resample(rows[:, 0] - self._start_time, rows[:, 1:], RATE_HZ, self._required_samples)
        is_moving = compute_vertical_acceleration(motion) is not None
        stride_samples = estimate_stride_samples(motion) if is_moving else None
        if stride_samples is None and is_moving and self._required_samples < _EXTENDED_ANALYSIS_SAMPLES:
            self._required_samples = _EXTENDED_ANALYSIS_SAMPLES
            return []
        window_samples = round(_WINDOW_STRIDES * (stride_samples or 0))
        if window_samples > len(motion):
            self._required_samples = window_samples
            return []
        if stride_samples and is_steady(motion[:window_samples], _WINDOW_STRIDES):
            self._start_window(self._start_time + window_samples / RATE_HZ)
            return self._classify_motion(motion[:window_samples].astype(np.float32))
        if not is_moving:
            self._holdoff_windows = 0
        skip_samples = _SKIP_SAMPLES if is_moving else _INITIAL_ANALYSIS_SAMPLES - _SKIP_SAMPLES
        self._start_window(self._start_time + skip_samples / RATE_HZ)
        return []

    def _classify_motion(self, motion: Floats) -> list[Window]:
        """Updates the holdoff counter from steady `motion` [samples, 6], and returns the window to emit."""
        if not is_walking(motion, _WINDOW_STRIDES):
            self._holdoff_windows = min(self._holdoff_windows + 1, _MAX_HOLDOFF_WINDOWS)
            if not self._emits_rejected:
                return []
            return [Window(self._last_sample_time, motion, role="piece", flaw="unusable")]
        self._holdoff_windows = max(self._holdoff_windows - 1, 0)
        return [] if self._holdoff_windows else [Window(self._last_sample_time, motion)]
