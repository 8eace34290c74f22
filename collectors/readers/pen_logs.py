"""Reads the files of handwriting data sets: SVC2004, .svc (as in EMOTHAW) and IAM-OnDB."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

from ...models.core.errors import StillmeError
from ...models.core.samples import Pen
from .text import MAX_NUMBER, NumberedLines, read_space_separated_rows

_MAX_PRESSURE = 1023
_MAX_ANGLE_DECIDEGREES = 100_000
_MAX_XML_BYTES = 64 * 2**20
_SVC2004_FILE_PATTERN = re.compile(r"u\d+s(\d+)\.txt", re.IGNORECASE)


def is_point_list(first_lines: list[tuple[int, str]]) -> bool:
    """Returns whether `first_lines` start an SVC2004 or .svc point list.

    The format is a point count, then rows of x, y, time, contact and optional azimuth, altitude, pressure.
    """
    count_fields, point_fields = (
        (line.split() for _, line in first_lines[:2]) if len(first_lines) > 1 else ([], [])
    )
    return len(count_fields) == 1 and count_fields[0].isdecimal() and len(point_fields) in (4, 7)


def parse_svc2004_session(path: Path) -> int | None:
    """Returns the session number for an SVC2004 file name, or None for any other name.

    Files 1 to 10 are session 1, and 11 to 20 are session 2. The rest are forgeries, returned as session 0.
    """
    match = _SVC2004_FILE_PATTERN.fullmatch(path.name)
    return match and (0 if int(match[1]) > 20 else 1 + (int(match[1]) > 10))


def read_point_list(lines: NumberedLines, column_count: int, path: Path) -> Iterator[Pen]:
    """Reads an SVC2004 or .svc file as pen samples.

    A contact of zero marks a point in the air in .svc files, and the first point of a stroke in SVC2004.
    """
    has_in_air_points = path.suffix.lower() == ".svc"
    expected_count, point_count, previous_sample = int(next(lines)[1].strip()[:20]), 0, None
    for row in read_space_separated_rows(lines, column_count, path):
        point_count += 1
        x, y, time_ms, contact, *optional_values = (
            row.parse_number(index, f"column {index + 1}") for index in range(column_count)
        )
        # In SVC2004 the y axis points up; in .svc files the tablet is rotated by 90 degrees.
        x, y = (-y, -x) if has_in_air_points else (x, -y)
        if previous_sample and time_ms / 1000 < previous_sample.t:
            raise row.create_error("time runs backwards")
        if previous_sample and not contact and not has_in_air_points:
            yield Pen(previous_sample.t, previous_sample.x, previous_sample.y, False)
        if max(map(abs, optional_values[:2]), default=0) > _MAX_ANGLE_DECIDEGREES:
            raise row.create_error("the pen's angles must be in tenths of a degree")
        pressure_and_angles = (
            (
                min(max(optional_values[2] / _MAX_PRESSURE, 0), 1),
                optional_values[0] / 10,
                optional_values[1] / 10,
            )
            if optional_values
            else ()
        )
        yield (
            previous_sample := Pen(
                time_ms / 1000, x, y, bool(contact) or not has_in_air_points, *pressure_and_angles
            )
        )
    if point_count < expected_count:
        raise StillmeError(f"{path}: truncated: it has {point_count} of its {expected_count} points")


def read_iam(path: Path) -> Iterator[Pen]:
    """Reads an IAM-OnDB XML file as pen samples."""
    if path.stat().st_size > _MAX_XML_BYTES:
        raise StillmeError(f"{path}: over the limit of {_MAX_XML_BYTES // 2**20} MiB")
    try:
        strokes = ElementTree.parse(path).iterfind(".//Stroke")
    except (ParseError, DefusedXmlException, LookupError, ValueError) as error:
        raise StillmeError(f"{path}: {error}") from None
    latest_time = -math.inf
    for stroke_number, stroke in enumerate(strokes, 1):
        points = [
            _parse_point(element, f"{path}: stroke {stroke_number}") for element in stroke.iterfind("Point")
        ]
        for t, x, y in points:
            if t < latest_time:
                raise StillmeError(f"{path}: stroke {stroke_number}: time runs backwards")
            latest_time = t
            yield Pen(t, x, y, True)
        if points:
            yield Pen(*points[-1], False)


def _parse_point(element: Element, origin: str) -> tuple[float, float, float]:
    try:
        t, x, y = (float(element.attrib[name]) for name in ("time", "x", "y"))
    except KeyError, ValueError:
        t = x = y = math.nan
    if not abs(t) + abs(x) + abs(y) <= MAX_NUMBER:
        raise StillmeError(f"{origin}: a point needs numbers for x, y and time")
    return t, x, y
