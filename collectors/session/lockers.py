"""Scans Linux processes for screen lockers that do not report their state, such as swaylock and i3lock."""

import math
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from platformdirs import user_config_dir

from .. import procfs
from .state import Locker

COSMIC_LOCKER = "cosmic-greeter"
# A new process is rechecked for this long, since a forked shell may not have called exec yet.
NEW_PROCESS_SECONDS = 2.0
FULL_SCAN_SECONDS = 5.0

# The kernel truncates process names to 15 bytes. Nix wraps a program as `.NAME-wrapped`.
_LOCKER_PATTERN = re.compile(
    r"\.?(swaylock|i3lock|hyprlock|gtklock|waylock|slock|xlock|xsecurelock|xtrlock|physlock|alock|sflock)"
    r"(-(wr|color|effect|plugin).*)?"
)
_SAVER_PATTERN = re.compile(r"xscreensaver-(gf|au)")
_POSSIBLE_LOCKER_PATTERN = re.compile(r"(?<![bcf])lock|saver")
_HYPRLOCK_GRACE_PATTERN = re.compile(r"(?m)^\s*(?:general:)?grace\s*=\s*([^\s#]+)")
_REGULAR_UIDS = range(1000, 60_000)


class _Process(NamedTuple):
    first_seen_time: float
    locker: Locker | None


class LockerScanner:
    """Finds a running locker. It reads only processes that may have changed, to run at every key press."""

    def __init__(self) -> None:
        self.custom_name: str | None = None
        """The setting `screen_lock.locker`."""
        self._processes: dict[str, _Process] = {}
        self._last_pid, self._full_scan_time = "", float("-inf")
        self._pids_before_request: set[str] | None = None
        self._watched_pids: list[str] = []
        """The processes that are lockers, or are new enough to become one."""

    def expect_locker(self) -> None:
        """Enables heuristic matching of the processes started since the last scan, after a lock request."""
        self._pids_before_request = set(self._processes)

    def stop_expecting_locker(self) -> None:
        self._pids_before_request = None

    def discard_heuristic_matches(self) -> None:
        """Reclassifies uncertain lockers. Used when the desktop reports the lock, which they may outlive."""
        for pid, (first_seen_time, locker) in self._processes.items():
            if locker and locker.grace_seconds is None:
                self._processes[pid] = _Process(first_seen_time, self._classify_process(pid, None))

    def find_running_locker(self, now: float) -> Locker | None:
        """Returns this desktop's running locker; of several, the one with the longest grace period."""
        is_full_scan = now - self._full_scan_time >= FULL_SCAN_SECONDS
        last_pid = procfs.read_last_pid()
        if is_full_scan or last_pid != self._last_pid:
            # Processes found by the first scan do not count as new.
            new_process = _Process(now if self._processes else now - NEW_PROCESS_SECONDS, None)
            pids = procfs.list_pids()
            skipped_pids = set() if is_full_scan else self._processes.keys() - self._watched_pids
            self._processes = {pid: self._processes.get(pid, new_process) for pid in pids}
            self._watched_pids, self._last_pid = [pid for pid in pids if pid not in skipped_pids], last_pid
        if is_full_scan:
            self._full_scan_time = now
        pids_to_check, self._watched_pids = self._watched_pids, []
        for pid in pids_to_check:
            first_seen_time, previous_locker = self._processes[pid]
            self._processes[pid] = _Process(first_seen_time, self._classify_process(pid, previous_locker))
            if self._processes[pid].locker or now - first_seen_time < NEW_PROCESS_SECONDS:
                self._watched_pids.append(pid)
        lockers = filter(None, (self._processes[pid].locker for pid in self._watched_pids))
        return max(lockers, key=lambda locker: locker.grace_seconds or 0, default=None)

    def _classify_process(self, pid: str, previous_locker: Locker | None) -> Locker | None:
        """Returns the locker that `pid` runs on this desktop. A `previous_locker` is kept until it exits."""
        if (name := procfs.read_process_name(pid)) is None:
            return None
        if previous_locker:
            return previous_locker
        if (
            _LOCKER_PATTERN.fullmatch(name)
            or os.fsencode(name) == os.fsencode(self.custom_name or "/")[: procfs.MAX_PROCESS_NAME_BYTES]
        ):
            locker = Locker(name, _read_grace_seconds(name, procfs.read_arguments(pid)))
        elif _SAVER_PATTERN.fullmatch(name) or self._is_heuristic_match(pid, name):
            locker = Locker(name, None)
        else:
            return None
        return locker if is_on_this_desktop(pid) else None

    def _is_heuristic_match(self, pid: str, name: str) -> bool:
        """Returns whether `pid` started after a lock request, and uses PAM or is named like a locker."""
        if self._pids_before_request is None or pid in self._pids_before_request:
            return False
        real_uid, _ = procfs.read_uids(pid)
        uses_pam = real_uid == os.getuid() and procfs.has_loaded_library(pid, "libpam.so")
        return uses_pam or bool(_POSSIBLE_LOCKER_PATTERN.search(name))


def find_resident_locker(session_id: str | None) -> Locker | None:
    """Returns COSMIC's locker if its lock file exists. Its process also runs while the screen is unlocked."""
    directory, session_id = os.environ.get("XDG_RUNTIME_DIR"), session_id or os.environ.get("XDG_SESSION_ID")
    is_locked = (
        directory and session_id and os.access(f"{directory}/{COSMIC_LOCKER}-{session_id}.lock", os.F_OK)
    )
    return Locker(COSMIC_LOCKER, 0) if is_locked else None


def is_on_this_desktop(pid: str) -> bool:
    """Returns False if the user or the environment of `pid` belongs to another desktop.

    The default is True, since some lockers run as root or nobody and have an unreadable environment.
    """
    real_uid, _ = procfs.read_uids(pid)
    if real_uid != os.getuid() and real_uid in _REGULAR_UIDS:
        return False
    # The environment is also empty while a process starts or exits, but then so is its command line.
    has_started = bool(procfs.read_arguments(pid))
    environment = procfs.read_environment(pid)
    if not (has_started and procfs.read_arguments(pid)):
        return False

    def has_different_value(variable_name: str) -> bool:
        # :0 and :0.0 are the same display.
        values = [
            variables.get(variable_name, "").removesuffix(".0") for variables in (environment, os.environ)
        ]
        return all(values) and values[0] != values[1]

    return not (
        has_different_value("XDG_RUNTIME_DIR")
        or (has_different_value("DISPLAY") and "WAYLAND_DISPLAY" not in environment)
    )


def _read_grace_seconds(locker_name: str, arguments: list[str]) -> float:
    """Returns the maximum grace period configured for a locker, or infinity if one is not a number."""
    is_hyprlock = "hyprlock" in locker_name
    values = _find_option_values(arguments, "--grace|-g" if is_hyprlock else "--grace")
    if is_hyprlock:
        # Older releases of hyprlock read the grace period from the configuration file.
        paths = _find_option_values(arguments, "--config|-c") or [f"{user_config_dir()}/hypr/hyprlock.conf"]
        with suppress(OSError):
            values += _HYPRLOCK_GRACE_PATTERN.findall(Path(paths[-1]).read_text(errors="replace"))
    try:
        return max(map(float, values), default=0)
    except ValueError:
        return math.inf


def _find_option_values(arguments: list[str], option_pattern: str) -> list[str]:
    """Returns each VALUE given as `OPTION VALUE` or `OPTION=VALUE`, where OPTION matches `option_pattern`."""
    return re.findall(rf"\0(?:{option_pattern})[=\0]([^\0]+)", "\0".join(arguments))
