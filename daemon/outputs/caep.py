"""The CAEP output: pushes signed security event tokens over HTTP (RFC 8935)."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from hashlib import sha256
from typing import Any

import jwt
import msgspec
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from jwt.algorithms import RSAAlgorithm

from ...collectors.credentials import read_secret
from ...config.outputs import CaepOutput
from ...config.paths import Home
from ...models.core.errors import StillmeError
from ..events.caep import create_claims, get_risk_level_change
from ..events.event import Event
from .http import HttpClient
from .sender import Origin, RejectedError, Sender

_HEADERS = {"Content-Type": "application/secevent+jwt", "Accept": "application/json"}
# These reject the token itself. The other codes concern authentication or a key that may be loaded later.
_PERMANENT_ERROR_CODES = ("invalid_request", "invalid_issuer", "invalid_audience")


class _ErrorResponse(msgspec.Struct):
    err: str


def load_signing_key(settings: CaepOutput, home: Home) -> RSAPrivateKey:
    with suppress(ValueError, TypeError, UnsupportedAlgorithm):
        key = load_pem_private_key(read_secret(settings.signing_key, home).encode(), None)
        if isinstance(key, RSAPrivateKey) and key.key_size >= 2048:
            return key
    raise StillmeError("signing_key must be an RSA key of 2048 bits or more, as PEM with no passphrase")


def create_public_jwk(key: RSAPrivateKey) -> dict[str, Any]:
    jwk = RSAAlgorithm.to_jwk(key.public_key(), as_dict=True)
    return {**jwk, "alg": "RS256", "kid": sha256(jwk["n"].encode()).hexdigest()[:16]}


class CaepSender(Sender):
    """Sends each change of risk level to an HTTP receiver, as a signed CAEP token."""

    def __init__(self, settings: CaepOutput, origin: Origin) -> None:
        self._settings, self._home, self._client = settings, origin.home, HttpClient(settings, origin.home)
        self._subject = (
            {"format": "email", "email": settings.email}
            if settings.email
            else {"format": "iss_sub", "iss": settings.issuer, "sub": origin.user}
        )

    def send(self, events: Sequence[Event]) -> Iterator[Event]:
        key = load_signing_key(self._settings, self._home)
        private_jwk = jwt.PyJWK(RSAAlgorithm.to_jwk(key, as_dict=True), "RS256")
        token_header = {"typ": "secevent+jwt", "kid": create_public_jwk(key)["kid"]}
        common_claims = {"iss": self._settings.issuer, "aud": self._settings.audience}
        for event in events:
            # The backlog may hold unrelated events from an earlier output of another type with this name.
            if not (get_risk_level_change(event) or event.test):
                yield event
                continue
            claims = common_claims | create_claims(event, self._subject, self._settings.stream_id)
            token = jwt.encode(claims, private_jwk, "RS256", token_header)
            response = self._client.post(token.encode(), _HEADERS)
            with suppress(ValueError, RecursionError):
                error_code = msgspec.json.decode(response.body, type=_ErrorResponse).err
                if response.status == 400 and error_code in _PERMANENT_ERROR_CODES:
                    raise RejectedError(f"the receiver responded with error {error_code}")
            response.raise_for_status()
            yield event

    def test(self, event: Event) -> str:
        self.send_event(event)
        return "the receiver accepted a verification token"

    def close(self) -> None:
        self._client.close()


create = CaepSender
