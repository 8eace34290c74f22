"""Renders an event as one line of native JSON, CEF, ECS or OCSF, and wraps such a line for syslog."""

import re
from collections.abc import Callable
from typing import Any

import msgspec

from .describe import encode_ascii_json, escape_unprintable, format_event_summary
from .event import Event
from .semantics import (
    OUTCOME_NAMES,
    compute_risk_score,
    encode_json_line,
    format_event_timestamp,
    get_epoch_milliseconds,
    get_event_name,
    get_event_title,
    get_severity,
    get_unmapped_fields,
)

_CEF_SEVERITIES = {"info": 1, "low": 3, "medium": 5, "high": 8}
_CEF_HEADER_ESCAPES = str.maketrans({"\\": "\\\\", "|": "\\|"})
_CEF_VALUE_ESCAPES = str.maketrans({"\\": "\\\\", "=": "\\=", "\n": "\\n", "\r": "\\r"})

_ECS_VERSION = "9.4.0"
# The values that Elastic's prebuilt detection rules use.
_ECS_SEVERITIES = {"info": 0, "low": 21, "medium": 47, "high": 73}
_ECS_EVENT_KINDS = {"score": "metric", "heartbeat": "state"}

_OCSF_VERSION = "1.8.0"
_OCSF_FINDINGS_CATEGORY_UID = 2
_OCSF_DETECTION_FINDING_CLASS_UID = 2004
_OCSF_OTHER_ACTIVITY_ID = 99
_OCSF_BEHAVIORAL_ANALYTIC_ID = 2
_OCSF_SEVERITY_IDS = {"info": 1, "low": 2, "medium": 3, "high": 4}
_OCSF_ACTIVITY_AND_STATUS_IDS = {"opened": (1, 1), "updated": (2, 2), "closed": (3, 4)}

_SYSLOG_PRIORITIES = {"info": 6, "low": 5, "medium": 4, "high": 2}
_SYSLOG_PARAMETER_ESCAPES = str.maketrans({character: f"\\{character}" for character in '"\\]'})

type Renderer = Callable[[Event], str | None]
"""A pure function from an event to one line. It returns None for an event that the format omits."""


def get_renderer(format_name: str) -> Renderer:
    renderers: dict[str, Renderer] = {
        "native": render_native,
        "cef": _render_cef,
        "ecs": _render_ecs,
        "ocsf": _render_ocsf,
    }
    return renderers[format_name]


def render_native(event: Event) -> str:
    return encode_ascii_json(event)


def create_json_schema() -> dict[str, Any]:
    """Returns the JSON Schema of the native format, which is published as docs/event.schema.json."""
    dialect = "https://json-schema.org/draft/2020-12/schema"
    definitions = msgspec.json.schema(Event)["$defs"]
    return {"$schema": dialect, **definitions.pop("Event"), "$defs": definitions}


def _render_cef(event: Event) -> str:
    header = ("stillme", "stillme", event.version or "", get_event_name(event), get_event_title(event))
    extensions: dict[str, object] = {
        "rt": get_epoch_milliseconds(event),
        "externalId": event.id,
        "dvchost": event.host,
        "suser": event.user,
        "cat": event.kind,
        "act": event.finding or event.action or event.audit,
        "outcome": OUTCOME_NAMES[event.ok],
        "fname": event.recording,
        "deviceFacility": event.output,
    }
    labeled_extensions = {
        "cs1": ("state", event.state),
        "cs2": ("previous", event.previous),
        "cs3": ("episode", event.episode),
        "cs4": ("modality", event.modality),
        "cs5": ("models", ",".join(map(":".join, (event.models or {}).items())) or None),
        "cs6": ("settings", event.settings),
        "flexString1": ("policy", event.policy),
        "cn1": ("seq", event.seq),
        "cn2": ("serial", event.serial),
        "cn3": ("dropped", event.dropped),
        "cfp1": ("trust", event.trust),
        "cfp2": ("llr", event.llr),
        "cfp3": ("progress", event.progress),
    }
    for key, (label, value) in labeled_extensions.items():
        if value is not None:
            extensions |= {key: value, f"{key}Label": label}
    extensions["msg"] = event.reason
    header_fields = (escape_unprintable(field).translate(_CEF_HEADER_ESCAPES) for field in header)
    pairs = (
        f"{key}={_escape_cef_value(str(value))}" for key, value in extensions.items() if value is not None
    )
    return f"CEF:0|{'|'.join(header_fields)}|{_CEF_SEVERITIES[get_severity(event)]}|{' '.join(pairs)}"


def _escape_cef_value(text: str) -> str:
    """Escapes an extension value. Control characters without a CEF escape get Python's escape sequence."""
    escaped_text = "".join(
        character if character in "\r\n" else escape_unprintable(character) for character in text
    )
    return escaped_text.translate(_CEF_VALUE_ESCAPES)


def _render_ecs(event: Event) -> str:
    is_alert = event.finding in ("opened", "updated")
    return encode_json_line(
        {
            "@timestamp": format_event_timestamp(event),
            "ecs": {"version": _ECS_VERSION},
            "message": format_event_summary(event),
            "tags": ["test"] if event.test else None,
            "event": {
                "kind": "alert" if is_alert else _ECS_EVENT_KINDS.get(event.kind, "event"),
                "category": ["intrusion_detection", "session"] if event.finding else ["session"],
                "type": ["info"],
                "action": get_event_name(event),
                "outcome": OUTCOME_NAMES[event.ok],
                "id": event.id,
                "sequence": event.seq,
                "severity": _ECS_SEVERITIES[get_severity(event)],
                "risk_score": compute_risk_score(event),
                "risk_score_norm": compute_risk_score(event),
                "reason": event.reason,
                "module": "stillme",
                "dataset": "stillme.trust",
            },
            "host": {"name": event.host},
            "user": {"name": event.user},
            "agent": {"type": "stillme", "version": event.version},
            "stillme": get_unmapped_fields(event),
        }
    )


def _render_ocsf(event: Event) -> str | None:
    # Base Events only show that a desktop is still monitored, which does not apply to a replayed recording.
    if event.recording and not event.finding:
        return None
    product = {"name": "stillme", "vendor_name": "stillme", "version": event.version}
    return encode_json_line(
        {
            **(_get_finding_fields(event, event.finding) if event.finding else _get_base_event_fields(event)),
            "time": get_epoch_milliseconds(event),
            "severity_id": _OCSF_SEVERITY_IDS[get_severity(event)],
            "message": format_event_summary(event),
            "metadata": {
                "version": _OCSF_VERSION,
                "uid": event.id,
                "sequence": event.seq,
                "correlation_uid": event.episode,
                "event_code": get_event_name(event),
                "labels": ["test"] if event.test else None,
                "profiles": ["host"],
                "product": product,
            },
            "device": {"type_id": 0, "hostname": event.host},
            "actor": {"user": {"name": event.user}},
            "unmapped": get_unmapped_fields(event),
        }
    )


def _get_finding_fields(event: Event, finding: str) -> dict[str, Any]:
    """Returns the fields that are specific to OCSF's Detection Finding class."""
    activity_id, status_id = _OCSF_ACTIVITY_AND_STATUS_IDS[finding]
    return {
        "category_uid": _OCSF_FINDINGS_CATEGORY_UID,
        "class_uid": _OCSF_DETECTION_FINDING_CLASS_UID,
        "activity_id": activity_id,
        "type_uid": 100 * _OCSF_DETECTION_FINDING_CLASS_UID + activity_id,
        "status_id": status_id,
        "is_alert": finding != "closed",
        "risk_score": compute_risk_score(event),
        "risk_level_id": _OCSF_SEVERITY_IDS[get_severity(event)] - 1,
        "finding_info": {
            "uid": event.episode,
            "title": get_event_title(event),
            "analytic": {
                "type_id": _OCSF_BEHAVIORAL_ANALYTIC_ID,
                "name": "stillme trust filter",
                "version": event.version,
            },
        },
    }


def _get_base_event_fields(event: Event) -> dict[str, Any]:
    """Returns the fields that are specific to OCSF's Base Event class."""
    return {
        "category_uid": 0,
        "class_uid": 0,
        "activity_id": _OCSF_OTHER_ACTIVITY_ID,
        "activity_name": get_event_name(event),
        "type_uid": _OCSF_OTHER_ACTIVITY_ID,
    }


def get_syslog_priority(event: Event) -> int:
    return _SYSLOG_PRIORITIES[get_severity(event)]


def encode_syslog_message(event: Event, line: str, facility: int, enterprise_number: int | None) -> bytes:
    """Wraps `line` in an RFC 5424 message, without a byte order mark, which breaks JSON and CEF parsers."""
    structured_data = "-"
    if enterprise_number:
        fields = {"state": event.state, "trust": event.trust, "user": event.user, "id": event.id}
        pairs = (
            f'{key}="{escape_unprintable(str(value)).translate(_SYSLOG_PARAMETER_ESCAPES)}"'
            for key, value in fields.items()
        )
        structured_data = f"[stillme@{enterprise_number} {' '.join(pairs)}]"
    host = re.sub(r"[^A-Za-z0-9._:-]", "_", event.host or "-")[:255]
    priority, message_id = 8 * facility + get_syslog_priority(event), get_event_name(event)[:32]
    header = f"<{priority}>1 {format_event_timestamp(event)} {host} stillme - {message_id}"
    return f"{header} {structured_data} {line}".encode()
