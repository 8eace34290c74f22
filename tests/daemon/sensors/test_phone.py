"""The installed daemon and a real Mosquitto, on loopback."""

import shutil
import socket
from contextlib import suppress

import psutil
import pytest

from harness import read_samples, wait_until, write_recording
from phone import (
    build_sensor_logger_messages,
    build_sensor_spot_messages,
    connect_mqtt_client,
    publish_messages,
)
from receivers import Mosquitto, create_client_certificate, create_server_certificate, find_free_port
from stillme.collectors.phone.pairing import hash_password
from stillme.collectors.readers.parquet import read_parquet_table
from stillme.collectors.simulated.subjects import Walker

WALK_SAMPLES = Walker(0, steps_per_second=2).walk_steps(14)


def pair_phone(stillme, *options, port=None):
    return stillme(
        "pair",
        *options,
        "--bind",
        "127.0.0.1",
        "--port",
        port or find_free_port(),
        "--yes",
        "--no-wait",
        "--json",
    ).json[0]


def start_connected_daemon(stillme):
    daemon = stillme.start_daemon("gait")
    wait_until(lambda: stillme.get_sensor_status("gait")["detail"] == "connected, no data")
    return daemon


def test_a_real_walk_is_scored_and_scores_resume_after_the_broker_is_killed(stillme, data, tmp_path):
    enrollment_session, test_session = read_parquet_table(data / "gait" / "bbmas.parquet", "gait")["8"]
    assert stillme("enroll", "--from", write_recording(tmp_path / "first", enrollment_session)).status == 0
    walk = max((list(span.read()) for span in test_session.spans if span.activity == "walk"), key=len)
    messages = build_sensor_logger_messages(walk, batch_size=100)
    phone, daemon, watcher = pair_phone(stillme), start_connected_daemon(stillme), stillme.start_watcher()

    publish_messages(phone, messages[:20])
    assert watcher.expect_event(kind="score", modality="gait")
    watcher.expect_event(kind="state", state="trusted")

    (broker,) = psutil.Process(daemon.process.pid).children()
    broker.kill()
    watcher.expect_event(kind="sensor", health="down")
    wait_until(lambda: stillme.get_sensor_status("gait")["health"] != "down")
    publish_messages(phone, messages[20:])
    assert watcher.expect_event(kind="score", modality="gait")["state"] == "trusted"


def test_gait_is_enrolled_passively_from_a_phone_paired_while_running(stillme):
    daemon = stillme.start_daemon("gait")
    assert "stillme pair" in stillme.get_sensor_status("gait")["detail"]
    assert psutil.Process(daemon.process.pid).children() == []
    watcher, phone = stillme.start_watcher(), pair_phone(stillme)
    watcher.expect_event(reason="connected, no data")
    publish_messages(
        phone,
        [
            b"garbage",
            b"x" * (2**20 + 1),
            *build_sensor_logger_messages(Walker(0).walk_steps(330), batch_size=200),
        ],
    )
    watcher.expect_event(kind="state", state="trusted")
    assert stillme.get_sensor_status("gait")["dropped"] == 2
    assert "12.3456" not in "".join(daemon.lines + watcher.lines)


def test_valid_messages_over_the_rate_limit_are_counted_and_not_scored(stillme):
    phone = pair_phone(stillme, "--plain-tcp")
    start_connected_daemon(stillme)
    # Padded to 920 KB with whitespace, and each a new session, so that no sample is a duplicate.
    messages = [
        build_sensor_logger_messages(WALK_SAMPLES, batch_size=len(WALK_SAMPLES), session_id=str(index))[
            0
        ].ljust(920_000)
        for index in range(100)
    ]
    publish_messages(phone, messages)
    wait_until(
        lambda: (
            (status := stillme.get_sensor_status("gait"))["samples"] / len(WALK_SAMPLES) + status["dropped"]
            == 100
        )
    )
    assert 0 < stillme.get_sensor_status("gait")["dropped"] <= 100 - 18


def test_a_phone_needs_tls_and_its_password_and_is_restricted_to_its_topic(stillme, home):
    phone = pair_phone(stillme)
    other_phone = pair_phone(stillme, "spare", port=phone["port"])
    daemon = start_connected_daemon(stillme)
    for wrong_credentials in ({"password": other_phone["password"]}, {"username": None}):
        with pytest.raises(ConnectionRefusedError), connect_mqtt_client(phone | wrong_credentials):
            pass
    received_messages = []
    with connect_mqtt_client(other_phone) as subscriber:
        subscriber.on_message = lambda *message: received_messages.append(message)
        subscriber.subscribe("#")
        publish_messages(
            other_phone, build_sensor_logger_messages(WALK_SAMPLES, session_id="forged"), topic=phone["topic"]
        )
        publish_messages(phone, build_sensor_spot_messages(WALK_SAMPLES))
        wait_until(
            lambda: (
                stillme.get_sensor_status("gait")["health"] == "up"
                and stillme.get_sensor_status("gait")["samples"] >= len(WALK_SAMPLES)
            )
        )
    assert (
        stillme.get_sensor_status("gait")["samples"],
        stillme.get_sensor_status("gait")["dropped"],
        received_messages,
    ) == (
        len(WALK_SAMPLES),
        0,
        [],
    )
    (broker,) = psutil.Process(daemon.process.pid).children()
    assert {connection.laddr.ip for connection in broker.net_connections()} == {"127.0.0.1"}
    assert all(
        phone["password"].encode() not in path.read_bytes() for path in home.rglob("*") if path.is_file()
    )


def test_unpairing_disconnects_a_connected_phone(stillme):
    phone = pair_phone(stillme)
    pair_phone(stillme, "spare", port=phone["port"])
    start_connected_daemon(stillme)
    with connect_mqtt_client(phone) as client:
        assert stillme("unpair").status == 0
        wait_until(lambda: not client.is_connected())
    with pytest.raises(ConnectionRefusedError), connect_mqtt_client(phone):
        pass


def test_the_broker_does_not_outlive_a_killed_daemon(stillme):
    pair_phone(stillme)
    daemon = start_connected_daemon(stillme)
    (broker,) = psutil.Process(daemon.process.pid).children()
    daemon.process.kill()
    wait_until(lambda: not broker.is_running() or broker.status() == psutil.STATUS_ZOMBIE)


def test_pair_prints_the_settings_a_qr_code_and_the_sample_rate(stillme):
    port = find_free_port()
    pairing = stillme.start("pair", "--bind", "127.0.0.1", "--port", port, "--plain-tcp", stdin="y\n")
    pairing.expect_line("tls", "OFF")
    password = pairing.expect_line("  password  ").split()[-1]
    pairing.expect_line("█")
    pairing.expect_line("connected, no data")
    # `pair` exits and stops its broker once it has enough samples, which can interrupt publishing.
    with suppress(RuntimeError):
        login = {"port": port, "username": "phone", "password": password}
        publish_messages(login, build_sensor_logger_messages(WALK_SAMPLES), topic="stillme/phones/phone")
    pairing.expect_line("100 a second")
    assert pairing.wait() == 0


def test_a_recording_made_while_the_daemon_runs_replays_to_the_same_scores(stillme, tmp_path):
    walker = Walker(5)
    stillme("enroll", "--from", write_recording(tmp_path / "enrollment", walker.walk_steps(100)))
    phone = pair_phone(stillme)
    start_connected_daemon(stillme)
    watcher, recorder = stillme.start_watcher(), stillme.start("record", tmp_path / "walk", "--plaintext")
    recorder.expect_line("connected, no data")
    walk = walker.walk_steps(26)
    publish_messages(phone, build_sensor_logger_messages(walk), interval_seconds=0.02)
    live_llrs = [watcher.expect_event(kind="score")["llr"] for _ in range(4)]
    assert recorder.stop() == 0
    replayed_llrs = [
        event["llr"] for event in stillme("replay", tmp_path / "walk", "--json").json if "llr" in event
    ]
    assert replayed_llrs == pytest.approx(live_llrs, abs=0.01)
    assert read_samples(tmp_path / "walk")[0].gyro == walk[0].gyro


@pytest.mark.parametrize(
    ("options", "expected_error"),
    [
        (["../x"], "cannot name a phone"),
        (["a\nuser b"], "cannot name a phone"),
        (["phone"], "already paired"),
    ],
)
def test_an_invalid_or_duplicate_phone_name_is_rejected(stillme, options, expected_error):
    pair_phone(stillme)
    assert expected_error in stillme("pair", *options, "--bind", "127.0.0.1", "--no-wait").error


def test_a_missing_mosquitto_is_reported_with_its_install_command(stillme, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda *_, **__: None)
    assert "install mosquitto" in stillme("pair", "--bind", "127.0.0.1", "--yes").error


def test_an_external_broker_with_a_password_skips_retained_messages_and_reconnects(stillme, home, tmp_path):
    (tmp_path / "passwords").write_text(f"me:{hash_password('s3cret')}\n")
    broker = Mosquitto(tmp_path, f"password_file {tmp_path}/passwords")
    home.mkdir()
    (home / "password").write_text("s3cret\r\n")
    login = "username: me, password_file: password"
    settings = f"phone: {{broker: 127.0.0.1, port: {broker.port}, tls: no, {login}, topic: imu}}"
    (home / "config.yaml").write_text(settings)
    phone = {"port": broker.port, "username": "me", "password": "s3cret", "topic": "imu"}
    with broker:
        publish_messages(
            phone, build_sensor_logger_messages(WALK_SAMPLES, batch_size=1000, session_id="old"), retain=True
        )
        start_connected_daemon(stillme)
        wait_until(lambda: stillme.get_sensor_status("gait")["dropped"] == 1)
    wait_until(lambda: stillme.get_sensor_status("gait")["health"] == "down")
    with broker:
        wait_until(lambda: stillme.get_sensor_status("gait")["health"] == "waiting")
        publish_messages(phone, build_sensor_logger_messages(WALK_SAMPLES))
        wait_until(lambda: stillme.get_sensor_status("gait")["samples"] == len(WALK_SAMPLES))


@pytest.mark.parametrize(
    ("ca_setting", "expected_health"), [("ca_file: ../tls.crt,", "waiting"), ("", "down")]
)
def test_an_external_broker_with_a_client_certificate_must_pass_server_verification(
    stillme, home, tmp_path, ca_setting, expected_health
):
    certificate_file, key_file = create_server_certificate(tmp_path)
    create_client_certificate(tmp_path, "desk")
    tls_options = (f"certfile {certificate_file}", f"keyfile {key_file}", f"cafile {tmp_path}/desk.crt")
    with Mosquitto(
        tmp_path, *tls_options, "require_certificate true", "use_identity_as_username true"
    ) as broker:
        home.mkdir()
        tls_settings = f"{ca_setting} certificate_file: ../desk.crt, key_file: ../desk.key"
        (home / "config.yaml").write_text(
            f"phone: {{broker: 127.0.0.1, port: {broker.port}, {tls_settings}}}"
        )
        stillme.start_daemon("gait")
        assert stillme.get_sensor_status("gait")["health"] == expected_health


def test_an_unresponsive_broker_does_not_break_the_next_connection_attempt(stillme, home, tmp_path):
    broker = Mosquitto(tmp_path, "allow_anonymous true")
    home.mkdir()
    (home / "config.yaml").write_text(f"phone: {{broker: 127.0.0.1, port: {broker.port}, tls: no}}")
    with socket.create_server(("127.0.0.1", broker.port)):
        stillme.start_daemon("gait")
        assert stillme.get_sensor_status("gait")["health"] == "down"
    with broker:
        wait_until(lambda: stillme.get_sensor_status("gait")["health"] == "waiting")
