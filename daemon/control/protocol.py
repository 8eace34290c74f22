"""The wire format of the control socket.

A client sends a header as one JSON line, and then the command as `size` bytes of JSON. The daemon
replies with one line. After the reply to `watch`, it sends one event per line.
"""

from typing import Annotated, Any

from msgspec import Meta, Struct

PROTOCOL_VERSION = 2
MAX_HEADER_BYTES = 4096
# A command may hold signatures, which include their models.
MAX_COMMAND_BYTES = 2**29
TIMEOUT_SECONDS = 5.0


class RequestHeader(Struct):
    version: int = 1
    secret: str = ""
    size: Annotated[int, Meta(ge=0, le=MAX_COMMAND_BYTES)] = 0


class Reply(Struct):
    version: int = 1
    result: Any = None
    error: str | None = None
    refused: bool = False
    """Whether the error is that the owner has to confirm first."""


def format_version_mismatch(daemon_version: int, client_version: int) -> str:
    return (
        f"the running daemon and this command are different versions of stillme "
        f"(protocol {daemon_version} and {client_version}); "
        "restart the daemon from this one, with `stillme service install` or `stillme run`"
    )
