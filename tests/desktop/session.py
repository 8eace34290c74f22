"""A desktop session in a guest: the user's actions, and queries of stillme's status and events."""

import json
import time

from desktops import OWNER, PASSWORD
from guest import wait_until


class Session:
    def __init__(self, guest, desktop):
        self.guest, self.desktop = guest, desktop

    def run_stillme(self, arguments):
        return self.guest.run_as_owner(f"stillme {arguments}")

    def get_status(self):
        exit_status, output = self.guest.run_script("stillme status --json", OWNER)
        return json.loads(output) if exit_status == 0 else {"state": "off", "sensors": {}}

    def read_events(self):
        """Returns the events of the file output, which is much faster than querying the daemon."""
        return list(map(json.loads, self.guest.run_checked(f"cat /home/{OWNER}/events.jsonl").splitlines()))

    def read_state(self):
        return json.loads(self.guest.run_checked(f"tail -n 1 /home/{OWNER}/events.jsonl"))["state"]

    def wait_for_state(self, *states):
        wait_until(" or ".join(states), lambda: self.read_state() in states)

    def get_sample_count(self, sensor="keystroke"):
        return self.get_status()["sensors"][sensor]["samples"]

    def wait_for_desktop(self):
        wait_until("the desktop", lambda: self.guest.is_process_running(self.desktop.ready_process), 900)
        self.wait_until_idle()

    def wait_for_daemon(self, sensors=("keystroke",)):
        def get_status_if_ready():
            status = self.get_status()
            return all(status["sensors"].get(name, {}).get("health") == "up" for name in sensors) and status

        return wait_until("the daemon's sensors", get_status_if_ready, 300)

    def wait_until_idle(self):
        """Waits until the guest is mostly idle. A window that is still being drawn drops key events."""

        def is_idle():
            stat_lines = self.guest.run_checked(
                "head -n 1 /proc/stat; sleep 2; head -n 1 /proc/stat"
            ).splitlines()
            idle_ticks_before, idle_ticks_after = (int(line.split()[4]) for line in stat_lines)
            return idle_ticks_after - idle_ticks_before > 280

        wait_until("the guest to be idle", is_idle, 600)

    def open_terminal(self, command="cat >/dev/null"):
        """Opens a terminal to receive the keys, which would otherwise start searches and programs."""
        self.guest.run_script("pkill -x foot; pkill -x xterm")
        program = "foot" if self.desktop.is_wayland else "xterm -e"
        self.guest.press_keys("esc")
        self.guest.run_as_owner(f"systemd-run --user --quiet {program} sh -lc '{command}'")
        time.sleep(2)
        self.wait_until_idle()

    def enter_password(self):
        self.wait_until_idle()
        self.guest.press_keys(*PASSWORD, "ret")

    def unlock_screen(self):
        # Shift wakes the screen, and the backspaces clear the password field.
        for _ in range(3):
            self.guest.press_keys("shift")
            self.wait_until_idle()
            self.guest.press_keys(*["backspace"] * 20)
            self.enter_password()
            self.wait_until_idle()
            if self.read_state() != "paused":
                return
        self.wait_for_state("trusted")

    def find_last_audit_seq(self, audit):
        return max((event["seq"] for event in self.read_events() if event.get("audit") == audit), default=0)
