import os
import time

import pytest

from harness import read_samples, snapshot_directory, write_recording, write_sessions
from stillme.collectors.readers.parquet import read_parquet_table
from stillme.daemon import api
from stillme.models.core.samples import Pointer, Screen


@pytest.fixture
def owner_recording(tmp_path, owner):
    return write_recording(tmp_path / "owner.jsonl", owner.type_keys(400))


@pytest.fixture
def intruder_recording(tmp_path, intruder):
    return write_recording(tmp_path / "intruder.jsonl", intruder.type_keys(400, start=5000))


def replay_states(tmp_path, samples):
    events = api.replay(write_recording(tmp_path / "samples.jsonl", samples))
    return [event.state for event in events if event.kind == "state"]


def test_replay_events_have_the_documented_fields_are_deterministic_and_do_not_change_the_store(
    stillme, enrolled, owner_recording, intruder_recording
):
    snapshot = snapshot_directory(enrolled)
    events = stillme("replay", intruder_recording, owner_recording, "--json").json
    assert events == stillme("replay", intruder_recording, owner_recording, "--json").json
    assert snapshot_directory(enrolled) == snapshot
    assert [event["seq"] for event in events] == list(range(1, len(events) + 1))
    assert next(event for event in events if event["kind"] == "score").keys() >= {
        "schema",
        "seq",
        "kind",
        "t",
        "state",
        "trust",
        "modality",
        "llr",
        "recording",
    }
    assert events[0]["t"] > 5000
    state_events = [
        event for event in events if event["kind"] == "state" and event["recording"] == str(owner_recording)
    ]
    assert [(event["previous"], event["state"]) for event in state_events] == [("unknown", "trusted")]
    assert state_events[0]["reason"]


def test_expectations_set_the_exit_status(stillme, enrolled, owner_recording, intruder_recording):
    def get_exit_status(*arguments):
        return stillme("replay", *arguments).status

    assert get_exit_status(owner_recording, "--expect", "trusted") == 0
    assert get_exit_status(owner_recording, intruder_recording, "--expect", "trusted") == 1
    assert get_exit_status(owner_recording, "--expect", "untrusted") == 1
    assert get_exit_status(intruder_recording, "--expect", "untrusted", "--within", 100) == 0
    assert get_exit_status(intruder_recording, "--expect", "untrusted", "--within", 1) == 1
    assert get_exit_status(owner_recording, "--within", 1) == 2


def test_a_recording_with_nothing_to_score_does_not_pass_as_trusted(stillme, enrolled, owner, tmp_path):
    result = stillme(
        "replay", write_recording(tmp_path / "short", owner.type_keys(50)), "--expect", "trusted"
    )
    assert result.status == 1
    assert "nothing in it could be scored" in result.err


def test_the_python_api_asserts_trusted_and_untrusted(enrolled, owner_recording, intruder_recording):
    api.assert_trusted(owner_recording, home=enrolled)
    api.assert_untrusted(intruder_recording, within=100, home=enrolled)
    with pytest.raises(AssertionError, match="expected to stay trusted"):
        api.assert_trusted(intruder_recording)
    with pytest.raises(api.StillmeError, match="No such file"):
        api.assert_trusted("absent.jsonl")


def test_the_speed_option_slows_a_replay_without_changing_its_events(stillme, enrolled, owner_recording):
    unpaced_events = stillme("replay", owner_recording, "--json").json
    start_time = time.monotonic()
    assert stillme("replay", owner_recording, "--json", "--speed", 100).json == unpaced_events
    assert time.monotonic() - start_time > unpaced_events[-1]["t"] / 101


def test_without_a_signature_replay_says_how_to_make_one(stillme, owner_recording):
    assert "stillme enroll" in stillme("replay", owner_recording).error


def test_inactivity_ends_trust(enrolled, owner, tmp_path):
    assert replay_states(tmp_path, [*owner.type_keys(200), Screen(1000, locked=True)]) == [
        "trusted",
        "unknown",
        "paused",
    ]


def test_inactivity_does_not_end_an_alarm(enrolled, intruder, tmp_path):
    assert replay_states(tmp_path, [*intruder.type_keys(400), Pointer(9000)])[-1] == "untrusted"


def test_keys_at_the_lock_screen_are_ignored_and_unlocking_confirms(enrolled, intruder, tmp_path):
    samples = [Screen(0, locked=True), *intruder.type_keys(400), Screen(500, locked=False)]
    assert replay_states(tmp_path, samples) == ["paused", "trusted"]


def test_insufficient_or_malformed_enrollment_input_leaves_the_signature_unchanged(
    stillme, enrolled, owner, owner_recording, tmp_path
):
    snapshot = snapshot_directory(enrolled)
    assert "found 400 keystrokes, need 500" in stillme("enroll", "--from", owner_recording).error
    (tmp_path / "bad").write_text(owner_recording.read_text()[:-9])
    assert "bad:801:" in stillme("enroll", "--from", owner_recording, owner_recording, tmp_path / "bad").error
    assert snapshot_directory(enrolled) == snapshot


def test_a_real_owner_stays_trusted_and_an_impostor_does_not(stillme, data, tmp_path):
    subjects = read_parquet_table(data / "keystroke" / "bbmas.parquet", "keystroke")
    # The first two test subjects.
    owner_keys, impostor_keys = (
        read_samples(write_sessions(tmp_path / subject_id, subjects[subject_id]))
        for subject_id in ("8", "13")
    )
    assert stillme("enroll", "--from", write_recording(tmp_path / "first", owner_keys[:3000])).status == 0
    assert (
        stillme(
            "replay", write_recording(tmp_path / "later", owner_keys[3000:]), "--expect", "trusted"
        ).status
        == 0
    )
    assert (
        stillme(
            "replay", write_recording(tmp_path / "impostor", impostor_keys[3000:]), "--expect", "untrusted"
        ).status
        == 0
    )


def test_a_report_overwrites_only_a_report_and_accepts_non_utf8_file_names(
    stillme, enrolled, owner_recording, intruder_recording, tmp_path
):
    original_contents, non_utf8_path = (
        intruder_recording.read_bytes(),
        owner_recording.rename(tmp_path / os.fsdecode(b"caf\xe9")),
    )
    assert "already exists" in stillme("replay", non_utf8_path, "--report", intruder_recording).error
    assert intruder_recording.read_bytes() == original_contents
    for _ in range(2):
        assert stillme("replay", non_utf8_path, "--report", tmp_path / "report").status == 0
