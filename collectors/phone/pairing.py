"""Stores the paired phones. Only a hash of each password is stored."""

import hashlib
import re
import secrets
from base64 import b64encode

import msgspec

from ...config.paths import Home
from ...config.state_file import FORMAT_VERSION, StateFile
from ...models.core.errors import StillmeError

TOPIC_ROOT = "stillme/phones"
# No ambiguous characters, since the password is typed on a phone. 16 characters give 79 bits.
_PASSWORD_ALPHABET = "abcdefghjkmnpqrstuvwxyz23456789"
_PBKDF2_ITERATIONS = 101


class Listener(msgspec.Struct, frozen=True):
    """The address and port on which the broker listens for a phone, and whether it uses TLS."""

    address: str
    port: int
    tls: bool


class Phone(msgspec.Struct, frozen=True):
    """A paired phone: the hash of its password, and the listener that it connects to."""

    password_hash: str
    listener: Listener


class _PhonesFile(msgspec.Struct):
    version: int = FORMAT_VERSION
    phones: dict[str, Phone] = {}


PHONES_FILE = StateFile("phones.json", _PhonesFile)


def generate_password() -> str:
    return "".join(secrets.choice(_PASSWORD_ALPHABET) for _ in range(16))


def hash_password(password: str) -> str:
    """Hashes `password` in Mosquitto's format. mosquitto_passwd would expose it on a command line."""
    salt = secrets.token_bytes(12)
    digest = hashlib.pbkdf2_hmac("sha512", password.encode(), salt, _PBKDF2_ITERATIONS)
    return f"$7${_PBKDF2_ITERATIONS}${b64encode(salt).decode()}${b64encode(digest).decode()}"


def read_paired_phones(home: Home) -> dict[str, Phone]:
    return PHONES_FILE.read(home).phones


def validate_pairing(home: Home, name: str, listener: Listener) -> None:
    """Raises StillmeError if `name` is invalid or in use, or `listener` conflicts with another phone's."""
    # The name is inserted into the broker's ACL file and into a topic.
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,31}", name):
        raise StillmeError(f"{name!r} cannot name a phone: use up to 32 lowercase letters, digits, - and _")
    phones = read_paired_phones(home)
    if name in phones:
        raise StillmeError(f"{name} is already paired; choose another name, or run `stillme unpair {name}`")
    for other_name, phone in phones.items():
        if phone.listener.port == listener.port and phone.listener != listener:
            raise StillmeError(
                f"{other_name} uses port {listener.port} with different options; choose another --port"
            )


def pair_phone(home: Home, name: str, listener: Listener) -> str:
    """Pairs a phone and returns its new password, which cannot be retrieved later."""
    validate_pairing(home, name, listener)
    password = generate_password()
    _write_paired_phones(home, read_paired_phones(home) | {name: Phone(hash_password(password), listener)})
    return password


def unpair_phone(home: Home, name: str) -> None:
    phones = read_paired_phones(home)
    if not phones.pop(name, None):
        raise StillmeError(f"no phone named {name} is paired; paired phones: {', '.join(phones) or 'none'}")
    _write_paired_phones(home, phones)


def _write_paired_phones(home: Home, phones: dict[str, Phone]) -> None:
    PHONES_FILE.write(home, _PhonesFile(phones=phones))
