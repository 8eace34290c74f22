"""Converts accelerometer and gyroscope tables to IMU samples: phone exports, HAPT and BB-MAS."""

import heapq
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from statistics import fmean, median

from ...models.core.dataset import LabeledSpan
from ...models.core.errors import StillmeError
from ...models.core.samples import Imu
from ..motion import MAX_READING_MAGNITUDE, MotionAligner, Reading, Sensor
from .text import Row, read_columns, read_space_separated_rows, read_table_lines

type _TableReader = Callable[[], Iterable[Row]]
"""Returns one sensor's (seconds, x, y, z) rows from the beginning, on every call."""

_STANDARD_GRAVITY = 9.80665
# Phones occasionally deliver a reading out of order; a larger step back indicates a different fault.
_MAX_OUT_OF_ORDER_SECONDS = 0.5
_ALIGNMENT_BATCH_SIZE = 512
_RESOLUTION_CHECK_READINGS = 40
_MAX_RESOLUTION_SECONDS = 0.09

_GYROSCOPE_NAMES = ("gyroscope", "gyroscoperotationrate", "gyroscopeuncalibrated")
_TOTAL_ACCELERATION_NAMES = ("totalacceleration", "accelerationwithg")
SENSOR_NAMES = {
    *_GYROSCOPE_NAMES,
    *_TOTAL_ACCELERATION_NAMES,
    "accelerometer",
    "accelerometeruncalibrated",
    "gravity",
    "rawdata",
}

_HAPT_RATE_HZ = 50
_HAPT_LABELS_FILE = "labels.txt"
_HAPT_ACTIVITIES = {1: "walk", 2: "upstairs", 3: "downstairs", 4: "sit", 5: "stand", 6: "lie"}
_HAPT_FILE_PATTERN = re.compile(r"(acc|gyro)_exp(\d+)_user\d+\.txt", re.IGNORECASE)
_BBMAS_FILE_PATTERN = re.compile(r"\d+_\w+_(accelerometer|gyroscope)_.*\.csv", re.IGNORECASE)


def normalize_sensor_name(name: str) -> str:
    return re.sub("[ _]", "", name.lower())


class PhoneExport:
    """The sensor tables of one export from Sensor Logger or phyphox."""

    def __init__(
        self, origin: object, tables: Mapping[str, _TableReader], metadata_words: Collection[str] = ()
    ) -> None:
        """Takes `tables` by normalized sensor name, and the lowercase words of Sensor Logger's metadata."""
        self._origin, self._tables = origin, tables
        # Sensor Logger on iOS negates acceleration, unless its `standardisation` option is true.
        self._sign = -1 if "ios" in metadata_words and "true" not in metadata_words else 1

    def read_samples(self) -> Iterator[Imu]:
        acceleration_streams = self._select_acceleration_streams()
        gyroscope_name = next(filter(self._tables.__contains__, _GYROSCOPE_NAMES), None)
        if gyroscope_name is None:
            raise StillmeError(
                f"{self._origin}: no Gyroscope.csv with readings; record with Gyroscope switched on"
            )
        yield from _align_streams(*acceleration_streams, self._read_table(gyroscope_name, "gyro"))

    def _select_acceleration_streams(self) -> list[Iterable[Reading]]:
        """Returns the best source of acceleration including gravity.

        A table's name does not say whether it includes gravity, so its magnitude decides.
        """
        sign = self._sign
        for name in (*_TOTAL_ACCELERATION_NAMES, "accelerometer", "rawdata"):
            if name in self._tables and self._estimate_gravity(name) > _STANDARD_GRAVITY / 2.5:
                return [self._read_table(name, "total", sign)]
        if {"accelerometer", "gravity"} <= self._tables.keys():
            return [
                self._read_table("accelerometer", "linear", sign),
                self._read_table("gravity", "gravity", sign),
            ]
        if "accelerometeruncalibrated" in self._tables:
            scale = _STANDARD_GRAVITY if self._estimate_gravity("accelerometeruncalibrated") < 2 else 1
            return [self._read_table("accelerometeruncalibrated", "total", sign * scale)]
        raise StillmeError(
            f"{self._origin}: no acceleration with gravity; record with Accelerometer and Gravity switched on"
        )

    def _estimate_gravity(self, table_name: str) -> float:
        """Returns the median magnitude of the mean vector of a block of readings, in the table's unit.

        The blocks are short, so that the phone rotates little within one.
        """
        vectors = [reading.value for reading in islice(self._read_table(table_name, "total"), 2000)]
        blocks = [vectors[start : start + 50] for start in range(0, len(vectors), 50)]
        return median([math.hypot(*map(fmean, zip(*block, strict=True))) for block in blocks] or [0])

    def _read_table(self, table_name: str, sensor: Sensor, scale: float = 1) -> Iterator[Reading]:
        return _parse_readings(
            self._tables[table_name](), sensor, lambda row: row.parse_number(0, "the time"), scale
        )


def is_pair_member(path: Path) -> bool:
    """Returns whether `path` is an accelerometer or gyroscope file of HAPT or BB-MAS."""
    return bool(_HAPT_FILE_PATTERN.fullmatch(path.name) or _BBMAS_FILE_PATTERN.fullmatch(path.name))


def is_companion_file(path: Path) -> bool:
    """Returns whether `path` is a gyroscope or label file, which belongs to an accelerometer file."""
    match = _HAPT_FILE_PATTERN.fullmatch(path.name) or _BBMAS_FILE_PATTERN.fullmatch(path.name)
    return path.name == _HAPT_LABELS_FILE or bool(match and match[1].lower().startswith("gyro"))


def read_file_pair(path: Path) -> Iterator[Imu]:
    """Merges an accelerometer file and its gyroscope file into IMU samples. `path` may be either."""
    if _HAPT_FILE_PATTERN.fullmatch(path.name):
        accelerometer_path, gyroscope_path = (
            _find_sensor_file(path, _HAPT_FILE_PATTERN, sensor_name) for sensor_name in ("acc", "gyro")
        )
        return _align_streams(
            _read_hapt_file(accelerometer_path, "total", _STANDARD_GRAVITY),
            _read_hapt_file(gyroscope_path, "gyro", 1),
        )
    accelerometer_path, gyroscope_path = (
        _find_sensor_file(path, _BBMAS_FILE_PATTERN, sensor_name)
        for sensor_name in ("accelerometer", "gyroscope")
    )
    return _align_streams(
        _read_bbmas_file(accelerometer_path, "total"), _read_bbmas_file(gyroscope_path, "gyro")
    )


def read_labeled_spans(path: Path) -> list[LabeledSpan]:
    """Returns the activity spans of a HAPT recording, or [] if its directory has no label file."""
    match, labels_path = _HAPT_FILE_PATTERN.fullmatch(path.name), path.with_name(_HAPT_LABELS_FILE)
    if not match or not labels_path.exists():
        return []
    rows = (
        [int(row.parse_number(index, "a label")) for index in range(5)]
        for row in read_space_separated_rows(read_table_lines(labels_path), 5, labels_path)
    )
    return [
        LabeledSpan(
            _HAPT_ACTIVITIES.get(activity, "transition"),
            partial(_read_sample_range, path, first_line - 1, last_line),
        )
        for experiment, _, activity, first_line, last_line in rows
        if experiment == int(match[2])
    ]


def _read_sample_range(path: Path, start_index: int, end_index: int) -> Iterator[Imu]:
    return islice(read_file_pair(path), max(start_index, 0), max(end_index, 0))


def _find_sensor_file(path: Path, pattern: re.Pattern[str], sensor_name: str) -> Path:
    """Returns the sibling of `path` whose name has `sensor_name` as the first group of `pattern`."""
    match = pattern.fullmatch(path.name)
    assert match is not None
    expected_name = path.name[: match.start(1)] + sensor_name + path.name[match.end(1) :]
    for sibling in path.parent.iterdir():
        if sibling.name.lower() == expected_name.lower():
            return sibling
    raise StillmeError(
        f"{path.with_name(expected_name)} is missing; gait needs both the accelerometer and gyroscope files"
    )


def _read_hapt_file(path: Path, sensor: Sensor, scale: float) -> Iterator[Reading]:
    rows = enumerate(read_space_separated_rows(read_table_lines(path), 3, path))
    indexed_rows = (Row(path, row.line_number, [str(index), *row.cells]) for index, row in rows)
    return _parse_readings(indexed_rows, sensor, lambda row: int(row.cells[0]) / _HAPT_RATE_HZ, scale)


def _read_bbmas_file(path: Path, sensor: Sensor) -> Iterator[Reading]:
    rows = read_columns(
        read_table_lines(path),
        ("time", "xvalue", "yvalue", "zvalue"),
        path,
        "Xvalue, Yvalue, Zvalue and time",
    )
    return _parse_readings(rows, sensor, lambda row: row.parse_time(0, "time") / 1000)


def _parse_readings(
    rows: Iterable[Row], sensor: Sensor, parse_seconds: Callable[[Row], float], scale: float = 1.0
) -> Iterator[Reading]:
    """Converts (time, x, y, z) rows to readings multiplied by `scale`, and checks their range and order."""
    latest_time, recent_times = None, []
    for row in rows:
        x, y, z = row.parse_number(1, "x"), row.parse_number(2, "y"), row.parse_number(3, "z")
        if max(abs(x), abs(y), abs(z)) * abs(scale) > MAX_READING_MAGNITUDE:
            raise row.create_error(
                "the reading exceeds the range of any phone sensor. A spreadsheet has probably parsed its "
                "decimal point as a thousands separator; use the app's original export"
            )
        t = parse_seconds(row)
        if latest_time is not None and t < latest_time - _MAX_OUT_OF_ORDER_SECONDS:
            raise row.create_error("time runs backwards")
        recent_times.append(t)
        if len(recent_times) == _RESOLUTION_CHECK_READINGS:
            _check_time_resolution(recent_times, row)
            recent_times.clear()
        latest_time = t if latest_time is None else max(latest_time, t)
        yield Reading(t, sensor, (x * scale, y * scale, z * scale))


def _check_time_resolution(times_seconds: Sequence[float], row: Row) -> None:
    """Raises StillmeError at `row` if `times_seconds` are rounded.

    Some phones repeat a few timestamps, so only frequent repeats together with large steps count.
    """
    steps = [later - earlier for earlier, later in pairwise(times_seconds) if later != earlier]
    if len(steps) < 0.75 * len(times_seconds) and median(steps or [math.inf]) > _MAX_RESOLUTION_SECONDS:
        raise row.create_error(
            "the times are rounded, probably by a spreadsheet; use the app's original export"
        )


def _align_streams(*streams: Iterable[Reading]) -> Iterator[Imu]:
    aligner, readings = MotionAligner(), heapq.merge(*streams)
    while batch := list(islice(readings, _ALIGNMENT_BATCH_SIZE)):
        aligner.add_readings(batch)
        yield from aligner.pop_samples()
    yield from aligner.pop_samples(is_final=True)
