"""The Python interface: enroll, replay and compare without a daemon, and `check` a running one.

`home` is a directory that is used like STILLME_HOME; by default it is the current user's store.
Bad input raises StillmeError, and so does an enrollment that needs `stillme confirm` first.
"""

import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Literal

from ..config.paths import Home
from ..models.core.errors import StillmeError
from .control.check import DEFAULT_MAX_AGE_SECONDS, Check, check_owner
from .control.client import send_command
from .control.file_commands import enroll_from_files
from .control.local_host import open_installation
from .events.event import Event
from .offline.compare import Comparison, compare_recordings
from .offline.replay import Replay, load_enrolled_signatures
from .store.installation import Installation, PathArgument

__all__ = [
    "Check",
    "Comparison",
    "Event",
    "StillmeError",
    "assert_trusted",
    "assert_untrusted",
    "check",
    "compare",
    "enroll",
    "replay",
]


def check(
    max_age: float = DEFAULT_MAX_AGE_SECONDS,
    *,
    unless_doubt: bool = False,
    home: PathArgument | None = None,
) -> Check:
    """Runs `stillme check`. The result is truthy only if it passed; with no daemon its state is `off`."""
    return check_owner(
        Home.from_environment() if home is None else Home.from_directory(Path(home)),
        max_age,
        unless_doubt=unless_doubt,
    )


def enroll(*recordings: PathArgument, home: PathArgument) -> None:
    """Creates the owner's signatures in `home`, which is required so that no test replaces real ones."""
    installation = open_installation(Home.from_directory(Path(home)))
    enroll_from_files(installation, recordings, None, partial(send_command, installation.home))


def replay(recording: PathArgument, *, home: PathArgument | None = None) -> Iterator[Event]:
    """Streams the recording's events. The store is not changed."""
    return iter(_create_replay(recording, home))


def assert_trusted(recording: PathArgument, *, home: PathArgument | None = None) -> None:
    """Asserts that the recording becomes trusted and is never suspect or untrusted."""
    _assert_outcome(_create_replay(recording, home), "trusted", None)


def assert_untrusted(
    recording: PathArgument, *, within: float | None = None, home: PathArgument | None = None
) -> None:
    """Asserts that the recording becomes untrusted, at most `within` seconds after its first sample."""
    _assert_outcome(_create_replay(recording, home), "untrusted", within)


def compare(
    people: Sequence[PathArgument],
    probes: Sequence[PathArgument],
    *,
    pool: int | Literal["all"] = 1,
    home: PathArgument | None = None,
) -> Iterator[Comparison]:
    """Enrolls each of `people` from one recording, and scores every probe window against each."""
    return compare_recordings(Installation.from_directory(home), people, probes, pool)


def _create_replay(recording: PathArgument, home: PathArgument | None) -> Replay:
    installation = Installation.from_directory(home)
    signatures = load_enrolled_signatures(installation)
    return Replay(
        os.fspath(recording), installation.read_recording(recording), signatures, installation.settings
    )


def _assert_outcome(
    recording_replay: Replay, expected_state: Literal["trusted", "untrusted"], within_seconds: float | None
) -> None:
    for _ in recording_replay:
        pass
    if failure := recording_replay.find_unmet_expectation(expected_state, within_seconds):
        raise AssertionError(failure)
