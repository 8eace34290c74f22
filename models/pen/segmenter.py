"""Segments pen samples into windows of writing.

A raw window is [samples, 6] at 50 Hz: x, y, contact (0 to 1), pressure, azimuth and altitude (degrees). The
last three are NaN if the device lacks them. Hover samples are ignored, because not every device reports
them: the path between strokes is interpolated linearly.
"""

import math
from collections import deque

import numpy as np

from ..core.arrays import Floats, resample
from ..core.samples import Pen
from ..core.windows import Window

X, Y, CONTACT, PRESSURE, AZIMUTH, ALTITUDE = range(6)
STANDARD_WINDOW_SECONDS = 5
END_PAUSE_SECONDS = 2.0
MAX_PEN_UP_SECONDS = 0.6
"""A longer gap between strokes adds only this much writing time."""

_RATE_HZ = 50
_MAX_INPUT_RATE_HZ = 1000
_MIN_WINDOW_SECONDS = 0.7
_MAX_WINDOW_SECONDS = 12.0
_BUFFER_TIMEOUT_SECONDS = 8.0
_MAX_STROKE_GAP_SECONDS = 0.25
# A single character does not discriminate between subjects, and 199 in 200 have fewer reversals than this.
_MIN_REVERSALS_TO_SCORE = 10

# A column with so few distinct values is not measured: drivers fill it in, or copy the contact flag.
_MAX_DEAD_LEVELS = {PRESSURE: 2, AZIMUTH: 1, ALTITUDE: 1}

_MIN_PEN_DOWN_SECONDS = 0.4
# Of the total path length. When the user only taps, most of the path is pen-up.
_MIN_PEN_DOWN_FRACTION = 0.15
_MIN_DELTA_CORRELATION = 0.2
_MIN_REVERSALS = 4
_MIN_REVERSALS_PER_SECOND = 2.0


class WritingSegmenter:
    """Emits a window of writing after each pause, or when the buffer reaches `max_window_seconds`."""

    def __init__(self, max_window_seconds: float = _MAX_WINDOW_SECONDS) -> None:
        self._max_window_seconds = max_window_seconds
        # Each entry is the cumulative writing time in seconds, followed by the six raw columns.
        self._buffer: deque[tuple[float, ...]] = deque(
            maxlen=round(2 * max_window_seconds * _MAX_INPUT_RATE_HZ)
        )
        self._last_contact_time = -math.inf
        self._first_contact_time = math.nan
        self._is_pen_up = True

    def push(self, sample: Pen) -> list[Window]:
        gap_seconds = sample.t - self._last_contact_time
        windows = self._flush_buffer() if not 0 <= gap_seconds <= END_PAUSE_SECONDS else []
        if abs(gap_seconds) > _BUFFER_TIMEOUT_SECONDS:
            self._buffer.clear()
        if not sample.down:
            self._is_pen_up = True
        elif not 0 <= gap_seconds < 0.99 / _MAX_INPUT_RATE_HZ:
            self._append_sample(sample, gap_seconds)
            if self._buffered_seconds >= self._max_window_seconds:
                windows += self._flush_buffer()
        return windows

    def interrupt(self) -> list[Window]:
        self._is_pen_up = True
        return self._flush_buffer()

    def remainder(self) -> list[Window]:
        return []

    @property
    def _buffered_seconds(self) -> float:
        return self._buffer[-1][0] if self._buffer else 0.0

    def _append_sample(self, sample: Pen, gap_seconds: float) -> None:
        optional_columns = [
            math.nan if value is None else value
            for value in (sample.pressure, sample.azimuth, sample.altitude)
        ]
        starts_stroke = self._is_pen_up or not 0 < gap_seconds <= _MAX_STROKE_GAP_SECONDS
        writing_seconds = (
            round(self._buffered_seconds + min(abs(gap_seconds), MAX_PEN_UP_SECONDS), 5)
            if self._buffer
            else 0.0
        )
        self._first_contact_time = self._first_contact_time if self._buffer else sample.t
        self._buffer.append(
            (writing_seconds, sample.x, sample.y, float(not starts_stroke), *optional_columns)
        )
        self._last_contact_time, self._is_pen_up = sample.t, False

    def _flush_buffer(self) -> list[Window]:
        """Returns the buffer as a window if it is writing, and discards it if it is not.

        Input that is too short to score stays in the buffer, to be combined with later input.
        """
        duration_seconds = self._buffered_seconds
        if duration_seconds < _MIN_WINDOW_SECONDS:
            return []
        points = np.array(self._buffer)
        times, values = points[:, 0], points[:, 1:]
        values[:, :2] -= values[0, :2]
        values[:, :2] /= np.abs(values[:, :2]).max() or 1
        values[:, AZIMUTH] = np.unwrap(values[:, AZIMUTH], period=360)
        row_count = int(duration_seconds * _RATE_HZ + 1e-6)
        rows = resample(times, values, _RATE_HZ, row_count)
        rows[:, np.isnan(values).any(axis=0)] = np.nan
        for column, max_dead_levels in _MAX_DEAD_LEVELS.items():
            if len(np.unique(values[:, column])) <= max_dead_levels:
                rows[:, column] = np.nan
        # A point's contact flag applies to the interval that ends at that point.
        contact_seconds = np.cumsum(np.diff(times, prepend=0) * values[:, CONTACT])
        rows[:, CONTACT] = (
            np.diff(np.interp(np.arange(row_count + 1) / _RATE_HZ, times, contact_seconds)) * _RATE_HZ
        )
        if 0 < (reversal_count := _count_writing_reversals(rows)) < _MIN_REVERSALS_TO_SCORE:
            return []
        self._buffer.clear()
        if not reversal_count:
            return []
        return [
            Window(
                self._last_contact_time,
                rows.astype(np.float32),
                duration_seconds / STANDARD_WINDOW_SECONDS,
                start=self._first_contact_time,
            )
        ]


def _count_writing_reversals(rows: Floats) -> int:
    """Counts pen-down direction reversals along x and y in [samples, 6]. Returns 0 if it is not writing."""
    deltas = np.diff(rows[:, :2], axis=0)
    down_deltas = deltas[np.minimum(rows[1:, CONTACT], rows[:-1, CONTACT]) > 0.5]
    down_seconds = len(down_deltas) / _RATE_HZ
    if down_seconds < _MIN_PEN_DOWN_SECONDS:
        return 0
    down_length = np.hypot(*down_deltas.T).sum()
    # A stationary pen only jitters, and consecutive jitter deltas are uncorrelated.
    is_smooth = (down_deltas[1:] * down_deltas[:-1]).sum() > _MIN_DELTA_CORRELATION * (down_deltas**2).sum()
    reversal_count = sum(
        np.count_nonzero(np.diff(axis[np.abs(axis) > 0.2 * down_length / len(down_deltas)] > 0))
        for axis in down_deltas.T
    )
    is_writing = (
        is_smooth
        and down_length > _MIN_PEN_DOWN_FRACTION * np.hypot(*deltas.T).sum()
        and reversal_count >= max(_MIN_REVERSALS, _MIN_REVERSALS_PER_SECOND * down_seconds)
    )
    return int(reversal_count) if is_writing else 0
