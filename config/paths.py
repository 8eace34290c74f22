"""The locations of stillme's files."""

import os
from pathlib import Path
from typing import NamedTuple


class Home(NamedTuple):
    """One user's settings file and data directory."""

    settings_file: Path
    data_directory: Path
    can_use_keyring: bool

    @classmethod
    def from_directory(cls, directory: Path) -> Home:
        directory = directory.expanduser().absolute()
        return cls(directory / "config.yaml", directory, can_use_keyring=False)

    @classmethod
    def from_environment(cls) -> Home:
        """Uses STILLME_HOME if it is set, and otherwise the platform's standard directories."""
        if directory := os.environ.get("STILLME_HOME"):
            return cls.from_directory(Path(directory))
        from platformdirs import PlatformDirs

        platform_directories = PlatformDirs("stillme", appauthor=False)
        return cls(
            platform_directories.user_config_path / "config.yaml",
            platform_directories.user_data_path,
            can_use_keyring=True,
        )

    def resolve_path(self, configured_path: str) -> Path:
        """Resolves a path from the settings: expands ~, and is relative to the settings file."""
        # Unlike Path.expanduser, os.path.expanduser never raises.
        return self.settings_file.parent / os.path.expanduser(configured_path)  # noqa: PTH111

    @property
    def private_directory(self) -> Path:
        """The directory of the key, consent, switches, history and control socket."""
        return self.data_directory / "private"

    @property
    def signatures_directory(self) -> Path:
        return self.data_directory / "signatures"

    @property
    def broker_directory(self) -> Path:
        return self.data_directory / "broker"

    @property
    def read_only_directory(self) -> Path:
        """The directory of the state socket, separate so that a sandbox can expose only this socket."""
        return self.data_directory / "read-only"

    @property
    def subdirectories(self) -> tuple[Path, ...]:
        return (
            self.signatures_directory,
            self.private_directory,
            self.broker_directory,
            self.read_only_directory,
        )

    def create_directory(self, directory: Path) -> Path:
        """Creates one of `subdirectories` with mode 0700 if it is missing, and returns it."""
        self.data_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        directory.mkdir(mode=0o700, exist_ok=True)
        return directory
