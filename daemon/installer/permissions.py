"""Linux permissions that only root can grant. Each is one system file, which is written through sudo."""

import os
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from ...collectors.phone.broker import APPARMOR_PROFILE
from ...config.paths import Home
from ...models.core.errors import StillmeError

_UDEV_RELOAD_COMMANDS = (
    ("udevadm", "control", "--reload"),
    ("udevadm", "trigger", "--settle", "--subsystem-match=input"),
)
_BUS_NAME = "org.freedesktop.DBus"
_SYSTEM_BUS_RELOAD_COMMANDS = (
    ("busctl", "call", _BUS_NAME, "/org/freedesktop/DBus", _BUS_NAME, "ReloadConfig"),
)
_DEVICE_WARNINGS = {
    "keyboard": "Every program of yours can then read every key, passwords included, as they all can on X11.",
    "mouse": "Every program of yours can then read the mouse and the touchpad.",
    "tablet": "Every program of yours can then read the pen tablet.",
}


@dataclass(frozen=True)
class Permission:
    """A permission that is granted by writing `text` to `file` and running `reload_commands`."""

    description: str
    file: Path
    text: str
    reload_commands: Sequence[Sequence[str]] = ()
    is_shared_file: bool = False
    """Whether `file` may also hold the administrator's lines, which are preserved."""

    @property
    def is_granted(self) -> bool:
        return self.text in self._read_file() if self.is_shared_file else self.file.exists()

    def set_granted(self, is_granted: bool) -> None:
        """Grants or revokes the permission."""
        unrelated_text = self._read_file().replace(self.text, "") if self.is_shared_file else ""
        if text := (self.text if is_granted else "") + unrelated_text:
            _run_as_root(("install", "-D", "-m", "644", "/dev/stdin", str(self.file)), text)
        else:
            _run_as_root(("rm", "-f", str(self.file)))
        for command in self.reload_commands:
            _run_as_root(command)

    def _read_file(self) -> str:
        return self.file.read_text(encoding="utf-8") if self.file.exists() else ""


def create_permission(name: str, home: Home) -> Permission:
    if name == "phone":
        return _create_mosquitto_permission(home)
    if name == "confirm":
        file = Path("/usr/share/polkit-1/actions/local.stillme.policy")
        return Permission(
            "`stillme confirm` can then ask for your password without locking the screen.",
            file,
            _read_packaged_file(file),
        )
    if name == "unlock":
        file = Path("/etc/dbus-1/system.d/local.stillme.unlock.conf")
        description = "`loginctl unlock-session` then needs sudo, for every user of this computer."
        return Permission(description, file, _read_packaged_file(file), _SYSTEM_BUS_RELOAD_COMMANDS)
    file = Path(f"/etc/udev/rules.d/70-stillme-{name}.rules")
    return Permission(_DEVICE_WARNINGS[name], file, _read_packaged_file(file), _UDEV_RELOAD_COMMANDS)


def _create_mosquitto_permission(home: Home) -> Permission:
    if not APPARMOR_PROFILE.exists():
        raise StillmeError("AppArmor does not confine Mosquitto here, so a phone needs no permission")
    if re.search(r'["*?\[\]{}^\\@\x00-\x1f]', str(home.broker_directory)):
        raise StillmeError(
            f"{home.broker_directory} has characters that an AppArmor rule cannot contain; "
            "choose another STILLME_HOME"
        )
    return Permission(
        "AppArmor then lets Mosquitto read the private broker's directory.",
        APPARMOR_PROFILE.parent / "local/mosquitto",
        f'owner "{home.broker_directory.resolve()}/**" r, # stillme\n',
        [("apparmor_parser", "--replace", str(APPARMOR_PROFILE))],
        is_shared_file=True,
    )


def _read_packaged_file(file: Path) -> str:
    return (files("stillme.systemd") / file.name).read_text(encoding="utf-8")


def _run_as_root(command: Sequence[str], input_text: str = "") -> None:
    full_command = [*(["sudo"] if os.geteuid() else []), *command]
    if subprocess.run(full_command, input=input_text.encode()).returncode:
        raise StillmeError(f"`{' '.join(full_command)}` failed")
