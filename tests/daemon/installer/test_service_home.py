"""Removing or repointing the service is authorized by the home that the installed service runs."""

import os
import plistlib
from functools import partial
from pathlib import Path

import pytest

from stillme.config.paths import Home
from stillme.daemon.cli import service
from stillme.daemon.installer import service_manager
from stillme.daemon.installer.homes import parse_assignments
from stillme.daemon.installer.service_manager import create_service_manager

# The fakes keep their state in their own directory, so, like real managers, they ignore the caller's home.
FAKE_SYSTEMCTL = """#!/bin/sh
case "$2" in
    show) [ ! -e "$0.loaded" ] || { echo UnitFileState=enabled; echo ActiveState=active
        echo Environment="$(sed -n 's/^Environment=//p' "$(cat "$0.loaded")" | sed s/%%/%/g | tr '\\n' ' ')"
        } ;;
    show-environment) cat "$0.environment" ;;
    enable) echo "$XDG_CONFIG_HOME/systemd/user/$3" >"$0.loaded" ;;
    disable) rm -f "$0.loaded" ;;
esac
"""
FAKE_LAUNCHCTL = """#!/bin/sh
case "$1" in
    print) [ -e "$0.loaded" ] && printf '%s = {\\n\\tpath = %s\\n}\\n' "$2" "$(cat "$0.loaded")" ;;
    bootstrap) echo "$3" >"$0.loaded" ;;
    bootout) rm -f "$0.loaded" ;;
esac
"""
HOME_VARIABLES = [
    ["STILLME_HOME"],
    ["XDG_DATA_HOME"],
    ["XDG_CONFIG_HOME"],
    ["XDG_DATA_HOME", "XDG_CONFIG_HOME"],
    ["STILLME_HOME", "XDG_CONFIG_HOME", "HOME"],
]

pytestmark = pytest.mark.slow


class ServiceHarness:
    def __init__(self, stillme, directory, platform):
        self._stillme, self._platform = stillme, platform
        name, script = ("systemctl", FAKE_SYSTEMCTL) if platform == "linux" else ("launchctl", FAKE_LAUNCHCTL)
        self.program = directory / name
        self.program.write_text(script)
        self.program.chmod(0o755)
        self.program.with_suffix(".environment").write_text(f"HOME={Path.home()}\n")

    def install_and_arm(self):
        self._stillme("sensors", "enable", "keystroke", "--yes")
        self.file = Path(self._stillme("service", "install", "--json").json[0]["file"])
        self._stillme("arm")

    def remove_pinned_environment(self):
        """0.3.0 wrote no variable for the default home."""
        if self._platform == "linux":
            lines = self.file.read_text().splitlines(keepends=True)
            self.file.write_text("".join(line for line in lines if not line.startswith("Environment=")))
        else:
            agent = plistlib.loads(self.file.read_bytes())
            self.file.write_bytes(plistlib.dumps(agent | {"EnvironmentVariables": {}}))

    def get_state(self):
        return self.file.exists() and self.file.read_bytes(), self.program.with_suffix(".loaded").exists()

    def get_last_audit(self):
        return self._stillme("history", "--kind", "audit", "--json").json[-1]["audit"]


@pytest.fixture(params=["linux", "darwin"])
def harness(request, stillme, tmp_path, monkeypatch):
    (directory := tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{directory}:{os.environ['PATH']}")
    monkeypatch.delenv("STILLME_HOME")
    monkeypatch.setenv("HOME", str(user_directory := tmp_path / "user"))
    defaults = (
        (".local/share", ".config") if request.param == "linux" else ["Library/Application Support"] * 2
    )
    for name, default in zip(("XDG_DATA_HOME", "XDG_CONFIG_HOME"), defaults, strict=True):
        monkeypatch.setenv(name, str(user_directory / default))
    monkeypatch.setattr(
        service_manager, "create_service_manager", partial(create_service_manager, platform=request.param)
    )
    monkeypatch.setattr(service, "require_usable_sensors", lambda *_: ())
    return ServiceHarness(stillme, directory, request.param)


@pytest.mark.parametrize("variable_names", HOME_VARIABLES, ids="+".join)
@pytest.mark.parametrize("installation", ["default", "0.3.0", "STILLME_HOME"])
def test_another_home_cannot_remove_or_repoint_an_armed_service(
    stillme, harness, installation, variable_names, tmp_path, monkeypatch
):
    if installation == "STILLME_HOME":
        monkeypatch.setenv("STILLME_HOME", str(tmp_path / 'odd "home" 100% $HOME'))
    harness.install_and_arm()
    if installation == "0.3.0":
        harness.remove_pinned_environment()
    expected_state, armed_home = harness.get_state(), Home.from_environment()
    for action in ("uninstall", "install"):
        with monkeypatch.context() as environment_patch:
            environment_patch.delenv("STILLME_HOME", raising=False)
            for name in variable_names:
                environment_patch.setenv(name, str(tmp_path / "other"))
            assert str(armed_home.data_directory) in stillme("service", action).error
        assert (harness.get_state(), harness.get_last_audit()) == (expected_state, "refused")
    assert stillme("service", "install").status == 0


def test_service_file_identifies_the_home_if_the_manager_is_unreachable(
    stillme, harness, tmp_path, monkeypatch
):
    harness.install_and_arm()
    harness.program.write_text("#!/bin/sh\nexit 1\n")
    monkeypatch.setenv("STILLME_HOME", str(tmp_path / "other"))
    assert (stillme("service", "uninstall").status, harness.file.exists()) == (2, True)


@pytest.mark.parametrize("harness", ["linux"], indirect=True)
def test_unit_from_0_3_0_inherits_its_home_from_the_manager(stillme, harness, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "my data"))
    harness.program.with_suffix(".environment").write_text(f"XDG_DATA_HOME=$'{tmp_path}/my data'\n")
    harness.install_and_arm()
    harness.remove_pinned_environment()
    with monkeypatch.context() as environment_patch:
        environment_patch.delenv("XDG_DATA_HOME")
        assert "my data" in stillme("service", "uninstall").error
    assert stillme("service", "install").status == 0


@pytest.mark.parametrize("action", ["uninstall", "install"])
def test_confirmed_owner_can_remove_the_service_and_its_home_audits_it(
    stillme, harness, desktop, action, tmp_path, monkeypatch
):
    harness.install_and_arm()
    desktop.give_password()
    stillme("confirm")
    state = harness.get_state()
    with monkeypatch.context() as environment_patch:
        environment_patch.setenv("STILLME_HOME", str(tmp_path / "other"))
        assert stillme("service", action).status == 0
    assert (harness.get_state() != state, harness.get_last_audit()) == (True, "uninstalled")


def test_reinstalling_through_a_symlink_keeps_the_installed_path(stillme, harness, tmp_path, monkeypatch):
    monkeypatch.setenv("STILLME_HOME", str(tmp_path / "armed"))
    harness.install_and_arm()
    expected_state = harness.get_state()
    (tmp_path / "link").symlink_to(tmp_path / "armed")
    monkeypatch.setenv("STILLME_HOME", str(tmp_path / "link"))
    assert (stillme("service", "install").status, harness.get_state()) == (0, expected_state)


def test_uninstall_does_not_recreate_a_deleted_home(stillme, harness, tmp_path, monkeypatch):
    monkeypatch.setenv("STILLME_HOME", str(tmp_path / "deleted"))
    harness.install_and_arm()
    (tmp_path / "deleted").rename(tmp_path / "moved")
    monkeypatch.setenv("STILLME_HOME", str(tmp_path / "other"))
    assert stillme("service", "uninstall").status == 0
    assert (harness.get_state(), (tmp_path / "deleted").exists()) == ((False, False), False)


def test_parse_assignments_handles_systemd_quoting():
    output = r"""A=plain "B=a \"b\" \$c\\" C=$'it\'s\n\033\303\251' D="""
    assert parse_assignments(output) == {"A": "plain", "B": 'a "b" $c\\', "C": "it's\n\x1bé", "D": ""}
