"""Converts between a home and the environment that selects it, and finds the installed service's home.

The caller's environment says nothing about the installed service, so the service manager is queried.
"""

import codecs
import os
import plistlib
import re
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from xml.parsers.expat import ExpatError

from ...config.paths import Home

_QUERY_TIMEOUT_SECONDS = 60
MACOS_BASE_DIRECTORY = "Library/Application Support"
_QUOTED_STRING = r""""((?:\\.|[^"\\])*)"|\$'((?:\\.|[^'\\])*)'"""


def build_home_environment(home: Home) -> dict[str, str]:
    """Returns the variables that make `Home.from_environment()` equal `home`, whatever else is set."""
    if not home.can_use_keyring:
        return {"STILLME_HOME": str(home.data_directory)}
    return {
        "STILLME_HOME": "",
        "XDG_DATA_HOME": str(home.data_directory.parent),
        "XDG_CONFIG_HOME": str(home.settings_file.parents[1]),
    }


def is_same_home(first: Home, second: Home) -> bool:
    """Compares the resolved paths of the data and of the settings."""
    return (first.data_directory.resolve(), first.settings_file.resolve(), first.can_use_keyring) == (
        second.data_directory.resolve(),
        second.settings_file.resolve(),
        second.can_use_keyring,
    )


def find_systemd_homes(unit_file: Path) -> list[Home]:
    """Returns the homes of the enabled or running unit, and of `unit_file`, which may be a different unit."""
    output = _query_manager(
        "systemctl", "--user", "show", "--property=ActiveState,UnitFileState,Environment", unit_file.name
    )
    is_in_use = re.search(r"(?m)^(UnitFileState=enabled|ActiveState=(?!inactive|failed))", output)
    definitions = [output] if is_in_use else []
    if unit_file.exists():
        definitions.append(os.fsdecode(unit_file.read_bytes()).replace("%%", "%"))
    # The package's unit, and units written by 0.3.0, inherit their variables from the manager.
    inherited = parse_assignments(_query_manager("systemctl", "--user", "show-environment"))
    user_directory = Path(inherited.get("HOME") or Path.home())
    return [
        _resolve_home(
            inherited | parse_assignments(" ".join(re.findall(r"(?m)^Environment=(.*)", definition))),
            user_directory / ".local/share",
            user_directory / ".config",
        )
        for definition in definitions
    ]


def find_launchd_homes(agent_file: Path, service_target: str) -> list[Home]:
    """Returns the homes of the loaded agent, and of `agent_file`, which may be a different agent."""
    loaded_files = re.findall(
        r"(?m)^\s*path = (/.+/.+/.+)", _query_manager("launchctl", "print", service_target)
    )
    homes = []
    for file in [*map(Path, loaded_files[:1]), *filter(Path.exists, [agent_file])]:
        environment = {}
        with suppress(OSError, ValueError, ExpatError):
            environment = plistlib.loads(file.read_bytes()).get("EnvironmentVariables", {})
        # The file is in ~/Library/LaunchAgents.
        base_directory = file.parents[2] / MACOS_BASE_DIRECTORY
        homes.append(_resolve_home(environment, base_directory, base_directory))
    return homes


def parse_assignments(text: str) -> dict[str, str]:
    """Parses NAME=VALUE words, quoted as in a unit file or in the output of systemctl."""

    def unquote_match(match: re.Match[str]) -> str:
        escaped = re.sub(
            r"\\(.)", lambda pair: pair[1] if pair[1] in "$`" else pair[0], match[1] or match[2] or ""
        )
        return os.fsdecode(codecs.decode(os.fsencode(escaped), "unicode_escape").encode("latin-1"))

    words = (
        re.sub(_QUOTED_STRING, unquote_match, word[0])
        for word in re.finditer(rf"(?:{_QUOTED_STRING}|\S)+", text)
    )
    return dict(word.partition("=")[::2] for word in words)


def _resolve_home(environment: Mapping[str, str], default_data: Path, default_config: Path) -> Home:
    """Returns the result of `Home.from_environment()` in a process with `environment`."""
    if directory := environment.get("STILLME_HOME"):
        return Home.from_directory(Path(directory))
    data, config = (
        Path(value) if (value := environment.get(name, "")).startswith("/") else default
        for name, default in (("XDG_DATA_HOME", default_data), ("XDG_CONFIG_HOME", default_config))
    )
    return Home(config / "stillme/config.yaml", data / "stillme", can_use_keyring=True)


def _query_manager(*command: str) -> str:
    """Returns the standard output of `command`; empty if there is no service manager."""
    with suppress(OSError, subprocess.TimeoutExpired):
        return os.fsdecode(
            subprocess.run(command, capture_output=True, timeout=_QUERY_TIMEOUT_SECONDS).stdout
        )
    return ""
