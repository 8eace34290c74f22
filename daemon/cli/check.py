"""`stillme check` and `stillme follow`. Hooks run `check` at every sudo or ssh, so this imports little."""

import json
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Mapping

from ...config.paths import Home
from ..control.check import DEFAULT_MAX_AGE_SECONDS, OFF, check_owner, stream_states

_RECONNECT_SECONDS = 2.0
_EXIT_NO_DAEMON = 2


def configure_check_parser(parser: ArgumentParser) -> ArgumentParser:
    """Adds the options and the handler of `stillme check` to `parser`, and returns it."""
    parser.set_defaults(handler=run_check)
    parser.add_argument("--json", action="store_true", help="print state, trust, age and reason as JSON")
    exclusive_options = parser.add_mutually_exclusive_group()
    exclusive_options.add_argument(
        "--max-age",
        type=_parse_seconds,
        default=DEFAULT_MAX_AGE_SECONDS,
        metavar="SECONDS",
        help="maximum age of the evidence (default: 60)",
    )
    exclusive_options.add_argument(
        "--unless-doubt", action="store_true", help="fail only in doubt, whether or not the daemon runs"
    )
    return parser


def _parse_seconds(text: str) -> float:
    if not (text.isascii() and text.replace(".", "", 1).isdecimal()):
        raise ArgumentTypeError("expected a number of seconds, such as 60")
    return float(text)


def run_check(arguments: Namespace) -> int:
    result = check_owner(Home.from_environment(), arguments.max_age, unless_doubt=arguments.unless_doubt)
    print(json.dumps(result._asdict()) if arguments.json else f"{result.state}: {result.reason}")
    if result:
        return 0
    return _EXIT_NO_DAEMON if result.state == OFF and not arguments.unless_doubt else 1


def print_state_changes(arguments: Namespace) -> None:
    """Prints each new state until interrupted. While no daemon runs, the state is `off`."""
    previous_line: object = None

    def print_if_changed(state: Mapping[str, object]) -> None:
        nonlocal previous_line
        line = json.dumps(state) if arguments.json else state["line"]
        if line != previous_line:
            print(line, flush=True)
            previous_line = line

    while True:
        for state in stream_states(Home.from_environment()):
            print_if_changed(state)
        print_if_changed({"state": OFF, "line": OFF})
        time.sleep(_RECONNECT_SECONDS)
