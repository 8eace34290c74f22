"""Monitors the Linux desktop session through systemd-logind."""

import asyncio
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NoReturn

from jeepney import DBusAddress, DBusErrorResponse, MatchRule, Properties, new_method_call
from jeepney.io.blocking import open_dbus_connection
from jeepney.wrappers import unwrap_msg

from ...models.core.errors import StillmeError
from ..dbus import TIMEOUT_SECONDS, Bus, Signal, connect_bus
from .state import StateCallback, StateChanges

# Time for the sensors, which are cancelled at once, to release their devices before a suspend.
SUSPEND_DELAY_SECONDS = 0.3
DESKTOP_POLL_SECONDS = 2.0
# A compositor may never export its display to systemd, and evdev capture does not need one.
MAX_WAYLAND_DISPLAY_POLLS = 8

_BUS_NAME = "org.freedesktop.login1"
_LOGIND_MANAGER = DBusAddress("/org/freedesktop/login1", _BUS_NAME, f"{_BUS_NAME}.Manager")
_SYSTEMD_MANAGER = DBusAddress(
    "/org/freedesktop/systemd1", "org.freedesktop.systemd1", "org.freedesktop.systemd1.Manager"
)
_NONEXISTENT_SESSION = "stillme-probe"
_DISPLAY_VARIABLES = ("DISPLAY", "WAYLAND_DISPLAY")
_DESKTOP_VARIABLES = (
    *_DISPLAY_VARIABLES,
    "XAUTHORITY",
    "XDG_CURRENT_DESKTOP",
    "XDG_SESSION_TYPE",
    "XDG_SESSION_ID",
)


class LogindSession:
    """The `Session` implementation for Linux."""

    async def follow(self, on_state: StateCallback, on_unlock_signal: Callable[[bool], object]) -> NoReturn:
        async with connect_bus("SYSTEM", "follow the screen lock") as bus:
            session = await _subscribe_to_session(bus)
            on_state(**await _read_state(bus, session))
            with ExitStack() as inhibitor:
                await _acquire_sleep_inhibitor(inhibitor)
                while True:
                    _, signal_name, body = await _receive_session_signal(bus, session)
                    if signal_name == "PropertiesChanged":
                        on_state(**await _read_state(bus, session))
                    elif signal_name == "PrepareForSleep" and body[0]:
                        on_state(is_suspending=True)
                        await asyncio.sleep(SUSPEND_DELAY_SECONDS)
                        inhibitor.close()
                    elif signal_name == "PrepareForSleep":
                        # A locker may have started just before the suspend.
                        on_state(**await _read_state(bus, session) | {"is_suspending": False})
                        await _acquire_sleep_inhibitor(inhibitor)
                    elif signal_name == "Lock":
                        on_state(is_lock_requested=True)
                    elif signal_name == "Unlock":
                        # Also called before the probe, since the locker may exit during it.
                        on_unlock_signal(False)
                        on_unlock_signal(await _is_unlock_restricted(bus))

    async def lock(self) -> None:
        async with connect_bus("SYSTEM", "lock the screen") as bus:
            await bus.call(new_method_call(await _find_desktop_session(bus), "Lock"))


async def check_session_reachable() -> None:
    """Raises StillmeError unless logind is reachable and has a desktop session for this user."""
    async with connect_bus("SYSTEM", "determine whose desktop is in the foreground") as bus:
        await _find_desktop_session(bus)


async def wait_for_desktop() -> None:
    """Waits until this user has a desktop session, and copies its display variables to `os.environ`."""
    wayland_poll_count = 0
    while True:
        with suppress(StillmeError):
            session_type, variables = await _get_session_type(), await _get_desktop_variables()
            wayland_poll_count += session_type == "wayland"
            if variables.keys() & _DISPLAY_VARIABLES or wayland_poll_count > MAX_WAYLAND_DISPLAY_POLLS:
                break
        await asyncio.sleep(DESKTOP_POLL_SECONDS)
    os.environ.update(variables)
    if session_type in ("x11", "wayland"):
        os.environ["XDG_SESSION_TYPE"] = session_type
    if session_type == "x11":
        # The variable may be stale, from an earlier login.
        os.environ.pop("WAYLAND_DISPLAY", None)


async def wait_for_session_end() -> None:
    with suppress(StillmeError):
        async with connect_bus("SYSTEM", "monitor the session") as bus:
            session = await _subscribe_to_session(bus)
            while True:
                await _receive_session_signal(bus, session)


async def _find_desktop_session(bus: Bus) -> DBusAddress:
    """Searches logind's sessions for this user's desktop, since a user service belongs to no session."""
    (sessions,) = await bus.call(new_method_call(_LOGIND_MANAGER, "ListSessions"))
    candidates = []
    for session_id, uid, _user_name, seat, path in sessions:
        if uid == os.getuid():
            session = DBusAddress(path, _BUS_NAME, f"{_BUS_NAME}.Session")
            properties = await _get_properties(bus, session)
            is_graphical = properties.get("Type") in ("x11", "wayland", "mir")
            if (is_graphical or seat) and properties.get("State") != "closing":
                priority = (
                    is_graphical,
                    session_id == os.environ.get("XDG_SESSION_ID"),
                    properties.get("Active"),
                )
                candidates.append((priority, session))
    if not candidates:
        raise StillmeError("logind has no desktop session for this user")
    return max(candidates, key=lambda candidate: candidate[0])[1]


async def _subscribe_to_session(bus: Bus) -> DBusAddress:
    """Subscribes to the signals of logind and of the desktop session, and returns the session's address."""
    session = await _find_desktop_session(bus)
    for path in (session.object_path, _LOGIND_MANAGER.object_path):
        await bus.subscribe(MatchRule(type="signal", sender=_BUS_NAME, path=path))
    return session


async def _receive_session_signal(bus: Bus, session: DBusAddress) -> Signal:
    """Returns the next signal. Raises StillmeError if `session` has ended."""
    signal = await bus.receive_signal()
    is_removed = signal.name == "SessionRemoved" and signal.body[1] == session.object_path
    # A process that outlives the logout keeps the session in the state "closing", which has no signal.
    may_be_closing = signal.name in ("SessionNew", "PropertiesChanged")
    if is_removed or (may_be_closing and (await _get_properties(bus, session)).get("State") == "closing"):
        raise StillmeError("the desktop session has ended")
    return signal


async def _get_properties(bus: Bus, session: DBusAddress) -> dict[str, Any]:
    (variants,) = await bus.call(Properties(session).get_all())
    return {name: value for name, (_signature, value) in variants.items()}


async def _read_state(bus: Bus, session: DBusAddress) -> StateChanges:
    properties = await _get_properties(bus, session)
    return {
        "is_locked": bool(properties.get("LockedHint")),
        "is_active": bool(properties.get("Active")),
        "session_id": properties.get("Id"),
    }


async def _is_unlock_restricted(bus: Bus) -> bool:
    """Returns whether the bus denies this user's unlock requests, as it does after `stillme allow unlock`."""
    try:
        await bus.call(new_method_call(_LOGIND_MANAGER, "UnlockSession", "s", (_NONEXISTENT_SESSION,)))
    except DBusErrorResponse as error:
        return bool(error.name == "org.freedesktop.DBus.Error.AccessDenied")
    return False


async def _acquire_sleep_inhibitor(exit_stack: ExitStack) -> None:
    """Makes logind delay a suspend until `exit_stack` is closed."""

    def call_inhibit() -> None:
        arguments = ("sleep", "stillme", "releasing the keyboard and the microphone", "delay")
        # Only jeepney's blocking client can receive the inhibitor's file descriptor.
        with (
            suppress(OSError, DBusErrorResponse),
            open_dbus_connection("SYSTEM", enable_fds=True) as connection,
        ):
            reply = connection.send_and_get_reply(
                new_method_call(_LOGIND_MANAGER, "Inhibit", "ssss", arguments), timeout=TIMEOUT_SECONDS
            )
            exit_stack.enter_context(unwrap_msg(reply)[0])

    await asyncio.to_thread(call_inhibit)


async def _get_session_type() -> str:
    """Returns the desktop session's type, such as "wayland". Raises StillmeError if there is no session."""
    async with connect_bus("SYSTEM", "find the desktop") as bus:
        return str((await _get_properties(bus, await _find_desktop_session(bus))).get("Type"))


async def _get_desktop_variables() -> dict[str, str]:
    """Returns _DESKTOP_VARIABLES from the systemd user manager or, if it is unreachable, `os.environ`."""
    with suppress(StillmeError):
        async with connect_bus("SESSION", "find the display") as bus:
            ((_, assignments),) = await bus.call(Properties(_SYSTEMD_MANAGER).get("Environment"))
            pairs = (assignment.partition("=") for assignment in assignments)
            return {name: value for name, _, value in pairs if name in _DESKTOP_VARIABLES}
    return {name: os.environ[name] for name in _DESKTOP_VARIABLES if name in os.environ}
