"""The `unlock` permission, on a private dbus-daemon that has the system bus's and logind's real policies."""

import os
import re
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import pytest
from jeepney import DBusAddress, HeaderFields, MessageType, message_bus, new_method_call
from jeepney.io.blocking import open_dbus_connection

from harness import run_process, wait_until
from stillme.collectors.session.lock_listeners import LockListener
from stillme.config.paths import Home
from stillme.daemon.cli import setup
from stillme.daemon.installer.permissions import create_permission

LOGIND, NOBODY_ID = "org.freedesktop.login1", 65534
ACCESS_DENIED = "org.freedesktop.DBus.Error.AccessDenied"
SYSTEM_CONFIGURATION = Path("/usr/share/dbus-1/system.conf")
UNLOCK_METHODS = [("Session", "Unlock"), ("Manager", "UnlockSession"), ("Manager", "UnlockSessions")]


class PrivateSystemBus:
    """Root owns logind's name on it, and `user` is connected as nobody."""

    def __init__(self, directory, stack):
        self.address = f"unix:path={directory}/bus"
        self.permission = create_permission("unlock", Home.from_environment())
        self.permission = replace(self.permission, file=directory / self.permission.file.relative_to("/"))
        self._start_bus(directory, stack)
        self.logind, self.root = (stack.enter_context(wait_until(self._connect)) for _ in range(2))
        self.logind.send_and_get_reply(message_bus.RequestName(LOGIND))
        os.seteuid(NOBODY_ID)
        try:
            self.user = stack.enter_context(open_dbus_connection(self.address))
        finally:
            os.seteuid(0)

    def _start_bus(self, directory, stack):
        # Keep the policies and the order of the includes, and remove what would affect the host.
        text = re.sub(r"(?s)<!--.*?-->", "", SYSTEM_CONFIGURATION.read_text())
        text = re.sub(
            r"(?m)^\s*<(user|fork|pidfile|syslog|standard_system_servicedirs|servicehelper)\b.*", "", text
        )
        text = re.sub(r"<listen>.*</listen>", f"<listen>{self.address}</listen>", text)
        text = text.replace(">system.d<", f">{SYSTEM_CONFIGURATION.parent}/system.d<")
        (directory / "system.conf").write_text(text.replace(">/etc/", f">{directory}/etc/"))
        command = ["dbus-daemon", "--nofork", f"--config-file={directory}/system.conf"]
        stack.callback(stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL)).terminate)

    def _connect(self):
        with suppress(OSError):
            return open_dbus_connection(self.address)
        return None

    def is_delivered(self, sender, interface, member, destination=LOGIND):
        address = DBusAddress("/org/freedesktop/login1", destination, interface and f"{LOGIND}.{interface}")
        sender.send(new_method_call(address, member), serial=(serial := next(sender.outgoing_serial)))
        # The bus handles a connection's messages in order, so a refusal precedes this reply.
        sender.send(message_bus.GetId(), serial=(last_serial := next(sender.outgoing_serial)))
        replies = {}
        while last_serial not in replies:
            fields = sender.receive(timeout=10).header.fields
            replies[fields.get(HeaderFields.reply_serial)] = fields.get(HeaderFields.error_name)
        if serial in replies:
            assert replies[serial] == ACCESS_DENIED
            return False
        assert receive_call(self.logind).header.fields[HeaderFields.member] == member
        return True


def receive_call(connection):
    while (message := connection.receive(timeout=10)).header.message_type != MessageType.method_call:
        pass
    return message


@pytest.fixture
def bus(monkeypatch):
    if os.getuid() != 0:
        pytest.skip("needs root, to connect as two users")
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        Path(directory).chmod(0o755)
        private_bus = PrivateSystemBus(Path(directory), stack)
        monkeypatch.setenv("DBUS_SYSTEM_BUS_ADDRESS", private_bus.address)
        yield private_bus


@pytest.mark.parametrize("method", UNLOCK_METHODS, ids=".".join)
def test_only_root_can_unlock_while_the_permission_is_granted(bus, method):
    assert bus.is_delivered(bus.user, *method)
    bus.permission.set_granted(True)
    assert not bus.is_delivered(bus.user, *method)
    assert not bus.is_delivered(bus.user, *method, destination=bus.logind.unique_name)
    assert not bus.is_delivered(bus.user, None, method[1])
    assert bus.is_delivered(bus.root, *method)
    bus.permission.set_granted(False)
    assert bus.is_delivered(bus.user, *method)


def test_other_calls_still_reach_logind(bus):
    bus.permission.set_granted(True)
    for method in (("Session", "Lock"), ("Session", "SetLockedHint"), ("Manager", "LockSession")):
        assert bus.is_delivered(bus.user, *method)


@pytest.mark.parametrize(
    ("locker", "expected"),
    [("gnome-shell", True), ("light-locker", True), ("swayidle", False), (None, False)],
)
def test_setup_recommends_the_permission_only_for_logind_unlock_lockers(locker, expected, monkeypatch):
    monkeypatch.setattr(LockListener, "rescan", lambda listener, _now: setattr(listener, "name", locker))
    assert ("unlock" in setup._find_recommended_permissions(("keystroke",))) == expected
    assert (
        "`loginctl unlock-session` then needs sudo"
        in create_permission("unlock", Home.from_environment()).description
    )


def test_package_removal_deletes_the_policy_and_reloads_the_bus(tmp_path):
    for name in ("rm", "udevadm", "busctl"):
        (tmp_path / name).write_text(f'#!/bin/sh\necho {name} "$@"\n')
        (tmp_path / name).chmod(0o755)
    script = Path(__file__).parents[3] / "scripts/deb/postrm"
    outputs = {
        action: run_process("/bin/sh", script, action, env={"PATH": str(tmp_path)}, check=True).stdout
        for action in ("remove", "upgrade")
    }
    permission = create_permission("unlock", Home.from_environment())
    assert str(permission.file) in outputs["remove"].split()
    assert " ".join(permission.reload_commands[0]) in outputs["remove"]
    assert not outputs["upgrade"]
