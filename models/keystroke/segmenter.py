"""Segments key events into windows of 250 events, and into the 50-event pieces that are used as evidence."""

import math
from collections import deque
from itertools import islice
from typing import Literal

import numpy as np

from ..core.samples import Key, KeyRepeatFilter
from ..core.windows import Window
from .layout import get_key_index
from .quality import INJECTED_FRACTION_THRESHOLD

WINDOW_EVENTS = 250
MAX_GAP_SECONDS = 10.0
_HOP_EVENTS = 50
_PIECE_EVENTS = 50
_MIN_KEYSTROKES = 10
# An input method or a text expander injects events just after real ones.
_INJECTION_DELAY_SECONDS = 3.0

type _Keystroke = tuple[int, int, float, float, bool]
"""The press's sequence number, the KEY, GAP and HOLD columns, and the injected flag."""


class KeystrokeSegmenter:
    """Emits non-overlapping windows of `window_events` key events."""

    def __init__(self, window_events: int = WINDOW_EVENTS) -> None:
        # One entry per event: the completed keystroke for a release, None for a press.
        self._buffer: deque[_Keystroke | None] = deque(maxlen=window_events)
        self._window_events = window_events
        self._pending_event_count = 0
        self._press_count = 0
        self._last_event_time, self._last_real_event_time = 0.0, -math.inf
        self._reset_stream()

    def push(self, sample: Key) -> list[Window]:
        if not self._append_event(sample) or self._pending_event_count < self._window_events:
            return []
        return self._flush_pending_events("whole")

    def interrupt(self) -> list[Window]:
        self._reset_stream()
        return []

    def remainder(self) -> list[Window]:
        return self._flush_pending_events("whole")

    def _reset_stream(self) -> None:
        self._repeat_filter = KeyRepeatFilter()
        # By key index: the sequence number, time and gap of each press that awaits its release.
        self._open_presses: dict[int, tuple[int, float, float]] = {}
        self._last_press_time: float | None = None

    def _append_event(self, sample: Key) -> bool:
        """Buffers `sample`, and returns False if it is dropped instead."""
        if not sample.injected:
            self._last_real_event_time = sample.t
        elif 0 <= sample.t - self._last_real_event_time < _INJECTION_DELAY_SECONDS:
            return False
        if not self._repeat_filter.accepts(sample):
            return False
        self._last_event_time = t = sample.t
        key_index = get_key_index(sample.code)
        if sample.down:
            gap_seconds = MAX_GAP_SECONDS if self._last_press_time is None else t - self._last_press_time
            self._press_count += 1
            self._open_presses[key_index] = (self._press_count, t, min(gap_seconds, MAX_GAP_SECONDS))
            self._last_press_time = t
            self._buffer.append(None)
        else:
            press = self._open_presses.pop(key_index, None)
            self._buffer.append(press and (press[0], key_index, press[2], t - press[1], sample.injected))
        self._pending_event_count += 1
        return True

    def _flush_pending_events(self, role: Literal["whole", "piece"]) -> list[Window]:
        """Creates a window from the events since the previous flush."""
        event_count, self._pending_event_count = self._pending_event_count, 0
        return self._create_window(event_count, role)

    def _create_window(self, event_count: int, role: Literal["whole", "piece", "summary"]) -> list[Window]:
        """Returns one window of the last `event_count` events, or none if they hold too few keystrokes."""
        keystrokes = sorted(filter(None, islice(self._buffer, len(self._buffer) - event_count, None)))
        if len(keystrokes) < max(_MIN_KEYSTROKES, event_count // 4):
            return []
        table = np.array(keystrokes, float)
        # Rounding removes floating-point error that depends on the clock's origin.
        rows = table[:, 1:4].round(4).astype(np.float32)
        is_injected = table[:, 4].mean() >= INJECTED_FRACTION_THRESHOLD
        window_count = event_count / WINDOW_EVENTS
        return [Window(self._last_event_time, rows, window_count, role, "machine" if is_injected else None)]


class RollingKeystrokeSegmenter(KeystrokeSegmenter):
    """Emits a piece every 50 events and, from event 250 on, a summary of the last 250 events every 50.

    An idle gap also ends a piece, so that no piece mixes the users before and after the gap.
    """

    def __init__(self, *, emits_summaries: bool = True) -> None:
        super().__init__()
        self._events_until_summary = WINDOW_EVENTS if emits_summaries else -1
        self._has_piece_since_idle = False

    def push(self, sample: Key) -> list[Window]:
        windows = self._flush_on_idle() if sample.t - self._last_event_time > MAX_GAP_SECONDS else []
        if not self._append_event(sample):
            return windows
        if self._pending_event_count == _PIECE_EVENTS:
            self._has_piece_since_idle = True
            windows += self._flush_pending_events("piece")
        self._events_until_summary -= 1
        if not self._events_until_summary:
            self._events_until_summary = _HOP_EVENTS
            windows += self._create_window(WINDOW_EVENTS, "summary")
        return windows

    def interrupt(self) -> list[Window]:
        self._reset_stream()
        return self._flush_on_idle()

    def remainder(self) -> list[Window]:
        return self._flush_pending_events("piece")

    def _flush_on_idle(self) -> list[Window]:
        """Ends the current piece. Bursts too short for a piece accumulate, or they would never be scored."""
        had_piece, self._has_piece_since_idle = self._has_piece_since_idle, False
        should_flush = had_piece or self._pending_event_count >= 2 * _MIN_KEYSTROKES + 2
        return self._flush_pending_events("piece") if should_flush else []
