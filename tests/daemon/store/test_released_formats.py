"""Files written by every released version must stay fully readable. The fixtures have only simulated data.

Never regenerate a fixture: add a new directory when a format changes.
"""

import json
import shutil
from pathlib import Path

import msgspec
import pytest

from harness import read_samples
from scenes import PipelineHarness, list_recent_embeddings
from stillme.collectors.phone.pairing import PHONES_FILE, read_paired_phones
from stillme.config.encryption import EncryptedReader
from stillme.config.paths import Home
from stillme.daemon.store.consent import CONSENT_FILE, read_cached_policy
from stillme.daemon.store.installation import Installation
from stillme.daemon.store.live_signatures import LiveSignatures
from stillme.daemon.store.signature_format import encode_signature
from stillme.daemon.store.state import (
    ATTEMPTS_FILE,
    SWITCHES_FILE,
    USAGE_STATISTICS_FILE,
    read_lock_state,
    read_usage_statistics,
)
from stillme.models.scoring.bundle import read_bundle, read_bundle_file

FIXTURES = Path(__file__).parents[2] / "fixtures"
RELEASE_0_1_0, FORMAT_2, RELEASE_0_3_0 = FIXTURES / "0.1.0", FIXTURES / "format-2", FIXTURES / "0.3.0"


def flatten_document(value, path=()):
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from flatten_document(item, (*path, key))
    else:
        yield path, value


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def assert_replay_matches(stillme, recording, expected_events_path):
    expected, actual = (
        [event["llr"] for event in events if "llr" in event]
        for events in (read_json_lines(expected_events_path), stillme("replay", recording, "--json").json)
    )
    assert expected
    assert actual == pytest.approx(expected, abs=0.02)


@pytest.fixture
def first_installation(home):
    shutil.copytree(RELEASE_0_1_0 / "home", home)
    return Installation.from_directory()


def test_settings_consent_lock_state_and_pairings_of_0_1_0_are_read(stillme, first_installation):
    settings = stillme("config", "show", "--json").json[0]
    assert (
        settings["trust"].items()
        >= {"sensitivity": "strict", "unknown_after_seconds": 90, "adapt": False}.items()
    )
    assert settings["actions"]["hooks"][0]["command"] == ["~/bin/alert", "--loud"]
    assert stillme("config", "check").status == 0
    assert [row["sensor"] for row in stillme("sensors", "--json").json if row["enabled"]] == ["keystroke"]
    assert read_lock_state(first_installation.home).armed
    assert read_paired_phones(first_installation.home)["phone"].listener.port == 18883


def test_signatures_of_0_1_0_reproduce_the_recorded_scores(stillme, first_installation):
    sizes = {
        signature.modality.name: (signature.window_count, len(list_recent_embeddings(signature)))
        for signature in first_installation.signature_store.load_enrolled()
    }
    assert sizes == {"keystroke": (12, 2), "pen": (pytest.approx(6, abs=0.1), 0)}
    assert read_samples(RELEASE_0_1_0 / "takeover.rec", first_installation.load_key()) == read_samples(
        RELEASE_0_1_0 / "takeover.jsonl.gz"
    )
    assert_replay_matches(stillme, RELEASE_0_1_0 / "takeover.rec", RELEASE_0_1_0 / "replay.jsonl")


def test_signature_of_0_1_0_stays_active_until_migrated_to_the_shipped_model(
    stillme, first_installation, owner, intruder
):
    first_installation.home.settings_file.write_text("")
    shipped_bundle = read_bundle("keystroke").encode()

    def run_pipeline(samples):
        """Returns the final state, and whether the stored signature uses the shipped model."""
        live_signatures = LiveSignatures(Installation.from_directory())
        signatures, migration_targets, *_ = live_signatures.load_signatures(("keystroke",))
        harness = PipelineHarness(*signatures, migration_targets=migration_targets)
        harness.play(samples)
        for signature in harness.updated_signatures:
            live_signatures.record_change(signature)
        live_signatures.flush()
        (stored,) = Installation.from_directory().signature_store.load_enrolled(("keystroke",))
        return harness.state, stored.model.bundle.encode() == shipped_bundle

    assert run_pipeline(intruder.type_keys(300)) == ("untrusted", False)
    assert run_pipeline(owner.type_keys(1200)) == ("trusted", False)
    assert run_pipeline(owner.type_keys(1800)) == ("trusted", True)
    assert run_pipeline(intruder.type_keys(300)) == ("untrusted", True)


def test_history_of_0_1_0_is_read_and_appended_to(stillme, first_installation, x_server):
    expected = read_json_lines(RELEASE_0_1_0 / "history.jsonl")
    assert stillme("history", "--json").json == expected
    assert len({event["event"]["id"] for event in stillme("history", "--format", "ecs").json}) == len(
        expected
    )
    (first_installation.home.settings_file).write_text("history: {keep_days: 3650}")
    stillme.start_daemon().stop()
    events = stillme("history", "--json").json
    assert [event for event in events if "id" not in event] == expected
    assert "stopped" in [event.get("audit") for event in events]


def test_export_of_0_1_0_is_imported(stillme, tmp_path):
    (tmp_path / "passphrase").write_text("a fixture passphrase")
    result = stillme(
        "import", RELEASE_0_1_0 / "export.stillme", "--passphrase-file", tmp_path / "passphrase", "--json"
    )
    assert (result.json[0]["signatures"], result.json[0]["events"]) == (["pen"], 1)
    assert stillme("replay", RELEASE_0_1_0 / "takeover.jsonl.gz", "--expect", "trusted").status == 0


def test_outputs_and_backlog_of_0_2_0_are_read_and_delivered(stillme, home, x_server):
    shutil.copytree(FIXTURES / "0.2.0/home", home)
    backlogs = {row["output"]: row["backlog"] for row in stillme("outputs", "--json").json}
    assert backlogs == {
        "file": 2,
        "journald": 2,
        "syslog": 2,
        "soar": 0,
        "caep": 0,
        "mqtt": 2,
        "prometheus": 0,
    }
    (home / "config.yaml").write_text("outputs: [{type: file, path: events}]")
    stillme.start_daemon().stop()
    first, second, third, *_ = read_json_lines(home / "events")
    assert (first["audit"], second["audit"], third["serial"]) == ("armed", "disarmed", 3)


def test_signature_and_export_of_format_2_are_read(stillme, home, tmp_path):
    shutil.copytree(FORMAT_2 / "home", home)
    assert [(row["profile"], row["amount"]) for row in stillme("profiles", "--json").json] == [
        (1, 1500),
        (2, 1000),
    ]
    assert_replay_matches(stillme, RELEASE_0_1_0 / "takeover.jsonl.gz", FORMAT_2 / "replay.jsonl")
    assert read_lock_state(Installation.from_directory().home).armed

    shutil.rmtree(home)
    (tmp_path / "passphrase").write_text("a fixture passphrase")
    result = stillme(
        "import", FORMAT_2 / "export.stillme", "--passphrase-file", tmp_path / "passphrase", "--json"
    )
    assert (result.json[0]["signatures"], result.json[0]["events"]) == (["pen"], 2)
    assert stillme("history", "--kind", "score", "--json").json[0]["scores"] == 12


def test_signatures_history_and_recording_of_0_3_0_are_read(stillme, home):
    shutil.copytree(RELEASE_0_3_0 / "home", home)
    profiles = {
        row["modality"]: (row["sources"], row["amount"]) for row in stillme("profiles", "--json").json
    }
    assert profiles == {"keystroke": ([], 1500), "mouse": (["trackball"], 120)}
    assert_replay_matches(stillme, RELEASE_0_3_0 / "work.rec", RELEASE_0_3_0 / "replay.jsonl")
    history = stillme("history", "--json").json
    assert history == read_json_lines(RELEASE_0_3_0 / "history.jsonl")
    assert {"scores", "evidence", "overview"} <= {name for event in history for name in event}


@pytest.mark.parametrize("home_directory", [FORMAT_2 / "home", RELEASE_0_3_0 / "home"])
def test_a_stored_signature_is_reencoded_with_the_same_field_names(home, home_directory):
    shutil.copytree(home_directory, home)
    installation = Installation.from_directory()
    for signature in installation.signature_store.load_enrolled():
        name = signature.modality.name
        with (home / f"signatures/{name}.signature").open("rb") as file:
            stored = EncryptedReader(file, installation.load_key(), f"{name} signature", name).readall()
        assert encode_signature(signature) == stored


@pytest.mark.parametrize(
    ("release", "state_file"),
    [
        (RELEASE_0_3_0, SWITCHES_FILE),
        (RELEASE_0_3_0, USAGE_STATISTICS_FILE),
        (RELEASE_0_3_0, CONSENT_FILE),
        (RELEASE_0_1_0, ATTEMPTS_FILE),
        (RELEASE_0_1_0, PHONES_FILE),
    ],
)
def test_a_state_file_is_reencoded_with_the_same_field_names(release, state_file):
    stored = json.loads((release / "home/private" / state_file.name).read_text())
    encoded = msgspec.json.encode(state_file.read(Home.from_directory(release / "home")))
    assert json.loads(encoded).items() >= stored.items()


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parents[3].glob("models/weights/*.bundle")), ids=lambda path: path.name
)
def test_a_shipped_bundle_is_reencoded_with_the_same_field_names(path):
    # A bundle of version 1 gains the defaults of the later fields.
    stored, encoded = map(msgspec.msgpack.decode, (path.read_bytes(), read_bundle_file(path).encode()))
    assert dict(flatten_document(encoded)).items() >= dict(flatten_document(stored)).items()


def test_lock_state_doubt_usage_statistics_and_backlog_of_0_3_0_are_read(stillme, home):
    shutil.copytree(RELEASE_0_3_0 / "home", home)
    stored_home = Installation.from_directory().home
    assert [day.alarm_count for day in read_usage_statistics(stored_home).days.values()] == [1]
    assert (
        read_cached_policy(stored_home).digest
        == read_json_lines(RELEASE_0_3_0 / "history.jsonl")[-1]["policy"]
    )
    assert [row["sensor"] for row in stillme("sensors", "--json").json if row["enabled"]] == [
        "keystroke",
        "mouse",
    ]
    assert stillme("config", "show", "--json").json[0]["trust"]["unvouched_use"] == "always"
    assert [(row["output"], row["backlog"]) for row in stillme("outputs", "--json").json] == [("siem", 1)]
    assert stillme("check", "--unless-doubt").status == 1
    assert read_lock_state(stored_home).armed
