"""Reads the state socket, and answers "is it still the owner?". It has few imports, to start quickly."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from ...config.paths import Home
from .endpoint import Endpoint

DEFAULT_MAX_AGE_SECONDS = 60.0
TIMEOUT_SECONDS = 3.0
OFF = "off"


class Check(NamedTuple):
    """The result of a check. Its truth value is `ok`."""

    ok: bool
    state: str
    """`off` if no daemon answers."""
    trust: float | None
    age: float | None
    """Seconds since the owner was recognized by typing, pen or password; None if they never were."""
    reason: str
    doubt: str | None
    absence: bool = False
    """Whether the computer was left unattended, with no sign of the owner since."""

    def __bool__(self) -> bool:
        return self.ok


def stream_states(home: Home, *, timeout_seconds: float | None = None) -> Iterator[dict[str, Any]]:
    """Yields the daemon's current state and each change, until it exits."""
    with suppress(OSError):
        connection, secret = Endpoint(home, read_only=True).connect()
        with connection, connection.makefile("rb") as lines:
            connection.settimeout(timeout_seconds)
            if secret:
                connection.sendall(f"{secret}\n".encode())
            yield from (json.loads(line) for line in lines if line.endswith(b"\n"))


def check_owner(home: Home, max_age: float = DEFAULT_MAX_AGE_SECONDS, *, unless_doubt: bool = False) -> Check:
    message = next(stream_states(home, timeout_seconds=TIMEOUT_SECONDS), None) or _read_stored_state(home)
    state, age, doubt, reason = message["state"], message["age"], message["doubt"], message["reason"]
    has_absence = message.get("absence", False)
    if unless_doubt:
        has_passed = not doubt
        reason = (
            f"an alarm is active ({doubt}); `stillme confirm` clears it" if doubt else "no alarm is active"
        )
    else:
        has_passed = state == "trusted" and not has_absence and age is not None and age <= max_age
        if state == "trusted" and has_absence:
            reason = "the computer was left unattended, and the owner has not been recognized since"
        elif state == "trusted" and not has_passed:
            reason = f"the owner has not been recognized by typing or pen in the last {max_age:g} seconds"
    return Check(has_passed, state, message["trust"], age, reason, doubt, has_absence)


def _read_stored_state(home: Home) -> dict[str, Any]:
    from ..store.doubt import read_doubt_marker

    return {
        "state": OFF,
        "trust": None,
        "age": None,
        "reason": "stillme is not running",
        "doubt": read_doubt_marker(home),
    }
