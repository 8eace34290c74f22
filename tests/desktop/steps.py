"""The test steps that run on every desktop, in order. A step's docstring is its row in the result table."""

import json
import time

from desktops import OWNER, SECOND_USER
from guest import wait_until
from payload import create_intruder, create_owner
from stillme.collectors.simulated.subjects import MouseUser

CONFIG_YAML = "outputs: [{type: file, path: ~/events.jsonl, kinds: [state, audit, action, sensor]}]"
PIPX_COMMAND = (
    "PIP_NO_INDEX=1 PIP_NO_COMPILE=0 PIP_FIND_LINKS='/mnt/{0} /mnt/old' /mnt/python/bin/python -m pipx"
)
PIPX_INSTALL_COMMAND = PIPX_COMMAND + " install /mnt/{0}/stillme-*.whl"


class NotApplicableError(Exception):
    """The desktop lacks the feature that a step tests."""


def install_package(session):
    """Install, with no compiler and no network"""
    guest = session.guest
    guest.run_checked("! command -v cc && dpkg -i /mnt/stillme.deb")
    assert "stillme setup" in guest.run_as_owner("man stillme | grep setup")
    guest.run_checked(
        "test -s /usr/share/bash-completion/completions/stillme && ! ls /etc/udev/rules.d/*stillme*"
    )
    session.wait_for_desktop()


def run_setup(session):
    """`setup`: consent, udev rules, service"""
    session.guest.run_as_owner(
        f"mkdir -p .config/stillme && echo '{CONFIG_YAML}' >.config/stillme/config.yaml"
    )
    assert session.guest.run_script("yes n | stillme setup", OWNER)[0] == 1
    assert "as usual" in session.guest.run_as_owner("yes | stillme setup")
    assert session.wait_for_daemon(("keystroke", "mouse"))["state"] == "learning"


def check_start_at_login(session):
    """Start at login"""
    old_pid = session.get_status()["pid"]
    # Lingering keeps systemd's user manager running, with the previous login's environment.
    session.guest.run_checked(f"loginctl enable-linger {OWNER}")
    session.guest.run_checked(session.desktop.relogin_command)
    wait_until("the daemon to exit", lambda: session.guest.run_script(f"kill -0 {old_pid}")[0])
    session.wait_for_desktop()
    assert session.wait_for_daemon(("keystroke", "mouse"))["pid"] != old_pid


def enroll_from_typing(session):
    """Learn from typing, and capture the mouse"""
    session.open_terminal()
    session.guest.play_samples(create_owner().type_keys(1800))
    session.wait_for_state("trusted")
    initial_sample_count = session.get_sample_count("mouse")
    session.guest.play_samples([sample for sample in MouseUser(1).point_and_click(3) if not sample.button])
    assert session.get_sample_count("mouse") > initial_sample_count + 40


def arm_and_run_doctor(session):
    """Arm; `doctor` passes"""
    session.run_stillme("arm")
    assert session.get_status()["protecting"]
    # Most of the guests have no keyring.
    doctor_output = session.run_stillme("doctor --json || true")
    checks = map(json.loads, doctor_output.splitlines())
    assert {check["check"] for check in checks if not check["ok"]} <= {"key"}


def check_takeover_locks(session):
    """A takeover locks the screen"""
    session.open_terminal()
    initial_event_count, intruder = len(session.read_events()), create_intruder()
    time.sleep(30)
    for _ in range(12):
        session.guest.play_samples(intruder.type_keys(26))
        if session.read_state() in ("untrusted", "paused"):
            break
    lock_events = wait_until(
        "the lock",
        lambda: [
            event for event in session.read_events()[initial_event_count:] if event.get("action") == "lock"
        ],
    )
    assert lock_events[-1]["ok"], lock_events[-1]
    session.wait_for_state("paused")
    assert session.get_status()["doubt"] == "untrusted"


def check_unlock_restores_trust(session):
    """No sample while locked; the unlock gives `trusted`"""
    initial_sample_count = session.get_sample_count()
    session.wait_until_idle()
    session.guest.play_samples(create_owner().type_keys(8))
    assert session.read_state() == "paused"
    session.unlock_screen()
    status = session.wait_for_daemon()
    assert (status["state"], status["doubt"]) == ("trusted", None)
    # The Enter key may be released after the lock screen has closed.
    assert status["sensors"]["keystroke"]["samples"] <= initial_sample_count + 1


def check_manual_lock(session):
    """A manual lock also stops capture; the unlock gives `trusted`"""
    session.guest.run_as_owner(f"systemd-run --user --quiet {session.desktop.lock_command}")
    session.wait_for_state("paused")
    check_unlock_restores_trust(session)


def confirm_with_polkit_agent(session):
    """`confirm` through the desktop's polkit agent"""
    # Run it without a terminal, since it would prompt there instead.
    _check_confirmation(
        session, lambda: session.guest.run_as_owner("systemd-run --user --quiet sh -lc 'stillme confirm'")
    )


def confirm_on_terminal(session):
    """`confirm` on a terminal"""
    _check_confirmation(session, lambda: session.open_terminal("stillme confirm"))


def _check_confirmation(session, start_confirmation):
    session.wait_for_daemon()
    previous_seq, initial_sample_count = session.find_last_audit_seq("confirmed"), session.get_sample_count()
    start_confirmation()
    wait_until("the password prompt", lambda: session.guest.run_script("pgrep polkit-agent-he")[0] == 0)
    session.enter_password()
    wait_until("the confirmation", lambda: session.find_last_audit_seq("confirmed") > previous_seq, 60)
    assert any(
        "polkit" in event.get("reason", "") for event in session.read_events() if event["seq"] > previous_seq
    )
    assert session.get_sample_count() <= initial_sample_count + 3


def check_grace_period_unlock(session):
    """An unlock within the grace period confirms nobody"""
    if not session.desktop.grace_lock_command:
        raise NotApplicableError
    previous_seq = session.find_last_audit_seq("confirmed")
    session.guest.run_as_owner(session.desktop.grace_lock_command)
    session.wait_for_state("paused")
    session.wait_until_idle()
    session.guest.move_mouse(30, 30)
    session.guest.press_keys("shift")
    session.guest.run_as_owner(session.desktop.grace_reset_command)
    session.wait_for_state("unknown")
    assert session.find_last_audit_seq("confirmed") == previous_seq


def check_keyboard_hotplug(session):
    """A hot-plugged keyboard is captured"""
    initial_sample_count = session.wait_for_daemon()["sensors"]["keystroke"]["samples"]
    session.guest.execute_qmp("device_add", driver="usb-kbd", id="plugged")
    wait_until(
        "the keyboard", lambda: "USB Keyboard" in session.guest.run_checked("cat /proc/bus/input/devices")
    )
    time.sleep(5)
    session.wait_until_idle()
    session.guest.press_keys("shift", "shift")
    assert session.get_sample_count() == initial_sample_count + 4
    session.guest.execute_qmp("device_del", id="plugged")
    session.wait_until_idle()
    session.guest.press_keys("shift")
    assert session.wait_for_daemon()["sensors"]["keystroke"]["samples"] == initial_sample_count + 6


def check_suspend_and_resume(session):
    """Capture stops before a suspend, and restarts after it"""
    guest = session.guest
    assert "stillme" in guest.run_checked("systemd-inhibit --list --mode=delay")
    previous_seq = session.read_events()[-1]["seq"]
    # The emulated display does not survive real sleep, so the kernel only freezes all programs for a while.
    guest.run_checked("echo freezer >/sys/power/pm_test; systemctl suspend")
    wait_until("the wake-up", lambda: "suspend exit" in guest.run_checked("dmesg | grep PM:"))
    session.wait_until_idle()
    suspend_time = float(
        guest.run_checked("journalctl -k -o short-unix -g 'suspend entry' -n 1 -q").split()[0]
    )
    sensor_off_event = next(
        event
        for event in session.read_events()
        if event["seq"] > previous_seq and event.get("health") == "off"
    )
    assert float(guest.run_checked(f"date -d {sensor_off_event['time']} +%s.%N")) < suspend_time
    session.wait_until_idle()
    if session.read_state() == "paused":
        session.unlock_screen()
    session.wait_for_daemon()


def check_second_user_isolation(session):
    """A second user's typing is not captured"""
    guest, initial_sample_count = session.guest, session.get_sample_count()
    owner_console = guest.run_checked("fgconsole")
    guest.run_checked("chvt 5")
    session.wait_for_state("paused")
    wait_until("the login prompt", lambda: guest.run_script("pgrep -f 'agetty.*tty5|agetty.* - '")[0] == 0)
    session.wait_until_idle()
    guest.press_keys(*SECOND_USER, "ret")
    session.enter_password()
    wait_until("the second user's shell", lambda: guest.is_process_running("bash", SECOND_USER))
    guest.play_samples(create_intruder().type_keys(10))
    access_script = f"stillme status || ls /home/{OWNER}/.local/share/stillme/private"
    assert guest.run_script(access_script, SECOND_USER)[0] != 0
    guest.run_checked(f"loginctl terminate-user {SECOND_USER}; chvt {owner_console}")
    session.wait_until_idle()
    if session.read_state() == "paused":
        session.unlock_screen()
    assert session.wait_for_daemon()["sensors"]["keystroke"]["samples"] <= initial_sample_count + 1


def check_browser_is_unsandboxed(session):
    """A browser that the daemon opens is outside its sandbox"""
    guest = session.guest
    fake_browser_script = "#!/bin/sh\ngrep NoNewPrivs /proc/self/status >~/opened"
    guest.run_checked(f"echo '{fake_browser_script}' | install /dev/stdin /usr/local/bin/xdg-open")
    script = "from stillme.daemon.dashboard.browser import open_in_browser; open_in_browser('about:blank')"
    sandbox_options = "--property=NoNewPrivileges=yes --property=NotifyAccess=main"
    guest.run_as_owner(
        f'systemd-run --user --quiet --wait {sandbox_options} /opt/stillme/bin/python -c "{script}"'
    )
    status_line = wait_until("the browser", lambda: guest.run_script(f"cat /home/{OWNER}/opened")[1])
    assert status_line.split() == ["NoNewPrivs:", "0"]


def check_log_has_no_traceback(session):
    """The daemon's log has no traceback"""
    log_text = session.guest.run_checked("journalctl -q -o cat -t stillme")
    assert "was learning" in log_text
    assert "Traceback" not in log_text, log_text


def remove_package(session):
    """Removal stops the daemon and keeps the signature"""
    guest, pid = session.guest, session.get_status()["pid"]
    guest.run_checked("dpkg --purge stillme")
    guest.run_checked(f"! kill -0 {pid} && ! ls -d /opt/stillme && ! ls /etc/udev/rules.d/*stillme*")
    guest.run_as_owner(
        "systemctl --user start stillme; test $(systemctl --user is-active stillme) = inactive"
    )
    guest.run_as_owner("test -s .local/share/stillme/signatures/keystroke.signature")


def upgrade_with_pipx(session):
    """Upgrade from 0.2.0, with `pipx`"""
    guest = session.guest
    guest.run_as_owner(
        "rm -r events.jsonl .local/share/stillme; find .config/systemd -name stillme.service -delete"
    )
    guest.run_as_owner(PIPX_INSTALL_COMMAND.format("old"))
    for command in (
        "sensors enable keystroke --yes",
        "enroll --from /mnt/owner.jsonl",
        "arm",
        "service install",
    ):
        session.run_stillme(command)
    wait_until("the old daemon", lambda: session.get_status()["state"] != "off")
    guest.run_as_owner(PIPX_COMMAND.format("new") + " uninstall stillme")
    guest.run_as_owner(PIPX_INSTALL_COMMAND.format("new"))
    session.run_stillme("allow keyboard confirm unlock")
    session.run_stillme("service install")
    status = session.wait_for_daemon()
    assert (status["armed"], status["protecting"], status["sensors"]["keystroke"]["progress"]) == (
        True,
        True,
        1,
    )


def check_pipx_installation(session):
    """With `pipx`: takeover, lock, no sample, unlock, `confirm`"""
    for step in (check_takeover_locks, check_unlock_restores_trust, confirm_with_polkit_agent):
        step(session)
    # Filter by PID, since 0.2.0 has written to the same log.
    log_text = session.guest.run_checked(f"journalctl -q -o cat _PID={session.get_status()['pid']}")
    assert "untrusted" in log_text
    assert "Traceback" not in log_text, log_text


STEPS = (
    install_package,
    run_setup,
    check_start_at_login,
    enroll_from_typing,
    arm_and_run_doctor,
    check_takeover_locks,
    check_unlock_restores_trust,
    check_manual_lock,
    confirm_with_polkit_agent,
    confirm_on_terminal,
    check_grace_period_unlock,
    check_keyboard_hotplug,
    check_suspend_and_resume,
    check_second_user_isolation,
    check_browser_is_unsandboxed,
    check_log_has_no_traceback,
    remove_package,
    upgrade_with_pipx,
    check_pipx_installation,
)
