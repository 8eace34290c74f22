"""`stillme check`, the state socket, and the documented recipes with the real sudo, ssh and git."""

import json
import os
import re
import shutil
import socket
import subprocess
from contextlib import ExitStack, chdir
from pathlib import Path

import pytest

from harness import EXECUTABLE, run_process, wait_until, write_recording
from private_sudo import PASSWORD, PROMPT, RECIPES_DIRECTORY, USER_ID, PrivateSudo
from stillme.collectors.simulated.subjects import MouseUser
from stillme.daemon import api


@pytest.fixture
def daemon_harness(stillme, keyboard, enrolled, owner, intruder, monkeypatch):
    """A running daemon, with methods that drive it to the trusted or the untrusted state."""
    monkeypatch.setenv("PATH", f"{Path(EXECUTABLE).parent}:{os.environ['PATH']}")

    class DaemonHarness:
        daemon = stillme.start_daemon()

        def reach_trusted(self):
            keyboard.type(owner.type_keys(100))
            wait_until(api.check)

        def reach_untrusted(self):
            keyboard.type(intruder.type_keys(200))
            wait_until(lambda: api.check().state == "untrusted")

    return DaemonHarness()


def test_check_passes_only_with_recent_owner_evidence(stillme, daemon_harness):
    def get_exit_statuses():
        return [stillme("check", *options).status for options in ((), ("--unless-doubt",))]

    assert (get_exit_statuses(), api.check().age) == ([1, 0], None)
    daemon_harness.reach_trusted()
    result = stillme("check", "--json").json[0]
    assert (get_exit_statuses(), result["state"], result["trust"] > 0.8, result["age"] < 60) == (
        [0, 0],
        "trusted",
        True,
        True,
    )
    wait_until(lambda: api.check().age > 0.3)
    assert "not been recognized" in api.check(0.2).reason
    assert stillme("check", "--max-age", "0.2").status == 1
    daemon_harness.reach_untrusted()
    assert get_exit_statuses() == [1, 1]
    daemon_harness.daemon.stop()
    assert get_exit_statuses() == [2, 1]
    assert not api.check()


def test_mouse_evidence_alone_is_trusted_but_fails_the_check(stillme, keyboard, enrolled, owner, tmp_path):
    mouse_user = MouseUser(1)
    api.enroll(write_recording(tmp_path / "mouse.jsonl", mouse_user.point_and_click(120)), home=enrolled)
    stillme("sensors", "enable", "mouse", "--yes")
    stillme.start_daemon()
    keyboard.type(mouse_user.point_and_click(60))
    wait_until(lambda: api.check().state == "trusted")
    assert not api.check()
    keyboard.type(owner.type_keys(100))
    wait_until(api.check)


def test_only_unless_doubt_passes_without_a_daemon(stillme, home):
    option_lists = ((), ("--unless-doubt",), ("--max-age", "nan"))
    assert [stillme("check", *options).status for options in option_lists] == [2, 0, 2]
    assert not home.exists()


def test_state_socket_publishes_changes_and_ignores_commands(stillme, daemon_harness, enrolled):
    follower = stillme.start("follow")
    follower.expect_line("unknown")
    with socket.socket(socket.AF_UNIX) as connection, chdir(enrolled / "read-only"):
        connection.connect("state.sock")
        connection.sendall(b'{"version": 2, "size": 15}\n{"name": "arm"}')
        states = map(json.loads, connection.makefile())
        assert next(states)["state"] == "unknown"
        daemon_harness.reach_trusted()
        assert next(state for state in states if state["state"] == "trusted")["armed"] is False
    follower.expect_line("trusted")
    daemon_harness.daemon.stop()
    follower.expect_line("off")


def test_check_passes_with_many_state_socket_clients(daemon_harness, enrolled):
    daemon_harness.reach_trusted()
    with ExitStack() as stack, chdir(enrolled / "read-only"):
        for _ in range(70):
            stack.enter_context(socket.socket(socket.AF_UNIX)).connect("state.sock")
        assert api.check()


def test_git_hook_requires_the_password_when_the_check_fails(desktop, daemon_harness, enrolled, tmp_path):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    run_process("git", "init", "--bare", tmp_path / "remote", check=True)
    run_process("git", "init", tmp_path / "clone", check=True)
    shutil.copy(RECIPES_DIRECTORY / "pre-push", tmp_path / "clone/.git/hooks")

    def try_push():
        run_process(
            "git", *identity, "commit", "--allow-empty", "-m", "more", cwd=tmp_path / "clone", check=True
        )
        return run_process("git", "push", tmp_path / "remote", "HEAD", cwd=tmp_path / "clone").returncode == 0

    def assert_password_is_required():
        desktop.give_password(is_correct=False)
        assert not try_push()
        desktop.give_password()
        assert try_push()
        desktop.give_password(is_correct=False)

    assert_password_is_required()
    daemon_harness.reach_trusted()
    assert try_push()
    daemon_harness.daemon.stop()
    assert try_push()
    (enrolled / "private/untrusted").touch()
    assert_password_is_required()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give sshd a private /run")
def test_ssh_uses_the_agent_only_while_the_check_passes(daemon_harness, tmp_path, monkeypatch):
    for name, passphrase in (("host", ""), ("key", "open sesame")):
        run_process("ssh-keygen", "-q", "-t", "ed25519", "-N", passphrase, "-f", tmp_path / name, check=True)
    (askpass_script := tmp_path / "ask").write_text('#!/bin/sh\necho >>"$0.log"\necho open sesame\n')
    askpass_script.chmod(0o755)
    for name, value in {
        "SSH_ASKPASS": askpass_script,
        "SSH_ASKPASS_REQUIRE": "force",
        "SSH_AUTH_SOCK": "agent",
    }.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.chdir(tmp_path)
    # With PAM loaded under its own name, a concurrent test's daemon would mistake sshd for a screen locker.
    shutil.copy(
        re.search(r"/\S+/libpam\.so\S*", run_process("ldd", "/usr/sbin/sshd").stdout)[0], "renamed.so"
    )
    sshd_command = f"env LD_PRELOAD={tmp_path}/renamed.so /usr/sbin/sshd -i -f /dev/null"
    sshd_command += f" -h {tmp_path}/host -o StrictModes=no"
    sshd_command += f" -o AuthorizedKeysFile={tmp_path}/key.pub"
    (tmp_path / "config").write_text(
        f"""{(RECIPES_DIRECTORY / "ssh-config").read_text()}
        ProxyCommand unshare -m sh -c 'mount -t tmpfs none /run && mkdir /run/sshd && exec {sshd_command}'
        IdentityFile {tmp_path}/key
        StrictHostKeyChecking no
        UserKnownHostsFile /dev/null
        """
    )

    def count_passphrase_prompts():
        (tmp_path / "ask.log").write_text("")
        assert run_process("ssh", "-F", "config", "server", "echo in").stdout == "in\n"
        return len((tmp_path / "ask.log").read_text())

    with subprocess.Popen(["ssh-agent", "-D", "-a", "agent"], stdout=subprocess.DEVNULL) as agent:
        try:
            wait_until(lambda: run_process("ssh-add", "key").returncode == 0)
            assert count_passphrase_prompts() == 1
            daemon_harness.reach_trusted()
            assert count_passphrase_prompts() == 0
            daemon_harness.daemon.stop()
            assert count_passphrase_prompts() == 1
        finally:
            agent.terminate()


@pytest.fixture
def sudo(daemon_harness, tmp_path):
    if os.geteuid() != 0:
        pytest.skip("only root can give sudo a private configuration")
    private_sudo = PrivateSudo(tmp_path / "root")
    private_sudo.install_recipe()
    # A timestamp file as sudo-rs would leave it.
    (private_sudo.directory / "run/sudo-rs/ts").mkdir(parents=True)
    (private_sudo.directory / f"run/sudo-rs/ts/{USER_ID}").touch()
    return private_sudo


def run_sudo(sudo, script="exec sudo -S id -u", password=PASSWORD):
    """Returns whether sudo asked for the password, and whether it ran the command."""
    sudo.record_check()
    output = sudo.run_as_user("sh", "-c", script, input=f"{password}\n").stdout
    return PROMPT in output, output.endswith(("0\n", "root\n"))


def fail_check_without_doubt(stillme, daemon_harness):
    """Restarts the daemon, which discards its evidence for the owner."""
    daemon_harness.daemon.stop()
    daemon_harness.daemon = stillme.start_daemon()
    assert (stillme("check").status, api.check().doubt) == (1, None)


def test_sudo_uses_cached_credentials_only_while_the_check_passes(stillme, daemon_harness, sudo):
    daemon_harness.reach_trusted()
    assert [run_sudo(sudo) for _ in range(2)] == [(True, True), (False, True)]
    fail_check_without_doubt(stillme, daemon_harness)
    assert run_sudo(sudo) == (False, False)
    assert not list(sudo.directory.glob("run/*/ts/*"))
    assert run_sudo(sudo, password="wrong") == (True, False)
    assert [run_sudo(sudo) for _ in range(2)] == [(True, True)] * 2


def test_no_sudo_in_a_pipeline_uses_cached_credentials(stillme, daemon_harness, sudo):
    daemon_harness.daemon.stop()
    sudo.record_check()
    shutil.copy(sudo.directory / "usr/local/bin/stillme", sudo.directory / "usr/local/bin/daemon-off")
    daemon_harness.daemon = stillme.start_daemon()
    sudo.record_check()
    program = sudo.directory / "usr/local/bin/stillme"
    # The first call finds no daemon. Later ones are slow, so that all of the pipeline has started.
    program.write_text(
        f"#!/bin/sh\n[ -e /run/shared/started ] || exec daemon-off\nsleep 0.5\n{program.read_text()}"
    )
    (sudo.directory / "run/shared").mkdir()
    (sudo.directory / "run/shared").chmod(0o777)
    script = "sudo -S id -u; touch /run/shared/started; sudo -n id -u >&2 | sudo -n id -u >&2 | sudo -n id -u"
    output = sudo.run_as_user("sh", "-c", script, input=f"{PASSWORD}\n").stdout
    assert output.replace(PROMPT, "").splitlines().count("0") == 1, output


def test_shell_function_makes_sudo_prompt_in_the_same_invocation(stillme, daemon_harness, sudo):
    daemon_harness.reach_trusted()
    assert run_sudo(sudo) == (True, True)
    fail_check_without_doubt(stillme, daemon_harness)
    assert run_sudo(sudo, f". {RECIPES_DIRECTORY}/sudo-function; sudo -S id -u") == (True, True)
    assert not list(sudo.directory.glob("run/*/ts/*"))


def test_sudo_nopasswd_rules_apply_except_in_doubt(daemon_harness, sudo):
    assert run_sudo(sudo, "exec sudo -n whoami") == (False, True)
    daemon_harness.reach_untrusted()
    assert run_sudo(sudo, "exec sudo -n whoami") == (False, False)


def test_sudo_is_refused_only_while_a_running_daemon_is_in_doubt(daemon_harness, sudo):
    daemon_harness.reach_trusted()
    assert run_sudo(sudo) == (True, True)
    daemon_harness.reach_untrusted()
    assert [run_sudo(sudo) for _ in range(2)] == [(False, False), (True, False)]
    assert "systemctl --user stop stillme" in sudo.run_as_user("sudo", "-n", "whoami").stdout
    daemon_harness.daemon.stop()
    assert [run_sudo(sudo) for _ in range(2)] == [(True, True), (False, True)]


def test_sudo_is_unaffected_after_stillme_is_removed(sudo):
    outputs = [sudo.run_as_user("sudo", "-S", "id", "-u", input=f"{PASSWORD}\n").stdout for _ in range(2)]
    assert outputs == [f"{PROMPT}0\n", "0\n"]


def test_pam_rules_never_grant_access_by_themselves(daemon_harness, sudo):
    rules = sudo.pam_file.read_text().replace("auth requisite pam_deny.so\nauth required pam_permit.so\n", "")
    sudo.pam_file.write_text(rules.replace("[success=1 default=ignore]", "sufficient"))
    daemon_harness.reach_trusted()
    assert [run_sudo(sudo, password=password)[1] for password in ("wrong", PASSWORD)] == [False, True]
