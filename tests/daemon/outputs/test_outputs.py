"""Tests each output type against a real receiver."""

import json
import os
import re
import socket
import ssl
import subprocess
from pathlib import Path

import jwt
import pytest
import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from standardwebhooks import Webhook

from harness import wait_until
from receivers import (
    Prometheus,
    Rsyslog,
    WebReceiver,
    create_client_certificate,
    create_server_certificate,
    fetch_url,
    find_free_port,
    write_config_file,
)

TEAMS_DIRECTORY = Path(__file__).parents[3] / "docs/teams"
WEBHOOK_SECRET = "whsec_c2lnbmluZy1zZWNyZXQtZm9yLXRlc3Rz"
RISK_LEVEL_CHANGE_TYPE = "https://schemas.openid.net/secevent/caep/event-type/risk-level-change"


def run_output_test(stillme):
    result = stillme("outputs", "test", "--json")
    (row,) = map(json.loads, result.out.splitlines())
    assert result.status == (not row["ok"])
    return row


def simulate_takeover(x_server, watcher, intruder):
    x_server.type_keys(intruder.type_keys(200), speed=4)
    return watcher.expect_event(kind="state", state="untrusted")


def test_no_output_is_configured_by_default(stillme):
    assert stillme("outputs", "--json").json == []
    assert "no output" in stillme("outputs", "test").error


def test_file_output_rotates_and_terminates_a_truncated_line(stillme, home):
    write_config_file(home, {"type": "file", "path": "logs/e", "rotate_at_megabytes": 0.001, "keep_files": 2})
    event_ids = [run_output_test(stillme)["id"] for _ in range(13)]
    files = [home / "logs" / name for name in ("e.2", "e.1", "e")]
    assert sorted((home / "logs").iterdir()) == sorted(files)
    retained_events = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    assert [event["id"] for event in retained_events] == event_ids[-len(retained_events) :]
    assert all(event["test"] for event in retained_events)
    assert not files[2].stat().st_mode & 0o077

    files[2].write_text('{"schema":1,"se')
    assert run_output_test(stillme)["id"] == json.loads(files[2].read_text().splitlines()[1])["id"]


@pytest.mark.parametrize("transport", ["tls", "tcp", "udp"])
def test_rsyslog_parses_the_header_and_structured_data(stillme, home, tmp_path, transport):
    tls_files = create_server_certificate(tmp_path) if transport == "tls" else None
    receiver = Rsyslog(tmp_path, tls_files)
    output = {"type": "syslog", "host": "127.0.0.1", "port": receiver.port, "transport": transport}
    output |= {"format": "ecs", "enterprise_number": 32473}
    write_config_file(
        home,
        output | {"ca_file": tls_files and tls_files[0]},
        identity={"host": "a b\nc", "user": 'x"]\n<0>1 é'},
    )
    assert "refused" in run_output_test(stillme)["detail"]
    with receiver:
        result = run_output_test(stillme)
        (message,) = wait_until(receiver.read_messages)
        if tls_files:
            write_config_file(home, output)
            assert "certificate verify failed" in run_output_test(stillme)["detail"]
    document = json.loads(message.pop("msg"))
    assert (result["ok"], document["event"]["id"], document["host"]["name"]) == (True, result["id"], "a b\nc")
    assert r'user="x\"\]\\n<0>1 é"' in message.pop("structured-data")
    assert list(message.values()) == ["86", "1", "a_b_c", "stillme", "audit.test"]


def test_syslog_supports_newline_framing(stillme, home, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener, Rsyslog(tmp_path, None) as rsyslog:
        output = {"type": "syslog", "host": "127.0.0.1", "transport": "tcp", "framing": "newline"}
        write_config_file(home, output | {"port": rsyslog.port}, identity={"user": "a\nb"})
        assert run_output_test(stillme)["id"] in wait_until(rsyslog.read_messages)[0]["msg"]
        write_config_file(home, output | {"port": listener.getsockname()[1]}, identity={"user": "a\nb"})
        process = stillme.start("outputs", "test")
        with listener.accept()[0] as connection, connection.makefile("rb") as lines:
            assert [(line[:1], line[-2:]) for line in lines] == [(b"<", b"}\n")]
        assert process.wait() == 0


def test_syslog_delivery_fails_without_a_trusted_client_certificate(stillme, home, tmp_path):
    tls_files = create_server_certificate(tmp_path)
    client_files = create_client_certificate(tmp_path, "trusted")
    with Rsyslog(tmp_path, tls_files, client_files["certificate_file"]) as receiver:
        output = {"type": "syslog", "host": "127.0.0.1", "port": receiver.port, "ca_file": tls_files[0]}
        for overrides in (
            {},
            create_client_certificate(tmp_path, "untrusted"),
            {"transport": "tcp", "ca_file": None},
        ):
            write_config_file(home, output | overrides)
            assert not run_output_test(stillme)["ok"], overrides
        write_config_file(home, output | client_files)
        assert run_output_test(stillme)["id"] in wait_until(receiver.read_messages)[0]["msg"]


@pytest.mark.skipif(os.geteuid() != 0, reason="starting a separate journald requires root")
def test_journald_indexes_the_fields(stillme, home, tmp_path):
    directories = {"RUNTIME_DIRECTORY": tmp_path / "run", "LOGS_DIRECTORY": tmp_path / "logs"}
    for directory in directories.values():
        directory.mkdir()
    write_config_file(
        home, {"type": "journald", "socket": tmp_path / "run/socket"}, identity={"user": "a\nPRIORITY=0"}
    )
    assert "there is no journal" in run_output_test(stillme)["detail"]
    query = ["journalctl", "--directory", tmp_path / "logs", "--output", "json", "STILLME_AUDIT=test"]
    command = ["/lib/systemd/systemd-journald", "stillme-test"]
    with subprocess.Popen(command, env=os.environ | directories) as journald:
        try:
            wait_until((tmp_path / "run/socket").exists)
            result = run_output_test(stillme)
            entry = json.loads(wait_until(lambda: subprocess.run(query, capture_output=True).stdout))
        finally:
            journald.terminate()
    assert (entry["STILLME_ID"], entry["PRIORITY"]) == (result["id"], "6")
    assert json.loads(entry["MESSAGE"])["user"] == "a\nPRIORITY=0"


def test_webhook_is_signed_and_its_secrets_are_never_printed(stillme, home, tmp_path, monkeypatch):
    tls_files = create_server_certificate(tmp_path)
    receiver = WebReceiver(tls_files)
    (tmp_path / "secret").write_bytes(f"\ufeff{WEBHOOK_SECRET}\r\n".encode())
    monkeypatch.setenv("TOKEN", "Bearer secret-1")
    monkeypatch.setenv("ADDRESS", f"{receiver.url}&key=secret-2")
    output = {"type": "webhook", "url": {"env": "ADDRESS"}, "secret": {"file": "../secret"}}
    output |= {"headers": {"X-Team": "blue", "Authorization": {"env": "TOKEN"}}}
    write_config_file(home, output | {"ca_file": tls_files[0]})
    details = [run_output_test(stillme)["detail"]]
    with receiver:
        assert run_output_test(stillme)["ok"]
        receiver.response = (307, b"Bearer secret-1", {"Location": f"{receiver.url}&moved"})
        details.append(run_output_test(stillme)["detail"])
        monkeypatch.setenv("TOKEN", "secret-3\r\nX-Forged: 1")
        details.append(run_output_test(stillme)["detail"])
        monkeypatch.setenv("TOKEN", "secret-4")
        write_config_file(home, output)
        details.append(run_output_test(stillme)["detail"])
    (path, headers, body), _ = receiver.requests
    assert Webhook(WEBHOOK_SECRET).verify(body, dict(headers))["test"]
    assert (path, headers["X-Team"], headers["Authorization"]) == (
        "/in?team=blue&key=secret-2",
        "blue",
        "Bearer secret-1",
    )
    for detail, expected_text in zip(
        details, ("refused", "307", "one line", "certificate verify failed"), strict=True
    ):
        assert expected_text in detail
    assert not re.search(r"secret-\d|whsec", f"{details}{stillme('config', 'show').out}")


def test_caep_sends_a_token_for_each_risk_level_change(
    stillme, enrolled, x_server, desktop, intruder, tmp_path
):
    key = rsa.generate_private_key(65537, 2048)
    pem_options = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    (enrolled / "caep.pem").write_bytes(key.private_bytes(*pem_options))
    tls_files = create_server_certificate(tmp_path)
    issuer_and_audience = {"issuer": "https://desk.example", "audience": "https://idp.example"}
    with WebReceiver(tls_files) as receiver:
        output = {
            "type": "caep",
            "url": receiver.url,
            "ca_file": tls_files[0],
            "signing_key": {"file": "caep.pem"},
        }
        write_config_file(enrolled, output | issuer_and_audience | {"email": "owner@example.com"})
        assert run_output_test(stillme)["ok"]
        stillme.start_daemon()
        watcher = stillme.start_watcher()
        receiver.response = (400, b'{"err": "authentication_failed"}', {})
        simulate_takeover(x_server, watcher, intruder)
        wait_until(lambda: stillme.get_status()["outputs"]["caep"]["health"] == "down")
        receiver.response, request_count = (400, b'{"err": "invalid_key"}', {}), len(receiver.requests)
        wait_until(lambda: len(receiver.requests) > request_count)
        receiver.response = (202, b"", {})
        watcher.expect_event(audit="output-up")
        assert stillme.get_status()["outputs"]["caep"]["dropped"] == 0
        receiver.response, request_count = (400, b'{"err": "invalid_audience"}', {}), len(receiver.requests)
        desktop.set_locked(True)
        watcher.expect_event(state="paused")
        desktop.set_locked(False)
        assert "invalid_audience" in watcher.expect_event(audit="output-rejected")["reason"]
        wait_until(lambda: stillme.get_status()["outputs"]["caep"]["backlog"] == 0)
        assert len(receiver.requests) == request_count + 1
        assert stillme.get_status()["outputs"]["caep"]["health"] == "down"

    keys = jwt.PyJWKSet.from_dict(stillme("outputs", "keys").json[0])
    tokens = []
    for _, headers, token in [*receiver.accepted_requests, receiver.requests[-1]]:
        header = jwt.get_unverified_header(token)
        assert (headers["Content-Type"], header["typ"]) == ("application/secevent+jwt", "secevent+jwt")
        tokens.append(jwt.decode(token, keys[header["kid"]], ["RS256"], **issuer_and_audience))
    verification_token, *change_tokens = tokens
    assert (list(verification_token["events"].values()), verification_token["sub_id"]) == (
        [{}],
        {"format": "opaque", "id": "stillme"},
    )
    assert RISK_LEVEL_CHANGE_TYPE not in verification_token["events"]
    assert [token["events"][RISK_LEVEL_CHANGE_TYPE]["current_level"] for token in change_tokens][-2:] == [
        "HIGH",
        "LOW",
    ]
    assert change_tokens[0]["sub_id"] == {"format": "email", "email": "owner@example.com"}
    assert not {"sub", "exp"} & change_tokens[0].keys()
    assert receiver.requests[1][2] == receiver.accepted_requests[1][2]


def test_prometheus_scrapes_the_daemon_and_fires_the_shipped_alerts(
    stillme, enrolled, x_server, intruder, tmp_path
):
    target = f"127.0.0.1:{find_free_port()}"
    write_config_file(enrolled, {"type": "prometheus", "port": target.split(":")[1]})
    with Prometheus(tmp_path, target, TEAMS_DIRECTORY / "prometheus-rules.yml") as prometheus:
        daemon = stillme.start_daemon()
        wait_until(lambda: run_output_test(stillme)["detail"].startswith("the daemon serves"))
        assert "stillme_trust_ratio" not in fetch_url(f"http://{target}/metrics")
        simulate_takeover(x_server, stillme.start_watcher(), intruder)
        wait_until(lambda: prometheus.run_query('ALERTS{alertname="StillmeTakeover", alertstate="firing"}'))
        metrics = fetch_url(f"http://{target}/metrics")
        subprocess.run(["promtool", "check", "metrics"], input=metrics, text=True, check=True)
        rules_and_dashboard = "".join(
            (TEAMS_DIRECTORY / name).read_text()
            for name in ("prometheus-rules.yml", "grafana-dashboard.json")
        )
        assert set(re.findall(r"stillme_\w+", rules_and_dashboard)) <= set(
            re.findall(r"(?m)^stillme_\w+", metrics)
        )
        for panel in json.loads((TEAMS_DIRECTORY / "grafana-dashboard.json").read_text())["panels"]:
            expression = panel["targets"][0]["expr"].replace("$instance", ".+")
            wait_until(lambda expression=expression: prometheus.run_query(expression))
        daemon.process.kill()
        wait_until(lambda: prometheus.run_query('ALERTS{alertname="StillmeSilent"}'))


def test_metrics_over_tls_require_a_client_certificate_and_tolerate_an_idle_client(
    stillme, x_server, home, tmp_path
):
    port = find_free_port()
    certificate_file, key_file = create_server_certificate(tmp_path)
    client_files = create_client_certificate(tmp_path, "trusted")
    files = {
        "certificate_file": certificate_file,
        "key_file": key_file,
        "ca_file": client_files["certificate_file"],
    }
    write_config_file(home, {"type": "prometheus", "port": port} | files)
    stillme.start_daemon()
    wait_until(lambda: run_output_test(stillme)["ok"])
    context = ssl.create_default_context(cafile=certificate_file)
    with pytest.raises(OSError, match=r"SSL|reset|pipe|EOF|Remote end closed"):
        fetch_url(f"https://127.0.0.1:{port}/metrics", context)
    context.load_cert_chain(*client_files.values())
    with socket.create_connection(("127.0.0.1", port)):
        assert 'stillme_state{state="learning"} 1.0' in fetch_url(
            f"https://127.0.0.1:{port}/metrics", context
        )


def test_each_alert_rule_fires_for_an_unhealthy_host_and_none_for_a_healthy_host(tmp_path):
    rules = TEAMS_DIRECTORY / "prometheus-rules.yml"
    alerts = [rule["alert"] for rule in yaml.safe_load(rules.read_text())["groups"][0]["rules"]]
    # The input series of each rule, with its values for a healthy and an unhealthy host.
    series = {
        'stillme_state_changes_total{state="untrusted",': ("0x20", "0x17 1x3"),
        'stillme_state{state="suspect",': ("0x20", "1x20"),
        "up{": ("1x20", "0x20"),
        'stillme_sensor_up{modality="pen",': ("1x20", "0x20"),
        'stillme_output_up{output="siem",': ("1x20", "0x20"),
        'stillme_events_dropped_total{output="siem",': ("5x20", "0+1x20"),
    }
    inputs = [
        {"series": f'{name}job="stillme",instance="{host}"}}', "values": values}
        for name, value_pair in series.items()
        for host, values in zip(("healthy", "unhealthy"), value_pair, strict=True)
    ]
    expected_samples = [
        {"labels": f'{{alertname="{name}",instance="unhealthy"}}', "value": 1} for name in alerts
    ]
    query = {"expr": 'count by (alertname, instance) (ALERTS{alertstate="firing"})', "eval_time": "20m"}
    test = {
        "interval": "1m",
        "input_series": inputs,
        "promql_expr_test": [query | {"exp_samples": expected_samples}],
    }
    (tmp_path / "test.yml").write_text(yaml.safe_dump({"rule_files": [str(rules)], "tests": [test]}))
    subprocess.run(["promtool", "check", "rules", rules], check=True)
    subprocess.run(["promtool", "test", "rules", tmp_path / "test.yml"], check=True)
