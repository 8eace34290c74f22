"""Streaming authenticated encryption, for recordings and everything in the store.

A file consists of MAGIC, a version byte, a salt, a key check value and a sequence of chunks. Each chunk is
a 32-bit length followed by AES-256-GCM ciphertext. The nonce is the chunk's index, and an empty chunk is
the end marker, so both reordering and truncation are detected.
"""

import io
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, BinaryIO

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from ..models.core.errors import StillmeError, WrongKeyError

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, WriteableBuffer

MAGIC = b"stillme-sealed"
VERSION = 1
CHUNK_BYTES = 65_536
_SALT_BYTES = _KEY_CHECK_BYTES = _TAG_BYTES = 16


class MissingEndMarkerError(StillmeError):
    """All chunks are valid but the end marker is missing, for example because the writer was killed."""


def _derive_cipher(key: bytes, salt: bytes) -> tuple[AESGCM, bytes]:
    """Returns the file's cipher and its key check value, which distinguishes a wrong key from corruption."""
    key_material = HKDF(SHA256(), 32 + _KEY_CHECK_BYTES, salt, MAGIC).derive(key)
    return AESGCM(key_material[:32]), key_material[32:]


class EncryptedWriter(io.RawIOBase):
    """A stream that encrypts what is written to it into `file`.

    Closing it writes the end marker but leaves `file` open. `purpose` is authenticated as associated data,
    so the reader must pass the same value.
    """

    def __init__(self, file: BinaryIO, key: bytes, purpose: str) -> None:
        salt = os.urandom(_SALT_BYTES)
        self._cipher, key_check = _derive_cipher(key, salt)
        self._file, self._purpose, self._chunk_count = file, purpose.encode(), 0
        file.write(MAGIC + bytes([VERSION]) + salt + key_check)

    def writable(self) -> bool:
        return True

    def write(self, data: ReadableBuffer) -> int:
        view = memoryview(data)
        for start in range(0, len(view), CHUNK_BYTES):
            self._write_chunk(bytes(view[start : start + CHUNK_BYTES]))
        return len(view)

    def close(self) -> None:
        if not self.closed:
            super().close()
            self._write_chunk(b"")

    def _write_chunk(self, plaintext: bytes) -> None:
        ciphertext = self._cipher.encrypt(self._chunk_count.to_bytes(12), plaintext, self._purpose)
        self._chunk_count += 1
        try:
            self._file.write(len(ciphertext).to_bytes(4) + ciphertext)
        except OSError:
            # Close without an end marker, which must not follow a missing chunk.
            super().close()
            raise


class EncryptedReader(io.RawIOBase):
    """A stream that decrypts `file`, and raises StillmeError on a wrong key, corruption or truncation."""

    def __init__(self, file: BinaryIO, key: bytes, purpose: str, origin: object) -> None:
        self._chunks = _decrypt_chunks(file, key, purpose.encode(), origin)
        self._buffer = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: WriteableBuffer) -> int:
        target = memoryview(buffer)
        self._buffer = self._buffer or memoryview(next(self._chunks, b""))
        byte_count = min(len(target), len(self._buffer))
        target[:byte_count] = self._buffer[:byte_count]
        self._buffer = self._buffer[byte_count:]
        return byte_count


def _decrypt_chunks(file: BinaryIO, key: bytes, purpose: bytes, origin: object) -> Iterator[bytes]:
    magic, version, salt, key_check = (
        file.read(size) for size in (len(MAGIC), 1, _SALT_BYTES, _KEY_CHECK_BYTES)
    )
    if magic != MAGIC or len(key_check) < _KEY_CHECK_BYTES:
        raise StillmeError(f"{origin}: damaged: invalid encryption header")
    if version[0] != VERSION:
        raise StillmeError(f"{origin}: encryption format {version[0]} is unknown; upgrade stillme")
    cipher, expected_key_check = _derive_cipher(key, salt)
    if key_check != expected_key_check:
        raise WrongKeyError(
            f"{origin}: wrong key: another installation encrypted the file, or its header is damaged"
        )
    chunk_index = 0
    while True:
        if not (length_prefix := file.read(4)):
            raise MissingEndMarkerError(f"{origin}: truncated at byte {file.tell()}")
        length = int.from_bytes(length_prefix)
        ciphertext = file.read(min(length, CHUNK_BYTES + _TAG_BYTES))
        try:
            plaintext = (
                cipher.decrypt(chunk_index.to_bytes(12), ciphertext, purpose)
                if len(ciphertext) == length
                else None
            )
        except InvalidTag:
            plaintext = None
        if plaintext is None:
            raise StillmeError(f"{origin}: damaged or truncated before byte {file.tell()}")
        if not plaintext:
            break
        yield plaintext
        chunk_index += 1
    if file.read(1):
        raise StillmeError(f"{origin}: damaged: unexpected data after the end marker")
