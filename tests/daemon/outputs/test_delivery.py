"""At-least-once delivery from the daemon to a receiver, and the reporting of dropped events."""

import json
import os
import signal
import socket
from functools import cache
from itertools import pairwise

import pytest

from harness import wait_until
from phone import connect_mqtt_client
from receivers import (
    Mosquitto,
    Rsyslog,
    WebReceiver,
    create_server_certificate,
    find_free_port,
    write_config_file,
)
from stillme.config.paths import Home
from stillme.daemon.control.client import send_command
from stillme.daemon.control.commands import Pause

# Without the cache, parsing every event at each poll would starve the receiver's thread.
parse_json = cache(json.loads)


def emit_pause_events(home, event_count):
    """Emits distinguishable audit events, by requesting pauses of a few picoseconds."""
    for index in range(event_count):
        send_command(Home.from_directory(home), Pause((index + 1) / 1e12))


def get_pause_reason(index):
    return Pause((index + 1) / 1e12).description


def read_event_file(path):
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def deduplicate_events(events):
    return list({event["id"]: event for event in events}.values())


def create_rsyslog_receiver(tmp_path):
    tls_files = create_server_certificate(tmp_path)
    receiver = Rsyslog(tmp_path, tls_files)
    output = {"type": "syslog", "host": "127.0.0.1", "port": receiver.port, "ca_file": tls_files[0]}
    return receiver, output, lambda: [parse_json(message["msg"]) for message in receiver.read_messages()]


def create_webhook_receiver(tmp_path):
    tls_files = create_server_certificate(tmp_path)
    receiver = WebReceiver(tls_files)
    output = {"type": "webhook", "url": receiver.url, "secret": {"env": "PATH"}, "ca_file": tls_files[0]}
    return receiver, output, lambda: [parse_json(body) for _, _, body in list(receiver.accepted_requests)]


def create_mqtt_receiver(tmp_path):
    events = []

    class SubscribedMosquitto(Mosquitto):
        def __enter__(self):
            super().__enter__()
            self._client_context = connect_mqtt_client({"port": self.port})
            client, acknowledgments = self._client_context.__enter__(), []
            client.on_message = lambda _client, _userdata, message: events.append(json.loads(message.payload))
            client.on_subscribe = lambda *arguments: acknowledgments.append(arguments)
            client.subscribe("stillme/hosts/+/+/events")
            wait_until(lambda: acknowledgments)

        def __exit__(self, *_):
            self._client_context.__exit__(None, None, None)
            super().__exit__()

    receiver = SubscribedMosquitto(tmp_path, "allow_anonymous true", "max_queued_messages 0")
    return receiver, {"type": "mqtt", "broker": "127.0.0.1", "port": receiver.port, "tls": False}, events.copy


@pytest.mark.parametrize(
    "create_receiver", [create_rsyslog_receiver, create_webhook_receiver, create_mqtt_receiver]
)
def test_1000_events_are_delivered_after_an_outage_and_sigkill(
    stillme, x_server, home, tmp_path, create_receiver
):
    receiver, output, get_received_events = create_receiver(tmp_path)
    write_config_file(home, output, log_level="info")
    with receiver:
        daemon = stillme.start_daemon()
        wait_until(lambda: any(event.get("health") == "up" for event in get_received_events()))
    emit_pause_events(home, 1000)
    daemon.process.kill()
    daemon.wait()
    stillme("arm")

    with receiver:
        stillme.start_daemon()
        wait_until(lambda: len(get_received_events()) > 500)
        wait_until(
            lambda: (
                [event.get("audit") for event in deduplicate_events(get_received_events())].count("started")
                == 2
            )
        )
        events = deduplicate_events(get_received_events())
    assert [event["reason"] for event in events if event.get("audit") == "paused"] == [
        get_pause_reason(index) for index in range(1000)
    ]
    assert [event["serial"] for event in events] == list(range(1, len(events) + 1))
    assert all(
        previous_seq < next_seq
        for previous_seq, next_seq in pairwise(event["seq"] for event in events if event["seq"])
    )
    assert "armed" in [event.get("audit") for event in events]


def test_events_unread_by_a_stopped_syslog_receiver_are_resent(stillme, x_server, home, tmp_path):
    receiver = Rsyslog(tmp_path)
    write_config_file(
        home, {"type": "syslog", "host": "127.0.0.1", "port": receiver.port, "transport": "tcp"}
    )
    with receiver:
        stillme.start_daemon()
        receiver.process.send_signal(signal.SIGSTOP)
        emit_pause_events(home, 20)
    with receiver:
        wait_until(
            lambda: sum(message["msgid"] == "audit.paused" for message in receiver.read_messages()) >= 20
        )


def test_overflow_drops_the_oldest_events_and_reports_the_count(stillme, x_server, home):
    (home / "blocked").mkdir(parents=True)
    write_config_file(home, {"type": "file", "path": "blocked", "backlog": 100, "kinds": ["audit"]})
    stillme.start_daemon()
    emit_pause_events(home, 150)
    status = stillme.get_status()["outputs"]["file"]
    assert status["backlog"] <= 100
    assert "not a regular file" in stillme("outputs").out
    (home / "blocked").rmdir()
    wait_until(lambda: stillme.get_status()["outputs"]["file"]["backlog"] == 0)
    events = read_event_file(home / "blocked")
    assert (
        sum(event.get("dropped", 0) for event in events) == events[0]["serial"] - 1 >= status["dropped"] > 50
    )
    assert get_pause_reason(149) in [event["reason"] for event in events]


def test_two_full_backlogs_do_not_overflow_with_each_others_reports(stillme, keyboard, home):
    (home / "blocked").mkdir(parents=True)
    output = {"type": "file", "path": "blocked", "backlog": 10, "kinds": ["audit"]}
    write_config_file(home, output | {"name": "a"}, output | {"name": "b"})
    stillme.start_daemon()
    emit_pause_events(home, 20)
    for _ in range(50):
        outputs = stillme.get_status()["outputs"]
    # At most 24 events (consent, started, 20 pauses, 2 output-down), each with a report from both outputs.
    assert all(0 < status["dropped"] <= 3 * 24 for status in outputs.values())


def test_blocked_output_delays_neither_scoring_nor_other_outputs(stillme, x_server, enrolled, owner):
    with socket.create_server(("127.0.0.1", 0), backlog=64) as unresponsive_listener:
        blocked_output = {
            "type": "syslog",
            "host": "127.0.0.1",
            "port": unresponsive_listener.getsockname()[1],
        }
        blocked_outputs = [blocked_output | {"name": f"blocked-{index}"} for index in range(8)]
        write_config_file(enrolled, *blocked_outputs, {"type": "file", "path": "scores", "kinds": ["score"]})
        daemon = stillme.start_daemon()
        x_server.type_keys(owner.type_keys(130), speed=40)
        assert {event["kind"] for event in wait_until(lambda: read_event_file(enrolled / "scores"))} == {
            "score"
        }
        assert stillme.get_status()["outputs"]["blocked-0"]["backlog"]
        assert daemon.stop() == 0


def test_removed_output_receives_settings_changed_and_severity_filter_passes_whole_episodes(
    stillme, x_server, desktop, enrolled, intruder
):
    severe_output = {
        "type": "file",
        "name": "severe",
        "path": "severe",
        "severity": "high",
        "kinds": ["state", "audit"],
    }
    write_config_file(enrolled, {"type": "file", "path": "all"}, severe_output)
    daemon, watcher = stillme.start_daemon(), stillme.start_watcher()
    x_server.type_keys(intruder.type_keys(200), speed=4)
    episode = watcher.expect_event(kind="state", state="untrusted")["episode"]
    daemon.process.kill()
    daemon.wait()
    daemon, watcher = stillme.start_daemon(), stillme.start_watcher()
    assert stillme("pause").status == 2
    desktop.set_locked(True)
    watcher.expect_event(state="paused")
    desktop.set_locked(False)
    assert watcher.expect_event(finding="closed")["episode"] == episode
    write_config_file(enrolled, severe_output)
    watcher.expect_event(audit="settings-changed")
    assert daemon.stop() == 0

    previous_event, last_event = read_event_file(enrolled / "all")[-2:]
    assert last_event["audit"] == "settings-changed"
    assert last_event["settings"] != previous_event["settings"]
    severe_event_names = [
        event.get("audit") or event["state"]
        for event in deduplicate_events(read_event_file(enrolled / "severe"))
    ]
    assert severe_event_names == ["untrusted", "refused", "paused", "trusted"]


def test_forget_erases_the_backlog(stillme, home):
    write_config_file(home, {"type": "syslog", "host": "127.0.0.1", "port": find_free_port()})
    emit_pause_events(home, 200)
    assert stillme("outputs", "--json").json[0]["backlog"] == 200
    size_before_bytes = (home / "private/outbox.sqlite").stat().st_size
    stillme("forget", "--yes")
    assert stillme("outputs", "--json").json[0]["backlog"] == 1
    assert (home / "private/outbox.sqlite").stat().st_size < size_before_bytes / 2
    assert not any(b"event 3" in path.read_bytes() for path in home.glob("private/outbox*"))


def test_events_are_delivered_when_the_outbox_is_corrupt(stillme, x_server, home):
    write_config_file(home, {"type": "file", "path": "events"})
    (home / "private").mkdir()
    (home / "private/outbox.sqlite").write_bytes(b"damaged" * 1000)
    stillme.start_daemon()
    stillme("pause")
    wait_until(
        lambda: (
            {"store-failed", "paused"} <= {event.get("audit") for event in read_event_file(home / "events")}
        )
    )
    assert (home / "private/outbox.sqlite").read_bytes() == b"damaged" * 1000


def test_oversized_non_utf8_device_name_is_truncated_and_delivered(stillme, home, monkeypatch):
    write_config_file(home, {"type": "file", "path": "events"})
    monkeypatch.setenv("DISPLAY", os.fsdecode(b"/\xff" + b"x" * 5000))
    stillme.start_daemon()
    (event,) = wait_until(
        lambda: [event for event in read_event_file(home / "events") if event.get("modality") == "keystroke"]
    )
    assert r"/\udcffxxx" in event["reason"]
    assert len(event["reason"]) < 1010
