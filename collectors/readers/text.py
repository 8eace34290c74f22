"""Reads lines and delimited tables from text files, within size limits.

Throughout the readers, `origin` is the path or label that an error message starts with.
"""

import csv
import io
import logging
import math
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from gzip import BadGzipFile
from importlib.resources.abc import Traversable
from itertools import chain, islice
from typing import IO

from ...config.encryption import MissingEndMarkerError
from ...models.core.errors import StillmeError

type NumberedLines = Iterator[tuple[int, str]]

MAX_LINES_BEFORE_HEADER = 20
MAX_NUMBER = 1e14
# Applies to the selected columns, of which readers buffer up to 1,000 rows to detect units.
MAX_CELL_CHARACTERS = 1000

_MAX_LINE_CHARACTERS = 16 * 2**20
# Table readers buffer the first lines to find the header. Only native audio needs longer lines.
_MAX_TABLE_LINE_CHARACTERS = 2**20
_MAX_BLANK_LINES = 100_000
_SEPARATORS = "\t;,|"
_NUMBER_PATTERN = re.compile(r"-?\d{1,19}(?:[.,](?P<decimals>\d{1,30}))?(?:[eE](?P<exponent>[-+]?\d{1,2}))?")
_SUBSECOND_DATE_PATTERN = re.compile(r"\d{4}-\d\d-\d\d.\d\d:\d\d:\d\d[.,]\d+.*")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Header:
    """A table's header. `column_indices` and `column_names` cover only the selected columns."""

    line_number: int
    separator: str
    column_count: int
    column_indices: Sequence[int]
    column_names: Sequence[str]


@dataclass(slots=True)
class Row:
    """One row of a table, with its file and line number for error messages."""

    origin: object
    line_number: int
    cells: Sequence[str]
    """The cells of the selected columns, in the requested order."""

    def create_error(self, message: str) -> StillmeError:
        return StillmeError(f"{self.origin}:{self.line_number}: {message}")

    def parse_number(self, index: int, column_name: str) -> float:
        try:
            value = float(self.cells[index].replace(",", ".").replace("\N{MINUS SIGN}", "-"))
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise self.create_error(f"{column_name} is not a number")
        if abs(value) > MAX_NUMBER:
            raise self.create_error(f"{column_name} is out of range; the maximum magnitude is {MAX_NUMBER:g}")
        return value

    def is_date(self, index: int) -> bool:
        return ":" in self.cells[index]

    def parse_time(self, index: int, column_name: str) -> float:
        """Parses an unrounded timestamp: a number in the column's unit, or an ISO date as milliseconds."""
        cell = self.cells[index].strip()
        # An exponent greater than the number of decimals means that digits were lost, as in 1.49219E+12.
        match = _NUMBER_PATTERN.fullmatch(cell)
        if match and int(match["exponent"] or 0) <= len(match["decimals"] or ""):
            return float(cell.replace(",", "."))
        if _SUBSECOND_DATE_PATTERN.fullmatch(cell):
            with suppress(ValueError):
                date_time = datetime.fromisoformat(cell)
                return round(1000 * date_time.replace(tzinfo=date_time.tzinfo or UTC).timestamp())
        raise self.create_error(
            f"{column_name} must be a plain number, such as whole milliseconds, or a date like "
            "2017-05-17 13:36:23.555; if a spreadsheet has rounded it, use the original file"
        )


def read_lines(file: IO[bytes], origin: object) -> NumberedLines:
    """Yields (line_number, line) for each non-blank line.

    Every format depends only on ASCII characters, so invalid UTF-8 is replaced instead of rejected.
    """
    line_number = blank_count = 0
    with io.TextIOWrapper(file, encoding="utf-8-sig", errors="replace") as text_file:
        try:
            while line := text_file.readline(_MAX_LINE_CHARACTERS):
                line_number += 1
                if len(line) == _MAX_LINE_CHARACTERS:
                    raise StillmeError(f"{origin}:{line_number}: the line is longer than the limit of 16 MiB")
                blank_count = blank_count + 1 if line.isspace() else 0
                if not blank_count:
                    yield line_number, line
                elif blank_count > _MAX_BLANK_LINES:
                    raise StillmeError(
                        f"{origin}:{line_number}: over {_MAX_BLANK_LINES:,} blank lines in a row"
                    )
        except MissingEndMarkerError:
            log.warning("%s has no end marker; read its first %d lines", origin, line_number)
        except EOFError, BadGzipFile, zlib.error:
            raise StillmeError(
                f"{origin}:{line_number + 1}: the compressed data are truncated or damaged"
            ) from None


def limit_table_lines(lines: Iterable[tuple[int, str]], origin: object) -> NumberedLines:
    """Yields `lines`, and raises StillmeError at one longer than _MAX_TABLE_LINE_CHARACTERS."""
    for line_number, line in lines:
        if len(line) > _MAX_TABLE_LINE_CHARACTERS:
            raise StillmeError(
                f"{origin}:{line_number}: the line is longer than the limit of 1 MiB for a table"
            )
        yield line_number, line


def read_table_lines(path: Traversable) -> NumberedLines:
    with path.open("rb") as file:
        yield from limit_table_lines(read_lines(file, path), path)


def find_header(first_lines: Iterable[tuple[int, str]], patterns: Sequence[str]) -> Header | None:
    """Finds the first line in which every regex in `patterns` matches a lowercased column name."""
    for line_number, line in first_lines:
        for separator in _SEPARATORS:
            names = [name.strip().strip('"').strip().lower() for name in line[:10_000].split(separator)]
            matches = [
                [index for index, name in enumerate(names) if re.fullmatch(pattern, name)]
                for pattern in patterns
            ]
            if all(matches):
                column_count = max(index for index, name in enumerate(names) if name) + 1
                indices = [matching_indices[0] for matching_indices in matches]
                return Header(
                    line_number, separator, column_count, indices, [names[index] for index in indices]
                )
    return None


def _raise_error(error: StillmeError) -> None:
    raise error


def read_rows(
    lines: NumberedLines,
    header: Header,
    origin: object,
    *,
    is_quoted: bool = True,
    on_invalid_row: Callable[[StillmeError], None] = _raise_error,
) -> Iterator[Row]:
    """Yields the selected columns of each non-empty row below `header`.

    A malformed row is skipped after its error is passed to `on_invalid_row`, which raises it by default.
    """
    for line_number, line in lines:
        if line_number <= header.line_number:
            continue
        cells = line.rstrip("\n").split(header.separator)
        if '"' in line and (is_quoted or line.startswith('"') or len(cells) != header.column_count):
            try:
                cells = next(csv.reader([line], delimiter=header.separator, skipinitialspace=True))
            except csv.Error as error:
                on_invalid_row(StillmeError(f"{origin}:{line_number}: {error}"))
                continue
        if not "".join(cells).strip():
            continue
        if len(cells) < header.column_count or "".join(cells[header.column_count :]).strip():
            message = f"{len(cells)} columns where the header has {header.column_count}"
            on_invalid_row(StillmeError(f"{origin}:{line_number}: {message}"))
        elif len(line) > MAX_CELL_CHARACTERS and any(
            len(cells[index]) > MAX_CELL_CHARACTERS for index in header.column_indices
        ):
            message = f"a cell is longer than the limit of {MAX_CELL_CHARACTERS:,} characters"
            on_invalid_row(StillmeError(f"{origin}:{line_number}: {message}"))
        else:
            yield Row(origin, line_number, [cells[index] for index in header.column_indices])


def read_columns(
    lines: NumberedLines, patterns: Sequence[str], origin: object, expected_names: str
) -> Iterator[Row]:
    """Finds the header that matches `patterns` and returns its rows. `expected_names` is for the error."""
    first_lines = list(islice(lines, MAX_LINES_BEFORE_HEADER + 1))
    if header := find_header(first_lines, patterns):
        return read_rows(chain(first_lines, lines), header, origin)
    raise StillmeError(f"{origin}:1: found no header with {expected_names} (text must be UTF-8)")


def read_space_separated_rows(lines: NumberedLines, column_count: int, origin: object) -> Iterator[Row]:
    """Yields the rows of a headerless table: `column_count` numbers separated by spaces or semicolons."""
    for line_number, line in lines:
        row = Row(origin, line_number, line.replace(";", " ").split())
        if len(row.cells) != column_count:
            raise row.create_error(f"expected {column_count} numbers")
        yield row
