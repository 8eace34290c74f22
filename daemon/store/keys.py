"""The installation's encryption key.

The file `private/key` contains either the key, or the word `keyring` and the name of the keyring entry. A
locked or unavailable keyring is therefore reported as an error, and never mistaken for a first start.
"""

import logging
import os
import re
import secrets
import subprocess
import sys
import time
from contextlib import suppress
from functools import lru_cache
from hashlib import sha256
from typing import Literal

from filelock import FileLock

from ...config.files import write_atomically
from ...config.paths import Home
from ...models.core.errors import StillmeError

_KEYRING_MARKER = "keyring"
# Key files written by 0.3.0 and earlier name no entry, and refer to this one.
_BASE_ENTRY_NAME = "store-key"
WAIT_WARNING_SECONDS = 3
CHECK_TIMEOUT_SECONDS = 10
_PROMPT_TIMEOUT_SECONDS = 60
# KWallet acknowledges a write 5 s before it saves it.
KEYRING_FLUSH_SECONDS = 6
_RECOVERY_HINT = "Restore it, or start over by moving the directories `private` and `signatures` elsewhere"

log = logging.getLogger(__name__)


class KeyringError(StillmeError):
    """The keyring is locked, unresponsive or not running yet, so a retry may succeed."""


def load_key(home: Home) -> bytes:
    path = home.private_directory / "key"
    if not path.exists():
        raise StillmeError(f"{path}: the key is missing, so encrypted files cannot be read. {_RECOVERY_HINT}")
    key_hex: str | None = path.read_text(encoding="ascii", errors="replace").strip()
    if not is_key_in_file(home):
        stat_result = path.stat()
        key_hex = _read_cached_keyring_key(home, stat_result.st_ino, stat_result.st_ctime_ns)
        if key_hex is None:
            _read_cached_keyring_key.cache_clear()
            raise KeyringError(
                f"{path}: the key was stored in the system keyring but is missing from it. {_RECOVERY_HINT}"
            )
    if not re.fullmatch("[0-9a-f]{64}", key_hex or ""):
        raise StillmeError(f"{path}: the key is damaged. {_RECOVERY_HINT}")
    return bytes.fromhex(key_hex or "")


def load_or_create_key(home: Home) -> bytes:
    path = home.create_directory(home.private_directory) / "key"
    with FileLock(path.with_suffix(".lock")):
        # Creating a key while signatures exist would conceal that their key is lost.
        if not path.exists() and not any(home.signatures_directory.glob("*.signature")):
            new_key = secrets.token_hex(32)
            keyring_key = home.can_use_keyring and _run_keyring_helper(home, "create", new_key=new_key)
            write_atomically(
                path, (f"{_KEYRING_MARKER} {_get_entry_name(home)}" if keyring_key else new_key).encode()
            )
    return load_key(home)


def is_key_in_file(home: Home) -> bool:
    path = home.private_directory / "key"
    return path.exists() and not path.read_bytes().strip().startswith(_KEYRING_MARKER.encode())


def move_key_to_keyring(home: Home) -> None:
    """Replaces the key file only after the keyring has returned the same key, or raises StillmeError."""
    path = home.private_directory / "key"
    with FileLock(path.with_suffix(".lock")):
        file_key = load_key(home).hex()
        stored_key = _run_keyring_helper(home, "create", new_key=file_key)
        if stored_key is None:
            raise StillmeError("there is no system keyring, such as GNOME Keyring or KWallet")
        if stored_key != file_key:
            raise StillmeError(
                "the system keyring holds a different key "
                f"(service stillme, username {_get_entry_name(home)}). "
                "If no other home or backup needs it, delete that entry"
            )
        time.sleep(KEYRING_FLUSH_SECONDS)
        if sys.platform != "win32":
            os.sync()
        # `forget` may have deleted the key meanwhile.
        if path.exists():
            write_atomically(path, f"{_KEYRING_MARKER} {_get_entry_name(home)}".encode())


def describe_key(home: Home) -> str:
    """Returns a description of the key's location. Raises StillmeError if the key cannot be loaded."""
    path = home.private_directory / "key"
    if home.can_use_keyring and not is_key_in_file(home):
        _run_keyring_helper(home, "get", CHECK_TIMEOUT_SECONDS)
    if not path.exists() and not any(home.signatures_directory.glob("*")):
        return "none is needed yet"
    load_key(home)
    if not is_key_in_file(home):
        return "in the system keyring"
    location = f"in {path}, beside the signatures, so a copy of the disk can be decrypted"
    return location if home.can_use_keyring else f"{location}; STILLME_HOME never uses the keyring"


def destroy_key(home: Home) -> None:
    path = home.private_directory / "key"
    if path.exists() and not is_key_in_file(home):
        _run_keyring_helper(home, "delete")
    path.unlink(missing_ok=True)


def _get_entry_name(home: Home) -> str:
    """Returns the keyring entry name. It differs per home, so that `forget` cannot delete another's key."""
    path = home.private_directory / "key"
    if path.exists() and not is_key_in_file(home):
        return (
            path.read_text(errors="replace").strip().removeprefix(_KEYRING_MARKER).strip() or _BASE_ENTRY_NAME
        )
    return f"{_BASE_ENTRY_NAME}-{sha256(bytes(home.data_directory.resolve())).hexdigest()[:12]}"


@lru_cache(maxsize=1)
def _read_cached_keyring_key(home: Home, *_file_identity: object) -> str | None:
    """Queries the keyring once per `_file_identity`, since a keyring that locks later blocks on a prompt."""
    return _run_keyring_helper(home, "get")


def _run_keyring_helper(
    home: Home,
    action: Literal["get", "create", "delete"],
    timeout_seconds: float = _PROMPT_TIMEOUT_SECONDS,
    new_key: str = "",
) -> str | None:
    """Returns the key, or None if there is no keyring or no key in it."""
    command = [sys.executable, "-P", "-m", f"{__package__}.keyring_helper", action, _get_entry_name(home)]
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        errors="replace",
    ) as process:
        try:
            with suppress(subprocess.TimeoutExpired):
                process.communicate(new_key, WAIT_WARNING_SECONDS)
            if process.poll() is None:
                log.warning("waiting for the system keyring; enter your password if prompted")
            output = process.communicate(timeout=timeout_seconds)[0].strip()
        except subprocess.TimeoutExpired:
            output = f"no response within {timeout_seconds:g} s"
        finally:
            process.kill()
    if process.returncode:
        raise KeyringError(f"the system keyring cannot be used ({output}); unlock it and try again")
    return output or None
