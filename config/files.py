"""Owner-only files, and atomic writes that a crash or a full disk cannot leave incomplete."""

import io
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer


def write_atomically(path: Path, data: bytes) -> None:
    """Atomically replaces `path` with a file that contains `data` and has mode 0600."""
    with open_atomic_writer(path) as file:
        file.write(data)


@contextmanager
def open_atomic_writer(path: Path) -> Iterator[BinaryIO]:
    """Yields a temporary file with mode 0600, which replaces `path` only if the block raises no exception."""
    try:
        descriptor, temporary_path = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
        try:
            with os.fdopen(descriptor, "wb") as file:
                yield file
                file.flush()
                os.fsync(descriptor)
            Path(temporary_path).replace(path)
            _sync_directory(path.parent)
        finally:
            Path(temporary_path).unlink(missing_ok=True)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error


class AtomicAppendFile(io.FileIO):
    """A new file with mode 0600 that rolls back a partial write, for example on a full disk."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, "x", opener=open_owner_only)

    def write(self, data: ReadableBuffer) -> int:
        start_offset, remaining = self.tell(), memoryview(data)
        try:
            while remaining:
                remaining = remaining[super().write(remaining) :]
        except OSError:
            self.truncate(self.seek(start_offset))
            raise
        return self.tell() - start_offset


def open_owner_only(name: str, flags: int) -> int:
    """Opens a file descriptor, creating new files with mode 0600. For the `opener` argument of `open`."""
    return os.open(name, flags, 0o600)


def _sync_directory(directory: Path) -> None:
    """Flushes the entries of `directory` to disk, where the platform supports it.

    Otherwise a power failure could preserve a signature but lose its key.
    """
    with suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
