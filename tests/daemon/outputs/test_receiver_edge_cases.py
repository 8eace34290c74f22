"""Delivery to receivers and files with uncommon, but mostly standard-conforming, behavior."""

import socket
import threading
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from harness import wait_until
from receivers import WebReceiver, create_server_certificate
from stillme.config.outputs import AnyOutput
from stillme.config.paths import Home
from stillme.daemon.events.event import Event, get_utc_timestamp
from stillme.daemon.outputs import dispatcher, http
from stillme.daemon.outputs.backlog import Backlog
from stillme.daemon.outputs.sender import Origin, create_sender
from stillme.daemon.store.outbox import Outbox
from stillme.models.core.errors import StillmeError


def create_events(event_count):
    fields = {"audit": "test", "time": get_utc_timestamp(), "host": "h", "user": "u", "version": "0"}
    return [
        Event(1, seq, "audit", 0, "unknown", 0.5, id=str(seq), **fields) for seq in range(1, event_count + 1)
    ]


@pytest.fixture
def origin(home):
    return Origin(Home.from_directory(home), "h", "u", get_status=None)


def send_events(origin, events, **settings):
    with closing(create_sender(msgspec.convert(settings, AnyOutput), origin)) as sender:
        return list(sender.send(events))


@contextmanager
def serve_one_connection(handle_connection):
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def accept_connection():
            with suppress(OSError), listener.accept()[0] as connection:
                handle_connection(connection)

        threading.Thread(target=accept_connection, daemon=True).start()
        yield listener.getsockname()[1]


def test_syslog_delivery_fails_if_the_receiver_half_closes_first(origin):
    test_finished = threading.Event()

    def shut_down_write_side(connection):
        connection.shutdown(socket.SHUT_WR)
        test_finished.wait()

    with (
        serve_one_connection(shut_down_write_side) as port,
        pytest.raises(StillmeError, match="closed its side first"),
    ):
        send_events(origin, create_events(3), type="syslog", host="127.0.0.1", port=port, transport="tcp")
    test_finished.set()


@pytest.mark.parametrize(
    "response_prefix", [b"", b"HTTP/1.1 500 No\r\n", b"HTTP/1.1 500 No\r\nContent-Length: 9999\r\n\r\n"]
)
def test_slow_http_response_is_aborted_at_the_total_timeout(origin, monkeypatch, response_prefix):
    def respond_slowly(connection):
        connection.recv(65_536)
        connection.sendall(response_prefix)
        while connection.send(b"x"):
            time.sleep(0.05)

    monkeypatch.setattr(http, "TIMEOUT_SECONDS", 0.5)
    with (
        serve_one_connection(respond_slowly) as port,
        pytest.raises(StillmeError, match=r"no response|status 500"),
    ):
        send_events(
            origin, create_events(1), type="webhook", url=f"http://127.0.0.1:{port}", secret={"env": "PATH"}
        )


def test_mqtt_sender_respects_the_broker_receive_maximum(origin):
    """Mosquitto acknowledges too fast for this test, so a fake broker waits until the sender is idle."""
    inflight_counts = []

    def acknowledge_when_idle(connection):
        connection.recv(65_536)
        # CONNACK with Receive Maximum = 10.
        connection.sendall(bytes([0x20, 6, 0, 0, 3, 0x21, 0, 10]))
        connection.settimeout(0.05)
        while True:
            data, packet_ids = b"", []
            with suppress(TimeoutError):
                while chunk := connection.recv(65_536):
                    data += chunk
                return
            while data:
                topic_offset = 2 + (data[1] > 127)
                packet_end = topic_offset + data[1] % 128 + (128 * data[2] if data[1] > 127 else 0)
                id_offset = topic_offset + 2 + int.from_bytes(data[topic_offset : topic_offset + 2])
                packet_ids.append(data[id_offset : id_offset + 2])
                data = data[packet_end:]
            inflight_counts.append(len(packet_ids))
            connection.sendall(b"".join(b"\x40\x02" + packet_id for packet_id in packet_ids))

    with serve_one_connection(acknowledge_when_idle) as port:
        send_events(origin, create_events(30), type="mqtt", broker="127.0.0.1", port=port, tls=False)
    assert (max(inflight_counts), sum(inflight_counts)) == (10, 61)


@pytest.mark.parametrize("locked_filename", ["events", "events.1"])
def test_repeated_rotation_failures_lose_no_lines(origin, home, monkeypatch, locked_filename):
    home.mkdir()
    for name in ("events", "events.1", "events.2", "events.3"):
        (home / name).write_text(f"{name}\n" * 200_000)
    original_replace = Path.replace

    def replace_unless_locked(path, target):
        if path.name == locked_filename:
            raise PermissionError(1, "Operation not permitted")
        return original_replace(path, target)

    monkeypatch.setattr(Path, "replace", replace_unless_locked)
    for event in create_events(8):
        send_events(origin, [event], type="file", path="events", rotate_at_megabytes=1, keep_files=4)
    lines = [line for path in home.glob("events*") for line in path.read_text().splitlines()]
    assert len(set(lines)) == 4 + 8


@pytest.fixture
def webhook(origin, tmp_path, monkeypatch):
    """A receiver, the worker's retry delays, and a function that starts the worker with 10 events."""
    retry_delays, workers = [], []

    class RecordingEvent(threading.Event):
        def wait(self, timeout=None):
            if threading.current_thread().name == "webhook" and timeout != dispatcher.IDLE_POLL_SECONDS:
                retry_delays.append(timeout)
                timeout = timeout and 0.01
            return super().wait(timeout)

    def start_worker():
        settings = {
            "type": "webhook",
            "url": receiver.url,
            "secret": {"env": "PATH"},
            "ca_file": str(tls_files[0]),
        }
        with closing(Outbox(origin.home)) as outbox:
            backlog = Backlog(msgspec.convert(settings, AnyOutput), outbox)
            for event in create_events(10):
                dispatcher.enqueue_event(event, [backlog], outbox)
        workers.append(dispatcher.DeliveryWorker(backlog, origin, lambda **_: None, None))
        return backlog

    monkeypatch.setattr(
        dispatcher, "threading", SimpleNamespace(Event=RecordingEvent, Thread=threading.Thread)
    )
    with WebReceiver(tls_files := create_server_certificate(tmp_path)) as receiver:
        yield receiver, retry_delays, start_worker
        workers[0].request_stop()
        workers[0].join(10)


def test_backoff_resets_after_each_delivery(webhook, monkeypatch):
    receiver, retry_delays, start_worker = webhook
    alternating_response = property(lambda self: (503 if len(self.requests) % 2 else 202, b"", {}))
    monkeypatch.setattr(WebReceiver, "response", alternating_response, raising=False)
    backlog = start_worker()
    wait_until(lambda: not backlog)
    assert len(receiver.accepted_requests) == 10
    assert max(retry_delays) <= dispatcher.INITIAL_RETRY_SECONDS


@pytest.mark.parametrize(
    ("status", "retry_after", "expected_delay"), [(429, "120", 120), (503, "99999", 3600), (410, "", None)]
)
def test_retry_after_and_status_410_suspend_delivery_and_keep_the_backlog(
    webhook, status, retry_after, expected_delay
):
    receiver, retry_delays, start_worker = webhook
    receiver.response = (status, b"", {"Retry-After": retry_after})
    backlog = start_worker()
    assert (wait_until(lambda: retry_delays)[0], len(backlog)) == (expected_delay, 10)
