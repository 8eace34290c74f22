"""Encodes the system's input events as lines of the native recording format."""

import json
import math
from collections.abc import Callable, Collection

from ..clock import DeviceClock, now

KEYSTROKE_SENSOR, MOUSE_SENSOR = "keystroke", "mouse"
MOVEMENT_INTERVAL_SECONDS = 0.0155
# While the mouse moves, its events accumulate for this long between reads, which avoids most wake-ups.
BATCH_SECONDS = 0.03


class MovementAccumulator:
    """Sums deltas or position changes, and emits (t, dx, dy) about every MOVEMENT_INTERVAL_SECONDS.

    It never emits an absolute position.
    """

    def __init__(self, emit: Callable[[float, int, int], object]) -> None:
        self._emit = emit
        self._dx = self._dy = 0
        self._last_event_time = self._last_emit_time = -math.inf
        self._position: tuple[int, int] | None = None

    def add_delta(self, t: float, dx: int, dy: int) -> None:
        if t - self._last_event_time >= MOVEMENT_INTERVAL_SECONDS:
            self.flush()
        self._dx += dx
        self._dy += dy
        self._last_event_time = t
        if t - self._last_emit_time >= MOVEMENT_INTERVAL_SECONDS:
            self.flush()

    def add_position(self, t: float, x: int, y: int) -> None:
        previous_position, self._position = self._position, (x, y)
        if previous_position:
            self.add_delta(t, x - previous_position[0], y - previous_position[1])

    def reset_position(self) -> None:
        """Clears the last position, so that the next one produces no delta."""
        self._position = None

    def flush(self) -> None:
        if self._dx or self._dy:
            dx, dy, self._dx, self._dy = self._dx, self._dy, 0, 0
            self._last_emit_time = self._last_event_time
            self._emit(self._last_event_time, dx, dy)


class InputEventEncoder:
    """Buffers the events of `sensors` as JSON lines. `event_time` is the system's timestamp, in seconds."""

    def __init__(self, sensors: Collection[str]) -> None:
        self.captures_keys, self._captures_mouse = KEYSTROKE_SENSOR in sensors, MOUSE_SENSOR in sensors
        self._clock, self._movement = DeviceClock(), MovementAccumulator(self._on_movement)
        self._lines: list[str] = []
        self._last_pointer_time, self._is_movement_injected = -math.inf, False

    def add_key(self, event_time: float, code: str | None, is_down: bool, is_injected: bool) -> None:
        if self.captures_keys:
            self._movement.flush()
            self._append_line(
                event_time, "key", code=code or "Unidentified", down=is_down, injected=is_injected
            )

    def add_position(self, event_time: float, x: int, y: int, is_injected: bool) -> None:
        self._is_movement_injected = is_injected
        self._movement.add_position(event_time, x, y)

    def add_button(self, event_time: float, button_name: str, is_down: bool, is_injected: bool) -> None:
        self._movement.flush()
        self._append_mouse_line(event_time, button=button_name, down=is_down, injected=is_injected)

    def add_scroll(self, event_time: float, notches: float, is_injected: bool) -> None:
        self._movement.flush()
        if self._captures_mouse and notches:
            self._append_mouse_line(event_time, scroll=notches, injected=is_injected)

    def pop_lines(self) -> list[str]:
        """Returns and clears the buffered lines."""
        self._movement.flush()
        lines, self._lines = self._lines, []
        return lines

    def _on_movement(self, event_time: float, dx: int, dy: int) -> None:
        self._append_mouse_line(event_time, dx=dx, dy=dy, injected=self._is_movement_injected)

    def _append_mouse_line(self, event_time: float, **fields: object) -> None:
        """Appends a mouse sample or, if the mouse sensor is off, at most one pointer sample a second."""
        if self._captures_mouse:
            self._append_line(event_time, "mouse", **fields)
        elif abs(event_time - self._last_pointer_time) >= 1:
            self._last_pointer_time = event_time
            self._append_line(event_time, "pointer")

    def _append_line(self, event_time: float, sample_type: str, **fields: object) -> None:
        self._lines.append(
            json.dumps({"type": sample_type, "t": self._clock.place(event_time, now()), **fields})
        )
