import json
import os
import pty
import subprocess
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import jinja2
import pytest
from paho.mqtt import publish

from harness import EXECUTABLE, wait_until
from phone import connect_mqtt_client
from receivers import Mosquitto, create_server_certificate, find_free_port, write_config_file
from stillme.collectors.phone.pairing import hash_password
from stillme.config.outputs import MqttOutput
from stillme.config.paths import Home
from stillme.daemon.fleet import subscription
from stillme.daemon.fleet.registry import MAX_USERS_PER_HOST, HostRegistry
from stillme.daemon.fleet.report import RowFilter, summarize_fleet

ACL_PATH = Path(__file__).parents[3] / "docs/teams/mosquitto.acl"
PASSWORD_SECRET = {"env": "STILLME_FLEET_PASSWORD"}
READY_OVERVIEW = {
    "sensors": {"keystroke": "up"},
    "days": 9,
    "hours": 40,
    "verified": 0.8,
    "alarms": 1,
    "overruled": 1,
}


def encode_state_message(serial, state="trusted", trust=0.9, time=None, **extra_fields):
    event_time = datetime.now(UTC) if time is None else datetime.fromtimestamp(time, UTC)
    fields = {
        "seq": 10 * serial,
        "serial": serial,
        "state": state,
        "trust": trust,
        "time": event_time.isoformat(),
    }
    return json.dumps(fields | extra_fields).encode()


def publish_retained_states(broker, host_count):
    """Publishes the two retained messages of each of `host_count` hosts."""
    with connect_mqtt_client({"port": broker.port}) as client:
        for index in range(host_count):
            client.publish(f"stillme/hosts/{index}/u/availability", "online", qos=1, retain=True)
            payload = encode_state_message(1, overview=READY_OVERVIEW)
            publication = client.publish(f"stillme/hosts/{index}/u/state", payload, qos=1, retain=True)
        publication.wait_for_publish(60)
        assert publication.is_published()


@pytest.fixture
def broker(tmp_path, monkeypatch):
    """A broker with TLS, passwords, and the ACL file from docs/teams."""
    monkeypatch.setenv("STILLME_FLEET_PASSWORD", "secret")
    (tmp_path / "passwords").write_text(
        "".join(f"{username}:{hash_password('secret')}\n" for username in ("a", "b", "analyst"))
    )
    certificate_file, key_file = create_server_certificate(tmp_path)
    options = (f"certfile {certificate_file}", f"keyfile {key_file}", f"password_file {tmp_path}/passwords")
    with Mosquitto(tmp_path, *options, f"acl_file {ACL_PATH}") as broker:
        broker.output = {
            "type": "mqtt",
            "broker": "127.0.0.1",
            "port": broker.port,
            "ca_file": certificate_file,
        }
        broker.output["password"] = PASSWORD_SECRET
        broker.fleet_arguments = (
            "fleet",
            "127.0.0.1",
            "--port",
            broker.port,
            "--ca-file",
            certificate_file,
            "--username",
        )
        yield broker


@pytest.fixture
def anonymous_broker(tmp_path):
    with Mosquitto(tmp_path, "allow_anonymous true") as broker:
        broker.fleet_arguments = ("fleet", f"127.0.0.1:{broker.port}", "--plain-tcp")
        yield broker


def test_rows_are_sorted_by_severity_and_silent_hosts_have_no_trust():
    registry = HostRegistry(30)
    for host, now, payloads in [
        ("high", 100, [encode_state_message(1, trust=0.99)]),
        (
            "low",
            100,
            [
                encode_state_message(7, trust=0.85),
                encode_state_message(7, trust=0.85, time=0),
                encode_state_message(8, trust=0.85),
            ],
        ),
        ("idle", 100, [encode_state_message(1, "unknown", 0.5)]),
        ("serial-gap", 100, [encode_state_message(1), encode_state_message(5), encode_state_message(6)]),
        (
            "store-reset",
            100,
            [
                encode_state_message(90, time=1),
                encode_state_message(1, time=2),
                encode_state_message(2, trust=0.95, time=3),
            ],
        ),
        ("expired", 60, [encode_state_message(1, trust=0.99)]),
        ("suspected", 100, [encode_state_message(1, "suspect", 0.2)]),
        ("taken-over", 60, [encode_state_message(1, "paused", 0.5, peak="untrusted")]),
    ]:
        for payload in payloads:
            registry.handle_message(f"t/{host}/u/state", payload, is_retained=False, now=now)
    registry.handle_message("t/stale/u/state", encode_state_message(1, time=5), is_retained=True, now=100)
    registry.mark_silent_hosts(100)
    assert [(row.host, row.state, row.trust, row.skipped) for row in registry.get_rows()] == [
        ("taken-over", "silent", None, 0),
        ("suspected", "suspect", 0.2, 0),
        ("expired", "silent", None, 0),
        ("stale", "silent", None, 0),
        ("serial-gap", "trusted", 0.9, 3),
        ("idle", "unknown", None, 0),
        ("low", "trusted", 0.85, 0),
        ("store-reset", "trusted", 0.95, 0),
        ("high", "trusted", 0.99, 0),
    ]


def test_host_can_neither_impersonate_another_nor_flood_the_registry():
    registry = HostRegistry(30)
    for invalid_payload in (
        b"[" * 60_000,
        b"\xff",
        encode_state_message(1, trust=7),
        encode_state_message(1, padding="x" * 70_000),
    ):
        registry.handle_message("t/a/u/state", invalid_payload, is_retained=False, now=0)
    for index in range(MAX_USERS_PER_HOST + 5):
        registry.handle_message(
            f"t/%62/{index}/state", encode_state_message(1, host="b"), is_retained=False, now=0
        )
    assert ({row.host for row in registry.get_rows()}, registry.ignored_message_count) == ({"%62"}, 9)
    registry.handle_message("t/%62/0/state", b"", is_retained=False, now=0)
    assert len(registry.get_rows()) == MAX_USERS_PER_HOST - 1


def test_acl_restricts_a_host_to_its_own_topics(stillme, broker, home, monkeypatch):
    write_config_file(home, broker.output, identity={"host": "a"})
    assert stillme("outputs", "test").status == 0
    write_config_file(home, broker.output | {"username": "b"}, identity={"host": "a", "user": "u"})
    assert "refused publishing to stillme/hosts/a/u/events: Not authorized" in stillme("outputs", "test").out
    monkeypatch.setenv("STILLME_FLEET_PASSWORD", "wrong")
    assert "refused the login" in stillme(*broker.fleet_arguments, "analyst").error


def test_fleet_reports_a_desktop_as_untrusted_then_offline_then_stopped(
    stillme, broker, x_server, enrolled, intruder
):
    write_config_file(enrolled, broker.output | {"format": "cef"}, identity={"host": "a", "user": "x/#+ é"})
    daemon, fleet = stillme.start_daemon(), stillme.start(*broker.fleet_arguments, "analyst", "--json")
    assert fleet.expect_event(host="a", state="unknown", trust=None)["user"] == "x/#+ é"
    x_server.type_keys(intruder.type_keys(200), speed=4)
    assert fleet.expect_event(state="untrusted")["trust"] < 0.02
    daemon.process.kill()
    fleet.expect_event(state="offline", silent=True, last_state="untrusted", trust=None, skipped=0)

    assert [row["state"] for row in stillme(*broker.fleet_arguments, "analyst", "--once", "--json").json] == [
        "offline"
    ]
    assert stillme(*broker.fleet_arguments, "b", "--once", "--json").json == []
    stillme.start_daemon().stop()
    fleet.expect_event(state="stopped", alarm="untrusted", skipped=0)


def test_fleet_receives_retained_states_and_reconnects_after_a_broker_restart(stillme, anonymous_broker):
    publish_retained_states(anonymous_broker, 3000)
    assert len(stillme(*anonymous_broker.fleet_arguments, "--once", "--json").json) == 3000
    fleet = stillme.start(*anonymous_broker.fleet_arguments, "--json", "--silent-after", "1s")
    fleet.expect_event(host="7", state="silent")
    anonymous_broker.__exit__()
    fleet.expect_line("cannot be reached")
    anonymous_broker.__enter__()
    fleet.expect_line("reconnected to the broker")
    with connect_mqtt_client({"port": anonymous_broker.port}) as client:
        client.publish("stillme/hosts/7/u/state", encode_state_message(4), qos=1).wait_for_publish(20)
    fleet.expect_event(host="7", state="trusted", skipped=2)


def test_summary_includes_every_host_of_a_10000_host_fleet(stillme, anonymous_broker):
    publish_retained_states(anonymous_broker, 10_000)
    (summary,) = stillme(*anonymous_broker.fleet_arguments, "--summary", "--json").json
    assert (summary["hosts"], summary["ready"]) == (10_000, 10_000)


def test_queue_overflow_fails_the_summary(stillme, anonymous_broker, monkeypatch):
    publish_retained_states(anonymous_broker, 500)
    monkeypatch.setattr(subscription, "MAX_QUEUED_MESSAGES", 1)
    assert "overflowed" in stillme(*anonymous_broker.fleet_arguments, "--summary").error


def test_queue_overflow_after_startup_is_reported_and_the_lost_hosts_are_recovered(
    anonymous_broker, home, monkeypatch
):
    settings = MqttOutput(broker="127.0.0.1", port=anonymous_broker.port, tls=False)
    registry = HostRegistry(30)
    fleet = subscription.FleetSubscription(settings, Home.from_directory(home), registry)
    with monkeypatch.context() as patch, closing(fleet.poll_updates()) as updates:
        # Only the first connection has the small queue.
        patch.setattr(subscription, "MAX_QUEUED_MESSAGES", 1)
        next(updates)
        patch.undo()
        publish_retained_states(anonymous_broker, 500)
        assert "overflowed" in wait_until(lambda: next(updates) or fleet.error_message)
        assert len(registry.get_rows()) < 500
        wait_until(lambda: next(updates) or len(registry.get_rows()) == 500)
        assert fleet.error_message is None


def test_fleet_and_output_test_work_on_a_broker_that_requires_client_ids(stillme, home, tmp_path):
    with Mosquitto(tmp_path, "allow_anonymous true", "allow_zero_length_clientid false") as broker:
        with pytest.raises(ConnectionRefusedError), connect_mqtt_client({"port": broker.port}):
            pass
        write_config_file(home, {"type": "mqtt", "broker": "127.0.0.1", "port": broker.port, "tls": False})
        assert stillme("outputs", "test").status == 0
        topic = "stillme/hosts/a/u/state"
        options = {"hostname": "127.0.0.1", "port": broker.port, "client_id": "a", "qos": 1, "retain": True}
        publish.single(topic, encode_state_message(1), **options)
        rows = stillme("fleet", f"127.0.0.1:{broker.port}", "--plain-tcp", "--once", "--json").json
    assert [(row["host"], row["state"]) for row in rows] == [("a", "trusted")]


def test_fleet_fails_if_the_first_connection_is_refused(stillme):
    assert "cannot be reached" in stillme("fleet", f"127.0.0.1:{find_free_port()}", "--plain-tcp").error


def test_live_table_escapes_markup_and_control_characters_in_names(anonymous_broker):
    with connect_mqtt_client({"port": anonymous_broker.port}) as client:
        topic = "stillme/hosts/%5Bred%5D%1B%5D0%3Bx/u/state"
        client.publish(topic, encode_state_message(1, "suspect", 0.2), qos=1, retain=True).wait_for_publish(
            20
        )
    master_fd, slave_fd = pty.openpty()
    environment, terminal_output = os.environ | {"TERM": "xterm", "COLUMNS": "120"}, bytearray()
    with subprocess.Popen(
        [EXECUTABLE, *anonymous_broker.fleet_arguments], stdout=slave_fd, env=environment
    ) as fleet:
        os.close(slave_fd)
        try:
            wait_until(
                lambda: terminal_output.extend(os.read(master_fd, 65536)) or b"0.20" in terminal_output
            )
        finally:
            fleet.kill()
            os.close(master_fd)
    assert b"1 suspect" in terminal_output
    assert rb"[red]\x1b]0;x" in terminal_output


def test_home_assistant_discovery_templates_render_the_state_message(
    stillme, anonymous_broker, x_server, home
):
    output = {"type": "mqtt", "broker": "127.0.0.1", "port": anonymous_broker.port, "tls": False}
    write_config_file(home, output | {"home_assistant": True})
    stillme.start_daemon()
    wait_until(lambda: stillme.get_status()["outputs"]["mqtt"]["health"] == "up")
    payloads_by_topic = {}
    with connect_mqtt_client({"port": anonymous_broker.port}) as client:
        client.on_message = lambda _client, _userdata, message: payloads_by_topic.update(
            {message.topic: message.payload}
        )
        client.subscribe("#")
        wait_until(lambda: sum(not topic.endswith("events") for topic in list(payloads_by_topic)) == 3)
    (discovery,) = (
        json.loads(payload)
        for topic, payload in payloads_by_topic.items()
        if topic.startswith("homeassistant/device/")
    )
    assert payloads_by_topic[discovery["availability_topic"]] == b"online"

    def render_templates(event):
        templates = (
            jinja2.Template(component["value_template"]) for component in discovery["components"].values()
        )
        return [template.render(value_json=event) for template in templates]

    assert render_templates(json.loads(payloads_by_topic[discovery["state_topic"]])) == [
        "learning",
        "None",
        "OFF",
    ]
    assert render_templates({"state": "untrusted", "trust": 0.012, "peak": "untrusted"}) == [
        "untrusted",
        "1",
        "ON",
    ]


def test_summary_counts_unmet_requirements_and_filters_select_those_hosts():
    registry = HostRegistry(30)
    hosts = {
        "ready": {"overview": READY_OVERVIEW, "armed": True, "protecting": True, "policy": "abc"},
        "many-alarms": {"overview": READY_OVERVIEW | {"alarms": 4}},
        "sensor-down": {"overview": READY_OVERVIEW | {"sensors": {"keystroke": "down"}}},
        "no-overview": {},
    }
    for host, fields in hosts.items():
        registry.handle_message(
            f"t/{host}/u/state", encode_state_message(1, **fields), is_retained=False, now=100
        )
    summary = summarize_fleet(registry.get_rows())
    assert (summary.may_arm_everyone, summary.ready, summary.protecting, summary.overruled) == (
        False,
        1,
        1,
        3,
    )
    assert summary.not_ready == {"too many alarms": 1, "a sensor fails": 1, "it sends no overview": 1}

    def select_hosts(*conditions):
        return {row.host for row in filter(RowFilter(conditions).matches, registry.get_rows())}

    assert select_hosts("Protecting=TRUE") == select_hosts("policy=abc") == {"ready"}
    assert select_hosts("sensors=down") == select_hosts("sensors=keystroke:down") == {"sensor-down"}
    assert select_hosts("not-ready=*", "host!=no-overview") == {"many-alarms", "sensor-down"}
    assert summarize_fleet([row for row in registry.get_rows() if row.host == "ready"]).may_arm_everyone
    registry.mark_silent_hosts(200)
    assert select_hosts("protecting=true") == set()


def test_fleet_shows_the_overview_of_a_running_daemon(
    stillme, anonymous_broker, keyboard, enrolled, intruder
):
    write_config_file(
        enrolled, {"type": "mqtt", "broker": "127.0.0.1", "port": anonymous_broker.port, "tls": False}
    )
    daemon = stillme.start_daemon()
    keyboard.type(intruder.type_keys(200))
    daemon.expect_line("untrusted")
    daemon.stop()
    stillme.start_daemon()
    keyboard.type(intruder.type_keys(130))
    wait_until(lambda: stillme.get_status()["sensors"]["keystroke"]["samples"] == 260)
    (row,) = stillme(*anonymous_broker.fleet_arguments, "--json", "--once", "--where", "armed=false").json
    assert (row["sensors"], row["alarms"], row["lock"], row["learning"]) == (
        {"keystroke": "up"},
        1,
        "fails",
        False,
    )
    result = stillme(*anonymous_broker.fleet_arguments, "--summary")
    assert (result.status, result.out.splitlines()[0]) == (
        1,
        "May we arm everyone? Not yet: 0 of 1 are ready.",
    )
    assert "--where takes" in stillme(*anonymous_broker.fleet_arguments, "--where", "color=red").error
