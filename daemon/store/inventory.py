"""Lists everything that stillme has stored, and deletes it."""

import shutil
from contextlib import closing
from fnmatch import fnmatch
from pathlib import Path

from ...collectors.phone.pairing import PHONES_FILE
from ...config.paths import Home
from ...models.core import registry
from .consent import CONSENT_FILE
from .history import History
from .keys import destroy_key
from .outbox import Outbox
from .signatures import get_enrollment_marker
from .state import ATTEMPTS_FILE, USAGE_STATISTICS_FILE

_DESCRIPTIONS_BY_PATTERN = {
    "*.signature": "an encrypted biometric signature, with its model",
    "*.learning": "an incomplete encrypted biometric signature, with its model",
    "*.replaced": "the signature that the latest enrollment replaced",
    "*.enrolled": "a marker that this signature exists",
    "*.backup": "a copy of the file of the same name",
    "*.damaged": "a file that could not be read",
    "*.withdrawn-*": "a withdrawal of consent that the disk had no room for",
    "*.unreadable-*": "an old signature that could not be opened",
    "key": "the encryption key, or a note that it is in the keyring",
    "consent.json": "your consent",
    "history.sqlite*": "past events, with no samples in them",
    "outbox.sqlite*": "events that an output has yet to deliver",
    "unsaved-*": "the last number given to an event",
    "phones.json": "paired phones, with hashes of their passwords",
    "switches.json": "whether stillme is armed or paused, and when you last confirmed",
    "accepted-settings.json": "the settings in force",
    "managed-policy.yaml": "the last good managed policy",
    "tally.json": "daily usage time and alarm counts",
    "attempts.json": "failed challenges",
    "suspect": "a marker for an unresolved suspect state",
    "untrusted": "a marker for an unresolved untrusted state",
}


def list_stored_files(home: Home) -> dict[Path, str]:
    """Returns a description of each stored file, by path."""
    files = {home.settings_file: "your settings"}
    for path in sorted(path for directory in home.subdirectories for path in directory.glob("*")):
        descriptions = (
            description
            for pattern, description in _DESCRIPTIONS_BY_PATTERN.items()
            if fnmatch(path.name, pattern)
        )
        files[path] = next(
            descriptions,
            "a file of the private broker" if path.parent == home.broker_directory else "a working file",
        )
    return {path: description for path, description in files.items() if path.is_file()}


def delete_signatures(home: Home, modality: str | None) -> None:
    """Deletes the signature files of `modality`, or of all modalities if it is None."""
    for name in [modality] if modality else registry.MODALITIES:
        get_enrollment_marker(home, name).unlink(missing_ok=True)
        for path in home.signatures_directory.glob(f"*{name}.*"):
            path.unlink()


def delete_events(home: Home, modality: str | None) -> None:
    """Deletes the past and undelivered events of `modality`, or all events if it is None."""
    for database in (History(home), Outbox(home)):
        with closing(database):
            database.delete_events(modality)


def delete_state_and_key(home: Home) -> None:
    """Deletes consent, pairings, failed challenges, the usage statistics and the key."""
    for state_file in (CONSENT_FILE, PHONES_FILE, ATTEMPTS_FILE, USAGE_STATISTICS_FILE):
        state_file.delete(home)
    shutil.rmtree(home.broker_directory, ignore_errors=True)
    destroy_key(home)
