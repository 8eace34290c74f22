"""Converts tables of pointer positions, such as those of SapiMouse and Balabit, to relative movement."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, pairwise
from pathlib import Path
from statistics import median

from ...models.core.errors import StillmeError
from ...models.core.samples import Mouse
from .text import Header, NumberedLines, Row, find_header, read_rows

Position = tuple[float, str, str, float, float]
"""(seconds, event, button, x, y), where event is `move`, `down`, `up`, `scroll_up` or `scroll_down`."""

# Balabit logs this value while the pointer is outside the remote desktop.
_OFF_SCREEN_COORDINATE = 65535
# Balabit uses seconds and SapiMouse milliseconds under the same column name, so the unit is detected.
_UNIT_DETECTION_ROWS, _MAX_MEDIAN_INTERVAL_SECONDS = 500, 0.5
_MAX_OUT_OF_ORDER_SECONDS = 1.0
_EVENTS_BY_STATE = {
    "move": "move",
    "drag": "move",
    "pressed": "down",
    "released": "up",
    "up": "scroll_up",
    "down": "scroll_down",
}
_AMBIGUOUS_NUMBER_PATTERN = re.compile(r"\s*-?\d{1,3}[.,]\d{3}\s*")
_BUTTONS = ("left", "right", "middle")
_SCROLL_DELTAS = {"scroll_up": 1, "scroll_down": -1}


def convert_positions(positions: Iterable[Position]) -> Iterator[Mouse]:
    """Converts absolute positions to relative movement, button and scroll samples."""
    previous_point: tuple[float, float] | None = None
    for t, event, button, x, y in positions:
        if event in _SCROLL_DELTAS:
            # Scroll rows have no valid position.
            yield Mouse(t, scroll=_SCROLL_DELTAS[event])
            continue
        point = (x, y) if _OFF_SCREEN_COORDINATE not in (x, y) else None
        if previous_point and point and point != previous_point:
            yield Mouse(t, x - previous_point[0], y - previous_point[1])
        previous_point = point
        if event != "move":
            yield Mouse(t, button=button or "left", down=event == "down")


def find_mouse_log_header(first_lines: Sequence[tuple[int, str]]) -> Header | None:
    return find_header(first_lines, ("client[ _]timestamp", "button", "state", "x", "y"))


def read_mouse_log(lines: NumberedLines, header: Header, path: Path) -> Iterator[Mouse]:
    rows = read_rows(lines, header, path)
    first_rows = list(islice(rows, _UNIT_DETECTION_ROWS))
    times = [row.parse_time(0, header.column_names[0]) for row in first_rows]
    median_interval = median(
        [later - earlier for earlier, later in pairwise(times) if later > earlier] or [1]
    )
    if median_interval > 1000 * _MAX_MEDIAN_INTERVAL_SECONDS:
        raise StillmeError(f"{path}: {header.column_names[0]} must be in seconds or milliseconds")
    units_per_second = 1 if median_interval < _MAX_MEDIAN_INTERVAL_SECONDS else 1000
    return convert_positions(_parse_positions(chain(first_rows, rows), units_per_second))


def _parse_positions(rows: Iterable[Row], units_per_second: int) -> Iterator[Position]:
    latest_time = -math.inf
    for row in rows:
        button, state = (cell.strip().lower() for cell in row.cells[1:3])
        if state not in _EVENTS_BY_STATE:
            raise row.create_error("state must be Move, Drag, Pressed, Released, Up or Down")
        t = row.parse_time(0, "client timestamp") / units_per_second
        if t < latest_time - _MAX_OUT_OF_ORDER_SECONDS:
            raise row.create_error("time runs backwards")
        if any(map(_AMBIGUOUS_NUMBER_PATTERN.fullmatch, row.cells[3:])):
            raise row.create_error("x and y must have no thousands separator, nor exactly three decimals")
        latest_time, x, y = max(latest_time, t), row.parse_number(3, "x"), row.parse_number(4, "y")
        yield latest_time, _EVENTS_BY_STATE[state], button if button in _BUTTONS else "other", x, y
