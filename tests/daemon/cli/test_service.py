import io
import json
import os
import plistlib
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from xml.etree import ElementTree

import pytest

from stillme.config.paths import Home
from stillme.daemon.installer.permissions import Permission
from stillme.daemon.installer.service_manager import create_service_manager

pytestmark = pytest.mark.slow


@pytest.fixture
def systemctl_log(tmp_path, monkeypatch):
    """The log of a fake systemctl that records its arguments, since the tests have no user manager."""
    program = tmp_path / "bin" / "systemctl"
    program.parent.mkdir()
    program.write_text('#!/bin/sh\necho "$@" >> "$0.log"\necho active\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}:{os.environ['PATH']}")
    return program.with_suffix(".log")


@pytest.fixture
def start_listener(tmp_path):
    """A function that starts a process with the name and arguments of a listener for logind's Lock."""
    with ExitStack() as stack:

        def start_process(name, *arguments):
            (tmp_path / name).symlink_to(sys.executable)
            command = [tmp_path / name, "-Sc", "import time; print(flush=True); time.sleep(99)", *arguments]
            process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(process.kill)
            process.stdout.readline()

        yield start_process


def get_failed_checks(stillme, *options):
    diagnostics = map(json.loads, stillme("doctor", "--json", *options).out.splitlines())
    return {diagnostic["check"]: diagnostic["detail"] for diagnostic in diagnostics if not diagnostic["ok"]}


def test_systemd_unit_is_valid_hardened_and_removed_by_uninstall(
    stillme, x_server, systemctl_log, monkeypatch, tmp_path
):
    monkeypatch.setenv("STILLME_HOME", str(tmp_path / 'odd "home" 100%'))
    stillme("sensors", "enable", "keystroke", "--yes")
    unit = Path(stillme("service", "install", "--json").json[0]["file"])
    assert "--user enable stillme.service" in systemctl_log.read_text()
    assert r'odd \"home\" 100%%"' in unit.read_text()
    with tempfile.TemporaryDirectory() as runtime_directory:
        for check in (("verify", "--recursive-errors=no"), ("security", "--offline=true", "--threshold=70")):
            subprocess.run(
                ["systemd-analyze", "--user", *check, unit],
                env=os.environ | {"XDG_RUNTIME_DIR": runtime_directory},
                check=True,
            )
    assert stillme("service", "status", "--json").json[0]["manager"] == "active"
    assert stillme("service", "uninstall").status == 0
    assert stillme("service", "status").out == "not installed\n"


def test_service_command_notifies_readiness_and_the_watchdog(stillme, x_server, home, monkeypatch):
    stillme("sensors", "enable", "keystroke", "--yes")
    command = plistlib.loads(create_service_manager(Home.from_environment(), "darwin").definition)[
        "ProgramArguments"
    ]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket:
        notify_socket.bind(f"\0stillme-test-{os.getpid()}")
        notify_socket.settimeout(30)
        monkeypatch.setenv("NOTIFY_SOCKET", f"@stillme-test-{os.getpid()}")
        with subprocess.Popen(command) as daemon:
            try:
                assert [notify_socket.recv(100) for _ in range(2)] == [b"READY=1", b"WATCHDOG=1"]
            finally:
                daemon.terminate()
    assert daemon.returncode == 0


def test_windows_task_is_well_formed(home):
    task = ElementTree.fromstring(
        create_service_manager(Home(home / "config.yaml", home, can_use_keyring=True), "win32").definition
    )
    assert task.findtext(".//{*}Arguments") == "-P -m stillme.daemon run"
    assert task.findtext(".//{*}LogonTrigger/{*}Repetition/{*}Interval") == "PT1M"
    assert task.findtext(".//{*}MultipleInstancesPolicy") == "IgnoreNew"


def test_reinstalling_on_macos_unloads_the_previous_agent(systemctl_log, tmp_path, monkeypatch):
    (tmp_path / "bin/systemctl").rename(tmp_path / "bin/launchctl")
    monkeypatch.setenv("HOME", str(tmp_path))
    for _ in range(2):
        create_service_manager(Home.from_environment(), "darwin").install()
    verbs = [line.split()[0] for line in (tmp_path / "bin/launchctl.log").read_text().splitlines()]
    assert [verb for verb in verbs if verb != "print"] == ["bootstrap", "bootout", "bootstrap"]


def test_run_with_desktop_waits_for_consent_and_exits_at_logout(stillme, x_server, desktop):
    service = stillme.start("run", "--with-desktop")
    stillme("sensors", "enable", "keystroke", "--yes")
    service.expect_line("keystroke is up")
    desktop.log_out()
    assert service.wait() == 0


def test_setup_installs_the_service_and_starts_learning(
    stillme, x_server, desktop, systemctl_log, tmp_path, monkeypatch
):
    monkeypatch.setattr(Permission, "is_granted", True)
    monkeypatch.setattr("sys.stdin", io.StringIO("n\nn\n"))
    assert stillme("setup").status == 1
    assert not systemctl_log.exists()
    stillme.start("run", "--with-desktop")
    monkeypatch.setattr("sys.stdin", io.StringIO("y\nn\ny\n"))
    result = stillme("setup")
    assert (result.status, "Use the computer as usual" in result.err) == (0, True)
    assert "restart stillme.service" in systemctl_log.read_text()
    assert (stillme.get_status()["state"], stillme.get_status()["sensors"]["mouse"]["health"]) == (
        "learning",
        "off",
    )


def test_permission_preserves_other_lines_in_a_shared_file(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    (file := tmp_path / "mosquitto").write_text("/etc/existing r,\n")
    permission = Permission("", file, "/added r,\n", is_shared_file=True)
    for _ in range(2):
        permission.set_granted(True)
    assert (permission.is_granted, file.read_text()) == (True, "/added r,\n/etc/existing r,\n")
    permission.set_granted(False)
    assert (permission.is_granted, file.read_text()) == (False, "/etc/existing r,\n")


def test_doctor_reports_a_screen_lock_that_cannot_work(stillme, x_server, desktop, start_listener):
    stillme.start_daemon()
    assert "known to lock" in get_failed_checks(stillme)["screen lock"]
    start_listener("swayidle", "lock", "no-such-locker -f")
    assert "no-such-locker, which is not installed" in get_failed_checks(stillme)["screen lock"]
    assert "no screen locker answered" in get_failed_checks(stillme, "--lock")["screen lock"]
    assert "no screen locker answered" in get_failed_checks(stillme)["screen lock"]


def test_doctor_reports_the_sensor_health_of_the_running_daemon(stillme, x_server, desktop, monkeypatch):
    with monkeypatch.context() as wayland_patch:
        wayland_patch.setenv("XDG_SESSION_TYPE", "wayland")
        stillme.start_daemon()
    assert "only the keystrokes in X11 programs" in get_failed_checks(stillme)["keystroke"]


def test_doctor_passes_a_working_desktop_and_suggests_a_fix_for_each_failure(
    stillme, x_server, desktop, enrolled, monkeypatch, start_listener
):
    start_listener("xss-lock")
    stillme("sensors", "enable", "keystroke", "--yes")
    assert {diagnostic["check"] for diagnostic in stillme("doctor", "--json").json} >= {
        "key",
        "models",
        "keystroke",
        "screen lock",
    }
    monkeypatch.delenv("DISPLAY")
    (enrolled / "private").chmod(0o755)
    for name in ("gait", "pen"):
        stillme("sensors", "enable", name, "--yes")
    result = stillme("doctor")
    assert result.status == 1
    assert all(fix in result.out for fix in ("chmod 700", "DISPLAY=:0", "stillme pair", "allow tablet"))


def test_bash_completes_commands(stillme, tmp_path):
    (tmp_path / "completion").write_text(stillme("completion", "bash").out)
    script = 'source "$0"; COMP_WORDS=(stillme pau); COMP_CWORD=1; _shtab_stillme; echo "${COMPREPLY[@]}"'
    assert (
        subprocess.run(["bash", "-c", script, tmp_path / "completion"], capture_output=True, text=True).stdout
        == "pause\n"
    )


def test_status_line_is_off_without_a_daemon(stillme):
    assert stillme("status", "--line").out == "off\n"


@pytest.mark.parametrize(
    ("text", "expected_seconds"),
    [("90s", 90), ("1h30m", 5400), ("15 Minutes", 900), ("15", None), ("0s", None)],
)
def test_duration_requires_a_unit(stillme, text, expected_seconds):
    result = stillme("pause", text, "--json")
    assert (result.json[0]["seconds"] if result.status == 0 else None) == expected_seconds
