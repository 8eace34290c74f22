"""A daemon that starts on a damaged store keeps what is intact, fails safe, and reports the damage."""

import json

import pytest

from harness import EXECUTABLE, wait_until, write_recording
from stillme.daemon.control import commands

CORRUPTIONS = {"missing": lambda path: path.unlink(), "truncated": lambda path: path.write_bytes(b'{"ver')}
PENDING_EDIT = "actions.notify: true to false"


def read_events(home):
    return [json.loads(line) for line in (home / "events").read_text().splitlines()]


@pytest.fixture
def armed_home(stillme, enrolled, simulated):
    """An armed home in the suspect state, with a history, an output and a pending settings edit."""
    output_yaml = "outputs: [{type: file, path: events}]\n"
    (enrolled / "config.yaml").write_text(output_yaml)
    for command in ("sensors enable keystroke --yes", "sensors enable mouse --yes", "arm"):
        stillme(*command.split())
    (enrolled / "config.yaml").write_text(output_yaml + "actions: {notify: false}")
    (enrolled / "private/suspect").touch()
    simulated.start()
    simulated.send(commands.Resume())
    simulated.send(commands.DisableSensor("pen"))
    simulated.stop()
    simulated.notifications.clear()
    return enrolled


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize(
    "name", ["switches.json", "accepted-settings.json", "consent.json", "history.sqlite", "outbox.sqlite"]
)
def test_one_damaged_state_file_loses_no_protection_and_is_reported(armed_home, simulated, name, corruption):
    CORRUPTIONS[corruption](armed_home / "private" / name)
    simulated.start()
    status = simulated.get_status()
    simulated.stop()
    assert (status.protecting, status.doubt, status.waiting_settings) == (True, "suspect", [PENDING_EDIT])
    events = read_events(armed_home)
    failures = [event["reason"] for event in events if event.get("audit") == "store-failed"]
    for reports in (status.store_problems, simulated.notifications, failures):
        assert any(name in text for text in reports)
    assert [event["serial"] for event in events] == list(range(1, len(events) + 1))


def test_damaged_store_without_backups_stays_armed_and_accepts_no_edit(armed_home, simulated):
    for path in armed_home.glob("private/*.backup"):
        path.unlink()
    CORRUPTIONS["truncated"](armed_home / "private/switches.json")
    CORRUPTIONS["missing"](armed_home / "private/accepted-settings.json")
    simulated.start()
    assert simulated.get_status().armed
    assert PENDING_EDIT in simulated.get_status().waiting_settings


def test_empty_learning_file_is_reported_and_protection_continues(armed_home, simulated):
    (armed_home / "signatures/mouse.learning").touch()
    simulated.start()
    status = simulated.get_status()
    assert (status.protecting, status.sensors["mouse"].progress) == (True, 0)
    assert "mouse.learning" in simulated.notifications[0]


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("name", ["signatures/keystroke.signature", "private/key"])
def test_unreadable_signature_does_not_start_passive_enrollment(
    armed_home, simulated, intruder, name, corruption
):
    (armed_home / "private/suspect").unlink()
    simulated.start()
    simulated.confirm_by_unlock()
    simulated.stop()
    CORRUPTIONS[corruption](armed_home / name)
    simulated.start()
    simulated.play(intruder.type_keys(300))
    status = simulated.get_status()
    assert "keystroke signature cannot be read" in status.unprotected
    assert status.sensors["keystroke"].progress is None
    assert any(name in text for text in simulated.notifications)


def test_state_file_of_a_later_version_is_rejected_and_unmodified(stillme, enrolled):
    (path := enrolled / "private/switches.json").write_text('{"version": 2, "armed": "sometimes"}')
    assert "upgrade stillme" in stillme("arm").error
    assert "sometimes" in path.read_text()


@pytest.mark.parametrize("has_daemon", [False, True])
def test_consent_withdrawn_on_a_full_disk_stays_withdrawn(
    stillme, small_disk, enrolled, x_server, has_daemon
):
    if has_daemon:
        (daemon := stillme.start("run")).expect_line("keystroke is up")
    small_disk("dd", "if=/dev/zero", f"of={enrolled}/filler", "bs=1k")
    assert small_disk(EXECUTABLE, "sensors", "disable", "keystroke").returncode == 0
    if has_daemon:
        daemon.stop()
    assert "no sensor is enabled" in small_disk(EXECUTABLE, "run").stderr

    small_disk("rm", enrolled / "filler")
    small_disk(EXECUTABLE, "sensors", "enable", "keystroke", "--yes")
    assert "keystroke  on" in wait_until(lambda: small_disk(EXECUTABLE, "sensors").stdout)


def test_rollback_restores_the_signature_that_the_latest_enrollment_replaced(
    stillme, enrolled, tmp_path, intruder
):
    def list_amounts():
        return [row["amount"] for row in stillme("profiles", "--json").json]

    assert "nothing to restore" in stillme("rollback", "--enrollment").error
    recording = write_recording(tmp_path / "other", intruder.type_keys(750))
    stillme("enroll", "--add", "--from", recording)
    stillme("enroll", "--from", recording)
    assert list_amounts() == [750]
    assert stillme("rollback", "--enrollment", "--json").json[0]["amount"] == 2250
    assert list_amounts() == [1500, 750]

    stillme("enroll", "--from", recording)
    stillme("forget", "keystroke", "--yes")
    assert list((enrolled / "signatures").iterdir()) == []
    assert "nothing to restore" in stillme("rollback", "keystroke", "--enrollment").error
