"""Locks, pauses and actions: the installed daemon, a real X server and D-Bus, and a mock logind."""

import json
import sys
import time

import psutil
import pytest

from harness import build_patched_program, read_samples, wait_until, write_recording
from phone import build_sensor_logger_messages, publish_messages
from receivers import find_free_port
from scenes import retime_keys
from stillme.collectors.simulated.subjects import MouseUser, Walker
from stillme.daemon.store.installation import Installation
from stillme.daemon.store.signature_format import encode_signature


@pytest.fixture
def take_over(stillme, x_server, intruder):
    def type_until_alarm(watcher):
        wait_until(lambda: stillme.get_sensor_status("keystroke")["health"] == "up")
        # Stop typing at the alarm, since the test must answer the lock request within five seconds.
        for _ in range(10):
            x_server.type_keys(intruder.type_keys(25), speed=6)
            if stillme.get_status()["doubt"] == "untrusted":
                break
        watcher.expect_event(kind="state", state="untrusted")

    return type_until_alarm


@pytest.mark.parametrize("pause_cause", ["lock", "lock request", "other session", "sleep", "pause"])
def test_the_capture_process_stops_while_capture_is_paused(
    stillme, x_server, desktop, enrolled, owner, pause_cause
):
    set_paused = {
        "lock": desktop.set_locked,
        "lock request": lambda is_paused: desktop.emit_session_signal("Lock" if is_paused else "Unlock"),
        "other session": lambda is_paused: desktop.set_session_active(not is_paused),
        "sleep": desktop.set_asleep,
        "pause": lambda is_paused: stillme("pause" if is_paused else "resume"),
    }[pause_cause]
    daemon, watcher = psutil.Process(stillme.start_daemon().process.pid), stillme.start_watcher()
    set_paused(True)
    watcher.expect_event(kind="state", state="paused")
    wait_until(lambda: not daemon.children())
    x_server.type_keys(owner.type_keys(10), speed=20)

    set_paused(False)
    assert watcher.expect_event(kind="state")["state"] == ("trusted" if pause_cause == "lock" else "unknown")
    watcher.expect_event(modality="keystroke", health="up")
    x_server.type_keys(owner.type_keys(3), speed=20)
    wait_until(lambda: stillme.get_sensor_status("keystroke")["samples"] == 6)


def test_nothing_is_captured_once_the_bus_has_gone(stillme, x_server, desktop, owner):
    daemon = stillme.start_daemon()
    x_server.type_keys(owner.type_keys(3), speed=20)
    wait_until(lambda: stillme.get_sensor_status("keystroke")["samples"] == 6)
    desktop.kill_bus()
    daemon.expect_line("paused", "session is down: cannot follow the screen lock")

    sample_count = stillme.get_sensor_status("keystroke")["samples"]
    x_server.type_keys(owner.type_keys(10), speed=20)
    # No event marks the absence of samples, so allow time for them to arrive.
    time.sleep(0.5)
    assert stillme.get_sensor_status("keystroke")["samples"] == sample_count
    wait_until(lambda: not psutil.Process(daemon.process.pid).children())


def test_a_daemon_that_starts_locked_or_paused_captures_nothing(stillme, x_server, desktop):
    desktop.set_locked(True)
    stillme("sensors", "enable", "keystroke", "--yes")
    stillme("pause", "1h")
    daemon = stillme.start("run")
    daemon.expect_line("paused")
    desktop.set_locked(False)
    assert stillme("status", "--line").out == "paused\n"
    assert psutil.Process(daemon.process.pid).children() == []
    stillme("pause", "1s")
    daemon.expect_line("keystroke is up")


# Widens any gap between the first event and the opening of the control socket to a second.
DELAY_SOCKET_BIND = """
import socket, time
bind = socket.socket.bind
socket.socket.bind = lambda *arguments: (time.sleep(1), bind(*arguments))
"""


def test_a_daemon_that_has_announced_a_state_is_never_reported_as_off(stillme, desktop):
    desktop.set_locked(True)
    stillme("sensors", "enable", "pen", "--yes")
    stillme.start("run", program=build_patched_program(DELAY_SOCKET_BIND)).expect_line("paused")
    assert stillme("status", "--line").out == "paused\n"


def test_a_recording_omits_keys_typed_at_the_lock_screen(stillme, x_server, desktop, owner, tmp_path):
    stillme("sensors", "enable", "keystroke", "--yes")
    recorder = stillme.start("record", tmp_path / "r", "--plaintext")
    recorder.expect_line("keystroke is up")
    for is_locked in (True, False):
        desktop.set_locked(is_locked)
        time.sleep(0.5)
        x_server.type_keys(owner.type_keys(2), speed=20)
        time.sleep(0.5)
    recorder.stop()
    assert [type(sample).__name__ for sample in read_samples(tmp_path / "r")] == ["Screen"] * 2 + ["Key"] * 4


def test_an_unarmed_alarm_notifies_runs_hooks_and_refuses_changes_until_an_unlock(
    stillme, desktop, enrolled, take_over, tmp_path
):
    save_command = [
        sys.executable,
        "-c",
        "import sys; open(sys.argv[1], 'w').write(sys.stdin.read())",
        str(tmp_path / "$(id) x"),
    ]
    hang_command = [sys.executable, "-c", "import time; time.sleep(99)"]
    hooks = [
        {"command": save_command},
        {"command": hang_command, "timeout_seconds": 1},
        {"command": ["/no/such/program"]},
    ]
    (enrolled / "config.yaml").write_text(json.dumps({"actions": {"hooks": hooks}}))
    stillme.start_daemon()
    watcher = stillme.start_watcher()
    take_over(watcher)
    watcher.expect_line("was stopped after 1 s")
    assert "cannot be run" in "".join(watcher.lines)
    assert json.loads(wait_until((tmp_path / "$(id) x").read_text))["state"] == "untrusted"
    assert "Someone else" in wait_until(desktop.get_notifications)[0]
    assert desktop.count_lock_requests() == 0

    restricted_commands = (
        ["pause"],
        ["disarm"],
        ["enroll", "--from", tmp_path / "enrollment.jsonl"],
        ["forget", "--yes"],
        ["sensors", "enable", "pen", "--yes"],
    )
    for command in restricted_commands:
        assert "refused while the state is untrusted" in stillme(*command).error
    desktop.set_locked(True)
    watcher.expect_event(kind="state", state="paused")
    assert stillme("disarm").status == 2
    desktop.set_locked(False)
    watcher.expect_event(kind="state", state="trusted")
    assert [stillme(*command).status for command in restricted_commands[:3]] == [0, 0, 0]
    audit_reasons = [event["reason"] for event in stillme("history", "--kind", "audit", "--json").json]
    assert {"refused while untrusted: disarming", "disarming", "enrolling"} <= set(audit_reasons)


def trigger_lock_and_unlock(desktop, watcher, take_over, lock_count):
    take_over(watcher)
    wait_until(lambda: desktop.count_lock_requests() == lock_count)
    desktop.set_locked(True)
    assert watcher.expect_event(kind="action", action="lock")["ok"]
    desktop.set_locked(False)
    watcher.expect_event(kind="state", previous="paused", state="trusted")


def test_two_unlocks_suspend_locking_but_leave_the_signature_unchanged(
    stillme, desktop, lock_listener, enrolled, take_over
):
    signature = Installation.from_directory().signature_store.load_enrolled()[0]
    stillme("arm")
    daemon, watcher = stillme.start_daemon(), stillme.start_watcher()
    assert stillme.get_status()["protecting"]
    for lock_count in (1, 2):
        trigger_lock_and_unlock(desktop, watcher, take_over, lock_count)
    wait_until(lambda: any("will not lock again" in text for text in desktop.get_notifications()))
    assert "Not protecting: locking is suspended until" in stillme("status").out

    take_over(watcher)
    daemon.stop()
    assert desktop.count_lock_requests() == 2
    assert encode_signature(
        Installation.from_directory().signature_store.load_enrolled()[0]
    ) == encode_signature(signature)


def test_answering_yes_after_a_lock_adds_a_profile(stillme, keyboard, desktop, enrolled, intruder):
    stillme("arm")
    stillme.start_daemon()
    watcher = stillme.start_watcher()
    trigger_lock_and_unlock(desktop, watcher, lambda _: keyboard.type(intruder.type_keys(125)), 1)
    assert "Was that you?" in stillme("status").out
    wait_until(lambda: len(desktop.get_notifications()) == 2)
    desktop.click_notification(
        1 + ["Was that you?" in text for text in desktop.get_notifications()].index(True), "yes"
    )
    watcher.expect_event(audit="answered")

    wait_until(lambda: stillme.get_sensor_status("keystroke")["health"] == "up")
    keyboard.type(intruder.type_keys(520))
    wait_until(lambda: stillme.get_status()["activity"]["progress"] >= 0.33)
    desktop.set_locked(True)
    watcher.expect_event(audit="enrolled")
    assert [row["amount"] // 500 for row in stillme("profiles", "--json").json] == [3, 1]
    assert (stillme.get_status()["question"], desktop.count_lock_requests()) == (None, 1)


def test_commands_timeouts_and_restarts_do_not_clear_doubt(stillme, x_server, desktop, enrolled, owner):
    daemon = stillme.start_daemon()
    (enrolled / "config.yaml").write_text("trust: {unknown_after_seconds: 1}")
    daemon.expect_line("the settings changed")
    x_server.type_keys(retime_keys(owner.type_keys(250), hold=lambda *_: 3), speed=50)
    wait_until(
        lambda: (stillme.get_status()["state"], stillme.get_status()["doubt"]) == ("unknown", "suspect")
    )
    for command in ("resume", "sensors disable keystroke", "sensors enable keystroke --yes", "arm"):
        assert stillme(*command.split()).status == 0
    daemon.process.kill()
    daemon.wait()
    stillme.start_daemon()
    assert stillme.get_status()["doubt"] == "suspect"
    for command in ("disarm", "pause", "rollback", "enroll voice", "sensors enable pen --yes"):
        assert "refused while the state is suspect" in stillme(*command.split()).error


@pytest.mark.parametrize("has_daemon", [False, True])
def test_disabling_a_sensor_is_never_refused_but_locks_the_screen_when_armed(
    stillme, x_server, desktop, has_daemon
):
    stillme("sensors", "enable", "keystroke", "--yes")
    stillme("arm")
    if has_daemon:
        stillme.start_daemon()
        assert stillme.get_status()["unprotected"] == "no signature has been learned yet"
    command = stillme.start("sensors", "disable", "keystroke")
    wait_until(desktop.count_lock_requests)
    desktop.set_locked(True)
    assert command.wait() == 0
    wait_until(lambda: "locked the screen because of a sensor being turned off" in stillme("history").out)


def test_guest_mode_stops_capture_and_locks_the_screen_when_it_expires(stillme, x_server, desktop, enrolled):
    stillme("arm")
    daemon, watcher = psutil.Process(stillme.start_daemon().process.pid), stillme.start_watcher()
    desktop.lock_and_unlock(watcher)
    assert stillme("guest", "3s").status == 0
    assert watcher.expect_event(kind="state", state="paused")["unprotected"] == "a guest has the computer"
    assert stillme("guest", "8h").status == 2
    wait_until(lambda: not daemon.children())
    watcher.expect_event(audit="guest-ended")
    wait_until(desktop.count_lock_requests)


def test_an_unanswered_lock_request_is_reported_once_and_the_alarm_persists(
    stillme, desktop, enrolled, take_over
):
    stillme("arm")
    stillme.start_daemon()
    watcher = stillme.start_watcher()
    take_over(watcher)
    failure = watcher.expect_event(kind="action", action="lock")
    assert (failure["ok"], failure["state"], failure["protecting"]) == (False, "paused", False)
    wait_until(lambda: any("stillme resume" in text for text in desktop.get_notifications()))
    assert stillme("resume").status == 0
    assert (stillme.get_status()["state"], desktop.count_lock_requests()) == ("untrusted", 1)


def test_status_and_doctor_agree_on_whether_a_locker_listens(
    stillme, x_server, desktop, lock_listener, enrolled
):
    stillme("arm")
    daemon = stillme.start_daemon()
    assert (stillme.get_status()["protecting"], stillme("doctor").status) == (True, 0)
    lock_listener.kill()
    lock_listener.wait()
    assert (stillme.get_status()["protecting"], stillme("doctor").status) == (False, 1)
    assert "armed but not protecting" in wait_until(desktop.get_notifications)[0]
    daemon.stop()
    assert "has stopped" in desktop.get_notifications()[-1]


def test_the_owners_departure_locks_an_idle_computer(stillme, desktop, home, tmp_path):
    walker = Walker(5)
    stillme("enroll", "--from", write_recording(tmp_path / "walk", walker.walk_steps(100)))
    (home / "config.yaml").write_text("actions: {lock_when_walking_away: true}")
    phone = stillme(
        "pair", "--bind", "127.0.0.1", "--port", find_free_port(), "--yes", "--no-wait", "--json"
    ).json[0]
    stillme("arm")
    stillme.start_daemon("gait")
    publish_messages(phone, build_sensor_logger_messages(walker.walk_steps(20)))
    wait_until(desktop.count_lock_requests)
    desktop.set_locked(True)
    wait_until(lambda: "walking away" in stillme("history", "--kind", "action").out)


def test_settings_are_reloaded_and_invalid_ones_are_ignored(stillme, x_server, desktop, enrolled):
    stillme.start_daemon()
    watcher = stillme.start_watcher()
    (enrolled / "config.yaml").write_text("trust: {unknown_after_seconds: 1}")
    watcher.expect_event(reason="the settings changed: trust.unknown_after_seconds: 120.0 to 1.0")
    (enrolled / "config.yaml").write_text("trust: {unknown_after_seconds: never}")
    watcher.expect_line("old settings stay in force", "config.yaml:1")
    desktop.lock_and_unlock(watcher)
    watcher.expect_event(state="unknown", reason="no evidence for 1 seconds")


def test_the_mouse_is_offered_at_the_first_run_and_is_enrolled_and_scored_live(stillme, keyboard):
    mouse_user, daemon = MouseUser(1, stroke_ms=300, hold_ms=70), stillme.start("run", stdin="y\ny\n")
    daemon.expect_line("mouse is up")
    watcher = stillme.start_watcher()
    keyboard.type(mouse_user.point_and_click(700))
    watcher.expect_event(state="trusted", modality="mouse")
    keyboard.type(MouseUser(2, stroke_ms=480, hold_ms=130).point_and_click(120))
    watcher.expect_event(kind="state", state="untrusted")


def test_sleep_is_inhibited_until_capture_has_stopped(stillme, x_server, desktop):
    daemon = psutil.Process(stillme.start_daemon().process.pid)
    assert wait_until(desktop.list_inhibitors) == [("sleep", "stillme", "delay")]
    desktop.set_asleep(True)
    wait_until(lambda: not desktop.list_inhibitors())
    assert daemon.children() == []
    desktop.set_asleep(False)
    wait_until(lambda: desktop.list_inhibitors() and daemon.children())


def test_an_alarm_notification_has_critical_urgency(stillme, keyboard, desktop, enrolled, intruder):
    stillme.start_daemon()
    keyboard.type(intruder.type_keys(150))
    assert "Someone else" in wait_until(lambda: desktop.get_notifications(critical=True))[0]
