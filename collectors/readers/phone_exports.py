"""Reads the exports of the phone apps Sensor Logger and phyphox: CSV (directory or zip), JSON or Excel."""

import codecs
import io
import logging
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from importlib.resources.abc import Traversable
from itertools import islice
from pathlib import Path

import msgspec

from ...models.core.errors import StillmeError
from ...models.core.samples import Imu
from .motion_logs import SENSOR_NAMES, PhoneExport, normalize_sensor_name
from .text import NumberedLines, Row, limit_table_lines, read_columns, read_table_lines

# Sensor files compress about 3:1, or 20:1 for a stationary phone.
_MAX_COMPRESSION_RATIO = 200
_MAX_ZIP_MEMBERS = 10_000
_MAX_JSON_BYTES, _MAX_WORKBOOK_BYTES = 512 * 2**20, 128 * 2**20
# Sensor Logger's `time` column is not used: it is in nanoseconds since 1970, which spreadsheets round.
_COLUMN_PATTERNS = (
    r"seconds[ _]?elapsed|time \(s\)",
    *(rf"{axis}|(.* )?{axis} \((m/s\^2|rad/s)\)" for axis in "xyz"),
)

log = logging.getLogger(__name__)


class _JsonEntry(msgspec.Struct, gc=False):
    """A reading or the metadata in Sensor Logger's JSON export, which encodes numbers as strings."""

    sensor: str
    seconds_elapsed: str | float = ""
    x: str | float = ""
    y: str | float = ""
    z: str | float = ""
    platform: str = ""
    standardisation: str | bool = ""


def is_sensor_file(file_name: str) -> bool:
    return _parse_table_name(file_name) in SENSOR_NAMES


def is_export_directory(directory: Path) -> bool:
    return any(is_sensor_file(path.name) for path in directory.iterdir())


def read_directory(directory: Path) -> Iterator[Imu]:
    return _read_csv_files(
        directory, {path: path.stat().st_size for path in directory.iterdir() if path.is_file()}
    )


def read_zip(path: Path) -> Iterator[Imu]:
    try:
        with zipfile.ZipFile(path) as archive:
            members = [member for member in archive.infolist() if "__MACOSX" not in member.filename]
            if len(members) > _MAX_ZIP_MEMBERS:
                raise StillmeError(f"{path}: over the limit of {_MAX_ZIP_MEMBERS:,} files")
            if sum(member.file_size for member in members) > _MAX_COMPRESSION_RATIO * path.stat().st_size:
                raise StillmeError(f"{path}: the zip unpacks to over {_MAX_COMPRESSION_RATIO} times its size")
            # With any other method, zipfile decompresses a whole member, regardless of its declared size.
            if any(
                member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members
            ):
                raise StillmeError(
                    f"{path}: its compression is not the usual one (deflate); "
                    "extract it and pass the directory"
                )
            file_sizes: dict[Traversable, int] = {
                zipfile.Path(archive, member.filename): member.file_size for member in members
            }
            if not any(is_sensor_file(file.name) for file in file_sizes):
                workbook_members = {"xl/workbook.xml", "content.xml"} & set(archive.namelist())
                description = (
                    "a spreadsheet; save it as CSV"
                    if workbook_members
                    else "a zip with no phone export; extract it"
                )
                raise StillmeError(f"{path}: this is {description}")
            yield from _read_csv_files(path, file_sizes)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError, ValueError) as error:
        raise StillmeError(f"{path}: the zip file cannot be read: {error}") from None


def read_json(path: Path) -> Iterator[Imu]:
    """Reads a JSON export of Sensor Logger."""
    contents = _read_limited_bytes(path, _MAX_JSON_BYTES).removeprefix(codecs.BOM_UTF8)
    try:
        entries = msgspec.json.decode(contents, type=list[_JsonEntry])
    except (ValueError, RecursionError) as error:
        raise StillmeError(
            f"{path}: a JSON array, but not a complete Sensor Logger export: {error}"
        ) from None

    def read_sensor_rows(sensor_name: str) -> Iterator[Row]:
        for entry_number, entry in enumerate(entries, 1):
            if entry.sensor == sensor_name:
                cells = list(map(str, (entry.seconds_elapsed, entry.x, entry.y, entry.z)))
                yield Row(f"{path}, entry", entry_number, cells)

    tables = {
        normalize_sensor_name(name): partial(read_sensor_rows, name)
        for name in {entry.sensor for entry in entries}
    }
    metadata_lines = [f"{entry.platform} {entry.standardisation}" for entry in entries if entry.platform]
    return PhoneExport(path, tables, _extract_words(metadata_lines)).read_samples()


def read_workbook(path: Path) -> Iterator[Imu]:
    """Reads an Excel export of phyphox."""
    import xlrd

    contents = _read_limited_bytes(path, _MAX_WORKBOOK_BYTES)
    try:
        sheets = xlrd.open_workbook(file_contents=contents, logfile=io.StringIO(), ragged_rows=True).sheets()
    except Exception as error:  # noqa: BLE001 - xlrd raises many exception types for a corrupt file
        raise StillmeError(f"{path}: an Office file, but not a readable Excel workbook: {error}") from None

    def read_sheet_rows(sheet: xlrd.sheet.Sheet) -> Iterator[Row]:
        lines = ((index + 1, "\t".join(map(str, sheet.row_values(index)))) for index in range(sheet.nrows))
        origin = f"{path}, sheet {sheet.name}"
        return _parse_sensor_rows(limit_table_lines(lines, origin), origin)

    tables = {
        normalize_sensor_name(sheet.name): partial(read_sheet_rows, sheet)
        for sheet in sheets
        if sheet.nrows > 1
    }
    if not tables.keys() & SENSOR_NAMES:
        raise StillmeError(f"{path}: an Excel workbook, but not from phyphox; save its table as CSV")
    return PhoneExport(path, tables).read_samples()


def _read_limited_bytes(path: Path, max_bytes: int) -> bytes:
    if path.stat().st_size > max_bytes:
        raise StillmeError(f"{path}: over the limit of {max_bytes >> 20} MiB; export it as CSV")
    return path.read_bytes()


def _parse_table_name(file_name: str) -> str:
    """Returns the normalized stem of a .csv, .tsv or .txt file name, or "" for any other suffix."""
    stem, _, suffix = file_name.lower().rpartition(".")
    return normalize_sensor_name(stem) if suffix in ("csv", "tsv", "txt") else ""


def _extract_words(lines: Iterable[str]) -> set[str]:
    return {word for line in islice(lines, 20) for word in re.findall(r"\w+", line.lower())}


def _parse_sensor_rows(lines: NumberedLines, origin: object) -> Iterator[Row]:
    return read_columns(lines, _COLUMN_PATTERNS, origin, "time, x, y and z")


def _read_csv_files(origin: Path, file_sizes: Mapping[Traversable, int]) -> Iterator[Imu]:
    files: dict[str, Traversable] = {}
    for file, size in file_sizes.items():
        name = _parse_table_name(file.name)
        if name in SENSOR_NAMES and name in files:
            raise StillmeError(f"{origin}: found more than one {file.name}; pass one export at a time")
        if size:
            files[name] = file
        elif name in SENSOR_NAMES:
            log.warning("%r is empty; skipping it", str(file))

    def read_file_rows(file: Traversable) -> Iterator[Row]:
        return _parse_sensor_rows(read_table_lines(file), file)

    tables = {name: partial(read_file_rows, file) for name, file in files.items()}
    metadata_lines = (line for _, line in read_table_lines(files["metadata"])) if "metadata" in files else ()
    return PhoneExport(origin, tables, _extract_words(metadata_lines)).read_samples()
