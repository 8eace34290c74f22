"""The status of the running daemon, which `stillme status`, the dashboard and the metrics show."""

from typing import Literal

from msgspec import Struct

from .event import DEGRADED_HEALTH_VALUES, Doubt, State

LOCK_QUESTION_MESSAGE = (
    "stillme locked the screen because it did not recognize you. Was that you? "
    "Run `stillme answer yes` or `stillme answer no`."
)
BROKEN_POLICY_MESSAGE = "the managed policy is broken, so the last valid policy still applies: {}"


class SensorStatus(Struct):
    health: str = "off"
    detail: str = ""
    samples: int = 0
    idle_seconds: float | None = None
    """Seconds since the sensor's last sample."""
    progress: float | None = None
    """Enrollment progress in [0, 1]; None if the sensor is off or requires `stillme enroll`."""
    dropped: int = 0
    """The number of messages that were discarded."""
    stalled: str | None = None
    """The reason that the latest input was used for neither enrollment nor scoring."""
    is_idle: bool = False
    """Whether `health` is `waiting` only because there is no input."""


class OutputStatus(Struct):
    health: str
    detail: str
    backlog: int
    dropped: int
    """The number of events discarded without delivery since the daemon started."""


class Activity(Struct):
    """The latest live enrollment or challenge."""

    number: int
    kind: Literal["enrol", "challenge"]
    modality: str | None = None
    text: str = ""
    """The prompt that the user must speak or write."""
    progress: float = 0
    level: float = 0
    """The microphone level, in [0, 1]."""
    result: Literal["enrolled", "stopped", "pass", "fail", "inconclusive"] | None = None
    """None while the activity is in progress."""
    reason: str = ""
    """The reason for `result`; while that is None, the reason that progress has stalled."""
    windows: float = 0
    llr: float | None = None
    pen_llr: float | None = None
    voice_llr: float | None = None


class Status(Struct):
    state: State
    trust: float
    pid: int
    sensors: dict[str, SensorStatus]
    reason: str = ""
    """The reason for `state`."""
    armed: bool = False
    protecting: bool = False
    """Whether a takeover would lock the screen now."""
    unprotected: str | None = None
    """The reason that `protecting` is false while `armed` is true."""
    doubt: Doubt | None = None
    confirmed: bool = False
    guest_until: float | None = None
    question: str | None = None
    """The modality of the alarm whose "Was that you?" question is unanswered."""
    waiting_settings: list[str] = []
    """Changes to the settings file that are pending `stillme config accept`."""
    store_problems: list[str] = []
    """Stored files that are or were damaged, or cannot be written."""
    activity: Activity | None = None
    session: str = ""
    """The status of screen lock monitoring."""
    lock_answered: bool = False
    """Whether a lock request has locked the screen since the daemon started."""
    lock_problem: str | None = None
    """The reason that a lock request is expected to fail."""
    policy: str | None = None
    """The digest of the managed policy, if there is one."""
    policy_problem: str | None = None
    outputs: dict[str, OutputStatus] = {}


def format_status_line(status: Status) -> str:
    """Formats `status` as one short line for a status bar."""
    fraction = (
        max((sensor.progress or 0 for sensor in status.sensors.values()), default=0)
        if status.state == "learning"
        else status.trust
    )
    labels = [
        status.state,
        *([] if status.state in ("unknown", "paused") else [f"{fraction:.0%}"]),
        *(["armed"] * status.armed),
        *(["(not protecting)"] * bool(status.unprotected)),
    ]
    sensor_warnings = (
        f"({name} {sensor.health})"
        for name, sensor in status.sensors.items()
        if sensor.health in DEGRADED_HEALTH_VALUES
    )
    return " ".join([*labels, *sensor_warnings])
