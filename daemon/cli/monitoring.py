"""Commands that show the daemon's state and events: `status`, `check`, `follow`, `watch` and `history`."""

import sys
import time
from argparse import Namespace
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING

from ...config.paths import Home
from ...models.core.errors import NotRunningError, StillmeError
from ..control import client
from ..events.describe import STATE_COLORS, escape_unprintable, format_event_line, format_progress_bar
from ..events.event import ALARM_STATES, Event
from ..events.status import (
    BROKEN_POLICY_MESSAGE,
    LOCK_QUESTION_MESSAGE,
    OutputStatus,
    SensorStatus,
    Status,
    format_status_line,
)
from .check import configure_check_parser, print_state_changes, run_check
from .console import get_event_format, print_event, print_result
from .options import Subparsers, add_command, add_format_option, parse_duration

if TYPE_CHECKING:
    from rich.panel import Panel

_NON_SCORE_KINDS = ("state", "sensor", "action", "audit")
_SPARKLINE_LEVELS = "▁▂▃▄▅▆▇█"
_SPARKLINE_LENGTH = 60


def add_commands(commands: Subparsers) -> None:
    status = add_command(commands, "status", _print_status, "show the running daemon's state")
    status.add_argument("--line", action="store_true", help="one short line, for a status bar")
    configure_check_parser(
        add_command(commands, "check", run_check, "exit with 0 if it is still the owner", has_json=False)
    )
    add_command(commands, "follow", print_state_changes, "print the state at each change, for a status bar")
    add_format_option(add_command(commands, "watch", _watch_events, "follow the running daemon's events"))
    _add_history_parser(commands)


def _print_status(arguments: Namespace) -> None:
    try:
        status = client.get_status(Home.from_environment())
    except NotRunningError:
        if not arguments.line:
            raise
        print("off")
        return
    if arguments.line:
        print(format_status_line(status))
        return
    arming = "armed and protecting" if status.protecting else "armed" if status.armed else "not armed"
    print_result(
        arguments,
        status,
        f"{status.state}, trust {status.trust:.2f}, {arming} (pid {status.pid})",
        *_format_status_notes(status),
        *_format_sensor_lines(status),
        f"  {'session':<10} {status.session}",
        *(f"  output {format_output_status(name, output)}" for name, output in status.outputs.items()),
    )


def _format_status_notes(status: Status) -> Iterator[str]:
    if status.state in ALARM_STATES:
        yield f"Reason: {status.reason}."
    if status.unprotected:
        yield f"Not protecting: {status.unprotected}."
    if status.policy_problem:
        yield BROKEN_POLICY_MESSAGE.capitalize().format(status.policy_problem)
    if status.doubt:
        yield (
            f"An alarm is unresolved (doubt: {status.doubt}). "
            "It is cleared when you are recognized or run `stillme confirm`."
        )
    if status.guest_until:
        yield f"Guest mode is on until {datetime.fromtimestamp(status.guest_until):%H:%M}."
    if status.question:
        yield LOCK_QUESTION_MESSAGE
    if (activity := status.activity) and activity.modality and not activity.result:
        stall_note = activity.reason and f"; no progress, because {activity.reason}"
        yield f"Enrolling {activity.modality}: {activity.progress:.0%}{stall_note}."
    for edit in status.waiting_settings:
        yield f"This settings edit is pending until `stillme config accept`: {edit}"
    for problem in status.store_problems:
        yield f"Storage problem: {problem}"


def _format_sensor_lines(status: Status) -> list[str]:
    return [_format_sensor_status(name, sensor) for name, sensor in status.sensors.items()]


def _format_sensor_status(name: str, sensor: SensorStatus) -> str:
    parts = [f"{sensor.health}: {sensor.detail}" if sensor.detail else sensor.health]
    if sensor.idle_seconds is not None:
        parts.append(f"{sensor.samples:,} samples, the last {sensor.idle_seconds:.0f} s ago")
    if sensor.dropped:
        parts.append(f"{sensor.dropped:,} messages dropped")
    if sensor.progress is None and sensor.health != "off":
        parts.append(f"no signature: run `stillme enroll {name}`")
    elif sensor.progress is not None and sensor.progress < 1:
        parts.append(f"learning {format_progress_bar(sensor.progress)} {sensor.progress:.0%}")
    if sensor.stalled:
        parts.append(f"{'no evidence' if sensor.progress == 1 else 'no progress'}, because {sensor.stalled}")
    return f"  {name:<10} {'; '.join(parts)}"


def format_output_status(name: str, output: OutputStatus) -> str:
    event_counts = {"waiting": output.backlog, "lost": output.dropped}
    parts = [
        output.health,
        *filter(None, [output.detail]),
        *(f"{count:,} {label}" for label, count in event_counts.items() if count),
    ]
    return f"{name}: {'; '.join(parts)}"


def _watch_events(arguments: Namespace) -> None:
    home = Home.from_environment()
    with suppress(KeyboardInterrupt):
        if get_event_format(arguments) or not sys.stdout.isatty():
            for event in _receive_events(home):
                print_event(arguments, event, _format_local_time)
        else:
            _show_live_view(home)


def _receive_events(home: Home) -> Iterator[Event]:
    """Yields the daemon's events until it stops. Raises StillmeError if it disconnects without stopping."""
    for event in client.watch_events(home):
        yield event
        if event.audit == "stopped":
            return
    raise StillmeError("lost the connection to the daemon; its last state no longer holds")


def _show_live_view(home: Home) -> None:
    """Prints changes as scrolling lines, above a panel with the current state."""
    from rich.live import Live
    from rich.text import Text

    recent_scores: deque[Event] = deque(maxlen=_SPARKLINE_LENGTH)
    sensor_lines: list[str] = []
    # `transient` erases the panel at exit, so that a stopped daemon's state does not stay on screen.
    with Live(auto_refresh=False, transient=True) as live:
        for event in _receive_events(home):
            if event.audit != "stopped":
                with suppress(StillmeError):
                    sensor_lines = _format_sensor_lines(client.get_status(home))
            color = STATE_COLORS.get(event.state, "default")
            if event.kind == "score":
                recent_scores.append(event)
            elif event.kind != "heartbeat" and event.progress is None:
                live.console.print(Text(f"{_format_local_time(event)}  {format_event_line(event)}", color))
            live.update(_create_trust_panel(event, color, recent_scores, sensor_lines), refresh=True)


def _create_trust_panel(
    event: Event, color: str, recent_scores: Sequence[Event], sensor_lines: Sequence[str]
) -> Panel:
    from rich.console import Group
    from rich.panel import Panel
    from rich.text import Text

    headline = Text(
        f"{event.state.upper():<10} trust {format_progress_bar(event.trust)} {event.trust:.2f}",
        f"bold {color}",
    )
    if recent_scores:
        sparkline = Text()
        for score in recent_scores:
            level = _SPARKLINE_LEVELS[round(score.trust * (len(_SPARKLINE_LEVELS) - 1))]
            sparkline.append(level, STATE_COLORS.get(score.state))
        sparkline.append(f"  LLR {recent_scores[-1].llr:+.1f}")
    else:
        sparkline = Text("no scores yet", "dim")
    sensors = (Text(escape_unprintable(line.strip())) for line in sensor_lines)
    return Panel(Group(headline, sparkline, *sensors), border_style=color)


def _add_history_parser(commands: Subparsers) -> None:
    parser = add_command(commands, "history", _print_history, "show past events")
    add_format_option(parser)
    parser.add_argument("--since", type=parse_duration, metavar="DURATION", help="such as 2h or 7d")
    parser.add_argument(
        "--kind",
        nargs="+",
        choices=("score", *_NON_SCORE_KINDS),
        help="default: all but score; with --json, all",
    )


def _print_history(arguments: Namespace) -> None:
    from ..control.local_host import read_effective_settings
    from ..events.enrichment import EventEnricher
    from ..store.history import History

    home, event_format = Home.from_environment(), get_event_format(arguments)
    start_time = time.time() - arguments.since if arguments.since else 0
    kinds = arguments.kind or (() if event_format == "native" else _NON_SCORE_KINDS)
    # Events stored by 0.1.0 have no id, host or episode, which the non-native formats need.
    enricher = EventEnricher(read_effective_settings(home)) if event_format not in (None, "native") else None
    with closing(History(home)) as history:
        for stored_event in history.read_events(start_time, kinds):
            event = (
                enricher.add_identifiers(stored_event) if enricher and not stored_event.id else stored_event
            )
            print_event(arguments, event, partial(_format_local_time, pattern="%Y-%m-%d %H:%M:%S"))


def _format_local_time(event: Event, pattern: str = "%H:%M:%S") -> str:
    return datetime.fromisoformat(event.time or "").astimezone().strftime(pattern)
