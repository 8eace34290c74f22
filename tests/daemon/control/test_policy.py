"""Checks every command, authorization level and caller against the policy table in docs/control.md."""

import json
import os
import re
import shutil
import time
import urllib.request
from contextlib import closing, nullcontext
from pathlib import Path
from typing import get_args
from urllib.error import HTTPError

import pytest

from harness import snapshot_directory, wait_until, write_recording
from receivers import find_free_port
from stillme.config.paths import Home
from stillme.daemon import api
from stillme.daemon.control.authorization import POLICY_TABLE, is_allowed
from stillme.daemon.control.commands import AnyCommand
from stillme.daemon.engine.lock_state import AuthorizationLevel, LockState
from stillme.daemon.service.process import ensure_daemon
from stillme.daemon.store.history import History
from stillme.daemon.store.state import write_lock_state

AUTHORIZATION_LEVELS = get_args(AuthorizationLevel)
MANUAL = (Path(__file__).parents[3] / "docs/control.md").read_text()
TABLE_HEADER, _, *TABLE_ROWS = re.findall(r"(?m)^\|(.*)\|$", MANUAL.split("## The policy")[1].split("##")[0])

# For each command: its label in the manual's table, command line, dashboard request and expected audit event.
COMMANDS = [
    ("`arm`", "arm", {"name": "arm"}, "armed"),
    ("`resume`", "resume", {"name": "resume"}, "resumed"),
    ("`service install`", "service install", None, None),
    ("`doctor --lock`", "doctor --lock", {"name": "try-lock"}, None),
    ("`challenge`", "challenge", {"name": "challenge"}, None),
    ("`answer no`", "answer no", {"name": "answer", "reply": "no"}, "answered"),
    ("`confirm`", "confirm", {"name": "confirm"}, "confirmation-failed"),
    ("`recover`", "recover", None, "recovered" if os.getuid() == 0 else "refused"),
    (
        "`sensors disable`",
        "sensors disable gait",
        {"name": "disable", "modality": "gait"},
        "consent-withheld",
    ),
    (
        "the first sensor",
        "sensors enable gait --yes",
        {"name": "enable", "modality": "gait"},
        "consent-given",
    ),
    ("`pause`", "pause", {"name": "pause"}, "paused"),
    ("`guest`", "guest 1h", {"name": "guest", "seconds": 3600}, "guest-started"),
    ("`disarm`", "disarm", {"name": "disarm"}, "disarmed"),
    ("`service uninstall`", "service uninstall", None, "uninstalled"),
    ("`config accept`", None, None, None),
    ("`enroll`", "enroll keystroke", {"name": "enrol", "modality": "keystroke"}, None),
    ("`enroll --from`", "enroll --from typing", None, "enrolled"),
    ("`rollback`", "rollback", {"name": "rollback"}, "rolled-back"),
    ("`pair`", "pair new --bind 127.0.0.1 --port PORT --no-wait", {"name": "pair", "phone": "new"}, "paired"),
    ("`unpair`", "unpair", {"name": "unpair"}, "unpaired"),
    ("a further sensor", "sensors enable pen --yes", {"name": "enable", "modality": "pen"}, "consent-given"),
    ("`import`", "import absent --passphrase-file typing", None, None),
    ("`export`", "export existing --passphrase-file typing", None, None),
    ("`forget`", "forget --yes", {"name": "forget"}, "forgot"),
    (
        "`profiles forget`",
        "profiles forget pen 1",
        {"name": "forget-profile", "modality": "pen", "number": 1},
        None,
    ),
    ("`record`", "record existing", None, None),
    ("`answer yes`", "answer yes", {"name": "answer", "reply": "yes"}, None),
]


def is_allowed_by_manual(label, level):
    (row,) = (row.split("|") for row in TABLE_ROWS if label in row)
    return row[[name.strip() for name in TABLE_HEADER.split("|")].index(level)].strip() == "yes"


def create_lock_state(level):
    now = time.time()
    fields = {
        "unarmed": {},
        "armed": {"armed": True},
        "guest": {"guest_until": now + 3600},
        "doubt": {"doubt": "suspect"},
        "confirmed": {"armed": True, "confirmed_at": now},
    }[level]
    return LockState(question="keystroke", overruled_at=now, **fields)


@pytest.fixture
def reset_home(stillme, home, tmp_path, owner, monkeypatch):
    """A function that resets the home to an authorization level.

    Slow commands are set up to fail with another error after they pass the authorization check.
    """
    monkeypatch.chdir(tmp_path)
    # With this PATH, no command can reach a service manager or start a broker.
    (tmp_path / "mosquitto").symlink_to(shutil.which("false"))
    monkeypatch.setenv("PATH", str(tmp_path))
    (tmp_path / "existing").touch()
    api.enroll(write_recording(tmp_path / "typing", owner.type_keys(500)), home=home)
    assert (
        stillme("pair", "--bind", "127.0.0.1", "--port", find_free_port(), "--yes", "--no-wait").status == 0
    )
    template = shutil.move(home, tmp_path / "template")

    def reset(level):
        shutil.rmtree(home, ignore_errors=True)
        shutil.copytree(template, home)
        write_lock_state(Home.from_directory(home), create_lock_state(level))
        return Home.from_directory(home)

    return reset


def read_audits(home):
    with closing(History(home)) as history:
        return [event.audit for event in history.read_events(kinds=["audit"])]


def snapshot_store(home):
    files = snapshot_directory(home.private_directory) | snapshot_directory(home.signatures_directory)
    return {path: data for path, data in files.items() if path.suffix in (".json", ".signature")}


def post_dashboard_action(stillme, request):
    """Returns the dashboard's error message, or "" on success."""
    url = stillme("dashboard", "--print-url").out.strip()
    body = json.dumps(request | {"address": "127.0.0.1", "port": find_free_port()}).encode()
    http_request = urllib.request.Request(f"{url}action", body, {"Origin": url.rsplit("/", 2)[0]})
    try:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(http_request).close()
    except HTTPError as error:
        with error:
            return json.load(error)["error"]
    return ""


@pytest.mark.parametrize("caller", ["no daemon", "daemon", "dashboard"])
@pytest.mark.parametrize("level", AUTHORIZATION_LEVELS)
@pytest.mark.slow
def test_each_command_is_allowed_or_refused_as_the_manual_says(stillme, reset_home, level, caller):
    for label, command_line, request, expected_audit in COMMANDS:
        if not (request if caller == "dashboard" else command_line):
            continue
        home = reset_home(level)
        with nullcontext() if caller == "no daemon" else ensure_daemon(home):
            wait_until(lambda home=home: caller == "no daemon" or "started" in read_audits(home))
            audit_count, snapshot = len(read_audits(home)), snapshot_store(home)
            if caller == "dashboard":
                error = post_dashboard_action(stillme, request)
            else:
                result = stillme(*command_line.replace("PORT", str(find_free_port())).split())
                error = result.err if result.status == 2 else ""
            assert ("run `stillme confirm` first" not in error) == is_allowed_by_manual(label, level), (
                command_line
            )
            if not is_allowed_by_manual(label, level):
                assert (read_audits(home)[audit_count:], snapshot_store(home)) == (["refused"], snapshot), (
                    command_line
                )
            elif expected_audit:
                assert read_audits(home)[-1] == expected_audit, (command_line, error)


@pytest.mark.parametrize("has_daemon", [False, True])
@pytest.mark.parametrize("level", AUTHORIZATION_LEVELS)
@pytest.mark.slow
def test_the_python_api_and_settings_edits_follow_the_same_policy(stillme, reset_home, level, has_daemon):
    home = reset_home(level)
    home.settings_file.write_text("trust: {sensitivity: relaxed}")
    with ensure_daemon(home) if has_daemon else nullcontext():
        sensitivity = stillme("config", "show", "--json").json[0]["trust"]["sensitivity"]
        assert (sensitivity == "relaxed") == is_allowed_by_manual("an edit of the settings", level)
        is_enroll_allowed = is_allowed_by_manual("`enroll --from`", level)
        with nullcontext() if is_enroll_allowed else pytest.raises(api.StillmeError, match="stillme confirm"):
            api.enroll("typing", home=home.data_directory)
        assert read_audits(home)[-1] == ("enrolled" if is_enroll_allowed else "refused")


def test_every_command_is_in_the_policy_table_and_unknown_ones_are_refused():
    names = {command_type.__struct_config__.tag for command_type in get_args(AnyCommand)} - {
        "enable",
        "answer",
    }
    assert names <= POLICY_TABLE.keys()
    assert not any(is_allowed("something new", level) for level in AUTHORIZATION_LEVELS)


def test_the_tested_commands_cover_the_table_in_the_manual():
    documented_labels = set(re.findall(r"`[^`]+`", "".join(TABLE_ROWS))) - {"`sensors enable`", "`log_level`"}
    assert documented_labels <= {label for label, *_ in COMMANDS}
