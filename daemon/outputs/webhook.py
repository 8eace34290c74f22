"""The webhook output: signed POSTs, Splunk's HTTP Event Collector, and Elasticsearch's bulk API."""

import base64
import hmac
import json
import re
import time
from collections.abc import Iterator, Sequence
from http import HTTPStatus

import msgspec

from ...collectors.credentials import read_secret
from ...config.outputs import WebhookOutput
from ...models.core.errors import StillmeError
from ..events.event import Event
from ..events.formats import get_renderer
from ..events.semantics import encode_json_line, format_event_timestamp, get_epoch_milliseconds
from .http import HttpClient
from .sender import Origin, RejectedError, Sender

_BASE64_SECRET_PREFIX = "whsec_"
# The response has one item per event, and must fit within HttpClient's response size limit.
_MAX_ELASTICSEARCH_BATCH_EVENTS = 50
# Only these reject the document itself. A shard limit or a closed index also gives 400, but is temporary.
_MAPPING_ERROR_TYPES = (
    "document_parsing_exception",
    "mapper_parsing_exception",
    "strict_dynamic_mapping_exception",
)


class _HttpSender(Sender):
    """The base class of the plain webhook and its presets."""

    def __init__(self, settings: WebhookOutput, origin: Origin) -> None:
        self._settings, self._home, self._render_event = settings, origin.home, get_renderer(settings.format)
        self._client = HttpClient(settings, origin.home)

    def test(self, event: Event) -> str:
        self.send_event(event)
        return f"accepted by {self._settings.preset or 'the receiver'}"

    def close(self) -> None:
        self._client.close()

    def _post_lines(self, lines: Sequence[str], content_type: str, authorization_scheme: str) -> bytes:
        """POSTs `lines` in one request, with `secret` as its credentials. Returns the response body."""
        headers = {"Content-Type": content_type}
        if self._settings.secret:
            token = read_secret(self._settings.secret, self._home).strip()
            headers["Authorization"] = f"{authorization_scheme} {token}"
        response = self._client.post("".join(f"{line}\n" for line in lines).encode(), headers)
        response.raise_for_status()
        return response.body


class _WebhookSender(_HttpSender):
    """POSTs each event to a URL, with an HMAC signature in its headers."""

    def send(self, events: Sequence[Event]) -> Iterator[Event]:
        key = self._read_signing_key()
        content_type = "text/plain; charset=utf-8" if self._settings.format == "cef" else "application/json"
        for event in events:
            body, timestamp = (self._render_event(event) or "").encode(), str(int(time.time()))
            signature = hmac.digest(key, f"{event.id}.{timestamp}.".encode() + body, "sha256")
            headers = {
                "Content-Type": content_type,
                "webhook-id": event.id or "",
                "webhook-timestamp": timestamp,
                "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
            }
            self._client.post(body, headers).raise_for_status()
            yield event

    def _read_signing_key(self) -> bytes:
        secret = read_secret(self._settings.secret or "", self._home).strip()
        if not secret.startswith(_BASE64_SECRET_PREFIX):
            return secret.encode()
        try:
            return base64.b64decode(secret.removeprefix(_BASE64_SECRET_PREFIX) + "==")
        except ValueError:
            raise StillmeError(
                f"the secret must be base64 after its {_BASE64_SECRET_PREFIX} prefix"
            ) from None


class _SplunkSender(_HttpSender):
    """POSTs batches of events to Splunk's HTTP Event Collector."""

    def send(self, events: Sequence[Event]) -> Iterator[Event]:
        format_name, lines = self._settings.format, []
        for event in events:
            line = self._render_event(event) or ""
            metadata = {
                "time": get_epoch_milliseconds(event) / 1000,
                "host": event.host,
                "source": "stillme",
                "sourcetype": f"stillme:{format_name}",
            }
            lines.append(json.dumps(metadata | {"event": line if format_name == "cef" else json.loads(line)}))
        self._post_lines(lines, "application/json", "Splunk")
        yield events[-1]


class _BulkItemError(msgspec.Struct, frozen=True):
    type: str = ""


class _BulkItemResult(msgspec.Struct):
    status: int
    error: _BulkItemError = _BulkItemError()


class _BulkResponse(msgspec.Struct):
    items: list[dict[str, _BulkItemResult]]


class _ElasticsearchSender(_HttpSender):
    """POSTs batches of events to the bulk API. The document id is the event id, so delivery is idempotent."""

    def send(self, events: Sequence[Event]) -> Iterator[Event]:
        for start in range(0, len(events), _MAX_ELASTICSEARCH_BATCH_EVENTS):
            yield from self._send_batch(events[start : start + _MAX_ELASTICSEARCH_BATCH_EVENTS])

    def _send_batch(self, events: Sequence[Event]) -> Iterator[Event]:
        lines = []
        for event in events:
            document = {"@timestamp": format_event_timestamp(event)} | json.loads(
                self._render_event(event) or "{}"
            )
            lines += [encode_json_line({"create": {"_id": event.id}}), json.dumps(document)]
        try:
            items = msgspec.json.decode(
                self._post_lines(lines, "application/x-ndjson", "ApiKey"), type=_BulkResponse
            ).items
            results = [(event, item["create"]) for event, item in zip(events, items, strict=True)]
        except ValueError, KeyError, RecursionError:
            raise StillmeError("expected a bulk API response; the url must end in /INDEX/_bulk") from None
        # The HTTP status is 200 even if every document failed.
        for event, result in results:
            _raise_if_failed(result)
            yield event


def _raise_if_failed(result: _BulkItemResult) -> None:
    if result.status < HTTPStatus.MULTIPLE_CHOICES or result.status == HTTPStatus.CONFLICT:
        return
    if result.status == HTTPStatus.BAD_REQUEST and result.error.type in _MAPPING_ERROR_TYPES:
        raise RejectedError(f"the event does not match the index mapping ({result.error.type})")
    # Only an identifier is quoted, since other response text may echo a secret.
    error_type = result.error.type if re.fullmatch("[a-z_]{1,60}_exception", result.error.type) else "unknown"
    raise StillmeError(
        f"the index responded with status {result.status} and error type {error_type}; "
        "only a mapping error drops an event"
    )


_PRESET_SENDERS = {"splunk": _SplunkSender, "elasticsearch": _ElasticsearchSender}


def create(settings: WebhookOutput, origin: Origin) -> Sender:
    return (_PRESET_SENDERS[settings.preset] if settings.preset else _WebhookSender)(settings, origin)
