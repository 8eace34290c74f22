"""Downsamples events for display, and renders a replay report as one self-contained HTML file."""

import re
from base64 import b64encode
from collections import deque
from collections.abc import Sequence
from hashlib import sha256
from importlib.resources import files
from operator import itemgetter
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ..events.describe import escape_unprintable
from ..events.event import Event

MAX_SAMPLED_SCORES = 4000
MAX_PRIORITY_EVENTS = 30_000
_CLEARED_FIELDS = dict.fromkeys(
    ("id", "host", "user", "version", "models", "settings", "overview", "recording")
)
_REPORT_TITLE = "<title>stillme replay</title>"
# In dependency order.
_REPORT_MODULES = ("dom", "format", "timeline", "report")


class EventDigest:
    """A bounded selection of events for display.

    Scores outside alarm episodes are sampled evenly. Changes and scores inside episodes have priority:
    the latest `MAX_PRIORITY_EVENTS` of them are all kept.
    """

    def __init__(self) -> None:
        self._sampled_scores: list[tuple[int, Event]] = []
        self._priority_events: deque[tuple[int, Event]] = deque(maxlen=MAX_PRIORITY_EVENTS)
        self._event_count = self._routine_score_count = 0
        self._stride = 1

    def add(self, event: Event) -> None:
        if event.kind in ("sensor", "heartbeat"):
            return
        self._event_count += 1
        if event.kind != "score" or event.episode:
            self._priority_events.append((self._event_count, event))
            return
        if self._routine_score_count % self._stride == 0:
            self._sampled_scores.append((self._event_count, event))
        self._routine_score_count += 1
        if len(self._sampled_scores) > MAX_SAMPLED_SCORES:
            self._sampled_scores, self._stride = self._sampled_scores[::2], 2 * self._stride

    def to_dict(self) -> dict[str, object]:
        """Returns the kept `events` in order, and the number of oldest priority events that were `omitted`.

        If any were omitted, `events` starts at the oldest priority event that was kept.
        """
        omitted_count = self._event_count - self._routine_score_count - len(self._priority_events)
        first_index = self._priority_events[0][0] if omitted_count else 0
        indexed_events = sorted([*self._sampled_scores, *self._priority_events], key=itemgetter(0))
        events = [
            replace(event, **_CLEARED_FIELDS) for index, event in indexed_events if index >= first_index
        ]
        return {"events": events, "omitted": omitted_count}


def is_report_file(path: Path) -> bool:
    with path.open("rb") as file:
        return _REPORT_TITLE.encode() in file.read(1000)


def render_report(recordings: Sequence[tuple[str, EventDigest]]) -> bytes:
    """Returns the HTML report for `recordings`, which are pairs of a name and a digest."""
    page_directory = files(f"{__package__}.page")
    style = (page_directory / "style.css").read_text(encoding="utf-8")
    # An inline script cannot import the page's modules, so concatenate them and remove their imports.
    modules = ((page_directory / f"{name}.js").read_text(encoding="utf-8") for name in _REPORT_MODULES)
    script = re.sub(r"(?m)^import [^;]*;\n", "", "\n".join(modules))
    digests = [{"name": escape_unprintable(name), **digest.to_dict()} for name, digest in recordings]
    # Escape "<", so that a recording's name cannot close the script element that holds the data.
    data = msgspec.json.encode(digests).decode().replace("<", "\\u003c")
    script_hash, style_hash = _compute_csp_hash(script), _compute_csp_hash(style)
    policy = f"default-src 'none'; script-src '{script_hash}'; style-src '{style_hash}'"
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{policy}">
{_REPORT_TITLE}
<style>{style}</style>
<header><h1>stillme <span class="muted">replay</span></h1></header>
<main></main>
<script type="application/json" id="data">{data}</script>
<script type="module">{script}</script>
</html>
""".encode()


def _compute_csp_hash(text: str) -> str:
    """Returns the Content-Security-Policy hash source that allows `text` as an inline script or style."""
    return f"sha256-{b64encode(sha256(text.encode()).digest()).decode()}"
