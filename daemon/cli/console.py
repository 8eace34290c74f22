"""Prints results as text or JSON, and prompts the user on standard error."""

import sys
import textwrap
from argparse import Namespace
from collections.abc import Callable

from ...models.core.errors import StillmeError
from ..events.describe import encode_ascii_json, escape_unprintable, format_event_line
from ..events.event import Event
from ..events.formats import get_renderer

_LINE_WIDTH = 79


def print_result(arguments: Namespace, result: object, *lines: str) -> None:
    """Prints `result` as one JSON line under --json, and `lines` otherwise."""
    if arguments.json:
        print(encode_ascii_json(result), flush=True)
    elif lines:
        print(*map(escape_unprintable, lines), sep="\n", flush=True)


def print_paragraph(text: str) -> None:
    """Prints `text` on standard error, escaped and wrapped. A leading newline gives an empty line."""
    paragraph = textwrap.fill(escape_unprintable(text.removeprefix("\n")), _LINE_WIDTH)
    print("\n" * text.startswith("\n") + paragraph, file=sys.stderr)


def get_event_format(arguments: Namespace) -> str | None:
    """Returns the event format that --format or --json selects, or None for human-readable text."""
    return arguments.format or ("native" if arguments.json else None)


def print_event(arguments: Namespace, event: Event, format_time: Callable[[Event], str]) -> None:
    """Prints `event` in the selected format. Human-readable text starts with `format_time(event)`."""
    if event_format := get_event_format(arguments):
        line = get_renderer(event_format)(event)
    else:
        line = f"{format_time(event)}  {format_event_line(event)}"
    if line:
        print(line, flush=True)


def prompt_yes_no(question: str, noninteractive_command: str) -> bool:
    """Returns whether the user answers yes. At end of input, the error suggests `noninteractive_command`."""
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline() if sys.stdin else ""
    if not answer:
        print(file=sys.stderr)
        raise StillmeError(
            f"no answer on standard input; to agree without a prompt, run `stillme {noninteractive_command}`"
        )
    return answer.strip().lower() in ("y", "yes")


def is_interactive() -> bool:
    """Returns whether standard input is a terminal."""
    return bool(sys.stdin and sys.stdin.isatty())
