"""The installed daemon, a real X server and real key events."""

import json
import socket
from contextlib import chdir, suppress

import psutil
import pytest

from harness import read_samples, wait_until
from stillme.config.paths import Home
from stillme.daemon.store.keys import load_or_create_key
from stillme.models.core.errors import StillmeError

# Typing speed factor for tests that only count samples.
FAST_SPEED = 20

pytestmark = pytest.mark.slow


def get_key_sample_count(stillme):
    return stillme.get_sensor_status("keystroke")["samples"]


@pytest.mark.parametrize("file_name", ["sealed", "plain.jsonl", "packed.jsonl.gz"])
def test_a_recording_is_readable_after_the_recorder_is_killed(
    stillme, keyboard, home, owner, tmp_path, file_name
):
    stillme("sensors", "enable", "keystroke", "--yes")
    recorder = stillme.start("record", tmp_path / file_name, *["--plaintext"] * ("." in file_name))
    recorder.expect_line("keystroke is up")
    keyboard.type(owner.type_keys(60))
    key = load_or_create_key(Home.from_directory(home))

    def count_stored_samples():
        with suppress(StillmeError):
            return len(read_samples(tmp_path / file_name, key))

    wait_until(lambda: count_stored_samples() == 120)
    recorder.process.kill()
    recorder.wait()
    assert count_stored_samples() == 120


def test_typing_is_scored_live_and_its_recording_replays_to_the_same_scores(
    stillme, x_server, enrolled, owner, tmp_path
):
    daemon = stillme.start_daemon()
    watcher, recorder = stillme.start_watcher(), stillme.start("record", tmp_path / "typing")
    recorder.expect_line("keystroke is up")

    x_server.type_keys(owner.type_keys(180), speed=4)

    live_scores = [watcher.expect_event(kind="score") for _ in range(3)]
    wait_until(lambda: get_key_sample_count(stillme) == 360)
    assert recorder.stop() == 0
    assert b"Key" not in (tmp_path / "typing").read_bytes()
    replayed_scores = [
        event for event in stillme("replay", tmp_path / "typing", "--json").json if event["kind"] == "score"
    ]
    assert [(event["llr"], event["trust"]) for event in replayed_scores] == [
        (event["llr"], event["trust"]) for event in live_scores
    ]
    assert live_scores[0]["time"].endswith("+00:00")
    assert "torch" not in "".join(
        mapping.path for mapping in psutil.Process(daemon.process.pid).memory_maps()
    )


def test_passive_enrollment_resumes_after_a_restart_and_then_scoring_starts(stillme, keyboard, owner):
    daemon = stillme.start_daemon()
    keyboard.type(owner.type_keys(300))
    wait_until(lambda: get_key_sample_count(stillme) == 600)
    assert daemon.stop() == 0

    stillme.start_daemon()
    assert stillme.get_status()["state"] == "learning"
    assert stillme.get_sensor_status("keystroke")["progress"] == 0.2
    watcher = stillme.start_watcher()
    keyboard.type(owner.type_keys(1400))
    watcher.expect_event(kind="state", previous="learning")
    watcher.expect_event(kind="score", modality="keystroke")


def test_live_enrollment_updates_the_running_daemon(stillme, keyboard, owner):
    stillme.start_daemon()
    enrollment = stillme.start("enroll")
    enrollment.expect_line("keystroke is up")
    keyboard.type(owner.type_keys(520))
    wait_until(lambda: get_key_sample_count(stillme) == 1040)
    assert enrollment.stop() == 0
    enrollment.expect_line("Enrolled keystroke from 5")
    assert stillme.get_status()["state"] == "unknown"


def test_a_lost_x_server_is_reported_and_capture_recovers(stillme, x_server, enrolled, owner):
    stillme.start_daemon()
    watcher = stillme.start_watcher()
    x_server.stop()
    watcher.expect_event(kind="sensor", health="down", state="unknown")
    x_server.start()
    watcher.expect_event(kind="sensor", health="up")
    x_server.type_keys(owner.type_keys(10), speed=FAST_SPEED)
    wait_until(lambda: get_key_sample_count(stillme) == 20)


def test_the_daemon_restarts_a_crashed_capture_process(stillme, x_server):
    daemon = stillme.start_daemon()
    (capture_process,) = psutil.Process(daemon.process.pid).children()
    capture_process.kill()
    daemon.expect_line("keystroke is down")
    daemon.expect_line("keystroke is up")


@pytest.mark.parametrize(
    ("stop_method", "daemon_exit_status", "watcher_exit_status"), [("terminate", 0, 0), ("kill", -9, 2)]
)
def test_the_capture_process_exits_with_the_daemon_and_a_new_daemon_starts(
    stillme, x_server, stop_method, daemon_exit_status, watcher_exit_status
):
    daemon, watcher = stillme.start_daemon(), stillme.start_watcher()
    (capture_process,) = psutil.Process(daemon.process.pid).children()
    getattr(daemon.process, stop_method)()
    assert (daemon.wait(), watcher.wait()) == (daemon_exit_status, watcher_exit_status)
    wait_until(lambda: not capture_process.is_running() or capture_process.status() == psutil.STATUS_ZOMBIE)
    assert "not running" in stillme("status").error
    assert stillme.start_daemon().process.pid == stillme.get_status()["pid"]


def test_a_second_daemon_refuses_to_start(stillme, x_server):
    first_daemon, second_daemon = stillme.start_daemon(), stillme.start("run")
    second_daemon.expect_line("already running")
    assert second_daemon.wait() == 2
    assert stillme.get_status()["pid"] == first_daemon.process.pid


def test_consent_is_asked_for_once(stillme, x_server):
    first_daemon = stillme.start("run", stdin="y\n")
    first_daemon.expect_line("every key that you press")
    first_daemon.expect_line("keystroke is up")
    first_daemon.stop()
    second_daemon = stillme.start("run")
    second_daemon.expect_line("keystroke is up")
    assert "every key" not in "".join(second_daemon.lines)


@pytest.mark.parametrize("answer", ["", "n\n"])
def test_nothing_is_captured_without_consent(stillme, x_server, answer):
    daemon = stillme.start("run", stdin=answer)
    daemon.expect_line("stillme sensors enable keystroke")
    assert daemon.wait() == 2


def test_withdrawing_consent_stops_capture_at_once(stillme, x_server):
    daemon = psutil.Process(stillme.start_daemon().process.pid)
    stillme("sensors", "disable", "keystroke")
    assert stillme.get_sensor_status("keystroke")["health"] == "off"
    wait_until(lambda: not daemon.children())


def test_without_a_display_run_says_what_to_try(stillme):
    assert "DISPLAY is not set" in stillme("run").error
    assert "stillme demo" in stillme("run").error


def test_wayland_is_not_reported_as_healthy(stillme, x_server, monkeypatch):
    monkeypatch.setenv("XDG_SESSION_TYPE", "wayland")
    stillme.start_daemon()
    assert stillme.get_sensor_status("keystroke")["health"] == "partial"


@pytest.mark.parametrize(
    "request_line", [b"hello\n", b'{"version": 2, "size": 17}\n{"name":"unlock"}', b"[" * 5000], ids=len
)
def test_the_control_socket_is_private_and_rejects_malformed_requests(stillme, x_server, home, request_line):
    daemon = psutil.Process(stillme.start_daemon().process.pid)
    assert (home / "private").stat().st_mode & 0o077 == 0
    assert daemon.net_connections("inet") == []
    with chdir(home / "private"), socket.socket(socket.AF_UNIX) as connection:
        connection.connect("control.sock")
        connection.sendall(request_line)
        assert "did not understand" in json.loads(connection.recv(1000))["error"]
    assert stillme.get_status()["state"] == "learning"


def test_a_restart_does_not_clear_an_alarm(stillme, x_server, enrolled, intruder):
    daemon, watcher = stillme.start_daemon(), stillme.start_watcher()
    x_server.type_keys(intruder.type_keys(130), speed=4)
    watcher.expect_event(kind="state", state="untrusted")
    wait_until((enrolled / "private" / "untrusted").exists)
    daemon.process.kill()
    daemon.wait()

    stillme.start_daemon()
    assert stillme.get_status()["state"] == "untrusted"
    stillme("sensors", "disable", "keystroke")
    assert stillme.get_status()["state"] == "untrusted"
