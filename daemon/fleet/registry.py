"""Tracks the state of every desktop in a fleet. It does no I/O, and the caller passes in the time."""

from collections import Counter
from datetime import datetime
from typing import Annotated
from urllib.parse import unquote

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import asdict

from ..events.event import ALARM_STATES, STATES_WITH_EVIDENCE, Overview, Ratio, State
from ..events.readiness import find_unmet_requirements
from ..outputs.mqtt import ONLINE_PAYLOAD, escape_topic_level

MAX_USERS_PER_HOST = 200
_MAX_SESSIONS = 100_000
_MAX_MESSAGE_BYTES = 65_536
_MAX_TOPIC_LENGTH = 2000
# Most severe first.
_SEVERITY_ORDER = (
    *("untrusted", "suspect", "offline", "silent", "stopped"),
    *("skipped", "paused", "unknown", "learning"),
)

type _SequenceNumber = Annotated[int, Meta(ge=0, le=2**53)]


class _StateMessage(Struct, frozen=True):
    """The event fields that the registry uses. Unknown fields are ignored, for forward compatibility."""

    seq: _SequenceNumber
    state: State
    trust: Ratio
    time: Annotated[datetime, Meta(tz=True)]
    serial: _SequenceNumber | None = None
    audit: str | None = None
    peak: str | None = None
    finding: str | None = None
    armed: bool | None = None
    protecting: bool | None = None
    unprotected: str | None = None
    version: str | None = None
    policy: str | None = None
    overview: Overview | None = None


_STATE_DECODER = msgspec.json.Decoder(_StateMessage)


class HostRow(Struct):
    """The state of one user on one host: one line of `stillme fleet`."""

    host: str
    user: str
    state: str = "silent"
    """The reported state while the host sends messages; otherwise `silent`, `offline` or `stopped`."""
    trust: float | None = None
    silent: bool = True
    skipped: int = 0
    last_state: State | None = None
    alarm: str | None = None
    """The most severe state of the open episode, if there is one."""
    seq: int | None = None
    serial: int | None = None
    time: datetime | None = None
    armed: bool | None = None
    protecting: bool = False
    """Always False while `silent` is True."""
    unprotected: str | None = None
    version: str | None = None
    policy: str | None = None
    policy_broken: bool = False
    learning: bool | None = None
    sensors: dict[str, str] = {}
    paused: str | None = None
    lock: str | None = None
    days: int = 0
    hours: float = 0
    verified: float = 0
    alarms: int = 0
    overruled: int = 0
    not_ready: list[str] = []
    """The names of the unmet requirements for arming."""

    def get_sort_key(self) -> tuple[int, float, str, str]:
        """Returns a key that sorts by severity, then by ascending trust, host and user."""
        labels = (self.alarm, self.state, "skipped" if self.skipped else None)
        severity_index = min(
            (_SEVERITY_ORDER.index(label) for label in labels if label in _SEVERITY_ORDER),
            default=len(_SEVERITY_ORDER),
        )
        return severity_index, self.trust or 0, self.host, self.user


class _Session:
    """The registry's record of one user on one host."""

    def __init__(self, host: str, user: str) -> None:
        self.row = HostRow(host, user)
        self.last_message: _StateMessage | None = None
        self.last_seen_time = 0.0
        self.is_offline = False


class HostRegistry:
    """Maintains one row for each (host, user) pair from MQTT messages. `now` is in Unix seconds."""

    def __init__(self, silent_after_seconds: float) -> None:
        self.ignored_message_count = 0
        self._silent_after_seconds = silent_after_seconds
        self._sessions: dict[tuple[str, str], _Session] = {}
        self._user_counts: Counter[str] = Counter()
        self._changed_sessions: dict[tuple[str, str], _Session] = {}

    def handle_message(self, topic: str, payload: bytes, *, is_retained: bool, now: float) -> None:
        """Applies one `state` or `availability` message. An empty `state` message removes the row.

        The sender is identified by `topic`, which the broker authorizes, and never by `payload`.
        """
        *_, host, user, subtopic = topic.split("/")
        key = host, user
        if not payload:
            if subtopic == "state" and key in self._sessions:
                del self._sessions[key]
                self._user_counts[host] -= 1
            return
        try:
            if len(payload) > _MAX_MESSAGE_BYTES or len(topic) > _MAX_TOPIC_LENGTH:
                raise ValueError("the payload or the topic exceeds its size limit")
            message = _STATE_DECODER.decode(payload) if subtopic == "state" else None
            session = self._sessions.get(key) or self._add_session(host, user)
        except ValueError, RecursionError:
            self.ignored_message_count += 1
            return
        if message is None:
            session.is_offline = payload != ONLINE_PAYLOAD.encode()
        elif not self._record_state_message(session, message, is_retained, now):
            return
        self._update_row(key, session, now)

    def mark_silent_hosts(self, now: float) -> None:
        for key, session in self._sessions.items():
            if not session.row.silent and now - session.last_seen_time > self._silent_after_seconds:
                self._update_row(key, session, now)

    def get_rows(self) -> list[HostRow]:
        """Returns all rows, most severe first."""
        return sorted((session.row for session in self._sessions.values()), key=HostRow.get_sort_key)

    def pop_changed_rows(self) -> list[HostRow]:
        """Returns the rows that were updated since the previous call, most severe first."""
        changed_sessions, self._changed_sessions = self._changed_sessions, {}
        return sorted((session.row for session in changed_sessions.values()), key=HostRow.get_sort_key)

    def _add_session(self, host: str, user: str) -> _Session:
        if len(self._sessions) >= _MAX_SESSIONS or self._user_counts[host] >= MAX_USERS_PER_HOST:
            raise ValueError("the session limit of the registry or of this host is reached")
        self._user_counts[host] += 1
        # Decode only the canonical encoding; otherwise the login `%62` could impersonate the host `b`.
        names = (
            unquote(level) if escape_topic_level(unquote(level)) == level else level for level in (host, user)
        )
        self._sessions[host, user] = session = _Session(*names)
        return session

    def _record_state_message(
        self, session: _Session, message: _StateMessage, is_retained: bool, now: float
    ) -> bool:
        """Stores `message` and counts the skipped serial numbers. Returns False if it is a duplicate."""
        if previous := session.last_message:
            serial_increment = (message.serial or message.seq) - (previous.serial or previous.seq)
            # A lower serial number with a later time means that the host's store was reset.
            if serial_increment <= 0 and message.time <= previous.time:
                return False
            session.row.skipped += max(serial_increment - 1, 0)
        session.last_message = message
        # A live message proves that the host is online now, even if the host's clock is wrong.
        session.last_seen_time = min(now, message.time.timestamp()) if is_retained else now
        return True

    def _update_row(self, key: tuple[str, str], session: _Session, now: float) -> None:
        message, row = session.last_message, session.row
        if message and message.audit == "stopped":
            state = "stopped"
        elif session.is_offline:
            state = "offline"
        elif message and now - session.last_seen_time <= self._silent_after_seconds:
            state = message.state
        else:
            state = "silent"
        session.row = row = HostRow(row.host, row.user, state, skipped=row.skipped)
        if message:
            row.silent = state != message.state
            row.trust = message.trust if state in STATES_WITH_EVIDENCE else None
            row.last_state, row.time = message.state, message.time
            row.seq, row.serial = message.seq, message.serial
            episode_states = {message.state, None if message.finding == "closed" else message.peak}
            row.alarm = next((alarm for alarm in reversed(ALARM_STATES) if alarm in episode_states), None)
            row.armed, row.protecting = message.armed, bool(message.protecting) and not row.silent
            row.unprotected, row.version, row.policy = message.unprotected, message.version, message.policy
        overview = message and message.overview
        for name, value in asdict(overview).items() if overview else ():
            setattr(row, name, value)
        row.not_ready = (
            [requirement.name for requirement in find_unmet_requirements(overview)]
            if overview
            else ["it sends no overview"]
        )
        self._changed_sessions[key] = session
