"""Shows desktop notifications. On every system the text is passed as data, never as part of a script."""

import asyncio
import os
import sys
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress

from .programs import run_program

type Buttons = Mapping[str, tuple[str, Callable[[], Awaitable[object]]]]
"""Maps each button's action key to its label and its click handler."""

SCRIPT_TIMEOUT_SECONDS = 15
CLICK_TIMEOUT_SECONDS = 300
_CRITICAL_URGENCY, _NO_EXPIRY, _DEFAULT_EXPIRY = 2, 0, -1
_APPLESCRIPT = ("on run words", 'display notification (item 1 of words) with title "stillme"', "end run")
_POWERSHELL = (
    "Add-Type -AssemblyName System.Windows.Forms, System.Drawing;"
    "$icon = New-Object Windows.Forms.NotifyIcon; $icon.Icon = [Drawing.SystemIcons]::Warning;"
    "$icon.Visible = $true; $icon.ShowBalloonTip(8000, 'stillme', $env:STILLME_TEXT, 'Warning');"
    "Start-Sleep 8; $icon.Dispose()"
)


async def show_notification(text: str, buttons: Buttons | None = None, *, is_urgent: bool = False) -> None:
    """Shows `text`, and waits for a click on one of `buttons`. An urgent notification does not expire.

    `buttons` and `is_urgent` have an effect only on Linux.
    """
    if sys.platform in ("darwin", "win32"):
        script_arguments = [argument for line in _APPLESCRIPT for argument in ("-e", line)]
        command = (
            ["osascript", *script_arguments, text]
            if sys.platform == "darwin"
            else ["powershell", "-NoProfile", "-Command", _POWERSHELL]
        )
        await run_program(command, b"", SCRIPT_TIMEOUT_SECONDS, os.environ | {"STILLME_TEXT": text})
        return
    from html import escape

    from jeepney import DBusAddress, MatchRule, new_method_call

    from ...collectors.dbus import connect_bus

    bus_name = "org.freedesktop.Notifications"
    server = DBusAddress("/org/freedesktop/Notifications", bus_name, bus_name)
    actions = [field for key, (label, _) in (buttons or {}).items() for field in (key, label)]
    body: tuple[object, ...] = (
        "stillme",
        0,
        "dialog-warning",
        "stillme",
        escape(text, quote=False),
        actions,
        {"urgency": ("y", _CRITICAL_URGENCY)} if is_urgent else {},
        _NO_EXPIRY if is_urgent else _DEFAULT_EXPIRY,
    )
    async with connect_bus("SESSION", "show a notification") as bus:
        await bus.subscribe(MatchRule(type="signal", sender=bus_name, interface=bus_name))
        (notification_id,) = await bus.call(new_method_call(server, "Notify", "susssasa{sv}i", body))
        clicked_button = None
        with suppress(TimeoutError):
            async with asyncio.timeout(CLICK_TIMEOUT_SECONDS):
                while buttons:
                    _, signal_name, signal_body = await bus.receive_signal()
                    if (
                        signal_name in ("ActionInvoked", "NotificationClosed")
                        and signal_body[0] == notification_id
                    ):
                        clicked_button = buttons.get(signal_body[1])
                        break
    if clicked_button:
        await clicked_button[1]()
