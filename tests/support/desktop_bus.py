"""A private D-Bus with python-dbusmock's logind and notification server on it."""

import os
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from jeepney import DBusAddress, DBusErrorResponse, message_bus, new_method_call, new_signal
from jeepney.io.blocking import open_dbus_connection
from jeepney.wrappers import unwrap_msg

from harness import wait_until

LOGIND, MOCK = "org.freedesktop.login1", "org.freedesktop.DBus.Mock"
SESSION, NOTIFICATIONS = f"{LOGIND}.Session", "org.freedesktop.Notifications"
MANAGER_PATH = "/org/freedesktop/login1"
POLKIT, POLKIT_PATH = "org.freedesktop.PolicyKit1", "/org/freedesktop/PolicyKit1/Authority"
# No <servicedir>, so that the bus cannot activate any program installed on the host.
BUS_CONFIG_TEMPLATE = """<busconfig>
  <listen>{}</listen>
  <policy context="default"><allow send_destination="*"/><allow receive_sender="*"/><allow own="*"/></policy>
</busconfig>"""


class DesktopBus:
    def __init__(self):
        self._directory = tempfile.TemporaryDirectory()
        self.address = f"unix:path={self._directory.name}/bus"
        environment = os.environ | {f"DBUS_{bus}_BUS_ADDRESS": self.address for bus in ("SYSTEM", "SESSION")}
        popen_options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "env": environment}
        config_path = Path(self._directory.name, "bus.conf")
        config_path.write_text(BUS_CONFIG_TEMPLATE.format(self.address))
        self._popen_options = popen_options
        self._processes = [
            subprocess.Popen(["dbus-daemon", "--nofork", f"--config-file={config_path}"], **popen_options)
        ]
        self._connection = wait_until(self._try_connect)
        for template in ("logind", "notification_daemon"):
            self._start_mock("--template", template)
        self._session_path, self._has_polkit = wait_until(self._try_add_session), False

    def close(self):
        self._connection.close()
        for process in reversed(self._processes):
            process.terminate()
            process.wait()
        self._directory.cleanup()

    def kill_bus(self):
        self._processes[0].kill()

    def set_locked(self, is_locked):
        self._call_method(self._session_path, SESSION, "SetLockedHint", "b", is_locked)

    def unlock(self):
        """Clears LockedHint, as a locker does after verifying the password."""
        self.set_locked(False)

    def restrict_unlock(self):
        """Makes UnlockSession fail with AccessDenied, as it does after `stillme allow unlock`."""
        code = "raise dbus.exceptions.DBusException('denied', name='org.freedesktop.DBus.Error.AccessDenied')"
        self._call_method(
            MANAGER_PATH, MOCK, "AddMethod", "sssss", f"{LOGIND}.Manager", "UnlockSession", "s", "", code
        )

    def lock_and_unlock(self, watcher):
        self.set_locked(True)
        watcher.expect_event(kind="state", state="paused")
        self.unlock()
        watcher.expect_event(audit="confirmed")

    def set_screensaver_active(self, is_active):
        saver = DBusAddress("/org/xfce/ScreenSaver", interface="org.xfce.ScreenSaver")
        self._connection.send(new_signal(saver, "ActiveChanged", "b", (is_active,)))

    def set_polkit_responses(self, noninteractive, interactive=None):
        """Sets the (is_authorized, is_challenge) results of CheckAuthorization without and with a dialog."""
        if not self._has_polkit:
            self._start_mock(POLKIT, POLKIT_PATH, f"{POLKIT}.Authority")
            wait_until(lambda: self._connection.send_and_get_reply(message_bus.NameHasOwner(POLKIT)).body[0])
            self._has_polkit = True
        code = f"ret = (*({interactive} if args[3] else {noninteractive}), {{'action': args[1]}})"
        method = ("CheckAuthorization", "(sa{sv})sa{ss}us", "(bba{ss})", code)
        self._call_method(
            POLKIT_PATH, MOCK, "AddMethod", "sssss", f"{POLKIT}.Authority", *method, name=POLKIT
        )

    def give_password(self, is_correct=True):
        self.set_polkit_responses((False, True), (is_correct, False))

    def emit_session_signal(self, signal):
        """Emits logind's "Lock" or "Unlock" signal. No locker handles it."""
        self._call_method(self._session_path, SESSION, signal)

    def set_session_active(self, is_active):
        self._call_method(
            self._session_path,
            "org.freedesktop.DBus.Properties",
            "Set",
            "ssv",
            SESSION,
            "Active",
            ("b", is_active),
        )

    def log_out(self):
        """Leaves the session in state "closing", as logind does when a process outlives the logout."""
        self._call_method(
            self._session_path,
            "org.freedesktop.DBus.Properties",
            "Set",
            "ssv",
            SESSION,
            "State",
            ("s", "closing"),
        )

    def list_inhibitors(self):
        """Returns (what, who, mode) for each of logind's inhibitor locks."""
        return [
            inhibitor[:2] + inhibitor[3:4]
            for inhibitor in self._call_method(MANAGER_PATH, f"{LOGIND}.Manager", "ListInhibitors")[0]
        ]

    def set_asleep(self, is_asleep):
        self._call_method(
            MANAGER_PATH,
            MOCK,
            "EmitSignal",
            "sssav",
            f"{LOGIND}.Manager",
            "PrepareForSleep",
            "b",
            [("b", is_asleep)],
        )

    def count_lock_requests(self):
        return len(self._call_method(self._session_path, MOCK, "GetMethodCalls", "s", "Lock")[0])

    def get_notifications(self, *, critical=False):
        """Returns the notification bodies in order; with `critical`, only those of critical urgency."""
        (calls,) = self._call_method(
            "/org/freedesktop/Notifications", MOCK, "GetMethodCalls", "s", "Notify", name=NOTIFICATIONS
        )
        return [
            arguments[4][1]
            for _time, arguments in calls
            if not critical or arguments[6][1].get("urgency") == ("y", 2)
        ]

    def click_notification(self, notification_id, button="accept"):
        arguments = [("u", notification_id), ("s", button)]
        self._call_method(
            "/org/freedesktop/Notifications",
            MOCK,
            "EmitSignal",
            "sssav",
            NOTIFICATIONS,
            "ActionInvoked",
            "us",
            arguments,
            name=NOTIFICATIONS,
        )

    def _start_mock(self, *arguments):
        # Debian's Python, which has the D-Bus bindings that dbusmock needs.
        self._processes.append(
            subprocess.Popen(["/usr/bin/python3", "-m", "dbusmock", *arguments], **self._popen_options)
        )

    def _try_connect(self):
        with suppress(OSError):
            return open_dbus_connection(self.address)
        return None

    def _try_add_session(self):
        with suppress(DBusErrorResponse):
            self.get_notifications()
            return self._call_method(
                MANAGER_PATH, MOCK, "AddSession", "ssusb", "c1", "seat0", os.getuid(), "owner", True
            )[0]
        return None

    def _call_method(self, path, interface, method, signature=None, *arguments, name=LOGIND):
        message = new_method_call(DBusAddress(path, name, interface), method, signature, arguments)
        return unwrap_msg(self._connection.send_and_get_reply(message, timeout=10))
