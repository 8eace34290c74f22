"""Tracks whether somebody is at the computer."""

import math
from collections import deque

from ...models.core import registry
from ..events.event import Event

# Inputs further apart than this are reading or watching, not active use.
MAX_INPUT_GAP_SECONDS = 3.0
# A shorter burst of input, as from a mouse jiggler or a bumped desk, does not show that anyone is there.
MIN_BURST_SECONDS = 0.5
ABSENCE_SECONDS = 60.0
MAX_UNVOUCHED_SECONDS = 120.0

# A departure is this many windows of the owner's gait, close together, with the computer idle.
DEPARTURE_WINDOW_COUNT, DEPARTURE_SPAN_SECONDS, DEPARTURE_IDLE_SECONDS = 2, 15.0, 10.0
MIN_DEPARTURE_INTERVAL_SECONDS = 60.0


class ActivityTracker:
    def __init__(self) -> None:
        self.active_seconds = 0.0
        """The total duration of active use."""
        self._unvouched_seconds: float | None = 0.0
        """Active use since the first absence after the owner was last recognized, or None before one."""
        self._last_input_time = self._last_active_time = -math.inf
        self._burst_start_time = self._last_presence_time = -math.inf

    @property
    def is_overdue(self) -> bool:
        return (self._unvouched_seconds or 0) >= MAX_UNVOUCHED_SECONDS

    def record_input(self, t: float, *, active: bool, verifiable: bool) -> None:
        """Use counts as unvouched only while it is `verifiable`, so that the owner's would be recognized."""
        if t - self._last_input_time > MAX_INPUT_GAP_SECONDS:
            self._burst_start_time = t
        self._last_input_time = t
        if t - self._burst_start_time >= MIN_BURST_SECONDS:
            follows_absence = self._burst_start_time - self._last_presence_time >= ABSENCE_SECONDS
            if self._unvouched_seconds is None and follows_absence:
                self._unvouched_seconds = 0.0
            self._last_presence_time = t
        if active:
            gap_seconds, self._last_active_time = t - self._last_active_time, t
            if gap_seconds <= MAX_INPUT_GAP_SECONDS:
                self.active_seconds += gap_seconds
                if verifiable and self._unvouched_seconds is not None:
                    self._unvouched_seconds += gap_seconds

    def record_owner(self, t: float) -> None:
        self._unvouched_seconds, self._last_presence_time = None, t


class DepartureDetector:
    def __init__(self) -> None:
        self._last_input_time = self._last_departure_time = -math.inf
        self._window_times: deque[float] = deque(maxlen=DEPARTURE_WINDOW_COUNT)

    def record_presence(self, t: float) -> None:
        """Records input at the computer."""
        self._last_input_time = t

    def detect_departure(self, event: Event) -> bool:
        """Returns whether this event shows the owner leaving."""
        if event.kind != "score" or (event.llr or 0) <= 0:
            return False
        if not registry.get_modality(event.modality or "").implies_absence:
            return False
        self._window_times.append(event.t)
        is_leaving = (
            len(self._window_times) == DEPARTURE_WINDOW_COUNT
            and event.t - self._window_times[0] < DEPARTURE_SPAN_SECONDS
            and event.t - self._last_input_time > DEPARTURE_IDLE_SECONDS
            and event.t - self._last_departure_time > MIN_DEPARTURE_INTERVAL_SECONDS
        )
        if is_leaving:
            self._last_departure_time = event.t
        return is_leaving
