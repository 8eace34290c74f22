"""Options, argument types and argument checks that several command groups share."""

import math
import re
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace, _SubParsersAction
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

from ...config.values import Format
from ...models.core.errors import StillmeError

type Subparsers = _SubParsersAction[ArgumentParser]
type Handler = Callable[[Namespace], int | None]
"""Runs a command, and returns its exit status. None means 0."""

RECORDING_LIST_OPTIONS: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "REC"}
_MAX_PORT = 65_535
_MAX_INTEGER_DIGITS = 9
_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_DURATION_TERM = (
    r"(\d{1,9}(?:\.\d+)?)\s*(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:ours?|rs?)?|d(?:ays?)?)\s*"
)


def add_command(
    commands: Subparsers, name: str, handler: Handler, summary: str, *, has_json: bool = True
) -> ArgumentParser:
    """Adds the subcommand `name`, with a --json option if `has_json`, and returns its parser."""
    parser = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
    parser.set_defaults(handler=handler)
    if has_json:
        parser.add_argument("--json", action="store_true", default=SUPPRESS, help="print JSON Lines")
    return parser


def add_format_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--format", type=str.lower, choices=get_args(Format), help="one event per line; native equals --json"
    )


def add_columns_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--columns",
        metavar="NAME=VALUE,...",
        help="column mapping for a table of keystrokes, such as key=Taste,press=Start,unit=s",
    )


def add_mqtt_transport_options(parser: ArgumentParser) -> None:
    parser.add_argument("--port", type=_parse_port, help="default: 8883, or 1883 with --plain-tcp")
    parser.add_argument("--plain-tcp", action="store_true", help="no TLS: the network can read everything")


def parse_duration(text: str) -> float:
    """Parses a duration into seconds. A bare number could be seconds or minutes, so it is rejected."""
    normalized = text.strip().lower()
    terms = (
        re.findall(_DURATION_TERM, normalized) if re.fullmatch(f"(?:{_DURATION_TERM})+", normalized) else []
    )
    if seconds := sum(float(number) * _SECONDS_PER_UNIT[unit[0]] for number, unit in terms):
        return float(seconds)
    raise ArgumentTypeError(f"{text!r} is not a duration with a unit, such as 90s, 15m, 1h30m or 7d")


def parse_positive_float(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise ArgumentTypeError(f"{text!r} is not a number above 0")


def parse_nonnegative_int(text: str) -> int:
    if not text.isdecimal() or len(text) > _MAX_INTEGER_DIGITS:
        raise ArgumentTypeError(
            f"{text!r} is not a non-negative integer of at most {_MAX_INTEGER_DIGITS} digits"
        )
    return int(text)


def parse_positive_int(text: str) -> int:
    parse_positive_float(text)
    return parse_nonnegative_int(text)


def _parse_port(text: str) -> int:
    if parse_positive_int(text) > _MAX_PORT:
        raise ArgumentTypeError(f"{text} is not a port number; expected 1 to {_MAX_PORT}")
    return int(text)


def validate_output_path(path: Path, can_overwrite: Callable[[Path], bool]) -> None:
    """Raises StillmeError if `path` cannot be created, or is a non-empty file that fails `can_overwrite`.

    Commands call this before their slow work, so that they do not fail at the end.
    """
    if path.is_dir() or not path.parent.is_dir():
        raise StillmeError(f"{path}: expected a file name in a directory that exists")
    if path.exists() and path.stat().st_size and not can_overwrite(path):
        raise StillmeError(f"{path} already exists and is another type of file; choose another name")
