"""The event type. Its JSON encoding is the native format, and every other format is derived from it."""

import time
from datetime import UTC, datetime
from typing import Annotated, Literal

from msgspec import Meta, Struct

from ...config.values import Kind, State

__all__ = [
    "ALARM_STATES",
    "DEGRADED_HEALTH_VALUES",
    "SCHEMA_VERSION",
    "STATES_WITH_EVIDENCE",
    "Audit",
    "Doubt",
    "Event",
    "Kind",
    "Overview",
    "Ratio",
    "State",
    "Weighed",
    "get_utc_timestamp",
]

SCHEMA_VERSION = 1
ALARM_STATES = ("suspect", "untrusted")
DEGRADED_HEALTH_VALUES = ("down", "partial")
"""The health values of a sensor that is enabled but does not capture all input."""
STATES_WITH_EVIDENCE = ("trusted", *ALARM_STATES)
"""The states in which `trust` is based on recent evidence."""

type Ratio = Annotated[float, Meta(ge=0, le=1)]
type Doubt = Literal["suspect", "untrusted"]
"""The level of an alarm raised by direct evidence. It persists until the owner is recognized or confirmed."""
type Audit = Literal[
    "started",
    "stopped",
    "paused",
    "resumed",
    "armed",
    "disarmed",
    "consent-given",
    "consent-withheld",
    "confirmed",
    "confirmation-failed",
    "recovered",
    "answered",
    "guest-started",
    "guest-ended",
    "paired",
    "unpaired",
    "enrolment-started",
    "enrolment-cancelled",
    "enrolled",
    "rolled-back",
    "guest-discarded",
    "stood-down",
    "protection-lost",
    "challenge-passed",
    "challenge-failed",
    "challenge-inconclusive",
    "settings-changed",
    "settings-rejected",
    "policy-changed",
    "policy-rejected",
    "exported",
    "imported",
    "forgot",
    "recorded",
    "installed",
    "uninstalled",
    "refused",
    "store-failed",
    "output-down",
    "output-up",
    "output-overflow",
    "output-rejected",
    "test",
]


class Overview(Struct, frozen=True, omit_defaults=True):
    """A desktop's monitoring status, and its usage statistics for the last 14 days."""

    sensors: dict[str, str] = {}
    """The health of each sensor that has consent."""
    learning: bool = False
    paused: str | None = None
    """The reason that capture is paused."""
    lock: Literal["works", "fails", "untried"] = "untried"
    policy_broken: bool = False
    days: int = 0
    """The number of days with active use since learning ended."""
    hours: float = 0
    """The hours of active use since learning ended."""
    verified: Ratio = 0
    """The fraction of `hours` spent in `trusted`."""
    alarms: int = 0
    """The number of transitions to `untrusted`, each of which locks the screen when armed."""
    overruled: int = 0
    """The number of `alarms` that the owner reported as false."""


class Weighed(Struct, frozen=True, omit_defaults=True):
    """One piece of the evidence that led to an alarm."""

    ago: float
    """Seconds before the alarm."""
    modality: str
    llr: float
    weight: float
    """The weight of `llr`, relative to 25 keystrokes of prose."""
    flaw: str | None = None
    idle: float | None = None
    """Seconds without input before this piece, if they increased the probability of a takeover."""


class Event(Struct, frozen=True, omit_defaults=True):
    """A stillme trust event. It never holds samples, features or signatures."""

    schema: int
    seq: int
    kind: Kind
    t: float
    state: State
    trust: Ratio
    modality: str | None = None
    llr: float | None = None
    flaw: str | None = None
    scores: int | None = None
    previous: State | None = None
    reason: str | None = None
    shares: dict[str, Ratio] | None = None
    evidence: list[Weighed] | None = None
    action: str | None = None
    audit: Audit | None = None
    ok: bool | None = None
    health: str | None = None
    progress: Ratio | None = None
    output: str | None = None
    dropped: int | None = None
    doubt: Doubt | None = None
    armed: bool | None = None
    protecting: bool | None = None
    unprotected: str | None = None
    episode: str | None = None
    peak: Literal["suspect", "untrusted"] | None = None
    finding: Literal["opened", "updated", "closed"] | None = None
    time: str | None = None
    recording: str | None = None
    id: str | None = None
    serial: int | None = None
    host: str | None = None
    user: str | None = None
    version: str | None = None
    models: dict[str, str] | None = None
    settings: str | None = None
    policy: str | None = None
    overview: Overview | None = None
    simulated: bool = False
    test: bool = False


def get_utc_timestamp() -> str:
    return datetime.fromtimestamp(time.time(), UTC).isoformat(timespec="milliseconds")
