"""Small versioned JSON files in the private directory. Each has a backup, so damage to one loses no state."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from ..models.core.errors import StillmeError
from .files import write_atomically
from .paths import Home

FORMAT_VERSION = 1


class _Header(msgspec.Struct):
    version: int = FORMAT_VERSION


@dataclass(frozen=True)
class StateFile[Value: msgspec.Struct]:
    name: str
    value_type: type[Value]
    """Its default instance is the value of a file that does not exist yet."""
    create_fallback: Callable[[], Value] | None = None
    """Creates the value to use when no copy is readable, for files whose default would be unsafe."""

    def read(self, home: Home) -> Value:
        """Returns the first readable copy or a default. Raises StillmeError only for an unknown version."""
        paths = self._get_paths(home)
        for path in paths:
            if (value := self._try_read(path)) is not None:
                return value
        if self.create_fallback and any(path.exists() for path in paths):
            return self.create_fallback()
        return self.value_type()

    def write(self, home: Home, value: Value) -> None:
        path, backup_path = self._get_paths(home)
        home.create_directory(home.private_directory)
        data = msgspec.json.format(msgspec.json.encode(value))
        write_atomically(path, data)
        try:
            write_atomically(backup_path, data)
        except OSError:
            # A stale backup could later restore a revoked consent or an unarmed state.
            backup_path.unlink(missing_ok=True)

    def delete(self, home: Home) -> None:
        # In reverse order, so that a crash leaves no backup without its file.
        for path in sorted(home.private_directory.glob(f"{self.name}*"), reverse=True):
            path.unlink()

    def repair(self, home: Home) -> str | None:
        """Makes both copies readable and equal, and returns a description of any damage.

        The caller must hold the home's lock.
        """
        path, backup_path = self._get_paths(home)
        problem = None
        with suppress(OSError):
            if self._try_read(path) is not None:
                if backup_path.exists() and self._try_read(backup_path) is None:
                    problem = f"{backup_path} was damaged, and is restored from {path.name}"
                if not backup_path.exists() or backup_path.read_bytes() != path.read_bytes():
                    write_atomically(backup_path, path.read_bytes())
            elif self._try_read(backup_path) is not None:
                cause = "damaged" if path.exists() else "missing"
                problem = f"{path} was {cause}, and is restored from its backup"
                write_atomically(path, backup_path.read_bytes())
            elif path.exists() or backup_path.exists():
                problem = f"{path} is damaged and has no readable backup, so safe defaults replace it"
                if path.exists():
                    write_atomically(path.with_name(f"{self.name}.damaged"), path.read_bytes())
                self.write(home, self.read(home))
        return problem

    def _get_paths(self, home: Home) -> tuple[Path, Path]:
        return home.private_directory / self.name, home.private_directory / f"{self.name}.backup"

    def _try_read(self, path: Path) -> Value | None:
        with suppress(OSError, ValueError, RecursionError):
            data = path.read_bytes()
            if (version := msgspec.json.decode(data, type=_Header).version) != FORMAT_VERSION:
                raise StillmeError(f"{path}: format {version} is unknown; upgrade stillme")
            return msgspec.json.decode(data, type=self.value_type)
        return None
