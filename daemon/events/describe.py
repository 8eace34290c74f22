"""Formats events and untrusted strings as single lines of text."""

import json

import msgspec

from .event import Event

STATE_COLORS = {"trusted": "green", "suspect": "yellow", "untrusted": "red", "learning": "cyan"}
_PROGRESS_BAR_WIDTH = 20


def format_progress_bar(fraction: float) -> str:
    return f"[{'#' * round(fraction * _PROGRESS_BAR_WIDTH):.<{_PROGRESS_BAR_WIDTH}}]"


def escape_unprintable(text: str) -> str:
    """Escapes control characters, so that `text` cannot inject terminal commands or extra log lines."""
    return (
        text
        if text.isprintable()
        else "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
    )


def encode_ascii_json(value: object) -> str:
    """Encodes `value` as compact, ASCII-only JSON, which is safe to print on any terminal."""
    return json.dumps(msgspec.to_builtins(value), separators=(",", ":"))


def format_event_line(event: Event) -> str:
    """Formats `event` in aligned columns, for the terminal and the log."""
    return escape_unprintable(
        f"{event.state:<9}  trust {event.trust:.2f}  {_format_event_detail(event)}".rstrip()
    )


def format_event_summary(event: Event) -> str:
    """Formats `event` without column padding, for the message fields of other tools."""
    return escape_unprintable(
        f"{event.state}, trust {event.trust:.2f}: {_format_event_detail(event) or event.kind}"
    )


def _format_event_detail(event: Event) -> str:
    if event.kind == "score":
        detail = f"{event.modality} LLR {event.llr:+.1f}" + (
            f", not counted: {event.flaw}" if event.flaw else ""
        )
        detail += f", the mean of {event.scores} scores in a minute" if event.scores else ""
    elif event.kind == "state":
        shares = ", ".join(
            f"{modality} {share:.0%}" for modality, share in (event.shares or {}).items() if share
        )
        detail = f"was {event.previous}: {event.reason}" + (f" ({shares})" if shares else "")
    elif event.progress is not None:
        detail = f"learning {event.modality} {format_progress_bar(event.progress)} {event.progress:.0%}"
        detail += f"; no progress, because {event.reason}" if event.reason else ""
    elif event.kind == "action" and not event.ok:
        detail = f"{event.action} failed: {event.reason}"
    elif event.kind == "sensor":
        detail = f"{event.modality} is {event.health}: {event.reason}"
    else:
        detail = event.reason or ""
    return detail
