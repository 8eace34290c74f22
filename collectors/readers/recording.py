"""Detects the format of a recording from its contents, and dispatches to the matching reader."""

import gzip
import io
import logging
import re
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO, cast

from ...config import encryption
from ...models.core.errors import StillmeError
from ...models.core.samples import Sample, concatenate_streams
from ...models.core.units import reject_wrong_units
from . import aalto, key_logs, motion_logs, mouse_logs, native, pen_logs, phone_exports
from .key_names import DEFAULT_COLUMN_OPTIONS, ColumnOptions
from .text import MAX_LINES_BEFORE_HEADER, limit_table_lines, read_lines

type KeyLoader = Callable[[], bytes]
"""Returns the encryption key. It is called only for an encrypted recording."""

_CONVERT_AUDIO_HINT = "convert its audio to WAV, FLAC, Ogg or MP3"
# Descriptions for error messages, by the pattern that matches a file's first bytes.
_UNSUPPORTED_FORMATS = {
    rb"\xff\xfe|\xfe\xff": "text in UTF-16; save it as UTF-8",
    rb"....ftyp": f"MP4 or M4A; {_CONVERT_AUDIO_HINT}",
    rb"\x1aE\xdf\xa3": f"WebM or Matroska; {_CONVERT_AUDIO_HINT}",
    rb"\xff[\xf1\xf9]|#!AMR|caff|FORM....AIF": f"AAC, AMR, CAF or AIFF; {_CONVERT_AUDIO_HINT}",
    rb"PAR1": "a Parquet table, which only `evaluate` and `train` take",
    rb"SQLite format 3": "an SQLite database; export it as CSV",
    rb"BZh\d1AY|\xfd7zXZ|7z\xbc\xaf|Rar!\x1a|\(\xb5/\xfd|.{257}ustar": "a non-zip archive; extract it",
    rb"%PDF": "a PDF document",
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a": "an image",
    rb"stillme-export-": "an export; use `stillme import`",
    rb".{0,200}\0": "binary data in an unknown format",
}
_AUDIO_MAGIC_PATTERN = re.compile(
    rb"RIFF(?!....(AVI |WEBP))|RF64|fLaC|OggS|ID3[\2-\4]|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]", re.DOTALL
)
_JSON_ARRAY_PATTERN = re.compile(rb"(\xef\xbb\xbf)?\s*\[\s*\{")
_ZIP_MAGIC, _GZIP_MAGIC, _OFFICE_MAGIC = b"PK\x03\x04", b"\x1f\x8b", b"\xd0\xcf\x11\xe0"
_IGNORED_NAME_PATTERN = re.compile(
    r"\..*|metadata_participants\.txt|.*\.trans\.txt|thumbs\.db|desktop\.ini|__macosx"
)
_DOCUMENTATION_NAME_PATTERN = re.compile("readme|licen[sc]e", re.IGNORECASE)

log = logging.getLogger(__name__)


class _UnsupportedFormatError(StillmeError):
    """The file is neither UTF-8 text nor in a supported binary format."""


class _NotARecordingError(StillmeError):
    """The file is text, but not in a supported format."""


def read_recording(
    path: Path, load_key: KeyLoader, columns: ColumnOptions = DEFAULT_COLUMN_OPTIONS
) -> Iterator[Sample]:
    """Streams the samples of a file or directory. The samples of each sensor are in time order."""
    samples = (
        _read_directory(path, load_key, columns) if path.is_dir() else _read_file(path, load_key, columns)
    )
    first_sample = next(samples, None)
    if first_sample is None:
        raise StillmeError(f"{path}: the recording holds no samples")
    yield from reject_wrong_units(chain([first_sample], samples), path)


def reject_unsupported_format(origin: object, first_bytes: bytes) -> None:
    """Raises a StillmeError that names the format if `first_bytes` match one of _UNSUPPORTED_FORMATS."""
    for pattern, description in _UNSUPPORTED_FORMATS.items():
        if re.match(pattern, first_bytes, re.DOTALL):
            raise _UnsupportedFormatError(f"{origin}: this is {description}")


def list_entries(directory: Path) -> list[Path]:
    """Returns the entries of `directory` in natural order, without documentation and system files."""
    paths = (
        path
        for path in directory.iterdir()
        if not (_IGNORED_NAME_PATTERN.fullmatch(path.name.lower()) or _is_documentation(path))
    )
    return sorted(paths, key=lambda path: get_natural_sort_key(path.name))


def get_natural_sort_key(name: str) -> str:
    """Pads the numbers in `name` with zeros, so that 2 sorts before 10."""
    return re.sub(r"\d+", lambda match: match[0].zfill(20), name)


def list_recordings(directory: Path) -> list[Path]:
    """Returns the recordings in `directory`. A phone export is a single recording."""
    if phone_exports.is_export_directory(directory):
        return [directory]
    return [path for path in list_entries(directory) if not motion_logs.is_companion_file(path)]


def _is_documentation(path: Path) -> bool:
    """Returns whether `path` is named like a README or a license, and is not in a recording format."""
    if not (_DOCUMENTATION_NAME_PATTERN.match(path.name) and path.is_file()):
        return False
    try:
        next(_read_file(path, lambda: bytes(32), DEFAULT_COLUMN_OPTIONS), None)
    except StillmeError as error:
        return isinstance(error, _NotARecordingError | _UnsupportedFormatError)
    return False


def _read_directory(directory: Path, load_key: KeyLoader, columns: ColumnOptions) -> Iterator[Sample]:
    if phone_exports.is_export_directory(directory):
        return phone_exports.read_directory(directory)
    recording_paths = []
    for path in list_recordings(directory):
        if path.is_dir() and not phone_exports.is_export_directory(path):
            # A subdirectory may belong to another subject, as in a data set.
            log.warning("%r is a subdirectory and is skipped; pass it explicitly to read it", str(path))
        else:
            recording_paths.append(path)
    return concatenate_streams(read_recording(path, load_key, columns) for path in recording_paths)


def _read_file(path: Path, load_key: KeyLoader, columns: ColumnOptions) -> Iterator[Sample]:
    with path.open("rb") as file:
        first_bytes = file.peek(len(encryption.MAGIC))
        if reader := _select_path_reader(path, first_bytes):
            yield from reader(path)
            return
        stream: IO[bytes] = file
        if first_bytes.startswith(encryption.MAGIC):
            stream = io.BufferedReader(
                encryption.EncryptedReader(file, load_key(), native.ENCRYPTION_PURPOSE, path)
            )
        elif first_bytes.startswith(_GZIP_MAGIC):
            stream = cast(IO[bytes], gzip.GzipFile(fileobj=file))
        else:
            reject_unsupported_format(path, first_bytes)
        yield from _read_text_stream(stream, path, columns)


def _select_path_reader(path: Path, first_bytes: bytes) -> Callable[[Path], Iterator[Sample]] | None:
    """Returns the reader for a format that is not a single stream of lines, or None for other files."""
    if _AUDIO_MAGIC_PATTERN.match(first_bytes):
        from .audio import read_audio

        return read_audio
    if first_bytes.startswith(_ZIP_MAGIC):
        return phone_exports.read_zip
    if first_bytes.startswith(_OFFICE_MAGIC):
        return phone_exports.read_workbook
    if _JSON_ARRAY_PATTERN.match(first_bytes):
        return phone_exports.read_json
    if b"<WhiteboardCaptureSession" in first_bytes[:500]:
        return pen_logs.read_iam
    return motion_logs.read_file_pair if motion_logs.is_pair_member(path) else None


def _read_text_stream(stream: IO[bytes], path: Path, columns: ColumnOptions) -> Iterator[Sample]:
    lines = read_lines(stream, path)
    first_lines = list(islice(lines, 1))
    if not first_lines:
        raise _NotARecordingError(f"{path}: the file is empty")
    if first_lines[0][1].lstrip().startswith("{"):
        return native.read_native(chain(first_lines, lines), path)
    lines = limit_table_lines(chain(first_lines, lines), path)
    first_lines = list(islice(lines, MAX_LINES_BEFORE_HEADER + 1))
    if columns == DEFAULT_COLUMN_OPTIONS and (header := aalto.find_aalto_header(first_lines)):
        return aalto.read_aalto_log(chain(first_lines, lines), header, path)
    if header := mouse_logs.find_mouse_log_header(first_lines):
        return mouse_logs.read_mouse_log(chain(first_lines, lines), header, path)
    if layout := key_logs.detect_key_log_layout(first_lines, columns):
        return key_logs.read_key_log(chain(first_lines, lines), layout, path)
    if pen_logs.is_point_list(first_lines):
        return pen_logs.read_point_list(chain(first_lines, lines), len(first_lines[1][1].split()), path)
    if phone_exports.is_sensor_file(path.name):
        raise StillmeError(
            f"{path}: this is one sensor file of a phone export; pass the whole directory or zip"
        )
    raise _NotARecordingError(
        f"{path}:{first_lines[0][0]}: not a recording that stillme can read. A native recording starts with "
        f'{{"stillme": 1}}; {key_logs.REQUIRED_COLUMNS_HINT}'
    )
