"""Derives the values that all formats share: an event's severity, name, title, risk score and time."""

from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec

from ...config.values import Severity
from .describe import encode_ascii_json
from .event import DEGRADED_HEALTH_VALUES, Event

OUTCOME_NAMES = {True: "success", False: "failure", None: None}
ALARM_SEVERITIES: dict[str | None, Severity] = {"suspect": "medium", "untrusted": "high"}
_EPOCH = datetime.fromtimestamp(0, UTC)
# The audit events that can reduce protection or expose data.
_SENSITIVE_AUDITS = {
    *("stopped", "paused", "disarmed", "consent-withheld", "enrolled", "rolled-back", "stood-down"),
    *("settings-changed", "policy-changed", "exported", "imported", "forgot", "uninstalled"),
    *("guest-started", "paired", "unpaired", "recorded", "recovered", "protection-lost"),
}


def get_severity(event: Event) -> Severity:
    if event.finding and event.finding != "closed":
        return ALARM_SEVERITIES[event.peak]
    if event.audit == "refused":
        # A command that was refused only because the daemon is armed is not evidence of an intruder.
        return "medium" if event.armed and not event.doubt else "high"
    if (
        event.ok is False
        or event.audit == "challenge-failed"
        or (event.episode and event.audit in _SENSITIVE_AUDITS)
    ):
        return "medium"
    return "low" if event.audit in _SENSITIVE_AUDITS or event.health in DEGRADED_HEALTH_VALUES else "info"


def get_event_name(event: Event) -> str:
    """Returns a name from a small fixed set, such as `state.untrusted` or `audit.stopped`."""
    if event.kind == "sensor":
        return f"sensor.{event.health or 'learning'}"
    subtype = event.state if event.kind == "state" else event.audit or event.action
    return f"{event.kind}.{subtype}" if subtype else event.kind


def get_event_title(event: Event) -> str:
    """Returns a human-readable title that contains no user-controlled text."""
    if not event.finding:
        return get_event_name(event).replace(".", ": ").replace("-", " ").capitalize()
    return "Session takeover" if event.peak == "untrusted" else "Possible session takeover"


def compute_risk_score(event: Event) -> int:
    """Returns the complement of `event.trust`, in [0, 100]."""
    return round(100 * (1 - event.trust))


def get_epoch_milliseconds(event: Event) -> int:
    return (_get_event_time(event) - _EPOCH) // timedelta(milliseconds=1)


def format_event_timestamp(event: Event) -> str:
    return _get_event_time(event).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _get_event_time(event: Event) -> datetime:
    """Returns `event.time`. A replayed event has none, so its `t` is read as seconds since the Unix epoch."""
    return (
        datetime.fromisoformat(event.time)
        if event.time
        else _EPOCH + timedelta(seconds=min(max(event.t, 0), 1e11))
    )


def get_unmapped_fields(event: Event) -> dict[str, Any]:
    """Returns the native fields that have no equivalent in ECS or OCSF."""
    mapped_fields = ("id", "seq", "time", "host", "user", "version")
    return {key: value for key, value in msgspec.to_builtins(event).items() if key not in mapped_fields}


def encode_json_line(document: dict[str, Any]) -> str:
    """Encodes `document` as one line of JSON, omitting fields whose value is None at any depth."""
    return encode_ascii_json(_remove_null_fields(document))


def _remove_null_fields(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _remove_null_fields(child) for key, child in value.items() if child is not None}
