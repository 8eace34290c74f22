"""Every request that can be made of stillme, as the command line, the page and Python send it."""

from typing import Annotated, ClassVar, Literal

import msgspec
from msgspec import Meta, Struct

from ...config.values import Port
from ...models.core.errors import StillmeError
from ...models.core.registry import FUSION_RULES, MODALITIES
from ..events.event import Audit

type Duration = Annotated[float, Meta(gt=0)]
"""In seconds."""


class Command(Struct, frozen=True, tag_field="name"):
    audit: ClassVar[Audit | None] = None
    """The audit event for the command. None if it changes nothing, or if its outcome is audited."""
    description_template: ClassVar[str] = ""
    """Describes the command in audit events and refusals. It is formatted with the command's fields."""

    def __post_init__(self) -> None:
        if (modality := getattr(self, "modality", None)) not in (None, *MODALITIES):
            raise StillmeError(f"unknown sensor {modality!r:.40}; expected one of: {', '.join(MODALITIES)}")

    @property
    def name(self) -> str:
        return str(self.__struct_config__.tag)

    @property
    def description(self) -> str:
        return self.description_template.format_map(
            {name: getattr(self, name) for name in self.__struct_fields__}
        )


class GetStatus(Command, frozen=True, tag="status"):
    pass


class GetReadiness(Command, frozen=True, tag="readiness"):
    """Asks whether it is safe to arm."""


class Watch(Command, frozen=True, tag="watch"):
    """Subscribes to the events."""


class GetDashboardUrl(Command, frozen=True, tag="dashboard"):
    """Starts the dashboard, and returns its URL."""

    once: bool = False
    """Whether to return a single-use URL, which is safe to pass on a command line."""


class TryLock(Command, frozen=True, tag="try-lock"):
    """Locks the screen, to test that locking works."""


class Arm(Command, frozen=True, tag="arm"):
    audit = "armed"
    description_template = "arming"


class Disarm(Command, frozen=True, tag="disarm"):
    audit = "disarmed"
    description_template = "disarming"


class Pause(Command, frozen=True, tag="pause"):
    audit = "paused"
    seconds: Duration | None = None

    @property
    def description(self) -> str:
        return f"pausing for {self.seconds:g} s" if self.seconds else "pausing"


class Resume(Command, frozen=True, tag="resume"):
    audit = "resumed"
    description_template = "resuming"


class AdmitGuest(Command, frozen=True, tag="guest"):
    audit = "guest-started"
    description_template = "admitting a guest for {seconds:g} s"
    seconds: Duration


class Confirm(Command, frozen=True, tag="confirm"):
    """Has the system check the password."""

    description_template = "confirming"


class Recover(Command, frozen=True, tag="recover"):
    """Confirms the owner without a password, for a caller that is root."""

    audit = "recovered"
    description_template = "recovering, as root"


class Answer(Command, frozen=True, tag="answer"):
    """Answers "was that you?"."""

    audit = "answered"
    description_template = "answering {reply} to whether that was the owner"
    reply: Literal["yes", "no"]


class EnableSensor(Command, frozen=True, tag="enable"):
    audit = "consent-given"
    description_template = "giving consent to the {modality} sensor"
    modality: str


class DisableSensor(Command, frozen=True, tag="disable"):
    audit = "consent-withheld"
    description_template = "withholding consent to the {modality} sensor"
    modality: str


class Enroll(Command, frozen=True, tag="enrol"):
    """Starts a live enrollment."""

    audit = "enrolment-started"
    description_template = "enrolling {modality} live"
    modality: str
    adds: bool = False
    """Whether it adds to the signature, and does not replace it."""


class StoreSignatures(Command, frozen=True, tag="store-signatures"):
    """Enrolls the owner with signatures that the caller has made from recordings."""

    audit = "enrolled"
    description_template = "enrolling"
    signatures: dict[str, bytes] = {}
    adds: bool = False


class StartChallenge(Command, frozen=True, tag="challenge"):
    description_template = "taking the challenge"
    rule: str = FUSION_RULES[0]


class FinishActivity(Command, frozen=True, tag="finish"):
    """Ends the live enrollment or challenge, and uses the samples so far."""


class CancelActivity(Command, frozen=True, tag="cancel"):
    """Ends the live enrollment or challenge, and discards its samples."""


class Rollback(Command, frozen=True, tag="rollback"):
    audit = "rolled-back"
    modality: str | None = None
    enrollment: bool = False
    """Whether to restore the signature that the latest enrollment replaced."""

    @property
    def description(self) -> str:
        return "rolling back the latest enrollment" if self.enrollment else "rolling back"


class AcceptSettings(Command, frozen=True, tag="accept-settings"):
    """Applies the pending edits of the settings file."""

    description_template = "accepting edits of the settings"
    digest: str
    """The digest of the settings that the owner was shown, so that a later edit is not accepted too."""


class Forget(Command, frozen=True, tag="forget"):
    audit = "forgot"
    modality: str | None = None

    @property
    def description(self) -> str:
        return f"forgetting {self.modality or 'everything'}"


class ForgetProfile(Command, frozen=True, tag="forget-profile"):
    audit = "forgot"
    description_template = "forgetting {modality} profile {number}"
    modality: str
    number: int


class Pair(Command, frozen=True, tag="pair"):
    audit = "paired"
    description_template = "pairing {phone} on {address}:{port}"
    phone: str = "phone"
    address: str = "0.0.0.0"
    port: Port = 8883
    tls: bool = True


class Unpair(Command, frozen=True, tag="unpair"):
    audit = "unpaired"
    description_template = "unpairing {phone}"
    phone: str = "phone"


class Import(Command, frozen=True, tag="import"):
    audit = "imported"
    description_template = "importing"
    signatures: dict[str, bytes] = {}
    settings: bytes | None = None
    replace: bool = False


# These four change nothing in the store. They are authorized and audited, and the caller does the work.
class Export(Command, frozen=True, tag="export"):
    audit = "exported"
    description_template = "exporting"


class Record(Command, frozen=True, tag="record"):
    audit = "recorded"
    description_template = "recording"


class Install(Command, frozen=True, tag="install"):
    audit = "installed"
    description_template = "installing the service"


class Uninstall(Command, frozen=True, tag="uninstall"):
    audit = "uninstalled"
    description_template = "uninstalling the service"


SignatureCommand = StoreSignatures | Rollback | ForgetProfile | Import
PageCommand = (
    Arm | Disarm | Pause | Resume | AdmitGuest | Confirm | Answer | EnableSensor | DisableSensor
) | (
    TryLock
    | Enroll
    | StartChallenge
    | FinishActivity
    | CancelActivity
    | Rollback
    | Forget
    | ForgetProfile
    | Pair
    | Unpair
)
Action = (
    PageCommand | Recover | StoreSignatures | AcceptSettings | Import | Export | Record | Install | Uninstall
)


class CheckAuthorization(Command, frozen=True, tag="rehearse"):
    """Asks whether a command would be allowed, before long work or a question to the user."""

    command: Action
    raise_if_denied: bool = msgspec.field(name="insist", default=False)
    """Whether a denial is raised and audited, instead of returned as False."""


AnyCommand = Action | GetStatus | GetReadiness | Watch | GetDashboardUrl | CheckAuthorization
