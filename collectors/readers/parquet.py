"""Reads Parquet tables that hold the samples of many subjects."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.compute
import pyarrow.parquet

from ...models.core.dataset import ENROLLMENT, FORGERY, GENUINE, LabeledSpan, Session
from ...models.core.errors import StillmeError
from ...models.core.samples import Imu, Pen, Sample, concatenate_streams
from .key_logs import (
    BLOCK_ROWS,
    MILLISECONDS_PER_UNIT,
    check_hold_times,
    check_time_resolution,
    create_key_events,
    detect_time_unit,
    parse_unit_suffix,
)
from .key_names import DEFAULT_COLUMN_OPTIONS, ColumnOptions, select_key_decoder
from .mouse_logs import convert_positions
from .text import MAX_CELL_CHARACTERS

type _Array = np.ndarray[Any, Any]
type _Columns = Mapping[str, _Array]
"""Arrays of shape (row_count,), by column name."""

_TEXT, _NUMBER = pyarrow.string(), pyarrow.float64()
_PAGE_OVERHEAD_BYTES = 1024
_NULLABLE_COLUMNS = ("pressure", "azimuth", "altitude")
_OPTIONAL_COLUMNS = ("intruder",)
# In a table with an `intruder` column, sessions with lower numbers are the owner's enrollment data.
_FIRST_TEST_SESSION = 100
_IMU_AXES = ("ax", "ay", "az", "gx", "gy", "gz")
# Stored values are in units of 0.01 m/s^2 and 0.002 rad/s.
_IMU_SCALES = np.repeat([0.01, 0.002], 3)
# By table name, for the tables whose segments have no gaps between them.
_CONTINUOUS_SAMPLE_PERIOD_SECONDS = {"bbmas": 0.01}
_PEN_DIVISORS = {"t_ms": 1000, "x": 1, "y": 1, "down": 1, "pressure": 1023, "azimuth": 10, "altitude": 10}
# By table name, the values of the `sample` column that are handwriting. The others are drawings.
_HANDWRITING_SAMPLE_NUMBERS = {"emothaw": (3, 7)}


def _create_keystroke_session(columns: _Columns, _table_name: str) -> Session:
    def read_samples() -> Iterable[Sample]:
        press_ms = columns["press_ms"]
        return create_key_events(
            zip(columns["key"], press_ms.tolist(), (press_ms + columns["hold_ms"]).tolist(), strict=True)
        )

    return Session(read_samples)


def _create_mouse_session(columns: _Columns, _table_name: str) -> Session:
    def read_samples() -> Iterable[Sample]:
        t, x, y = (
            (columns[name] / divisor).tolist() for name, divisor in (("t_ms", 1000), ("x", 1), ("y", 1))
        )
        return convert_positions(zip(t, columns["event"], columns["button"], x, y, strict=True))

    if "intruder" not in columns:
        return Session(read_samples)
    label = ENROLLMENT if columns["session"][0] < _FIRST_TEST_SESSION else GENUINE
    return Session(read_samples, [LabeledSpan(FORGERY if columns["intruder"][0] else label, read_samples)])


def _create_gait_session(columns: _Columns, table_name: str) -> Session:
    def read_samples(row_indices: _Array) -> Iterable[Sample]:
        values = np.stack([columns[axis][row_indices] for axis in _IMU_AXES], axis=1) * _IMU_SCALES
        times = (columns["t_ms"][row_indices] / 1000).tolist()
        return (
            Imu(t, (ax, ay, az), (gx, gy, gz))
            for t, (ax, ay, az, gx, gy, gz) in zip(times, values.tolist(), strict=True)
        )

    segments = (np.flatnonzero(columns["segment"] == number) for number in np.unique(columns["segment"]))
    spans = [
        LabeledSpan(columns["activity"][row_indices[0]], partial(read_samples, row_indices))
        for row_indices in segments
    ]
    if table_name not in _CONTINUOUS_SAMPLE_PERIOD_SECONDS:
        return Session.from_spans(spans)
    period_seconds = _CONTINUOUS_SAMPLE_PERIOD_SECONDS[table_name]
    return Session(lambda: concatenate_streams((span.read() for span in spans), period_seconds), spans)


def _create_pen_session(columns: _Columns, table_name: str) -> Session:
    def read_samples(row_indices: _Array) -> Iterable[Sample]:
        fields = [(columns[name][row_indices] / divisor).tolist() for name, divisor in _PEN_DIVISORS.items()]
        for t, x, y, contact, *pressure_and_angles in zip(*fields, strict=True):
            yield Pen(
                t,
                x,
                y,
                bool(contact),
                *(None if math.isnan(value) else value for value in pressure_and_angles),
            )

    segments = (
        np.flatnonzero(columns["sample"] == number)
        for number in _HANDWRITING_SAMPLE_NUMBERS.get(table_name) or np.unique(columns["sample"])
    )
    return Session.from_spans(
        [
            LabeledSpan(
                FORGERY if columns["forgery"][row_indices[0]] else GENUINE, partial(read_samples, row_indices)
            )
            for row_indices in segments
            if len(row_indices)
        ]
    )


# By modality: the column types, and the function that creates a session from its rows.
_SCHEMAS: Mapping[str, tuple[Mapping[str, Any], Callable[[_Columns, str], Session]]] = {
    "keystroke": ({"key": _TEXT, "press_ms": _NUMBER, "hold_ms": _NUMBER}, _create_keystroke_session),
    "mouse": (
        {"event": _TEXT, "button": _TEXT} | dict.fromkeys(("t_ms", "x", "y", "intruder"), _NUMBER),
        _create_mouse_session,
    ),
    "gait": (
        {"activity": _TEXT} | dict.fromkeys(("segment", "t_ms", *_IMU_AXES), _NUMBER),
        _create_gait_session,
    ),
    "pen": (dict.fromkeys(("sample", "forgery", *_PEN_DIVISORS), _NUMBER), _create_pen_session),
}


def read_parquet_table(
    path: Path, modality: str, options: ColumnOptions = DEFAULT_COLUMN_OPTIONS
) -> dict[str, list[Session]]:
    """Returns the sessions of each subject, ordered by session number."""
    if modality not in _SCHEMAS:
        raise StillmeError(f"{path}: {modality} data must be a directory of recordings, not a table")
    column_types, create_session = _SCHEMAS[modality]
    columns = _read_columns(path, {"user": _TEXT, "session": _NUMBER, **column_types}, options)
    if modality == "keystroke":
        _normalize_keystroke_columns(columns, options, path)
    # Avoids np.unique, whose fixed-width strings take the size of the longest name for every row.
    users = columns.pop("user")
    subject_ids = sorted(set(users))
    index_by_subject = {subject_id: index for index, subject_id in enumerate(subject_ids)}
    subject_indices = np.fromiter(map(index_by_subject.__getitem__, users), int)
    order = np.lexsort((columns["session"], subject_indices))
    is_boundary = (np.diff(subject_indices[order]) != 0) | (np.diff(columns["session"][order]) != 0)
    subjects: dict[str, list[Session]] = {}
    for row_indices in np.split(order, np.flatnonzero(is_boundary) + 1):
        session = create_session({name: column[row_indices] for name, column in columns.items()}, path.stem)
        subjects.setdefault(subject_ids[subject_indices[row_indices[0]]], []).append(session)
    return subjects


def _normalize_keystroke_columns(columns: dict[str, _Array], options: ColumnOptions, path: Path) -> None:
    """Converts keys to W3C codes and times to milliseconds in place, and validates them."""
    decode_key = select_key_decoder(columns["key"][:BLOCK_ROWS].tolist(), options.keys, path)
    columns["key"] = np.frompyfunc(cache(decode_key), 1, 1)(columns["key"])
    press_name, hold_name = options.press or "press_ms", options.hold or "hold_ms"
    unit = options.unit or detect_time_unit(columns["press_ms"][:BLOCK_ROWS].tolist(), press_name, path)
    columns["press_ms"] = columns["press_ms"] * MILLISECONDS_PER_UNIT[unit]
    columns["hold_ms"] = (
        columns["hold_ms"] * MILLISECONDS_PER_UNIT[options.unit or parse_unit_suffix(hold_name) or unit]
    )
    check_time_resolution(columns["press_ms"][:BLOCK_ROWS].tolist(), press_name, path)
    check_hold_times(columns["hold_ms"][:BLOCK_ROWS].tolist(), hold_name, path)


def _read_columns(path: Path, column_types: Mapping[str, Any], options: ColumnOptions) -> dict[str, _Array]:
    try:
        table = _load_table(path, column_types, options)
    except pyarrow.ArrowException:
        raise StillmeError(f"{path}: not a Parquet table, or a damaged one") from None
    return {name: _read_column(path, table, name, column_types[name]) for name in table.column_names}


def _load_table(path: Path, column_types: Mapping[str, Any], options: ColumnOptions) -> Any:
    """Loads only the columns in `column_types`, under those names, with dictionary-encoded text."""
    metadata = pyarrow.parquet.read_metadata(path)
    aliases = {
        options.user: "user",
        options.session: "session",
        options.key: "key",
        options.press: "press_ms",
        options.hold: "hold_ms",
    }
    stored_names = metadata.schema.to_arrow_schema().names
    names = [aliases.get(name, name) for name in (name.strip().lower() for name in stored_names)]
    required_names = [name for name in column_types if name in names or name not in _OPTIONAL_COLUMNS]
    if missing_names := [name for name in required_names if names.count(name) != 1]:
        raise StillmeError(f"{path}: the table needs one column each named {', '.join(missing_names)}")
    if not metadata.num_rows:
        raise StillmeError(f"{path}: the table is empty")
    selected_names = [stored_names[names.index(name)] for name in required_names]
    for row_group in map(metadata.row_group, range(metadata.num_row_groups)):
        max_bytes = row_group.num_rows * MAX_CELL_CHARACTERS + _PAGE_OVERHEAD_BYTES
        for chunk in map(row_group.column, range(row_group.num_columns)):
            if chunk.path_in_schema in selected_names and chunk.total_uncompressed_size > max_bytes:
                raise _create_long_cell_error(path, chunk.path_in_schema)
    table = pyarrow.parquet.read_table(path, columns=selected_names, read_dictionary=selected_names)
    return table.rename_columns(required_names)


def _create_long_cell_error(path: Path, column_name: str) -> StillmeError:
    return StillmeError(
        f"{path}: column {column_name} has a cell longer than the limit of {MAX_CELL_CHARACTERS:,} bytes"
    )


def _read_column(path: Path, table: Any, name: str, column_type: Any) -> _Array:
    """Returns the column as an array of shape (row_count,), after checking its type and null values."""
    try:
        values = np.concatenate(
            [_convert_chunk(chunk, column_type, path, name) for chunk in table[name].chunks]
        )
    except pyarrow.ArrowException:
        raise StillmeError(
            f"{path}: column {name} must hold {'text' if column_type == _TEXT else 'numbers'}"
        ) from None
    is_missing = table[name].is_null().to_numpy() if column_type == _TEXT else ~np.isfinite(values)
    if is_missing.any() and name not in _NULLABLE_COLUMNS:
        raise StillmeError(f"{path}: row {is_missing.argmax() + 1}: {name} is empty or NaN")
    return values


def _convert_chunk(chunk: Any, column_type: Any, path: Path, column_name: str) -> Any:
    """Returns `chunk` as a one-dimensional array of `column_type`, in which equal strings are one object."""
    if not pyarrow.types.is_dictionary(chunk.type):
        return chunk.cast(column_type).to_numpy(zero_copy_only=False)
    lengths = pyarrow.compute.binary_length(chunk.dictionary.cast(_TEXT)).to_numpy()
    if lengths.max(initial=0) > MAX_CELL_CHARACTERS:
        raise _create_long_cell_error(path, column_name)
    # A null gets index -1, which selects the appended NaN.
    values = np.append(chunk.dictionary.cast(column_type).to_numpy(zero_copy_only=False), math.nan)
    return values[chunk.indices.cast(pyarrow.int32()).fill_null(-1).to_numpy()]
