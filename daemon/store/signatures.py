"""Stores signatures, in one encrypted file per modality."""

import io
import logging
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

from ...config.encryption import EncryptedReader, EncryptedWriter
from ...config.files import write_atomically
from ...config.paths import Home
from ...models.core import registry
from ...models.core.errors import StillmeError
from ..engine.signature import Signature
from .keys import load_key, load_or_create_key
from .signature_format import check_version, decode_signature, encode_signature

_TEMPORARY_FILE_MAX_AGE_SECONDS = 3600
_FINISHED, _UNFINISHED, _REPLACED = "signature", "learning", "replaced"

log = logging.getLogger(__name__)


def get_enrollment_marker(home: Home, modality_name: str) -> Path:
    """Returns the path of the empty file that records an enrollment.

    Without it, a lost signature would look like a new user, whom the daemon enrolls passively.
    """
    return home.private_directory / f"{modality_name}.enrolled"


class SignatureStore:
    def __init__(self, home: Home) -> None:
        self._home = home

    def load_enrolled(self, modality_names: tuple[str, ...] = registry.MODALITIES) -> list[Signature]:
        return [
            signature
            for modality_name in modality_names
            if (signature := self._read_signature(modality_name, _FINISHED))
        ]

    def is_enrolled(self, modality_name: str) -> bool:
        return (
            self._get_path(modality_name, _FINISHED).exists()
            or get_enrollment_marker(self._home, modality_name).exists()
        )

    def load_unfinished(self, modality_name: str) -> Signature | None:
        return self._read_signature(modality_name, _UNFINISHED)

    def save_signature(self, signature: Signature) -> None:
        modality_name = signature.modality.name
        self._write_signature(signature, _FINISHED)
        self._get_path(modality_name, _UNFINISHED).unlink(missing_ok=True)
        self.mark_enrolled(modality_name)

    def mark_enrolled(self, modality_name: str) -> None:
        with suppress(OSError):
            get_enrollment_marker(self._home, modality_name).touch(0o600)

    def save_enrollment(self, signatures: Sequence[Signature]) -> None:
        """Saves the signatures, and keeps those that they replace for `restore_replaced`."""
        enrolled_at = time.time()
        for signature in signatures:
            modality_name = signature.modality.name
            path, replaced_path = (
                self._get_path(modality_name, _FINISHED),
                self._get_path(modality_name, _REPLACED),
            )
            _rename_if_unreadable(path, modality_name, load_or_create_key(self._home))
            if path.exists():
                write_atomically(replaced_path, path.read_bytes())
                # Equal modification times identify the files of one enrollment.
                os.utime(replaced_path, (enrolled_at, enrolled_at))
            self.save_signature(signature)

    def restore_replaced(self, modality_names: Sequence[str]) -> list[Signature]:
        """Undoes the latest enrollment that replaced one of these signatures; returns those restored."""
        paths = {modality_name: self._get_path(modality_name, _REPLACED) for modality_name in modality_names}
        modification_times = {
            modality_name: path.stat().st_mtime_ns for modality_name, path in paths.items() if path.exists()
        }
        latest_names = [
            modality_name
            for modality_name in modification_times
            if modification_times[modality_name] == max(modification_times.values())
        ]
        signatures = [
            signature
            for modality_name in latest_names
            if (signature := self._read_signature(modality_name, _REPLACED))
        ]
        for signature in signatures:
            self.save_signature(signature)
            paths[signature.modality.name].unlink()
        return signatures

    def save_unfinished(self, signature: Signature) -> None:
        self._write_signature(signature, _UNFINISHED)

    def _get_path(self, modality_name: str, suffix: str) -> Path:
        return self._home.signatures_directory / f"{modality_name}.{suffix}"

    def _read_signature(self, modality_name: str, suffix: str) -> Signature | None:
        path = self._get_path(modality_name, suffix)
        if not (self.is_enrolled(modality_name) if suffix == _FINISHED else path.exists()):
            return None
        key = load_key(self._home)
        try:
            if not path.exists():
                raise StillmeError(f"{path}: the file is missing")
            plaintext = _decrypt_signature(path, modality_name, key)
        except StillmeError as error:
            raise StillmeError(
                f"{error}. Nothing was changed; `stillme enroll` creates a new signature"
            ) from None
        return decode_signature(modality_name, plaintext, path, is_finished=suffix != _UNFINISHED)

    def _write_signature(self, signature: Signature, suffix: str) -> None:
        modality_name, key = signature.modality.name, load_or_create_key(self._home)
        ciphertext = io.BytesIO()
        with EncryptedWriter(ciphertext, key, f"{modality_name} signature") as writer:
            writer.write(encode_signature(signature))
        _remove_stale_temporary_files(self._home.create_directory(self._home.signatures_directory))
        _rename_if_unreadable(self._get_path(modality_name, suffix), modality_name, key)
        write_atomically(self._get_path(modality_name, suffix), ciphertext.getvalue())


def _remove_stale_temporary_files(directory: Path) -> None:
    """Deletes the temporary files left by a process that was killed while writing."""
    for suffix in (_FINISHED, _UNFINISHED, _REPLACED):
        for path in directory.glob(f".*.{suffix}.????????"):
            with suppress(OSError):
                if time.time() - path.stat().st_mtime > _TEMPORARY_FILE_MAX_AGE_SECONDS:
                    path.unlink()


def _decrypt_signature(path: Path, modality_name: str, key: bytes) -> bytes:
    with path.open("rb") as file:
        plaintext = EncryptedReader(file, key, f"{modality_name} signature", path).readall()
    check_version(plaintext, path)
    return plaintext


def _rename_if_unreadable(path: Path, modality_name: str, key: bytes) -> None:
    """Renames an unreadable signature file, since the right key or a newer stillme may still read it."""
    if not path.exists():
        return
    try:
        _decrypt_signature(path, modality_name, key)
    except StillmeError:
        candidates = (path.with_name(f"{path.name}.unreadable-{number}") for number in count(1))
        new_path = next(candidate for candidate in candidates if not candidate.exists())
        path.rename(new_path)
        log.warning("kept the unreadable old signature as %s", new_path)
