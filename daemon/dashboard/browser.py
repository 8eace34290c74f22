"""Opens the dashboard in the user's browser, with a URL that is safe to expose on a command line."""

import os
import secrets
import socket
import subprocess
import sys
import time
import webbrowser

from ...collectors import procfs
from ..actions.programs import build_unsandboxed_command, is_sandboxed

TICKET_LIFETIME_SECONDS = 120


class TicketStore:
    """Single-use login tickets, valid for TICKET_LIFETIME_SECONDS and only for this user's connections."""

    def __init__(self) -> None:
        self._expiry_times: dict[str, float] = {}

    def issue_ticket(self) -> str:
        self._expiry_times = {
            ticket: expiry_time
            for ticket, expiry_time in self._expiry_times.items()
            if expiry_time > time.monotonic()
        }
        self._expiry_times[ticket := secrets.token_urlsafe(24)] = time.monotonic() + TICKET_LIFETIME_SECONDS
        return ticket

    def redeem_ticket(self, ticket: str, connection: socket.socket) -> bool:
        """Returns whether `ticket` is valid, and consumes it unless `connection` is from another user."""
        return (
            ticket in self._expiry_times
            and _is_peer_current_user(connection)
            and self._expiry_times.pop(ticket) > time.monotonic()
        )


def _is_peer_current_user(connection: socket.socket) -> bool:
    # On Linux, any user can read the ticket from the browser's command line and try to redeem it first.
    if sys.platform != "linux":
        return True
    (_, client_port), (_, server_port) = connection.getpeername(), connection.getsockname()
    return os.getuid() in procfs.find_loopback_socket_uids(client_port, server_port)


def open_in_browser(url: str) -> bool:
    """Opens `url` in the default browser, and returns whether that succeeded."""
    # As a child of the daemon, the browser would inherit the unit's sandbox and crash.
    if is_sandboxed():
        command = build_unsandboxed_command(["xdg-open", url])
        return not subprocess.run(command, stdin=subprocess.DEVNULL).returncode
    return webbrowser.open(url)
