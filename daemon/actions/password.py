"""Verifies the user's password through polkit or the screen lock. stillme never receives the password."""

import asyncio
import os
import sys
from contextlib import suppress

from ...collectors import procfs
from ...collectors.session.monitor import SessionMonitor
from ...models.core.errors import StillmeError

POLKIT_ACTION = "local.stillme.confirm"
PROMPT_TIMEOUT_SECONDS, UNLOCK_TIMEOUT_SECONDS = 60, 120
_ALLOW_USER_INTERACTION = 1


async def check_password(session_monitor: SessionMonitor, pid: int) -> str:
    """Returns a description of how the password was verified, or raises StillmeError.

    polkit prompts through the authentication agent of process `pid`. The fallback is to lock the screen.
    """
    is_authorized = await _authenticate_with_polkit(pid) if sys.platform == "linux" else None
    if is_authorized is not None:
        if is_authorized:
            return "the password was given to polkit"
        raise StillmeError("not confirmed: the password was not given")
    try:
        await session_monitor.lock_screen()
    except StillmeError as error:
        raise StillmeError(
            "not confirmed: polkit cannot prompt for your password here, and the screen cannot be locked "
            f"({error}). As a last resort, run `stillme recover`"
        ) from None
    with suppress(TimeoutError):
        if await asyncio.wait_for(session_monitor.wait_for_unlock(), UNLOCK_TIMEOUT_SECONDS):
            return "the screen was unlocked"
    raise StillmeError("not confirmed: the screen was not unlocked with the password")


async def _authenticate_with_polkit(pid: int) -> bool | None:
    """Returns whether the user authenticated, or None if polkit cannot prompt.

    It cannot if it is not running, lacks POLKIT_ACTION or an agent, or does not require the password.
    """
    from jeepney import DBusAddress, new_method_call

    from ...collectors.dbus import connect_bus

    if (start_ticks := procfs.read_start_ticks(str(pid))) is None:
        return None
    bus_name = "org.freedesktop.PolicyKit1"
    authority = DBusAddress("/org/freedesktop/PolicyKit1/Authority", bus_name, f"{bus_name}.Authority")
    with suppress(StillmeError, OSError):
        subject = (
            "unix-process",
            {"pid": ("u", pid), "start-time": ("t", start_ticks), "uid": ("i", os.getuid())},
        )
        noninteractive_call, interactive_call = (
            new_method_call(
                authority, "CheckAuthorization", "(sa{sv})sa{ss}us", (subject, POLKIT_ACTION, {}, flags, "")
            )
            for flags in (0, _ALLOW_USER_INTERACTION)
        )
        async with connect_bus("SYSTEM", "query polkit") as bus:
            ((is_preauthorized, requires_password, _),) = await bus.call(noninteractive_call)
            # polkit never prompts root, who could run `stillme recover` anyway.
            if not requires_password:
                return True if is_preauthorized and os.getuid() == 0 else None
            try:
                ((is_authorized, is_agent_missing, _),) = await bus.call(
                    interactive_call, PROMPT_TIMEOUT_SECONDS
                )
            except TimeoutError:
                return False
            return None if is_agent_missing else bool(is_authorized)
    return None
