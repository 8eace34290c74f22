"""The native recording format: JSON Lines, optionally gzipped or encrypted."""

import gzip
import math
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import cast

import msgspec

from ...config.encryption import CHUNK_BYTES, EncryptedWriter
from ...config.files import AtomicAppendFile
from ...models.core.errors import StillmeError
from ...models.core.samples import Sample
from .text import NumberedLines

_FORMAT_VERSION = 1
ENCRYPTION_PURPOSE = "recording"
_MAX_SOURCES = 1000
_HEADER_LINE = f'{{"stillme": {_FORMAT_VERSION}}}'
_NON_FINITE_PATTERN = re.compile(r"[:,\[]\s*-?(nan|inf)", re.IGNORECASE)
_DECODER: msgspec.json.Decoder[Sample] = msgspec.json.Decoder(Sample)


class _Header(msgspec.Struct):
    stillme: int


def read_native(lines: NumberedLines, origin: object) -> Iterator[Sample]:
    line_number, line = next(lines)
    try:
        version = msgspec.convert(_parse_normalized_fields(line), _Header, strict=False).stillme
    except ValueError, RecursionError:
        raise StillmeError(
            f"{origin}:{line_number}: a recording must start with the line {_HEADER_LINE}"
        ) from None
    if version != _FORMAT_VERSION:
        raise StillmeError(
            f"{origin}:{line_number}: recording version {version} is unknown; expected {_FORMAT_VERSION}"
        )
    # Sensors have different latencies, so time must be monotonic only per sample type and source.
    last_times: dict[tuple[type, str | None], float] = {}
    for line_number, line in lines:
        try:
            sample = _decode_sample(line)
        except (ValueError, RecursionError) as error:
            raise StillmeError(f"{origin}:{line_number}: {_describe_error(error, line)}") from None
        stream_id = type(sample), sample.source
        if sample.t < last_times.get(stream_id, -math.inf):
            raise StillmeError(f"{origin}:{line_number}: time runs backwards")
        last_times[stream_id] = sample.t
        if len(last_times) > _MAX_SOURCES:
            raise StillmeError(f"{origin}:{line_number}: over the limit of {_MAX_SOURCES:,} sources")
        yield sample


def _decode_sample(line: str) -> Sample:
    try:
        return _DECODER.decode(line)
    except msgspec.ValidationError:
        return cast(Sample, msgspec.convert(_parse_normalized_fields(line), Sample, strict=False))


def _parse_normalized_fields(line: str) -> dict[str, object]:
    """Parses a line written by hand or by a spreadsheet, normalizing letter case and extra spaces."""
    fields = {
        name.strip().lower(): value.strip() if isinstance(value, str) else value
        for name, value in msgspec.json.decode(line, type=dict[str, object]).items()
    }
    return fields | (
        {"type": sample_type.lower()} if isinstance(sample_type := fields.get("type"), str) else {}
    )


def _describe_error(error: Exception, line: str) -> str:
    if _NON_FINITE_PATTERN.search(line):
        return "NaN and infinity are not allowed"
    if isinstance(error, RecursionError):
        return "nested too deeply"
    if "`$.code`" in str(error):
        return "`code` must be a W3C KeyboardEvent.code, such as KeyH"
    return str(error)


class NativeWriter:
    """Writes a recording in independently readable blocks, so that a crash loses only unflushed samples."""

    def __init__(self, write_block: Callable[[bytes], object]) -> None:
        self._write_block, self._buffer = write_block, bytearray(f"{_HEADER_LINE}\n".encode())

    def __call__(self, sample: Sample) -> None:
        line = msgspec.json.encode(sample) + b"\n"
        if len(self._buffer) + len(line) > CHUNK_BYTES:
            self.flush()
        self._buffer += line

    def flush(self) -> None:
        block, self._buffer = bytes(self._buffer), bytearray()
        if block:
            self._write_block(block)


@contextmanager
def open_native_writer(path: Path, key: bytes | None) -> Iterator[NativeWriter]:
    """Creates a recording with mode 0600: encrypted if `key` is given, else gzipped for a .gz `path`."""
    with ExitStack() as stack:
        file = stack.enter_context(AtomicAppendFile(path))
        if key is not None:
            writer = NativeWriter(stack.enter_context(EncryptedWriter(file, key, ENCRYPTION_PURPOSE)).write)
        elif path.suffix.lower() == ".gz":
            writer = NativeWriter(lambda block: file.write(gzip.compress(block, 6)))
        else:
            writer = NativeWriter(file.write)
        stack.callback(writer.flush)
        yield writer
