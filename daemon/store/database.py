"""The base class of the SQLite databases: connects, checks the version, and wraps errors in StillmeError."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from ...config.paths import Home
from ...models.core.errors import StillmeError


class DatabaseUnavailableError(StillmeError):
    """A possibly transient failure: the disk is full or failing, or another process holds the lock."""


class Database:
    """A lazily opened connection. Each thread needs its own instance."""

    def __init__(self, home: Home, name: str, version: int, schema: str, main_table: str) -> None:
        """Takes as `main_table` a table that has rows once the daemon has published an event."""
        self._main_table = main_table
        self.path = home.private_directory / f"{name}.sqlite"
        self._home, self._name, self._version, self._schema = home, name, version, schema
        self._connection: sqlite3.Connection | None = None
        self._inode, self._is_exclusive = 0, False

    @contextmanager
    def open_transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._get_connection() as connection:
                yield connection
        except (sqlite3.Error, msgspec.DecodeError, OSError) as error:
            self.close()
            is_transient = isinstance(error, sqlite3.OperationalError | OSError)
            message = f"{self.path}: {getattr(error, 'strerror', None) or error}"
            raise (DatabaseUnavailableError if is_transient else StillmeError)(message) from None
        finally:
            if self._is_exclusive:
                self.close()

    def check_integrity(self, *, expects_rows: bool) -> None:
        """Raises StillmeError if the file is corrupt, or if it is empty and `expects_rows` is set."""
        with self.open_transaction() as connection:
            (result,) = connection.execute("PRAGMA quick_check(1)").fetchone()
            has_rows = connection.execute(f"SELECT 1 FROM {self._main_table} LIMIT 1").fetchone()
        if result != "ok":
            raise StillmeError(f"{self.path}: the file is damaged; stop stillme and move it away")
        if expects_rows and not has_rows:
            raise StillmeError(f"{self.path}: the file was missing or empty, so its earlier events are lost")

    def purge_deleted_rows(self) -> None:
        """Removes the remaining bytes of deleted rows from the file and its write-ahead log."""
        with self.open_transaction() as connection:
            is_busy, *_ = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
            if not is_busy:
                return
            # A reader can block the checkpoint indefinitely, so replace the file; it keeps the old inode.
            new_path = self.path.with_name(f"{self.path.name}-fresh")
            new_path.unlink(missing_ok=True)
            new_path.touch(0o600)
            connection.execute("VACUUM INTO ?", (str(new_path),))
            for suffix in ("wal", "shm"):
                Path(f"{self.path}-{suffix}").unlink(missing_ok=True)
            new_path.replace(self.path)

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection, self._is_exclusive = None, False

    def _get_connection(self) -> sqlite3.Connection:
        if not self.path.exists():
            # Touch only a missing file: closing any descriptor of a file drops this process's locks on it.
            self._home.create_directory(self._home.private_directory)
            self.path.touch(0o600)
        inode = self.path.stat().st_ino
        if self._connection and inode == self._inode:
            return self._connection
        self._inode = inode
        try:
            return self._open_connection(is_exclusive=False)
        except sqlite3.OperationalError as error:
            if not error.sqlite_errorname.startswith("SQLITE_IOERR_SHM"):
                raise
            # The shared-memory file needs disk space. An exclusive connection for one transaction does not.
            return self._open_connection(is_exclusive=True)

    def _open_connection(self, *, is_exclusive: bool) -> sqlite3.Connection:
        self.close()
        # On a read-only file system SQLite cannot create its write-ahead log, so it needs `immutable=1`.
        is_immutable = not os.access(self.path.parent, os.W_OK) and not Path(f"{self.path}-wal").exists()
        location = f"{self.path.as_uri()}?immutable=1" if is_immutable else self.path
        # The timeout is short because waiting for another writer blocks the daemon's event loop.
        self._connection = connection = sqlite3.connect(location, timeout=0.5, uri=is_immutable)
        self._is_exclusive = is_exclusive
        connection.execute(f"PRAGMA locking_mode = {'EXCLUSIVE' if is_exclusive else 'NORMAL'}")
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        if version > self._version:
            self.close()
            raise StillmeError(f"{self.path}: {self._name} format {version} is unknown; upgrade stillme")
        if not version:
            # Lets the file shrink after a backlog. This pragma must precede any other write.
            connection.execute("PRAGMA auto_vacuum = FULL")
        connection.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA secure_delete = ON;"
            "PRAGMA cache_size = -256;"
        )
        if not version:
            connection.executescript(f"{self._schema}; PRAGMA user_version = {self._version};")
        return connection
