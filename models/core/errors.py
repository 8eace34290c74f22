"""The exception types for expected failures."""


class StillmeError(Exception):
    """A failure that the user can act on. The message says what to do and never contains samples."""


class WrongKeyError(StillmeError):
    """The data were encrypted with a different key."""


class NotRunningError(StillmeError):
    """The command requires a running daemon."""

    def __init__(self) -> None:
        super().__init__("the daemon is not running; start it with `stillme run`")


class RefusedError(StillmeError):
    """The command is denied until the owner confirms their identity."""
