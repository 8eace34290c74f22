"""Reads the files of the Aalto 136M Keystrokes data set: `<participant>_keystrokes.txt`."""

import logging
from collections.abc import Iterator, Sequence

from ...models.core.errors import StillmeError
from ...models.core.samples import Key
from .key_logs import check_time_resolution, create_key_events, create_multiple_subjects_error
from .key_names import BROWSER_KEYCODES, UNKNOWN_KEY
from .text import Header, NumberedLines, Row, find_header, read_rows

_COLUMN_PATTERNS = ("keycode", "press[ _]?time", "release[ _]?time", "participant[ _]?id")
# Rows are not in time order, so the whole file is sorted in memory. A real file has about 1,000 rows.
_MAX_ROWS = 1_000_000
# The original files have a few rows that are split by a typed line break or tab.
_MAX_INVALID_FRACTION, _MAX_INVALID_ROWS = 0.05, 1000

log = logging.getLogger(__name__)


def find_aalto_header(first_lines: Sequence[tuple[int, str]]) -> Header | None:
    return find_header(first_lines, _COLUMN_PATTERNS) or find_header(first_lines, _COLUMN_PATTERNS[:3])


def read_aalto_log(lines: NumberedLines, header: Header, origin: object) -> Iterator[Key]:
    """Yields one subject's key events in time order, skipping a limited number of invalid rows."""
    # Auto-repeat produces several rows with the same release time; the earliest press is the real one.
    press_times: dict[tuple[str, float], float] = {}
    row_errors: list[StillmeError] = []
    subject, valid_count = None, 0

    def skip_row(error: StillmeError) -> None:
        row_errors.append(error)
        if len(row_errors) > _MAX_INVALID_ROWS:
            raise StillmeError(f"{row_errors[0]}; more than {_MAX_INVALID_ROWS:,} rows are invalid")

    for row in read_rows(lines, header, origin, is_quoted=False, on_invalid_row=skip_row):
        try:
            code, press_ms, release_ms = _parse_keystroke(row)
        except StillmeError as error:
            skip_row(error)
            continue
        row_subject = "".join(row.cells[3:]).strip()
        if (subject := subject or row_subject) != row_subject:
            raise create_multiple_subjects_error(origin, subject, row_subject)
        if (valid_count := valid_count + 1) > _MAX_ROWS:
            raise row.create_error(f"over the limit of {_MAX_ROWS:,} rows")
        press_times[code, release_ms] = min(press_ms, press_times.get((code, release_ms), press_ms))
    row_count = valid_count + len(row_errors)
    if len(row_errors) > _MAX_INVALID_FRACTION * row_count:
        raise StillmeError(
            f"{row_errors[0]}; {len(row_errors):,} of {row_count:,} rows are invalid, "
            f"over the limit of {_MAX_INVALID_FRACTION:.0%}"
        )
    if row_errors:
        log.warning("skipped %d of %d rows; first error: %r", len(row_errors), row_count, str(row_errors[0]))
    check_time_resolution(sorted(press_times.values()), "PRESS_TIME", origin)
    yield from create_key_events(
        (code, press_ms, release_ms) for (code, release_ms), press_ms in press_times.items()
    )


def _parse_keystroke(row: Row) -> tuple[str, float, float]:
    code = BROWSER_KEYCODES.get(int(row.parse_number(0, "KEYCODE")), UNKNOWN_KEY)
    press_ms, release_ms = row.parse_time(1, "PRESS_TIME"), row.parse_time(2, "RELEASE_TIME")
    if release_ms < press_ms:
        raise row.create_error("time runs backwards: RELEASE_TIME is before PRESS_TIME")
    return code, press_ms, release_ms
