"""The `stillme` command: parses the arguments, calls the handler, and maps errors to exit statuses.

Each other module holds one group of commands. `--help` imports all of them, so at the top they import
only what `stillme status` needs; anything slower is imported by the function that uses it.
"""

import gc
import io
import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ...models.core.errors import StillmeError

if TYPE_CHECKING:
    from ..service.sensors import CollectorFactory

EXIT_USAGE_ERROR = 2
EXIT_INTERRUPTED = 130
EXIT_BROKEN_PIPE = 141


def main(argv: Sequence[str] | None = None, create_collector: CollectorFactory | None = None) -> int:
    """Runs the command in `argv`, by default the process's own arguments, and returns its exit status.

    `create_collector` replaces the real sensors.
    """
    arguments = _initialize_command(sys.argv[1:] if argv is None else argv)
    arguments.create_collector = create_collector
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return int(arguments.handler(arguments) or 0)
    except StillmeError as error:
        return _report_error(str(error))
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_BROKEN_PIPE
    except OSError as error:
        return _report_error(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    finally:
        if argv is None:
            # The process exits next. The final garbage collection would take a sixth of a short command.
            gc.freeze()


def _initialize_command(argv: Sequence[str]) -> Namespace:
    """Parses `argv`, and configures logging and threads for its command."""
    command = argv[0] if argv else None
    if command == "check":
        # Fast path: building the main parser and importing logging would take longer than the check.
        from .check import configure_check_parser

        return _parse_arguments(configure_check_parser(ArgumentParser("stillme check")), argv[1:])
    from .arguments import build_parser

    arguments = _parse_arguments(build_parser(command), argv)
    _configure_logging()
    if arguments.command != "train":
        # Inference uses small matrices, so a BLAS thread pool would only cost memory and idle spinning.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    return arguments


def _parse_arguments(parser: ArgumentParser, argv: Sequence[str]) -> Namespace:
    """Like `parse_args`, but escapes control characters when it reports unknown arguments."""
    arguments, unknown_arguments = parser.parse_known_args(argv)
    if unknown_arguments:
        parser.error(f"unrecognized arguments: {_escape_text(' '.join(unknown_arguments))}")
    return arguments


def _configure_logging() -> None:
    import logging

    class EscapingFormatter(logging.Formatter):
        def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
            return _escape_text(super().formatMessage(record))

    handler = logging.StreamHandler()
    handler.setFormatter(EscapingFormatter("%(asctime)s  %(message)s", "%H:%M:%S"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("stillme").setLevel(logging.INFO)


def _report_error(message: str) -> int:
    """Prints `message` on standard error, and returns the exit status."""
    print(f"stillme: {_escape_text(message)}", file=sys.stderr)
    return EXIT_USAGE_ERROR


def _escape_text(text: str) -> str:
    from ..events.describe import escape_unprintable

    return escape_unprintable(text)
