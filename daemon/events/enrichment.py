"""Adds the origin, id and episode fields to events."""

import getpass
import socket
from collections.abc import Mapping
from contextlib import suppress
from hashlib import sha256
from typing import Any
from uuid import UUID

import msgspec
from msgspec.structs import replace

from ...config.settings import Settings, compute_digest
from .. import __version__
from .describe import escape_unprintable
from .event import ALARM_STATES, Event

_MAX_REASON_LENGTH = 1000


def get_host_and_user(settings: Settings) -> tuple[str, str]:
    """Returns the `host` and `user` fields of events, from `settings.identity` or else from the system."""
    user = "unknown"
    # In a container, the user id may have no passwd entry.
    with suppress(KeyError, OSError):
        user = escape_unprintable(getpass.getuser())
    return settings.identity.host or escape_unprintable(socket.gethostname()), settings.identity.user or user


class EventEnricher:
    """Enriches the events of one stream, without I/O.

    An episode opens at `suspect` or `untrusted`, and closes at `trusted`.
    """

    def __init__(self, settings: Settings, last_event: Event | None = None) -> None:
        """`last_event` is the last event before a restart. If its episode is open, that episode continues."""
        self._open_finding = (
            last_event if last_event and last_event.episode and last_event.finding != "closed" else None
        )
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        self._host, self._user = get_host_and_user(settings)
        self._settings_digest = compute_digest(settings)[:12]

    def enrich_event(self, event: Event, model_versions: Mapping[str, str] | None = None) -> Event:
        """Adds `version`, `settings`, `models` and the identifiers, and sanitizes `reason`."""
        model_versions = dict(model_versions) if model_versions else None
        # `reason` may quote any device or file name. An oversized or unencodable one would block all outputs.
        reason = event.reason and event.reason[:_MAX_REASON_LENGTH].encode(errors="backslashreplace").decode()
        version_fields = {"version": __version__, "settings": self._settings_digest, "models": model_versions}
        return self.add_identifiers(replace(event, reason=reason, **version_fields))

    def add_identifiers(self, event: Event) -> Event:
        """Adds `host`, `user`, `id` and `episode`. The id is a content hash, so replays reproduce it."""
        event = replace(event, host=self._host, user=self._user)
        event_id = str(UUID(bytes=sha256(msgspec.json.encode(event)).digest()[:16], version=4))
        event = replace(event, id=event_id, **self._get_episode_fields(event, event_id))
        if event.finding:
            self._open_finding = None if event.finding == "closed" else event
        return event

    def _get_episode_fields(self, event: Event, event_id: str) -> dict[str, Any]:
        can_change_state = event.kind == "state" or event.audit == "started"
        if not self._open_finding:
            opens_episode = can_change_state and event.state in ALARM_STATES
            return {"episode": event_id, "peak": event.state, "finding": "opened"} if opens_episode else {}
        fields: dict[str, Any] = {"episode": self._open_finding.episode, "peak": self._open_finding.peak}
        if can_change_state and event.state != self._open_finding.state:
            fields["finding"] = "closed" if event.state == "trusted" else "updated"
            fields["peak"] = "untrusted" if event.state == "untrusted" else self._open_finding.peak
        return fields
