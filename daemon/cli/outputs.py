"""Commands for sending events elsewhere and for monitoring many hosts: `outputs` and `fleet`."""

import json
import os
import re
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import asdict, replace

from ...config.outputs import TOPIC_ROOT, AnyOutput, CaepOutput, MqttOutput
from ...config.paths import Home
from ...models.core.errors import NotRunningError, StillmeError
from ..control import client
from ..events.describe import encode_ascii_json
from ..events.event import Event
from ..events.formats import create_json_schema
from ..events.status import OutputStatus
from .console import print_result
from .monitoring import format_output_status
from .options import Subparsers, add_command, add_mqtt_transport_options, parse_duration

if TYPE_CHECKING:
    from ...config.settings import Settings
    from ..fleet.registry import HostRegistry
    from ..fleet.report import RowFilter
    from ..fleet.subscription import FleetSubscription
    from ..outputs.sender import Origin

_NO_OUTPUTS_MESSAGE = "the settings define no output; docs/outputs.md shows how to add one"
_PASSWORD_VARIABLE = "STILLME_FLEET_PASSWORD"
_REDRAW_INTERVAL_SECONDS = 0.25
# Maps a fragment of a validation error of MqttOutput to a message in terms of the command line.
_FLEET_VALIDATION_MESSAGES = {
    "$.broker": "BROKER is a host name or address, with or without :PORT",
    "$.topic": "--topic takes no wildcard or final /",
    "tls:": "--plain-tcp takes no certificates",
}


def add_commands(commands: Subparsers) -> None:
    _add_outputs_parser(commands)
    _add_fleet_parser(commands)


def _add_outputs_parser(commands: Subparsers) -> None:
    parser = add_command(commands, "outputs", _list_outputs, "list and test the event outputs")
    actions = parser.add_subparsers(metavar="ACTION")
    add_command(actions, "list", _list_outputs, "show each output's health and backlog")
    test = add_command(actions, "test", _test_outputs, "send a marked test event, and report the result")
    test.add_argument("names", nargs="*", metavar="NAME", help="default: all")
    add_command(
        actions, "keys", _print_public_keys, "print the public keys of the CAEP outputs, as a JWK set"
    )
    add_command(actions, "schema", _print_event_schema, "print the JSON Schema of a native event")


def _list_outputs(arguments: Namespace) -> None:
    from ..control.local_host import read_effective_settings
    from ..outputs.backlog import Backlog
    from ..store.outbox import Outbox

    home = Home.from_environment()
    outputs, live_statuses = read_effective_settings(home).outputs, {}
    with suppress(NotRunningError):
        live_statuses = client.get_status(home).outputs
    if not outputs:
        print(_NO_OUTPUTS_MESSAGE, file=sys.stderr)
    with closing(Outbox(home)) as outbox:
        for output in outputs:
            status = live_statuses.get(output.label) or OutputStatus(
                "off", "", len(Backlog(output, outbox)), 0
            )
            result = {"output": output.label, "type": output.type, **asdict(status)}
            print_result(arguments, result, format_output_status(output.label, status))


def _test_outputs(arguments: Namespace) -> int:
    from concurrent.futures import ThreadPoolExecutor

    from ..control.local_host import create_standalone_event, read_effective_settings
    from ..events.enrichment import EventEnricher, get_host_and_user
    from ..outputs.sender import Origin

    home = Home.from_environment()
    settings = read_effective_settings(home)
    outputs = _select_outputs(settings, arguments.names)
    event = create_standalone_event(
        "audit", audit="test", reason="a test from `stillme outputs test`; nothing has happened"
    )
    event = EventEnricher(settings).enrich_event(replace(event, test=True))
    origin = Origin(home, *get_host_and_user(settings), partial(client.get_status, home))
    has_failed = False
    with ThreadPoolExecutor(len(outputs)) as executor:
        attempts = executor.map(partial(_send_test_event, origin, event), outputs)
        for output, (is_ok, detail) in zip(outputs, attempts, strict=True):
            has_failed |= not is_ok
            result = {
                "output": output.label,
                "type": output.type,
                "ok": is_ok,
                "detail": detail,
                "id": event.id,
            }
            print_result(arguments, result, f"{'ok' if is_ok else 'FAIL':<5} {output.label:<12} {detail}")
    return int(has_failed)


def _select_outputs(settings: Settings, names: list[str]) -> list[AnyOutput]:
    """Returns the outputs whose labels are `names`, or all outputs if `names` is empty."""
    outputs_by_label = {output.label: output for output in settings.outputs}
    if not outputs_by_label:
        raise StillmeError(_NO_OUTPUTS_MESSAGE)
    if unknown_names := [name for name in names if name not in outputs_by_label]:
        raise StillmeError(
            f"no output is named {unknown_names[0]}; expected one of: {', '.join(outputs_by_label)}"
        )
    return [outputs_by_label[name] for name in names or outputs_by_label]


def _send_test_event(origin: Origin, event: Event, output: AnyOutput) -> tuple[bool, str]:
    """Returns whether `event` was delivered, and a description of the result."""
    from ..outputs.sender import create_sender, format_delivery_error

    try:
        with closing(create_sender(output, origin)) as sender:
            return True, sender.test(event)
    except Exception as error:  # noqa: BLE001 - the daemon also reports every delivery error
        return False, format_delivery_error(error)


def _print_public_keys(_arguments: Namespace) -> None:
    from ..control.local_host import read_effective_settings
    from ..outputs.caep import create_public_jwk, load_signing_key

    home = Home.from_environment()
    outputs = [output for output in read_effective_settings(home).outputs if isinstance(output, CaepOutput)]
    if not outputs:
        raise StillmeError("the settings define no caep output, so there is no key")
    print(json.dumps({"keys": [create_public_jwk(load_signing_key(output, home)) for output in outputs]}))


def _print_event_schema(_arguments: Namespace) -> None:
    print(json.dumps(create_json_schema(), indent=2))


def _add_fleet_parser(commands: Subparsers) -> None:
    parser = add_command(commands, "fleet", _show_fleet, "show every desktop that reports to an MQTT broker")
    parser.add_argument("broker", metavar="BROKER", help="its host name or address, or HOST:PORT")
    add_mqtt_transport_options(parser)
    parser.add_argument("--topic", help="as in the desktops' settings (default: stillme/hosts)")
    parser.add_argument("--username")
    for name, help_text in (
        ("password", f"or set {_PASSWORD_VARIABLE}"),
        ("ca", "default: the system's certificate authorities"),
        ("certificate", "the client certificate"),
        ("key", "the client certificate's private key"),
    ):
        parser.add_argument(f"--{name}-file", metavar="FILE", help=help_text)
    parser.add_argument(
        "--silent-after", type=parse_duration, default=30, metavar="DURATION", help="default: 30s"
    )
    parser.add_argument(
        "--where",
        action="append",
        default=[],
        metavar="FIELD=PATTERN",
        help="only matching hosts, such as protecting=false or host=lab-*",
    )
    parser.add_argument(
        "--summary", action="store_true", help="report whether all hosts may be armed, and exit"
    )
    parser.add_argument("--once", action="store_true", help="print each host once, and exit")


def _show_fleet(arguments: Namespace) -> int:
    from ..fleet.registry import HostRegistry
    from ..fleet.report import RowFilter, format_fleet_summary, format_row_cells, summarize_fleet
    from ..fleet.subscription import FleetSubscription

    hosts, row_filter = HostRegistry(arguments.silent_after), RowFilter(arguments.where)
    # The file paths come from the command line, so they are relative to the working directory.
    subscription = FleetSubscription(_create_broker_settings(arguments), Home.from_directory(Path()), hosts)
    with suppress(KeyboardInterrupt), closing(subscription.poll_updates()) as updates:
        if arguments.summary:
            next(updates)
            summary = summarize_fleet(list(filter(row_filter.matches, hosts.get_rows())))
            print_result(arguments, summary, *format_fleet_summary(summary))
            return int(not summary.may_arm_everyone)
        if sys.stdout.isatty() and not arguments.json and not arguments.once:
            _show_live_table(updates, hosts, subscription, row_filter)
            return 0
        for _ in updates:
            rows = row_filter.filter_changed_rows(hosts.pop_changed_rows())
            lines = (
                encode_ascii_json(row) if arguments.json else "\t".join(format_row_cells(row)) for row in rows
            )
            sys.stdout.writelines(f"{line}\n" for line in lines)
            sys.stdout.flush()
            if arguments.once:
                if not hosts.get_rows():
                    print("no hosts; check --topic, and that this login may read it", file=sys.stderr)
                break
    return 0


def _create_broker_settings(arguments: Namespace) -> MqttOutput:
    password = {"env": _PASSWORD_VARIABLE} if _PASSWORD_VARIABLE in os.environ else None
    if arguments.password_file:
        password = {"file": arguments.password_file}
    if password and not arguments.username:
        raise StillmeError("a password needs --username")
    names = ("broker", "port", "username", "ca_file", "certificate_file", "key_file")
    fields = {name: getattr(arguments, name) for name in names}
    fields |= {"topic": arguments.topic or TOPIC_ROOT, "tls": not arguments.plain_tcp, "password": password}
    if host_and_port := re.fullmatch(r"([\w.-]+):(\d{1,9})", arguments.broker):
        fields |= {"broker": host_and_port[1], "port": arguments.port or int(host_and_port[2])}
    try:
        return msgspec.convert(fields, MqttOutput)
    except msgspec.ValidationError as error:
        messages = (text for fragment, text in _FLEET_VALIDATION_MESSAGES.items() if fragment in str(error))
        raise StillmeError(next(messages, str(error))) from None


def _show_live_table(
    updates: Iterator[None], hosts: HostRegistry, subscription: FleetSubscription, row_filter: RowFilter
) -> None:
    from rich.live import Live

    from ..fleet.report import create_fleet_table

    # The alternate screen is discarded at exit, so that no stale state stays visible.
    with Live(auto_refresh=False, screen=True) as live:
        last_draw_time = 0.0
        for _ in updates:
            if time.monotonic() - last_draw_time >= _REDRAW_INTERVAL_SECONDS:
                hosts.pop_changed_rows()
                warnings = [subscription.error_message] if subscription.error_message else []
                if hosts.ignored_message_count:
                    warnings.append(f"{hosts.ignored_message_count:,} messages could not be used")
                rows = list(filter(row_filter.matches, hosts.get_rows()))
                live.update(create_fleet_table(rows, live.console.height, warnings), refresh=True)
                last_draw_time = time.monotonic()
