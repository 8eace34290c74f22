"""Installs, removes and queries the daemon's service, with each system's service manager."""

import getpass
import os
import plistlib
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from pathlib import Path
from subprocess import list2cmdline
from xml.sax.saxutils import escape

from platformdirs import user_config_path

from ...config.files import write_atomically
from ...config.paths import Home
from ...models.core.errors import StillmeError
from .homes import MACOS_BASE_DIRECTORY, build_home_environment, find_launchd_homes, find_systemd_homes

_LAUNCHD_LABEL = "local.stillme"
_PACKAGED_COMMAND = "/usr/bin/stillme"
_COMMAND_TIMEOUT_SECONDS = 60
_RETRY_DELAY_SECONDS = 1

type _CommandLine = Sequence[str]


def _quote_unit_value(text: str) -> str:
    escaped = text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n").replace("%", "%%")
    return f'"{escaped}"'


def _render_systemd_unit(command: Sequence[str], environment: Mapping[str, str]) -> bytes:
    program, *arguments = map(_quote_unit_value, command)
    lines = [f"ExecStart={' '.join([program, *(argument.replace('$', '$$') for argument in arguments)])}"]
    lines += [f"Environment={_quote_unit_value(f'{name}={value}')}" for name, value in environment.items()]
    template = (files("stillme.systemd") / "stillme.service").read_text(encoding="utf-8")
    template = template.replace(f"ExecStart={_PACKAGED_COMMAND} run --with-desktop", "\n".join(lines))
    return template.replace(
        f"Executable={_PACKAGED_COMMAND}", f"Executable={command[0].replace('%', '%%')}"
    ).encode()


def _render_launchd_agent(command: Sequence[str], environment: Mapping[str, str], log_file: Path) -> bytes:
    return plistlib.dumps(
        {
            "Label": _LAUNCHD_LABEL,
            "ProgramArguments": list(command),
            "EnvironmentVariables": dict(environment),
            "RunAtLoad": True,
            "KeepAlive": {"SuccessfulExit": False},
            "LimitLoadToSessionType": "Aqua",
            "HardResourceLimits": {"Core": 0},
            "Umask": 0o077,
            "StandardErrorPath": str(log_file),
        }
    )


def _render_windows_task(command: Sequence[str], user: str) -> bytes:
    """Returns the XML of a task that runs `command` when `user` logs on, which needs no administrator."""
    # RestartOnFailure covers only a failed launch. To recover from a crash, the task is triggered every
    # minute, and IgnoreNew skips the trigger while it runs.
    repetition = "<Repetition><Interval>PT1M</Interval></Repetition>"
    return f"""<?xml version="1.0" encoding="UTF-16"?>
<Task version="1.2" xmlns="http://schemas.microsoft.com/windows/2004/02/mit/task">
  <Triggers>
    <LogonTrigger>{repetition}<UserId>{escape(user)}</UserId></LogonTrigger>
    <RegistrationTrigger>{repetition}</RegistrationTrigger>
  </Triggers>
  <Principals><Principal id="owner"><LogonType>InteractiveToken</LogonType></Principal></Principals>
  <Settings>
    <DisallowStartIfOnBatteries>false</DisallowStartIfOnBatteries>
    <StopIfGoingOnBatteries>false</StopIfGoingOnBatteries>
    <ExecutionTimeLimit>PT0S</ExecutionTimeLimit>
    <MultipleInstancesPolicy>IgnoreNew</MultipleInstancesPolicy>
  </Settings>
  <Actions Context="owner">
    <Exec><Command>{escape(command[0])}</Command><Arguments>{escape(list2cmdline(command[1:]))}</Arguments></Exec>
  </Actions>
</Task>
""".encode("utf-16")


@dataclass(frozen=True)
class ServiceManager:
    """The daemon's service on one system: its file, and the commands that start, stop and query it."""

    file: Path
    definition: bytes
    start_commands: Sequence[_CommandLine]
    stop_commands: Sequence[_CommandLine]
    query_command: _CommandLine
    find_homes: Callable[[], list[Home]]
    """Returns the homes whose service `install` and `uninstall` would replace or remove."""

    def install(self) -> None:
        """Replaces any earlier installation, which launchd and the Task Scheduler would leave running."""
        self.uninstall()
        self.file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(self.file, self.definition)
        for command in self.start_commands:
            has_succeeded, output = _run_command(command)
            if not has_succeeded:
                # launchd may still be stopping the previous agent.
                time.sleep(_RETRY_DELAY_SECONDS)
                has_succeeded, output = _run_command(command)
            if not has_succeeded:
                raise StillmeError(f"wrote {self.file}, but `{' '.join(command)}` failed: {output}")

    def uninstall(self) -> None:
        """Stops the service and removes its file, even if it was not running or there is no manager."""
        # A service whose home is unknown is left running, since that home cannot have authorized this.
        for command in self.stop_commands if self.find_homes() else ():
            _run_command(command)
        self.file.unlink(missing_ok=True)

    def query_status(self) -> str:
        return _run_command(self.query_command)[1]


def _run_command(command: _CommandLine) -> tuple[bool, str]:
    """Returns whether `command` succeeded, and its output or the reason that it did not run."""
    try:
        process = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_COMMAND_TIMEOUT_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return False, str(error)
    return process.returncode == 0, (process.stdout + process.stderr).strip()


def create_service_manager(home: Home, platform: str = sys.platform) -> ServiceManager:
    """Returns the manager of the service that runs the daemon for `home` on `platform`."""
    command = [sys.executable, "-P", "-m", "stillme.daemon", "run"]
    environment = build_home_environment(home)
    if platform == "win32":
        if not home.can_use_keyring:
            raise StillmeError("a log-on task cannot be given STILLME_HOME; unset it")
        file, task_options = home.data_directory / "task.xml", ("/TN", "stillme")
        # pythonw opens no console window.
        command[0] = str(Path(sys.executable).with_name("pythonw.exe"))
        return ServiceManager(
            file,
            _render_windows_task(command, getpass.getuser()),
            start_commands=[("schtasks", "/Create", "/F", *task_options, "/XML", str(file))],
            stop_commands=[("schtasks", "/End", *task_options), ("schtasks", "/Delete", "/F", *task_options)],
            query_command=("schtasks", "/Query", *task_options),
            find_homes=lambda: [home] if file.exists() else [],
        )
    if platform == "darwin":
        file, domain = Path.home() / "Library/LaunchAgents" / f"{_LAUNCHD_LABEL}.plist", f"gui/{os.getuid()}"
        # Hooks inherit the variables, and other programs have other defaults for them.
        defaults = ("", str(Path.home() / MACOS_BASE_DIRECTORY))
        environment = {name: value for name, value in environment.items() if value not in defaults}
        return ServiceManager(
            file,
            _render_launchd_agent(command, environment, Path.home() / "Library/Logs/stillme.log"),
            start_commands=[("launchctl", "bootstrap", domain, str(file))],
            stop_commands=[("launchctl", "bootout", f"{domain}/{_LAUNCHD_LABEL}")],
            query_command=("launchctl", "list", _LAUNCHD_LABEL),
            find_homes=partial(find_launchd_homes, file, f"{domain}/{_LAUNCHD_LABEL}"),
        )
    systemctl, unit = ("systemctl", "--user"), "stillme.service"
    file = user_config_path() / "systemd/user" / unit
    return ServiceManager(
        file,
        _render_systemd_unit([*command, "--with-desktop"], environment),
        start_commands=[
            (*systemctl, "daemon-reload"),
            (*systemctl, "enable", unit),
            (*systemctl, "restart", unit),
        ],
        stop_commands=[(*systemctl, "disable", "--now", unit)],
        query_command=(*systemctl, "show", "--value", "--property=ActiveState,StatusText", unit),
        find_homes=partial(find_systemd_homes, file),
    )
