"""The export file format: a magic number, a salt, and a stream encrypted with a passphrase-derived key.

The stream is a series of MessagePack documents, each prefixed with its 32-bit length: `ArchiveContents`, then
the history in pages. Version 1 is a single document with no length prefix, which includes the history.
"""

import io
import os
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import msgspec
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

from ...config.encryption import EncryptedReader, EncryptedWriter
from ...models.core.errors import StillmeError, WrongKeyError
from ..events.event import Event
from .history import EVENTS_PER_PAGE

_MAGIC_V1, _MAGIC = b"stillme-export-1", b"stillme-export-2"
_ENCRYPTION_PURPOSE = "export"
_SALT_BYTES = 16


class ArchiveContents(msgspec.Struct):
    """The contents of an export, except for the history."""

    signatures: dict[str, bytes]
    """The encoded, unencrypted signatures, by modality name."""
    settings: bytes | None


class _DocumentV1(msgspec.Struct):
    history: list[msgspec.Raw]


def _derive_key(passphrase: str, salt: bytes) -> bytes:
    # Normalize, since another system may encode the same characters with different code points.
    return Scrypt(salt, 32, n=2**17, r=8, p=1).derive(unicodedata.normalize("NFKC", passphrase).encode())


def write_archive(
    file: BinaryIO, passphrase: str, contents: ArchiveContents, history: Iterable[Event]
) -> int:
    """Writes an export to `file`, and returns the number of events written."""
    salt, events, event_count = os.urandom(_SALT_BYTES), iter(history), 0
    file.write(_MAGIC + salt)
    with EncryptedWriter(file, _derive_key(passphrase, salt), _ENCRYPTION_PURPOSE) as writer:
        document: ArchiveContents | list[Event] = contents
        while document:
            encoded = msgspec.msgpack.encode(document)
            writer.write(len(encoded).to_bytes(4) + encoded)
            event_count += len(document := list(islice(events, EVENTS_PER_PAGE)))
    return event_count


class ArchiveReader:
    """Reads an export. The constructor validates the whole file, to prevent a partial import."""

    def __init__(self, path: Path, passphrase: str) -> None:
        self._path = path
        with path.open("rb") as file:
            self._magic = file.read(len(_MAGIC))
            if self._magic not in (_MAGIC_V1, _MAGIC):
                raise StillmeError(f"{path}: not an export that this version of stillme can read")
            self._key = _derive_key(passphrase, file.read(_SALT_BYTES))
        try:
            self.contents = msgspec.msgpack.decode(next(self._read_documents(), b""), type=ArchiveContents)
            self.event_count = sum(1 for _ in self.read_history())
        except WrongKeyError:
            raise StillmeError(f"{path}: wrong passphrase") from None
        except ValueError as error:
            raise StillmeError(f"{path}: damaged: {error}") from None

    def read_history(self) -> Iterator[Event]:
        documents = self._read_documents()
        if self._magic == _MAGIC_V1:
            raw_events = msgspec.msgpack.decode(next(documents), type=_DocumentV1).history
            yield from map(msgspec.msgpack.Decoder(Event).decode, raw_events)
        else:
            for page in islice(documents, 1, None):
                yield from msgspec.msgpack.decode(page, type=list[Event])

    def _read_documents(self) -> Iterator[bytes]:
        with self._path.open("rb") as file:
            file.seek(len(_MAGIC) + _SALT_BYTES)
            plaintext = io.BufferedReader(EncryptedReader(file, self._key, _ENCRYPTION_PURPOSE, self._path))
            if self._magic == _MAGIC_V1:
                yield plaintext.read()
            while length := int.from_bytes(plaintext.read(4)):
                yield plaintext.read(length)
