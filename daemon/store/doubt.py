"""Reads the doubt level from an empty marker file, which can be created even on a full disk."""

from typing import Literal

from ...config.paths import Home

# In descending order of severity.
DOUBT_LEVELS: tuple[Literal["untrusted", "suspect"], ...] = ("untrusted", "suspect")


def read_doubt_marker(home: Home) -> Literal["untrusted", "suspect"] | None:
    return next((level for level in DOUBT_LEVELS if (home.private_directory / level).exists()), None)
