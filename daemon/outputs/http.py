"""An HTTP client that POSTs to one URL over a persistent connection, without redirects or proxies."""

import re
import socket
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.client import HTTPException
from typing import NamedTuple

from urllib3 import HTTPHeaderDict, HTTPResponse, Retry
from urllib3.connection import HTTPConnection, HTTPSConnection
from urllib3.exceptions import HTTPError, InvalidHeader
from urllib3.util import Url, parse_url

from ...collectors.credentials import create_tls_context, read_secret
from ...config.outputs import CaepOutput, WebhookOutput, check_url
from ...config.paths import Home
from ...models.core.errors import StillmeError
from .. import __version__
from .sender import TIMEOUT_SECONDS, RetryAfterError

_MAX_RESPONSE_BYTES = 65_536
_MAX_RETRY_AFTER_SECONDS = 3600


class Response(NamedTuple):
    """An HTTP response's status, its body up to _MAX_RESPONSE_BYTES, and its Retry-After header."""

    status: int
    body: bytes
    retry_after: str | None

    def raise_for_status(self) -> None:
        """Raises StillmeError unless the status is 2xx: RetryAfterError for 410 or a Retry-After header."""
        if 200 <= self.status < 300:
            return
        # The message omits the body, which may echo a secret.
        message, delay_seconds = f"the receiver responded with status {self.status}", 0.0
        if self.status == HTTPStatus.GONE:
            raise RetryAfterError(
                f"{message}; delivery is suspended until a restart or a settings change", None
            )
        with suppress(InvalidHeader, ValueError, OverflowError):
            delay_seconds = min(Retry().parse_retry_after(self.retry_after or ""), _MAX_RETRY_AFTER_SECONDS)
        if delay_seconds:
            raise RetryAfterError(
                f"{message} and Retry-After; retrying in {delay_seconds:.0f} s", delay_seconds
            )
        raise StillmeError(message)


class HttpClient:
    """POSTs to an output's URL, with the headers and TLS files from its settings."""

    def __init__(self, settings: WebhookOutput | CaepOutput, home: Home) -> None:
        self._settings, self._home = settings, home
        self._connection: HTTPConnection | None = None
        self._url: Url | None = None

    def post(self, body: bytes, headers: Mapping[str, str]) -> Response:
        url_text = read_secret(self._settings.url, self._home).strip()
        try:
            check_url(url_text)
        except ValueError as error:
            raise StillmeError(str(error)) from None
        url, all_headers = parse_url(url_text), self._merge_headers(headers)
        try:
            connection = self._ensure_connection(url)
            with _enforce_total_timeout(connection.sock):
                connection.request("POST", url.request_uri, body, all_headers, preload_content=False)
                return self._read_response(connection.getresponse())
        except (HTTPError, HTTPException, OSError) as error:
            cause = error if isinstance(error, OSError) else error.__cause__
            detail = (cause.strerror or cause) if isinstance(cause, OSError) else None
            raise StillmeError(f"no response from {url.netloc}: {detail or type(error).__name__}") from None

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def _ensure_connection(self, url: Url) -> HTTPConnection:
        if not (self._connection and self._connection.is_connected and url == self._url):
            self.close()
            host = (url.host or "").strip("[]")
            if url.scheme == "https":
                tls_context = create_tls_context(self._settings, self._home)
                connection: HTTPConnection = HTTPSConnection(host, url.port, ssl_context=tls_context)
            else:
                connection = HTTPConnection(host, url.port)
            self._connection, self._url, connection.timeout = connection, url, TIMEOUT_SECONDS
            connection.connect()
        return self._connection

    def _read_response(self, response: HTTPResponse) -> Response:
        body = b""
        # The status alone acknowledges delivery, so an error while reading the body is ignored.
        with suppress(HTTPError):
            body = response.read(_MAX_RESPONSE_BYTES, decode_content=False)
        if not response.isclosed():
            response.close()
            self.close()
        return Response(response.status, body, response.headers.get("Retry-After"))

    def _merge_headers(self, request_headers: Mapping[str, str]) -> HTTPHeaderDict:
        """Returns `request_headers` with the User-Agent and the configured headers, and validates them."""
        headers = HTTPHeaderDict({"User-Agent": f"stillme/{__version__}", **request_headers})
        for name, secret in self._settings.headers.items():
            headers[name] = read_secret(secret, self._home).strip()
        for name, value in headers.items():
            if not re.fullmatch("[ -~]*", value):
                raise StillmeError(f"the {name} header must be one line of ASCII")
        return headers


@contextmanager
def _enforce_total_timeout(connection: socket.socket) -> Iterator[None]:
    """Shuts down `connection` after TIMEOUT_SECONDS. A socket timeout would restart with every byte."""

    def shut_down_connection() -> None:
        with suppress(OSError):
            # Bypasses SSLSocket.shutdown, since the requesting thread owns the TLS state.
            socket.socket.shutdown(connection, socket.SHUT_RDWR)

    timer = threading.Timer(TIMEOUT_SECONDS, shut_down_connection)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
