"""The address of a daemon socket, which only its owner can connect to.

It is a Unix socket in a private directory. Python has none on Windows, so there it is a loopback
port, and a secret that only the owner can read replaces the directory's permissions.
"""

import socket
from contextlib import chdir
from pathlib import Path

from ...config.paths import Home

HAS_UNIX_SOCKETS = hasattr(socket, "AF_UNIX")
MAX_SOCKET_PATH_BYTES = 100


class Endpoint:
    def __init__(self, home: Home, *, read_only: bool = False, unix: bool = HAS_UNIX_SOCKETS) -> None:
        self._home, self._is_unix = home, unix
        base_path = home.read_only_directory / "state" if read_only else home.private_directory / "control"
        self._path: Path = base_path.with_suffix(".sock" if unix else ".port")

    def listen(self) -> tuple[socket.socket, str]:
        """Returns the socket and the secret that clients must send. The caller holds the control lock."""
        directory = self._home.create_directory(self._path.parent)
        self.remove_file()
        if not self._is_unix:
            # Imported here, since `stillme check` has to start quickly.
            import secrets

            from ...config.files import write_atomically

            listener, secret = socket.create_server(("127.0.0.1", 0)), secrets.token_hex(16)
            write_atomically(self._path, f"{listener.getsockname()[1]} {secret}".encode())
            return listener, secret
        listener = socket.socket(socket.AF_UNIX)
        # Bound by a relative path, since a socket's path may have only about 100 bytes.
        with chdir(directory):
            listener.bind(self._path.name)
        self._path.chmod(0o600)
        listener.listen()
        return listener, ""

    def connect(self) -> tuple[socket.socket, str]:
        if not self._is_unix:
            port, secret = self._path.read_text().split()
            return socket.create_connection(("127.0.0.1", int(port))), secret
        connection = socket.socket(socket.AF_UNIX)
        try:
            if len(bytes(self._path)) <= MAX_SOCKET_PATH_BYTES:
                connection.connect(str(self._path))
            else:
                with chdir(self._path.parent):
                    connection.connect(self._path.name)
        except OSError:
            connection.close()
            raise
        return connection, ""

    def remove_file(self) -> None:
        self._path.unlink(missing_ok=True)
