"""`confirm` and `recover`, against a mock polkit and logind."""

import os
import pty
import select
import shutil
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

import psutil
import pytest

from harness import EXECUTABLE, wait_until
from private_sudo import PASSWORD, PROMPT, USER_ID, PrivateSudo
from stillme.config.paths import Home
from stillme.daemon.actions.password import POLKIT_ACTION

POLKIT_CHALLENGE_RESPONSE = (False, True)
NOBODY_ID = 65534


@pytest.mark.parametrize("has_daemon", [False, True])
def test_only_the_correct_password_confirms(stillme, x_server, desktop, enrolled, has_daemon):
    (enrolled / "private/untrusted").touch()
    if has_daemon:
        stillme.start_daemon()
    desktop.give_password(is_correct=False)
    assert stillme("confirm").status == stillme("pause").status == 2
    desktop.give_password()
    assert stillme("confirm").status == stillme("pause").status == 0
    audits = [event["audit"] for event in stillme("history", "--kind", "audit", "--json").json]
    assert audits[-4:] == ["confirmation-failed", "refused", "confirmed", "paused"]
    assert desktop.count_lock_requests() == 0


@pytest.mark.parametrize("has_daemon", [False, True])
@pytest.mark.parametrize("polkit", ["absent", "without an agent"])
def test_unlock_confirms_if_polkit_cannot_prompt(stillme, x_server, desktop, enrolled, has_daemon, polkit):
    stillme("arm")
    process = has_daemon and psutil.Process(stillme.start_daemon().process.pid)
    if polkit != "absent":
        desktop.set_polkit_responses(POLKIT_CHALLENGE_RESPONSE, POLKIT_CHALLENGE_RESPONSE)
    confirm_process = stillme.start("confirm")
    wait_until(desktop.count_lock_requests)
    desktop.set_locked(True)
    wait_until(lambda: not (process and process.children()))
    # Without a daemon, there is no way to observe that the command has read LockedHint.
    wait_until(lambda: stillme.get_status()["lock_answered"]) if has_daemon else time.sleep(1)
    desktop.unlock()
    assert confirm_process.wait() == stillme("disarm").status == 0
    assert stillme("history").out.count("the screen was unlocked") == 1 + has_daemon


def test_keystroke_capture_stops_during_a_polkit_prompt(stillme, x_server, desktop):
    stillme.start_daemon()
    watcher = stillme.start_watcher()
    desktop.give_password()
    stillme("confirm")
    watcher.expect_event(modality="keystroke", health="off", reason="a password is being asked for")
    watcher.expect_event(audit="confirmed")
    watcher.expect_event(modality="keystroke", health="up")


def test_terminal_is_prompted_automatically_and_no_refusal_is_audited(stillme, desktop):
    stillme("arm")
    desktop.give_password()
    master, slave = pty.openpty()
    with os.fdopen(master), os.fdopen(slave) as terminal:
        assert subprocess.run([EXECUTABLE, "disarm"], stdin=terminal, capture_output=True).returncode == 0
    assert [event["audit"] for event in stillme("history", "--json").json] == [
        "armed",
        "confirmed",
        "disarmed",
    ]


def test_confirm_suggests_recover_without_polkit_or_a_locker(stillme):
    result = stillme("confirm")
    assert (result.status, "`stillme recover`" in result.err) == (2, True)


@pytest.mark.skipif(os.getuid() != 0, reason="needs root")
def test_root_recovers_another_users_store_without_creating_root_owned_files(stillme, monkeypatch):
    with tempfile.TemporaryDirectory() as directory:
        monkeypatch.setenv("STILLME_HOME", directory)
        stillme("arm")
        Path(directory, "private/untrusted").touch()
        for path in (Path(directory), *Path(directory).rglob("*")):
            shutil.chown(path, NOBODY_ID)
        monkeypatch.setenv("SUDO_UID", str(NOBODY_ID))
        monkeypatch.setenv("HOME", directory)
        assert stillme("recover").status == 0
        assert {path.stat().st_uid for path in Path(directory).rglob("*")} == {NOBODY_ID}
        assert stillme("disarm").status == 0


@pytest.fixture(params=["STILLME_HOME", "XDG_DATA_HOME"])
def home_in_doubt(request, stillme, tmp_path, monkeypatch):
    """An armed home in doubt, which belongs to the user of `private_sudo`."""
    if os.getuid() != 0:
        pytest.skip("needs root")
    monkeypatch.delenv("STILLME_HOME")
    monkeypatch.setenv(request.param, str(tmp_path / "owner's data"))
    stillme("arm")
    home = Home.from_environment()
    (home.private_directory / "untrusted").touch()
    for path in (home.data_directory, *home.data_directory.rglob("*")):
        shutil.chown(path, USER_ID, USER_ID)
    return home


@pytest.fixture
def private_sudo(home_in_doubt, tmp_path):
    return PrivateSudo(tmp_path / "root")


def run_on_terminal(private_sudo, script, passwords):
    """Answers each prompt with the next of `passwords`. Returns the process and the number of prompts."""
    master, slave = pty.openpty()
    with os.fdopen(master, "r+b", 0) as keyboard, os.fdopen(slave) as terminal, ThreadPoolExecutor(1) as pool:
        command = ["setsid", "--ctty", "--wait", "sh", "-c", script]
        future, prompt_count = pool.submit(private_sudo.run_as_user, *command, stdin=terminal), 0
        while not future.done():
            if select.select([keyboard], [], [], 0.1)[0] and PROMPT.encode() in keyboard.read(1024):
                keyboard.write(f"{passwords[prompt_count]}\n".encode())
                prompt_count += 1
        return future.result(), prompt_count


def assert_recovered(home):
    assert not (home.private_directory / "untrusted").exists()
    assert {path.stat().st_uid for path in home.data_directory.rglob("*")} == {USER_ID}


def test_recover_prompts_through_sudo_despite_cached_credentials(
    home_in_doubt, private_sudo, tmp_path, monkeypatch
):
    monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path / "bytecode"))
    script = f"sudo true && sudo -n true && {EXECUTABLE} recover --json"
    process, prompt_count = run_on_terminal(private_sudo, script, [PASSWORD] * 2)
    assert (process.returncode, process.stdout, prompt_count) == (0, '{"confirmed":true}\n', 2)
    assert_recovered(home_in_doubt)
    assert not (tmp_path / "bytecode").exists()


def test_recover_with_a_wrong_password_is_refused_and_audited(stillme, home_in_doubt, private_sudo):
    process, _ = run_on_terminal(private_sudo, f"{EXECUTABLE} recover", ["wrong"])
    assert (process.returncode, "systemctl --user stop stillme" in process.stdout) == (2, True)
    assert (home_in_doubt.private_directory / "untrusted").exists()
    assert stillme("history", "--json").json[-1]["audit"] == "refused"


def test_recover_without_a_terminal_prints_a_working_command(home_in_doubt, private_sudo):
    process = private_sudo.run_as_user(EXECUTABLE, "recover", stdin=subprocess.DEVNULL)
    assert process.returncode == 2
    command = process.stdout.partition("run: ")[2]
    assert run_on_terminal(private_sudo, command, [PASSWORD])[0].returncode == 0
    assert_recovered(home_in_doubt)


def test_recover_as_root_without_sudo_creates_no_root_owned_files(stillme, home_in_doubt):
    # Only root can enter the parent of tmp_path.
    command = ["setpriv", "--securebits=+no_setuid_fixup", EXECUTABLE, "recover"]
    subprocess.run(command, check=True, capture_output=True)
    assert_recovered(home_in_doubt)


def test_sudo_recipe_allows_recover_after_the_daemon_stops(home_in_doubt, private_sudo):
    private_sudo.install_recipe()
    private_sudo.record_check()
    assert run_on_terminal(private_sudo, f"{EXECUTABLE} recover", [PASSWORD])[0].returncode == 0


def test_polkit_action_always_requires_the_users_password():
    (action,) = ElementTree.parse(Path(__file__).parents[3] / "systemd/local.stillme.policy").iter("action")
    assert action.get("id") == POLKIT_ACTION
    assert [default.text for default in action.find("defaults")] == ["auth_self"] * 3
