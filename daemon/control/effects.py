"""What the controller asks of the process that it runs in. It yields these, and never calls that process."""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

from ...config.settings import Settings
from ..engine.lock_state import AskOwner, LockScreen
from ..events.event import Audit

if TYPE_CHECKING:
    from ..engine.pipeline import PipelineOutput


@dataclass(frozen=True)
class RecordAudit:
    audit: Audit
    reason: str
    ok: bool | None = None


@dataclass(frozen=True)
class Notify:
    text: str


@dataclass(frozen=True)
class ReportStoreFailure:
    """A change is in effect, but could not be stored."""

    error: Exception


@dataclass(frozen=True)
class TrustOwner:
    """The system has checked the owner's password."""

    reason: str
    had_alarm: bool


@dataclass(frozen=True)
class ApplySettings:
    settings: Settings
    audit: RecordAudit | None
    """Recorded under the new settings' digest, while an output that they remove still receives it."""


@dataclass(frozen=True)
class CancelEnrollment:
    modality: str | None
    """None matches any."""
    reason: str


class RefreshCapture:
    """Starts and stops sensors to match consent, pauses and the session."""


class ClearUnobservedLock:
    """The user says that no lock screen is up, so capture may resume."""


class SaveSignatures:
    """Writes unsaved adaptation, before the stored signatures are changed."""


class ReloadSignatures:
    """Reads the stored signatures again, and drops unsaved adaptation."""


type Effect = (
    LockScreen
    | AskOwner
    | RecordAudit
    | Notify
    | ReportStoreFailure
    | TrustOwner
    | ApplySettings
    | CancelEnrollment
    | RefreshCapture
    | ClearUnobservedLock
    | SaveSignatures
    | ReloadSignatures
    | PipelineOutput
)
type Steps[Result = None] = Generator[Effect, None, Result]
"""An operation that pauses at each effect until that has been applied."""


def run_steps[Result](steps: Steps[Result], apply_effect: Callable[[Effect], object]) -> Result:
    """Applies each effect in order, and returns the operation's result."""
    try:
        effect = next(steps)
        while True:
            try:
                apply_effect(effect)
            except Exception as error:  # noqa: BLE001 - raised again inside the operation, so that it cleans up
                effect = steps.throw(error)
            else:
                effect = next(steps)
    except StopIteration as stop:
        return cast(Result, stop.value)
