import time
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from harness import snapshot_directory, write_recording
from stillme.config.paths import Home
from stillme.daemon.events.event import Event
from stillme.daemon.store.history import History


@pytest.fixture
def passphrase_options(tmp_path):
    (tmp_path / "passphrase").write_text("correct horse\r\n")
    return ["--passphrase-file", tmp_path / "passphrase"]


def test_export_and_import_preserve_signatures_settings_and_history(
    stillme, enrolled, owner, passphrase_options, tmp_path, monkeypatch
):
    recording, archive = write_recording(tmp_path / "typing", owner.type_keys(300)), tmp_path / "export"
    (enrolled / "config.yaml").write_text("trust: {sensitivity: strict}")
    stillme("resume")
    expected_events = stillme("replay", recording, "--json").json
    assert stillme("export", archive, *passphrase_options).status == 0
    assert b"strict" not in archive.read_bytes()

    monkeypatch.setenv("STILLME_HOME", str(tmp_path / "other"))
    (tmp_path / "wrong").write_text("incorrect horse")
    assert "wrong passphrase" in stillme("import", archive, "--passphrase-file", tmp_path / "wrong").error
    assert stillme("import", archive, *passphrase_options).status == 0
    assert stillme("replay", recording, "--json").json == expected_events
    assert "--replace" in stillme("import", archive, *passphrase_options).error
    assert stillme("import", archive, "--replace", *passphrase_options).status == 0
    assert stillme("history").out.count("resuming") == 1


def test_data_lists_every_file_and_the_consent_text(stillme, enrolled):
    stillme("sensors", "enable", "keystroke", "--yes")
    rows = stillme("data", "--json").json
    assert {row["file"] for row in rows if "file" in row} == set(map(str, snapshot_directory(enrolled)))
    assert "every key" in rows[-1]["consent"]["text"]
    assert rows[-1]["consent"]["time"]


def test_forget_deletes_the_data_of_a_running_daemon(stillme, keyboard, enrolled, owner):
    # The first daemon's score is stored as it stops; the second's is still buffered in memory.
    for is_last_daemon in (False, True):
        daemon, watcher = stillme.start_daemon(), stillme.start_watcher()
        keyboard.type(owner.type_keys(130))
        watcher.expect_event(kind="score")
        assert is_last_daemon or daemon.stop() == 0
    assert "the mean of 1" in stillme("history", "--kind", "score").out
    assert stillme("forget", "keystroke", "--yes").status == 0
    assert (stillme.get_status()["state"], stillme("history", "--kind", "score").out) == ("learning", "")

    assert stillme("forget", "--yes").status == 0
    assert stillme.get_status()["sensors"]["keystroke"]["health"] == "off"
    daemon.stop()
    remaining_files = snapshot_directory(enrolled)
    assert not {"key", "consent.json", "keystroke.signature", "keystroke.learning"} & {
        path.name for path in remaining_files
    }
    assert all(b'"llr"' not in contents for contents in remaining_files.values())


def test_history_is_pruned_and_filtered_by_age(stillme, home):
    timestamps_by_age = {
        age_days: (datetime.now(UTC) - timedelta(age_days)).isoformat() for age_days in (40, 3, 0)
    }
    with closing(History(Home.from_directory(home))) as history:
        history.add_events(
            Event(1, age_days, "audit", 0, "unknown", 0.5, time=timestamp)
            for age_days, timestamp in timestamps_by_age.items()
        )
        history.prune_events(time.time(), 30 * 86_400)
    assert [event["seq"] for event in stillme("history", "--json").json] == [3, 0]
    assert [event["seq"] for event in stillme("history", "--since", "1d", "--json").json] == [0]


def test_daemon_runs_with_a_corrupt_history_and_leaves_it_unchanged(stillme, x_server, enrolled):
    History(Home.from_directory(enrolled)).path.write_text("not a database, " * 100)
    stillme.start_daemon()
    assert stillme.get_status()["state"] == "unknown"
    assert "history.sqlite" in stillme("history").error
    assert History(Home.from_directory(enrolled)).path.read_text().startswith("not a database")
