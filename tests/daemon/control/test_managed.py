"""The managed policy file, by which an administrator overrides the user's settings."""

import json
import os
from hashlib import sha256

import pytest
import yaml

from harness import wait_until, write_recording
from stillme.config import managed
from stillme.config.paths import Home
from stillme.daemon.service.process import ensure_daemon

POLICY_YAML = """
armed: true
sensors: [keystroke]
trust: {sensitivity: strict}
outputs:
  - {type: file, path: team.jsonl}
"""


@pytest.fixture
def policy_path(tmp_path, monkeypatch):
    (tmp_path / "etc").mkdir(0o755)
    monkeypatch.setattr(managed, "POLICY_PATH", path := tmp_path / "etc/policy.yaml")
    monkeypatch.setattr(managed, "ADMINISTRATOR_UID", os.getuid())
    path.write_text(POLICY_YAML)
    path.chmod(0o644)
    return path


def read_output_events(policy_path):
    path = policy_path.with_name("team.jsonl")
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


def test_the_policy_overrides_user_settings_and_config_show_reports_each_origin(stillme, policy_path, home):
    home.mkdir()
    (home / "config.yaml").write_text(
        "trust: {sensitivity: relaxed, adapt: false}\noutputs: [{type: journald}]"
    )
    config = stillme("config", "show", "--json").json[0]
    assert (config["trust"]["sensitivity"], config["outputs"][0]["path"]) == (
        "strict",
        str(policy_path.with_name("team.jsonl")),
    )
    setting_names = ("trust.sensitivity", "outputs", "trust.adapt", "log_level")
    assert [config["origins"][name] for name in setting_names] == [
        "managed policy",
        "managed policy",
        "settings file",
        "default",
    ]
    text = stillme("config", "show").out
    assert "sensitivity: strict  # managed policy" in text
    assert yaml.safe_load(text)["outputs"] == config["outputs"]


def test_commands_cannot_override_the_policy_and_it_grants_no_consent(stillme, policy_path):
    assert not any(row["enabled"] for row in stillme("sensors", "--json").json)
    assert "keeps stillme armed" in stillme("disarm").error
    assert "does not offer" in stillme("sensors", "enable", "voice", "--yes").error
    assert "team.jsonl" in stillme("sensors", "enable", "keystroke", "--yes").err.replace("\n", "")
    policy_path.write_text("armed: no")
    assert "keeps stillme unarmed" in stillme("arm").error


def test_a_running_daemon_reloads_the_policy_and_keeps_the_last_valid_one(stillme, policy_path, keyboard):
    digest = sha256(POLICY_YAML.encode()).hexdigest()[:12]
    policy_path.write_text("")
    for name in ("keystroke", "mouse"):
        stillme("sensors", "enable", name, "--yes")
    with ensure_daemon(Home.from_environment(), keyboard.create_collector):
        wait_until(lambda: stillme.get_sensor_status("mouse")["health"] == "up")
        policy_path.write_text(POLICY_YAML)
        wait_until(
            lambda: stillme.get_status()["armed"] and stillme.get_sensor_status("mouse")["health"] == "off"
        )
        assert "stillme confirm" in stillme("pause").error
        policy_path.write_text("armed: perhaps")
        wait_until(
            lambda: any(event.get("audit") == "policy-rejected" for event in read_output_events(policy_path))
        )
    with ensure_daemon(Home.from_environment()):
        assert (stillme.get_status()["policy"], stillme.get_status()["armed"]) == (digest, True)
        assert "policy.yaml:1: armed" in stillme("status").out
    assert {event["policy"] for event in read_output_events(policy_path)} == {digest}
    assert read_output_events(policy_path)[-1]["overview"]["policy_broken"]
    assert "policy.yaml:1" in stillme("config", "check").error
    policy_path.unlink()
    assert stillme("config", "show", "--json").json[0]["outputs"] == []


def test_a_world_writable_policy_file_is_rejected(stillme, policy_path):
    policy_path.chmod(0o666)
    config = stillme("config", "show", "--json").json[0]
    assert (config["policy"], "must belong to root" in config["policy_problem"]) == (None, True)


def test_the_policy_does_not_affect_replay(stillme, policy_path, enrolled, owner, tmp_path):
    recording = write_recording(tmp_path / "later", owner.type_keys(300))
    events_with_policy = stillme("replay", recording, "--json").json
    policy_path.unlink()
    assert stillme("replay", recording, "--json").json == events_with_policy
