"""Segments mouse samples into windows of 10 s of active time.

A raw window is [steps, 3], resampled to STEP_SECONDS to hide the device's polling rate. Its columns are DX
and DY (pixels moved during the step) and HELD (the fraction of the step during which a button was down).
"""

import math

import numpy as np

from ..core.samples import Mouse
from ..core.windows import Window

DX, DY, HELD = range(3)
STEP_SECONDS = 0.02
WINDOW_SECONDS = 10.0
MIN_WINDOW_SECONDS = 4.0
IDLE_TIMEOUT_SECONDS = 10.0

# A longer gap between samples adds only this much active time.
_MAX_GAP_SECONDS = 0.3
# A sample's movement is spread over at most the polling interval of a slow remote desktop.
_MAX_POLL_SECONDS = 0.12
# Samples closer than this are merged, which bounds the buffer size.
_MIN_POLL_SECONDS = 0.002
_INJECTED_FRACTION_THRESHOLD = 0.3


class MouseSegmenter:
    """Emits non-overlapping windows. Scroll events are ignored, because no training set has any."""

    def __init__(self, window_seconds: float = WINDOW_SECONDS) -> None:
        self._window_seconds = window_seconds
        self._is_button_down = False
        self._last_sample_time = -math.inf
        self._reset_window()

    def push(self, sample: Mouse) -> list[Window]:
        if not (sample.dx or sample.dy or sample.button):
            return []
        gap_seconds = sample.t - self._last_sample_time
        windows = self.interrupt() if IDLE_TIMEOUT_SECONDS < gap_seconds < math.inf else []
        self._last_sample_time = sample.t
        gap_seconds = max(0.0, min(gap_seconds, _MAX_GAP_SECONDS))
        if gap_seconds > _MAX_POLL_SECONDS:
            self._advance_time(gap_seconds - _MAX_POLL_SECONDS)
            gap_seconds = _MAX_POLL_SECONDS
        self._x += sample.dx or 0
        self._y += sample.dy or 0
        self._advance_time(gap_seconds)
        if sample.button:
            # All buttons share one state, because a context menu can consume a release event.
            self._is_button_down = bool(sample.down)
        self._sample_count += 1
        self._injected_count += sample.injected
        return windows + self.remainder() if self._active_seconds >= self._window_seconds else windows

    def interrupt(self) -> list[Window]:
        self._is_button_down = False
        return []

    def remainder(self) -> list[Window]:
        if self._active_seconds < min(MIN_WINDOW_SECONDS, self._window_seconds):
            return []
        step_count = int(min(self._active_seconds, self._window_seconds) / STEP_SECONDS + 1e-6)
        times, *columns = np.array(self._cumulative_rows).T
        step_edges = np.arange(step_count + 1) * STEP_SECONDS
        rows = np.diff([np.interp(step_edges, times, column) for column in columns]).T / [1, 1, STEP_SECONDS]
        is_injected = self._injected_count >= _INJECTED_FRACTION_THRESHOLD * self._sample_count
        self._reset_window()
        window_count = round(step_count * STEP_SECONDS / WINDOW_SECONDS, 6)
        data = np.ascontiguousarray(rows, np.float32)
        return [Window(self._last_sample_time, data, window_count, flaw="machine" if is_injected else None)]

    def _reset_window(self) -> None:
        self._active_seconds = self._x = self._y = self._held_seconds = 0.0
        # Snapshots of (active_seconds, x, y, held_seconds).
        self._cumulative_rows = [(0.0, 0.0, 0.0, 0.0)]
        self._sample_count = self._injected_count = 0

    def _advance_time(self, seconds: float) -> None:
        """Adds `seconds` of active time, and records a snapshot of the cumulative values."""
        # Rounding removes floating-point error that depends on the clock's origin.
        self._active_seconds = round(self._active_seconds + seconds, 5)
        if self._is_button_down:
            self._held_seconds += seconds
        rows = self._cumulative_rows
        if len(rows) > 1 and self._active_seconds - rows[-2][0] < _MIN_POLL_SECONDS:
            rows.pop()
        rows.append((self._active_seconds, self._x, self._y, self._held_seconds))


class RollingMouseSegmenter(MouseSegmenter):
    """Also ends a window at an idle gap, so that no window mixes the users before and after the gap.

    Bursts shorter than MIN_WINDOW_SECONDS accumulate across gaps.
    """

    def interrupt(self) -> list[Window]:
        return super().interrupt() + self.remainder()
