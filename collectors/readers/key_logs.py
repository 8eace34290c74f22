"""Reads key logs: tables with one row per keystroke, or one row per press and release."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, groupby, islice, pairwise
from statistics import median
from typing import NamedTuple

from ...models.core.errors import StillmeError
from ...models.core.samples import Key, Sample, concatenate_streams
from .key_names import MIN_ROWS_TO_CHECK, ColumnOptions, TimeUnit, select_key_decoder
from .text import Header, NumberedLines, Row, find_header, read_rows

BLOCK_ROWS = 1000
# Keystrokes may be in any order, so a whole session is sorted in memory.
MAX_KEYSTROKE_ROWS = 5_000_000
MAX_SESSIONS = 1_000_000
MILLISECONDS_PER_UNIT: dict[TimeUnit, float] = {"s": 1000, "ms": 1, "us": 1e-3, "ns": 1e-6}
REQUIRED_COLUMNS_HINT = (
    "a key log needs the columns key, press and hold (or release), or key, direction and time; "
    "use --columns if they have other names"
)

# The median time between presses. The range spans a factor of 1,000, so exactly one unit fits.
_PRESS_INTERVAL_RANGE_MS = (5, 5000)
_REJECTED_RESOLUTION_MS = 100
_UNIT_PATTERNS: dict[TimeUnit, str] = {
    "s": "s|secs?|seconds",
    "ms": "ms|millis|milliseconds",
    "us": "us|micros|microseconds",
    "ns": "ns|nanos|nanoseconds",
}
_UNIT_SUFFIX = rf"(?:[ _]+[(\[]?(?:{'|'.join(_UNIT_PATTERNS.values())})[)\]]?)?"
_COLUMN_PATTERNS = {
    "key": "key|key[ _]?(code|name)|code",
    "press": f"(key[ _]?)?(press|down)([ _]?time)?{_UNIT_SUFFIX}",
    "hold": f"(hold|dwell)([ _]?time)?{_UNIT_SUFFIX}",
    "release": f"(key[ _]?)?(release|up)([ _]?time)?{_UNIT_SUFFIX}",
    "time": f"time(stamp)?{_UNIT_SUFFIX}",
    "direction": "direction|event|action",
    "user": "(user|participant|subject|person)([ _]?(id|name))?",
    "session": "session([ _]?id)?",
}
_REQUIRED_ROLE_SETS = (("key", "press", "hold"), ("key", "press", "release"), ("key", "time", "direction"))
_IS_PRESS_BY_DIRECTION = {
    **dict.fromkeys(("0", "0.0", "0,0", "down", "keydown", "press", "pressed"), True),
    **dict.fromkeys(("1", "1.0", "1,0", "up", "keyup", "release", "released"), False),
}


class KeyLogLayout(NamedTuple):
    """The header of a key log, and how to interpret its columns."""

    header: Header
    roles: Sequence[str]
    """The role of each selected column: the three required ones, then `user` and `session` if present."""
    columns: ColumnOptions


class KeyLogEntry(NamedTuple):
    """One row of a key log. A row for a single press or release has None as the other time."""

    user: str
    session: str
    code: str
    press_ms: float | None
    release_ms: float | None


def detect_key_log_layout(
    first_lines: Sequence[tuple[int, str]], columns: ColumnOptions
) -> KeyLogLayout | None:
    custom_patterns = {role: re.escape(name) for role in _COLUMN_PATTERNS if (name := getattr(columns, role))}
    for required_roles in _REQUIRED_ROLE_SETS:
        for optional_roles in (("user", "session"), ("user",), ("session",), ()):
            roles = (*required_roles, *optional_roles)
            patterns = [custom_patterns.get(role, _COLUMN_PATTERNS[role]) for role in roles]
            if custom_patterns.keys() <= set(roles) and (header := find_header(first_lines, patterns)):
                return KeyLogLayout(header, roles, columns)
    return None


def read_key_log(lines: NumberedLines, layout: KeyLogLayout, origin: object) -> Iterator[Sample]:
    """Yields the key events of a single subject's log. Raises StillmeError at a second subject."""
    entries = read_entries(lines, layout, origin)
    if first_entry := next(entries, None):

        def get_session(entry: KeyLogEntry) -> str:
            if entry.user != first_entry.user:
                raise create_multiple_subjects_error(origin, first_entry.user, entry.user)
            return entry.session

        sessions = groupby(chain([first_entry], entries), get_session)
        if "session" in layout.roles:
            yield from concatenate_streams(create_session_events(group, origin) for _, group in sessions)
        else:
            yield from chain.from_iterable(create_session_events(group, origin) for _, group in sessions)


def read_entries(lines: NumberedLines, layout: KeyLogLayout, origin: object) -> Iterator[KeyLogEntry]:
    """Yields the parsed rows, validating their times in blocks of BLOCK_ROWS."""
    rows = read_rows(lines, layout.header, origin)
    if block := list(islice(rows, BLOCK_ROWS)):
        parse_entry = _create_entry_parser(block, layout, origin)
    while block:
        entries = list(map(parse_entry, block))
        check_time_resolution(
            [entry.press_ms for entry in entries if entry.press_ms is not None],
            layout.header.column_names[1],
            origin,
        )
        if layout.roles[2] != "direction":
            hold_times_ms = [(entry.release_ms or 0) - (entry.press_ms or 0) for entry in entries]
            check_hold_times(hold_times_ms, layout.header.column_names[2], origin)
        yield from entries
        block = list(islice(rows, BLOCK_ROWS))


def create_session_events(entries: Iterable[KeyLogEntry], origin: object) -> Iterator[Key]:
    """Converts the entries of one session to key events in time order."""
    keystrokes = []
    for _, _, code, press_ms, release_ms in entries:
        if press_ms is None or release_ms is None:
            yield Key((press_ms or release_ms or 0) / 1000, code, release_ms is None)
            continue
        keystrokes.append((code, press_ms, release_ms))
        if len(keystrokes) > MAX_KEYSTROKE_ROWS:
            raise StillmeError(f"{origin}: over the limit of {MAX_KEYSTROKE_ROWS:,} rows")
    yield from create_key_events(keystrokes)


def create_key_events(keystrokes: Iterable[tuple[str, float, float]]) -> list[Key]:
    """Converts (code, press_ms, release_ms) keystrokes to key events in time order."""
    events = [
        Key(time_ms / 1000, code, is_press)
        for code, press_ms, release_ms in sorted(keystrokes, key=lambda keystroke: keystroke[1])
        for time_ms, is_press in ((press_ms, True), (release_ms, False))
    ]
    return sorted(events, key=lambda event: event.t)


def parse_unit_suffix(column_name: str) -> TimeUnit | None:
    """Returns the unit that `column_name` ends with, as in `press_ms` or `time (s)`."""
    units = (
        unit
        for unit, pattern in _UNIT_PATTERNS.items()
        if re.search(rf"[ _(\[]({pattern})[)\]]?$", column_name)
    )
    return next(units, None)


def detect_time_unit(press_times: Sequence[float], column_name: str, origin: object) -> TimeUnit:
    """Returns the unit in which `press_times` have a plausible typing speed.

    Raises StillmeError if no unit fits, or if `column_name` declares a different one.
    """
    declared_unit = parse_unit_suffix(column_name)
    intervals = [abs(later - earlier) for earlier, later in pairwise(press_times)]
    if len(press_times) < MIN_ROWS_TO_CHECK or not (median_interval := median(intervals)):
        return declared_unit or "ms"
    min_ms, max_ms = _PRESS_INTERVAL_RANGE_MS
    detected_unit = next(
        (unit for unit, scale in MILLISECONDS_PER_UNIT.items() if min_ms <= median_interval * scale < max_ms),
        None,
    )
    if detected_unit is None or declared_unit not in (None, detected_unit):
        raise StillmeError(
            f"{origin}: the median interval in column {column_name} is {median_interval:g}"
            f"{f' {declared_unit}' if declared_unit else ''}, which is implausible for typing; "
            f"specify the unit, as in --columns unit={detected_unit or 'ms'}"
        )
    return detected_unit


def check_time_resolution(press_times_ms: Sequence[float], column_name: str, origin: object) -> None:
    """Raises StillmeError if the times are rounded to _REJECTED_RESOLUTION_MS or more."""
    intervals_ms = [round(later - earlier) for earlier, later in pairwise(press_times_ms)]
    is_too_coarse = (
        math.gcd(*intervals_ms) % _REJECTED_RESOLUTION_MS == 0
        or intervals_ms.count(0) > len(intervals_ms) / 2
    )
    if len(press_times_ms) >= MIN_ROWS_TO_CHECK and is_too_coarse:
        raise StillmeError(
            f"{origin}: the times in column {column_name} are rounded to a tenth of a second or more; "
            "if a spreadsheet has rounded them, use the original file"
        )


def check_hold_times(hold_times_ms: Sequence[float], column_name: str, origin: object) -> None:
    """Raises StillmeError if the median hold time is implausible, which indicates a wrong unit."""
    if len(hold_times_ms) >= MIN_ROWS_TO_CHECK and not (
        median(hold_times_ms) == 0 or 0.9 <= median(hold_times_ms) < 5000
    ):
        raise StillmeError(
            f"{origin}: column {column_name} gives a median hold time of {median(hold_times_ms):g} ms, "
            "which is implausible; check its unit"
        )


def create_multiple_subjects_error(origin: object, first_subject: str, second_subject: str) -> StillmeError:
    return StillmeError(
        f"{origin}: the table has multiple users, such as {first_subject[:40]!r} and "
        f"{second_subject[:40]!r}. A recording must have one user; only `evaluate` and `train` accept more"
    )


def _create_entry_parser(
    first_rows: Sequence[Row], layout: KeyLogLayout, origin: object
) -> Callable[[Row], KeyLogEntry]:
    """Detects the time unit and the key encoding in `first_rows`, and returns a parser for all rows."""
    # The third column holds the hold time, the release time or the direction.
    (_, time_name, third_name, *_), third_role = layout.header.column_names, layout.roles[2]
    decode_key = select_key_decoder([row.cells[0] for row in first_rows], layout.columns.keys, origin)
    press_times = [
        row.parse_time(1, time_name) for row in first_rows if third_role != "direction" or _is_press(row)
    ]
    unit = (
        "ms"
        if first_rows[0].is_date(1)
        else layout.columns.unit or detect_time_unit(press_times, time_name, origin)
    )
    time_scale = MILLISECONDS_PER_UNIT[unit]
    third_scale = MILLISECONDS_PER_UNIT[layout.columns.unit or parse_unit_suffix(third_name) or unit]
    # Keyed by the hash of user and session, so that long names are not retained.
    last_times_ms: dict[int, float] = {}

    def parse_entry(row: Row) -> KeyLogEntry:
        if not row.cells[0]:
            raise row.create_error("the key is missing")
        labels = dict(zip(layout.roles[3:], row.cells[3:], strict=True))
        session_id = labels.get("user", "").strip(), labels.get("session", "").strip()
        code, time_ms = decode_key(row.cells[0]), row.parse_time(1, time_name) * time_scale
        if third_role == "direction":
            if time_ms < last_times_ms.get(hash(session_id), -math.inf):
                raise row.create_error("time runs backwards")
            last_times_ms[hash(session_id)] = time_ms
            if len(last_times_ms) > MAX_SESSIONS:
                raise row.create_error(f"over the limit of {MAX_SESSIONS:,} sessions")
            return (
                KeyLogEntry(*session_id, code, time_ms, None)
                if _is_press(row)
                else KeyLogEntry(*session_id, code, None, time_ms)
            )
        third_ms = row.parse_time(2, third_name) * (1 if row.is_date(2) else third_scale)
        release_ms = time_ms + third_ms if third_role == "hold" else third_ms
        if release_ms < time_ms:
            raise row.create_error("time runs backwards: the release is before the press")
        return KeyLogEntry(*session_id, code, time_ms, release_ms)

    return parse_entry


def _is_press(row: Row) -> bool:
    is_press = _IS_PRESS_BY_DIRECTION.get(row.cells[2].strip().lower())
    if is_press is None:
        raise row.create_error("direction must be 0 or down for a press, and 1 or up for a release")
    return is_press
