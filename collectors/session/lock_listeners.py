"""Finds the program that handles logind's Lock signal. logind does not report whether there is one."""

import math
import os
import shlex
import shutil
import subprocess
from contextlib import suppress
from typing import NamedTuple

from .. import procfs
from .lockers import COSMIC_LOCKER, is_on_this_desktop
from .unlocking import read_grace_periods

# A listener's exit is detected at once. Its start, or a change of its settings, is detected by a rescan.
RESCAN_WITHOUT_LISTENER_SECONDS = 10.0
RESCAN_WITH_LISTENER_SECONDS = 60.0
# Truncated to procfs.MAX_PROCESS_NAME_BYTES.
_LISTENER_NAMES = (
    "gnome-shell",
    *("ksmserver", "kwin_wayland", "light-locker", "xfce4-screensav", "mate-screensave", "cinnamon-screen"),
    *("csd-screensaver", "xscreensaver-sy", "xss-lock", "hypridle", "systemd-lock-ha"),
    *(COSMIC_LOCKER, "swayidle"),
)
_NO_LISTENER_MESSAGE = (
    "no running program is known to lock the screen on request. Start `swayidle lock swaylock` or "
    "`xss-lock -- i3lock -n` with your desktop, and test it with `stillme doctor --lock`"
)


class _Process(NamedTuple):
    pid: str
    arguments: list[str]


class LockListener:
    """The program that handles lock requests. The scan is cached, so it can be queried at every event."""

    def __init__(self) -> None:
        self.name: str | None = None
        self._pid: str | None = None
        self._problem: str | None = None
        self._next_scan_time = -math.inf
        self._has_unknown_listener = False

    def find_problem(self, now: float) -> str | None:
        """Returns why a lock request would not secure the screen and how to fix that, or None if it would."""
        if now >= self._next_scan_time or (self._pid and not procfs.process_exists(self._pid)):
            self.rescan(now)
        return self._problem or (None if self.name or self._has_unknown_listener else _NO_LISTENER_MESSAGE)

    def rescan(self, now: float) -> None:
        listeners, process_names = _list_processes()
        self.name = next((name for name in _LISTENER_NAMES if name in listeners), None)
        if self.name == "swayidle" and "lock" not in listeners["swayidle"].arguments[:-1]:
            self.name = None
        self._pid = listeners[self.name].pid if self.name else None
        self._next_scan_time = now + (
            RESCAN_WITH_LISTENER_SECONDS if self.name else RESCAN_WITHOUT_LISTENER_SECONDS
        )
        if math.isinf(read_grace_periods().requested_seconds):
            self._problem = (
                "KDE's lock screen asks for no password, since kscreenlockerrc has RequirePassword=false"
            )
        elif self.name == "gnome-shell":
            self._problem = _find_gnome_problem(process_names)
        elif self.name == "swayidle":
            self._problem = _find_swayidle_problem(listeners["swayidle"].arguments)
        else:
            self._problem = None

    def record_lock_response(self) -> None:
        """Records that a lock request succeeded. If no known listener is running, an unknown one must be."""
        self._has_unknown_listener = self.name is None


def _list_processes() -> tuple[dict[str, _Process], set[str]]:
    """Returns this desktop's candidate listeners by name, and the names of all running processes."""
    listeners, process_names = {}, set()
    for pid in procfs.list_pids():
        if not (name := procfs.read_process_name(pid)):
            continue
        process_names.add(name)
        if name in _LISTENER_NAMES:
            _, effective_uid = procfs.read_uids(pid)
            if effective_uid == os.getuid() and is_on_this_desktop(pid):
                listeners[name] = _Process(pid, procfs.read_arguments(pid))
    return listeners, process_names


def _find_gnome_problem(process_names: set[str]) -> str | None:
    if not process_names & {"gdm", "gdm3"}:
        return "GNOME locks the screen only when you have logged in through GDM"
    if _is_gnome_lock_disabled():
        return "GNOME's screen lock is disabled by disable-lock-screen in org.gnome.desktop.lockdown"
    return None


def _is_gnome_lock_disabled() -> bool:
    with suppress(OSError, subprocess.TimeoutExpired):
        command = ["gsettings", "get", "org.gnome.desktop.lockdown", "disable-lock-screen"]
        return subprocess.run(command, capture_output=True, timeout=10).stdout.strip() == b"true"
    return False


def _find_swayidle_problem(arguments: list[str]) -> str | None:
    with suppress(ValueError, IndexError):
        program = shlex.split(arguments[arguments.index("lock") + 1])[0]
        if not shutil.which(os.path.expanduser(program)):  # noqa: PTH111 - Path.expanduser can raise
            return f"swayidle would lock with {program}, which is not installed"
    return None
