"""The client side of the commands that read or write the caller's files: enroll, export and import."""

from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

import msgspec

from ...config.files import open_atomic_writer
from ...config.paths import Home
from ..engine.signature import Signature
from ..offline.enrollment import create_signatures
from ..store.archive import ArchiveContents, ArchiveReader, write_archive
from ..store.history import History
from ..store.installation import Installation, PathArgument
from ..store.signature_format import encode_signature
from ..store.signatures import SignatureStore
from .commands import Action, Export, Import, StoreSignatures

CommandSender = Callable[[Action], object]
"""Executes a command, and may first ask the owner for the password."""


def enroll_from_files(
    installation: Installation,
    recordings: Sequence[PathArgument],
    modality: str | None,
    send_command: CommandSender,
    *,
    adds: bool = False,
) -> list[Signature]:
    """Replaces, or adds to, the signature of every modality that the recordings hold enough of."""
    signatures = create_signatures(installation, recordings, modality, use_stored_model=adds)
    send_command(StoreSignatures(_encode_signatures(signatures), adds))
    return signatures


def export_archive(
    home: Home, file: Path, passphrase: str, send_command: CommandSender
) -> tuple[ArchiveContents, int]:
    """Returns what was exported, and the number of events."""
    settings = home.settings_file.read_bytes() if home.settings_file.exists() else None
    contents = ArchiveContents(_encode_signatures(SignatureStore(home).load_enrolled()), settings)
    send_command(Export())
    with closing(History(home)) as history, open_atomic_writer(file) as output:
        return contents, write_archive(output, passphrase, contents, history.read_events())


def import_archive(
    home: Home, file: Path, passphrase: str, send_command: CommandSender, *, replace: bool
) -> tuple[ArchiveReader, list[str]]:
    """Returns what was imported, and notes on the settings for the user."""
    archive = ArchiveReader(file, passphrase)
    command = Import(archive.contents.signatures, archive.contents.settings, replace)
    notes = msgspec.convert(send_command(command), list[str])
    with closing(History(home)) as history:
        history.add_missing_events(archive.read_history())
    return archive, notes


def _encode_signatures(signatures: Sequence[Signature]) -> dict[str, bytes]:
    return {signature.modality.name: encode_signature(signature) for signature in signatures}
