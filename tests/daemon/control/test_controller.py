import json
import subprocess
import sys

import pytest

from harness import wait_until, write_recording
from scenes import list_recent_embeddings
from stillme.config.paths import Home
from stillme.config.settings import Settings, compute_digest
from stillme.daemon.control.client import send_command
from stillme.daemon.control.commands import AcceptSettings
from stillme.daemon.store.installation import Installation
from stillme.models.core.errors import StillmeError

# Imports everything before it reads a command, so that the commands of two processes really overlap.
RUN_COMMANDS_FROM_STDIN = """
import sys
import stillme.daemon.cli.settings, stillme.daemon.control.local_host, filelock
from stillme.daemon.cli import main
for line in sys.stdin:
    print("status", main(line.split()), flush=True)
"""


def get_enabled_sensors(stillme):
    return {row["sensor"] for row in stillme("sensors", "--json").json if row["enabled"]}


def test_two_concurrent_commands_both_take_effect(stillme):
    popen_options = {
        "stdin": subprocess.PIPE,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.DEVNULL,
        "text": True,
    }
    with (
        subprocess.Popen([sys.executable, "-c", RUN_COMMANDS_FROM_STDIN], **popen_options) as first_process,
        subprocess.Popen([sys.executable, "-c", RUN_COMMANDS_FROM_STDIN], **popen_options) as second_process,
    ):
        for _ in range(25):
            stillme("sensors", "enable", "keystroke", "--yes")
            stillme("sensors", "disable", "pen")
            print("sensors disable keystroke", file=first_process.stdin, flush=True)
            print("sensors enable pen --yes", file=second_process.stdin, flush=True)
            for process in (first_process, second_process):
                assert next(line for line in process.stdout if line.startswith("status")) == "status 0\n"
            assert get_enabled_sensors(stillme) == {"pen"}


def test_a_settings_edit_stays_pending_across_restarts_until_accepted_and_is_audited(
    stillme, x_server, desktop, enrolled
):
    secret = "https://hooks.example.com/T0KEN"
    settings = {
        "log_level": "debug",
        "trust": {"sensitivity": "relaxed"},
        "actions": {"hooks": [{"command": ["/bin/true", secret]}]},
    }
    edits = ["trust.sensitivity: balanced to relaxed", "actions.hooks: [] to [/bin/true]"]
    stillme("arm")
    daemon, watcher = stillme.start_daemon(), stillme.start_watcher()
    (enrolled / "config.yaml").write_text(json.dumps(settings))
    refusal = watcher.expect_event(audit="refused")
    assert refusal["reason"] == f"refused while armed: changing the settings ({'; '.join(edits)})"
    daemon.stop()

    stillme.start_daemon()
    watcher, effective_settings = stillme.start_watcher(), stillme("config", "show", "--json").json[0]
    assert (effective_settings["log_level"], effective_settings["trust"]["sensitivity"]) == (
        "debug",
        "balanced",
    )
    assert stillme.get_status()["waiting_settings"] == edits
    assert edits[0] in stillme("status").out
    assert "stillme confirm" in stillme("config", "accept").error
    desktop.lock_and_unlock(watcher)
    assert stillme.get_status()["waiting_settings"] == edits
    assert secret in stillme("config", "accept").out
    assert watcher.expect_event(audit="settings-changed")["reason"].endswith("; ".join(edits))
    assert stillme.get_status()["waiting_settings"] == []
    assert "stillme config accept" in wait_until(desktop.get_notifications)[0]
    assert "T0KEN" not in stillme("history").out


def test_confirming_editing_or_disarming_does_not_accept_a_pending_edit(stillme, desktop, enrolled):
    def get_sensitivity():
        return stillme("config", "show", "--json").json[0]["trust"]["sensitivity"]

    stillme("arm")
    (enrolled / "config.yaml").write_text("trust: {sensitivity: relaxed}")
    desktop.give_password()
    stillme("confirm")
    (enrolled / "config.yaml").write_text("trust: {sensitivity: relaxed, adapt: false}")
    assert (stillme("disarm").status, get_sensitivity()) == (0, "balanced")
    with pytest.raises(StillmeError, match="changed after it was shown"):
        send_command(Home.from_environment(), AcceptSettings(compute_digest(Settings())))
    assert len(stillme("config", "accept", "--json").json[0]["accepted"]) == 2
    assert get_sensitivity() == "relaxed"


def test_an_armed_daemon_starts_despite_an_invalid_settings_file(stillme, x_server, enrolled):
    stillme("sensors", "enable", "keystroke", "--yes")
    (enrolled / "config.yaml").write_text("trust: [")
    assert "config.yaml:1" in stillme("run").error
    stillme("arm")
    stillme.start("run").expect_line("the old settings stay in force")


def test_a_settings_edit_made_before_arming_takes_effect(stillme, enrolled):
    (enrolled / "config.yaml").write_text("trust: {sensitivity: strict}")
    stillme("arm")
    assert stillme("config", "show", "--json").json[0]["trust"]["sensitivity"] == "strict"


def test_import_lists_and_omits_hooks_outputs_and_missing_models(stillme, enrolled, tmp_path, monkeypatch):
    settings = """
        trust: {sensitivity: strict}
        models: {gait: only-there.bundle}
        actions: {hooks: [{command: [/bin/upload, --all]}]}
        outputs: [{type: syslog, host: localhost}]
    """
    (enrolled / "config.yaml").write_text(settings)
    (passphrase_file := tmp_path / "passphrase").write_text("correct horse")
    assert stillme("export", tmp_path / "export", "--passphrase-file", passphrase_file).status == 0

    monkeypatch.setenv("STILLME_HOME", str(target_home := tmp_path / "other"))
    output = stillme("import", tmp_path / "export", "--passphrase-file", passphrase_file).out
    assert all(
        fragment in output for fragment in ("/bin/upload --all", "syslog to localhost", "only-there.bundle")
    )
    imported_settings = stillme("config", "show", "--json").json[0]
    assert (
        imported_settings["trust"]["sensitivity"],
        imported_settings["actions"]["hooks"],
        imported_settings["outputs"],
    ) == ("strict", [], [])
    assert stillme("config", "check").status == 0
    assert (target_home / "imported-config.yaml").read_text() == settings


def test_adaptation_never_overwrites_a_new_enrollment(stillme, x_server, enrolled, owner, tmp_path):
    daemon = stillme.start_daemon()
    x_server.type_keys(owner.type_keys(130), speed=50)
    assert stillme("enroll", "--from", write_recording(tmp_path / "new", owner.type_keys(750))).status == 0
    daemon.stop()
    (signature,) = Installation.from_directory().signature_store.load_enrolled()
    assert (signature.window_count, list_recent_embeddings(signature)) == (6, [])


@pytest.mark.parametrize("command", [("guest", "9h"), ("answer", "no")])
def test_an_invalid_command_fails_without_an_audit_event(stillme, command):
    assert stillme(*command).status == 2
    assert stillme("history").out == ""
