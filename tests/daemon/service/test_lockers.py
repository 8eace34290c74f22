"""Lockers that do not report to logind: the real i3lock, and fakes for those that need a compositor."""

import os
import shutil
import subprocess
import time

import pytest

from harness import read_samples, wait_until

# Longer than the lifetime of a locker that fails to start.
LOCKED_SECONDS = 1.7


@pytest.fixture
def start_locker(tmp_path):
    """A function that starts i3lock, or a fake with a locker's name. Killing it simulates an unlock."""
    processes = []

    def start(name="i3lock", *arguments, **options):
        if name == "i3lock":
            command = [name, "--nofork"]
        else:
            (tmp_path / name).symlink_to(shutil.which("sh"))
            command = [tmp_path / name, "-c", "read _", *arguments]
        processes.append(subprocess.Popen(command, stdin=subprocess.PIPE, **options))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def get_key_sample_count(stillme):
    return stillme.get_sensor_status("keystroke")["samples"]


def test_keys_typed_at_a_manually_started_i3lock_are_not_captured_even_without_logind(
    stillme, x_server, start_locker, owner, tmp_path
):
    stillme.start_daemon()
    watcher, recorder = stillme.start_watcher(), stillme.start("record", tmp_path / "r", "--plaintext")
    recorder.expect_line("keystroke is up")
    i3lock = start_locker()
    x_server.type_keys(owner.type_keys(12), speed=2)
    watcher.expect_event(state="paused", reason="the screen is locked by i3lock")
    time.sleep(LOCKED_SECONDS)
    i3lock.kill()
    watcher.expect_event(audit="confirmed")
    watcher.expect_event(modality="keystroke", health="up")
    recorder.stop()
    assert {type(sample).__name__ for sample in read_samples(tmp_path / "r")} == {"Screen"}


@pytest.mark.parametrize("name", ["swaylock", "my-own-locker"])
def test_a_locker_that_does_not_report_to_logind_locks_and_its_exit_ends_the_alarm(
    stillme, x_server, desktop, enrolled, intruder, start_locker, name
):
    stillme("arm")
    stillme.start_daemon()
    watcher = stillme.start_watcher()
    # Few enough keystrokes that the locker starts well within five seconds of the alarm.
    x_server.type_keys(intruder.type_keys(80), speed=6)
    wait_until(desktop.count_lock_requests)
    process = start_locker(name)
    assert watcher.expect_event(kind="action", action="lock")["ok"]

    sample_count = get_key_sample_count(stillme)
    # Exceed the five-second timeout after which a lock request counts as failed.
    time.sleep(5.5)
    x_server.type_keys(intruder.type_keys(8), speed=20)
    assert (stillme.get_status()["state"], get_key_sample_count(stillme)) == ("paused", sample_count)
    process.kill()
    watcher.expect_event(kind="state", state="trusted")
    assert stillme.get_status()["doubt"] is None


def test_an_unanswered_external_lock_request_pauses_briefly_and_is_reported(
    stillme, x_server, desktop, enrolled
):
    stillme("arm")
    stillme.start_daemon()
    watcher = stillme.start_watcher()
    desktop.emit_session_signal("Lock")
    watcher.expect_event(kind="state", state="paused")
    watcher.expect_line("no screen locker answered")
    watcher.expect_event(modality="keystroke", health="up")
    status = stillme.get_status()
    assert (status["state"], status["confirmed"], status["protecting"]) == ("unknown", False, False)
    assert "no screen locker answered" in status["unprotected"]


@pytest.mark.parametrize("lock_kind", ["idle lock", "screen saver", "--grace"])
def test_a_lock_screen_without_a_password_pauses_capture_but_does_not_clear_doubt(
    stillme, x_server, desktop, enrolled, start_locker, monkeypatch, lock_kind
):
    monkeypatch.setenv("XDG_CURRENT_DESKTOP", "KDE")
    (enrolled / "private/untrusted").touch()
    stillme.start_daemon()
    watcher = stillme.start_watcher()
    if lock_kind == "--grace":
        process = start_locker("swaylock", "--grace", "30")
        watcher.expect_event(kind="state", state="paused")
        time.sleep(LOCKED_SECONDS)
        process.kill()
    else:
        set_blocked = desktop.set_locked if lock_kind == "idle lock" else desktop.set_screensaver_active
        set_blocked(True)
        watcher.expect_event(kind="state", state="paused")
        set_blocked(False)
    assert watcher.expect_event(kind="state")["state"] == "untrusted"
    assert "stillme confirm" in stillme("disarm").error


def test_an_unprivileged_unlock_signal_does_not_end_an_alarm(stillme, keyboard, desktop, enrolled, intruder):
    stillme("arm")
    stillme.start_daemon()
    watcher = stillme.start_watcher()
    keyboard.type(intruder.type_keys(125))
    wait_until(desktop.count_lock_requests)
    desktop.set_locked(True)
    watcher.expect_event(kind="action", action="lock")
    desktop.emit_session_signal("Unlock")
    desktop.set_locked(False)
    assert watcher.expect_event(kind="state", previous="paused")["state"] == "untrusted"

    desktop.give_password()
    warning, *_ = wait_until(
        lambda: [text for text in desktop.get_notifications() if "stillme confirm" in text]
    )
    desktop.click_notification(1 + desktop.get_notifications().index(warning), "confirm")
    watcher.expect_event(audit="confirmed")


def test_the_resident_cosmic_locker_is_detected_by_its_marker_file(
    stillme, x_server, desktop, owner, tmp_path
):
    (tmp_path / "cosmic-greeter-earlier-session.lock").touch()
    stillme.start_daemon()
    watcher = stillme.start_watcher()
    (marker := tmp_path / "cosmic-greeter-c1.lock").touch()
    x_server.type_keys(owner.type_keys(3), speed=20)
    watcher.expect_event(state="paused", reason="the screen is locked by cosmic-greeter")
    time.sleep(LOCKED_SECONDS)
    marker.unlink()
    watcher.expect_event(audit="confirmed")


def test_a_locker_named_in_the_settings_is_detected(stillme, x_server, home, start_locker, owner):
    home.mkdir()
    (home / "config.yaml").write_text("screen_lock: {locker: shield}")
    daemon = stillme.start_daemon()
    start_locker("shield")
    x_server.type_keys(owner.type_keys(3), speed=20)
    daemon.expect_line("the screen is locked by shield")


def test_a_locker_on_another_display_is_ignored(stillme, x_server, start_locker, owner):
    stillme.start_daemon()
    start_locker("slock", env=os.environ | {"DISPLAY": ":99999"})
    x_server.type_keys(owner.type_keys(3), speed=20)
    wait_until(lambda: get_key_sample_count(stillme) == 6)
    assert stillme.get_status()["state"] == "learning"


def test_a_locker_that_switches_to_the_login_screen_locks_and_its_unlock_confirms(stillme, x_server, desktop):
    desktop.restrict_unlock()
    stillme.start_daemon()
    watcher, doctor = stillme.start_watcher(), stillme.start("doctor", "--lock")
    wait_until(desktop.count_lock_requests)
    desktop.set_session_active(False)
    assert doctor.wait() == 0
    desktop.set_session_active(True)
    watcher.expect_event(kind="state", previous="paused")
    assert not stillme.get_status()["confirmed"]
    desktop.set_session_active(False)
    watcher.expect_event(kind="state", state="paused")
    desktop.emit_session_signal("Unlock")
    desktop.set_session_active(True)
    watcher.expect_event(audit="confirmed")
