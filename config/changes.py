"""Describes settings and their changes as text, without quoting headers, hook arguments or URL paths."""

from collections.abc import Iterator
from urllib.parse import urlsplit

from msgspec import Struct
from msgspec.structs import asdict

from .outputs import (
    AnyOutput,
    CaepOutput,
    FileOutput,
    MqttOutput,
    PrometheusOutput,
    SyslogOutput,
    WebhookOutput,
)
from .settings import Hook, Settings


def describe_changes(before: Settings, after: Settings) -> list[str]:
    """Returns one phrase for each changed setting, such as `trust.sensitivity: balanced to relaxed`."""
    return [*_describe_field_changes(before, after), *_describe_output_changes(before, after)]


def _describe_field_changes(before: Struct, after: Struct, prefix: str = "") -> Iterator[str]:
    for name, new_value in asdict(after).items():
        old_value = getattr(before, name)
        if isinstance(new_value, Struct):
            yield from _describe_field_changes(old_value, new_value, f"{name}.")
        elif old_value != new_value and name != "outputs":
            yield f"{prefix}{name}: {_format_value(old_value)} to {_format_value(new_value)}"


def _format_value(value: object) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_format_value, value))}]"
    if isinstance(value, Hook):
        return value.command[0]
    return value if isinstance(value, str) else "unset" if value is None else str(value).lower()


def _describe_output_changes(before: Settings, after: Settings) -> Iterator[str]:
    old_outputs, new_outputs = (
        {output.label: asdict(output) for output in settings.outputs} for settings in (before, after)
    )
    for label in old_outputs | new_outputs:
        if label not in old_outputs or label not in new_outputs:
            yield f"outputs: {label} {'added' if label in new_outputs else 'removed'}"
        elif old_outputs[label] != new_outputs[label]:
            changed_names = (
                name for name, value in new_outputs[label].items() if old_outputs[label].get(name) != value
            )
            yield f"outputs: {label} with another {', '.join(changed_names)}"


def describe_destinations(settings: Settings) -> str:
    """Returns the destinations of all outputs as text, or "" if there are no outputs."""
    return ", ".join(dict.fromkeys(map(_describe_destination, settings.outputs)))


def _describe_destination(output: AnyOutput) -> str:
    match output:
        case FileOutput(path=path):
            return f"the file {path}"
        case SyslogOutput(host=host) | MqttOutput(broker=host):
            return f"{host} ({output.type})"
        case WebhookOutput(url=url) | CaepOutput(url=url):
            receiver_host = urlsplit(url).hostname if isinstance(url, str) else "an address kept secret"
            return f"{receiver_host} ({output.type})"
        case PrometheusOutput(address=address, port=port):
            return f"whoever can reach {address}:{port} (prometheus)"
    return "the system's journal"
