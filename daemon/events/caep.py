"""Builds the claims of an OpenID CAEP `risk-level-change` token, except for its issuer and audience."""

from typing import Any

from .describe import format_event_summary
from .event import Event
from .semantics import get_epoch_milliseconds

_RISK_LEVEL_CHANGE_TYPE = "https://schemas.openid.net/secevent/caep/event-type/risk-level-change"
_VERIFICATION_TYPE = "https://schemas.openid.net/secevent/ssf/event-type/verification"
_RISK_LEVELS: dict[str | None, str] = {"suspect": "MEDIUM", "untrusted": "HIGH"}


def get_risk_level_change(event: Event) -> tuple[str, str] | None:
    """Returns the CAEP risk levels before and after `event`, or None if the level did not change.

    Within an episode the level never decreases.
    """
    if event.finding == "opened":
        return "LOW", _RISK_LEVELS[event.peak]
    if event.finding == "closed":
        return _RISK_LEVELS[event.peak], "LOW"
    # An alarm that is restored after a pause or a restart has no `shares`, since it has no new evidence.
    return ("MEDIUM", "HIGH") if event.finding and event.state == "untrusted" and event.shares else None


def create_claims(event: Event, subject: dict[str, str], stream_id: str) -> dict[str, Any]:
    """Returns `risk-level-change` claims, or verification claims if `event` does not change the level."""
    issued_at_seconds = get_epoch_milliseconds(event) // 1000
    common_claims = {"jti": event.id, "txn": event.episode or event.id, "iat": issued_at_seconds}
    level_change = get_risk_level_change(event)
    if not level_change:
        # A test event must not change a user's risk level. It is unsolicited, so it must not carry `state`.
        stream_subject = {"format": "opaque", "id": stream_id}
        return common_claims | {"sub_id": stream_subject, "events": {_VERIFICATION_TYPE: {}}}
    previous_level, current_level = level_change
    details = {
        "principal": "USER",
        "previous_level": previous_level,
        "current_level": current_level,
        "risk_reason": "BEHAVIOUR_MATCH" if current_level == "LOW" else "BEHAVIOUR_MISMATCH",
        "event_timestamp": issued_at_seconds,
        "initiating_entity": "system",
        "reason_admin": {"en": f"{event.host}: {format_event_summary(event)}"},
    }
    return common_claims | {"sub_id": subject, "events": {_RISK_LEVEL_CHANGE_TYPE: details}}
