"""Loads the secrets and TLS files named in the settings. Error messages never quote their contents."""

import os
import ssl

from ..config.paths import Home
from ..config.values import Secret, TlsSettings
from ..models.core.errors import StillmeError


def read_secret(secret: Secret | str, home: Home) -> str:
    """Reads `secret` from its file or environment variable. A plain string is returned unchanged.

    The value is not cached, so that a rotated secret needs no restart.
    """
    if isinstance(secret, str):
        return secret
    if secret.env:
        value, location = os.environ.get(secret.env, ""), f"the environment variable {secret.env}"
    else:
        path = home.resolve_path(secret.file or "")
        try:
            value, location = path.read_text(encoding="utf-8-sig").rstrip("\n"), str(path)
        except (OSError, UnicodeError) as error:
            raise StillmeError(f"{path} cannot be used: {getattr(error, 'strerror', 'not UTF-8')}") from None
    if not value:
        raise StillmeError(f"{location} holds no secret")
    return value


def create_tls_context(settings: TlsSettings, home: Home) -> ssl.SSLContext:
    """Creates a client context that verifies the server against `ca_file`, or else the system's CAs."""
    file_name = settings.ca_file
    try:
        context = ssl.create_default_context(cafile=file_name and home.resolve_path(file_name))
        if file_name := settings.certificate_file:
            key_file = settings.key_file and home.resolve_path(settings.key_file)
            file_name = f"{file_name} or its key"
            context.load_cert_chain(home.resolve_path(settings.certificate_file), key_file, password="")
    except OSError as error:
        raise StillmeError(f"{file_name} cannot be used: {error.strerror}") from None
    return context
