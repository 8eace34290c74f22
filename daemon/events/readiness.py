"""Decides from a desktop's `Overview` whether it is safe to arm."""

from collections.abc import Iterator

from msgspec import Struct

from .event import DEGRADED_HEALTH_VALUES, Overview

_MIN_OBSERVED_DAYS, _MIN_OBSERVED_HOURS = 5, 8
_MAX_ALARM_COUNT = 1
_MIN_VERIFIED_FRACTION = 0.5


class UnmetRequirement(Struct, frozen=True):
    """A requirement for arming that the desktop does not meet."""

    name: str
    """A stable identifier, which the dashboard and `stillme fleet --where` match."""
    text: str
    command: str | None = None
    """The stillme command that fixes it, or None if only further use does."""


class ProfileSummary(Struct, frozen=True):
    """The listing entry for one of the owner's profiles."""

    modality: str
    profile: int
    sources: list[str]
    amount: int
    unit: str


class Readiness(Struct, frozen=True):
    """The result that `stillme readiness` and the dashboard's readiness card show."""

    ready: bool
    advice: str
    missing: list[UnmetRequirement]
    days: int
    hours: float
    verified: float
    alarms: int
    overruled: int
    lock: str
    profiles: list[ProfileSummary]


def assess_readiness(overview: Overview, profiles: list[ProfileSummary]) -> Readiness:
    unmet_requirements = list(find_unmet_requirements(overview))
    # `stillme fleet` omits this requirement, since an unarmed desktop has never had a reason to lock.
    if overview.lock == "untried":
        unmet_requirements.append(
            UnmetRequirement("the lock is untried", "The lock has not been tested.", "doctor --lock")
        )
    advice = (
        "Do not arm yet."
        if unmet_requirements
        else "You can arm. stillme has recognized you consistently, and the lock works."
    )
    return Readiness(
        ready=not unmet_requirements,
        advice=advice,
        missing=unmet_requirements,
        days=overview.days,
        hours=overview.hours,
        verified=overview.verified,
        alarms=overview.alarms,
        overruled=overview.overruled,
        lock=overview.lock,
        profiles=profiles,
    )


def find_unmet_requirements(overview: Overview) -> Iterator[UnmetRequirement]:
    if not overview.sensors:
        yield UnmetRequirement("no sensor", "No sensor is on.", "setup")
    if degraded := [name for name, health in overview.sensors.items() if health in DEGRADED_HEALTH_VALUES]:
        text = f"The {' and '.join(degraded)} sensor does not capture all input."
        yield UnmetRequirement("a sensor fails", text, "doctor")
    if overview.learning:
        yield UnmetRequirement("still learning", "stillme is still learning your signature.")
    if overview.days < _MIN_OBSERVED_DAYS or overview.hours < _MIN_OBSERVED_HOURS:
        text = (
            f"stillme has observed {overview.hours:g} of the required {_MIN_OBSERVED_HOURS} hours of use, "
            f"on {overview.days} of {_MIN_OBSERVED_DAYS} days."
        )
        yield UnmetRequirement("not observed for long enough", text)
    elif overview.verified < _MIN_VERIFIED_FRACTION:
        text = f"stillme recognized you for only {overview.verified:.0%} of your use."
        if "mouse" in overview.sensors:
            yield UnmetRequirement(
                "too little verified", f"{text} Enroll your other devices.", "enroll --add"
            )
        else:
            yield UnmetRequirement(
                "too little verified", f"{text} Enable the mouse sensor.", "sensors enable mouse"
            )
    if overview.alarms > _MAX_ALARM_COUNT:
        text = (
            f"stillme would have locked {overview.alarms} times in 14 days. "
            "If those were false alarms, enroll more input."
        )
        yield UnmetRequirement("too many alarms", text, "enroll --add")
    if overview.lock == "fails":
        yield UnmetRequirement("the lock fails", "The screen cannot be locked.", "doctor")
