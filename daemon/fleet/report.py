"""Filters, summarizes and tabulates the hosts of a fleet."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from fnmatch import fnmatchcase

from msgspec import Struct
from rich import box
from rich.console import Group
from rich.table import Column, Table
from rich.text import Text

from ...models.core.errors import StillmeError
from ..events.describe import STATE_COLORS, escape_unprintable
from ..events.event import DEGRADED_HEALTH_VALUES
from .registry import HostRow

_MAX_LISTED_VALUES = 8
_COLUMN_HEADERS = ("Host", "User", "State", "Trust", "Last event", "Notes", "Locking", "Version", "Policy")


class RowFilter:
    """Selects the rows that satisfy all `--where` conditions: FIELD=PATTERN or FIELD!=PATTERN."""

    def __init__(self, conditions: Sequence[str]) -> None:
        self._conditions, self._matching_keys = [], set[tuple[str, str]]()
        for condition in conditions:
            name, separator, pattern = condition.lower().partition("=")
            field = name.removesuffix("!").strip().replace("-", "_")
            if not separator or field not in HostRow.__struct_fields__:
                raise StillmeError(
                    f"--where takes FIELD=PATTERN or FIELD!=PATTERN, got {condition!r}; "
                    f"FIELD is one of: {', '.join(HostRow.__struct_fields__)}"
                )
            self._conditions.append((field, pattern.strip(), not name.endswith("!")))

    def matches(self, row: HostRow) -> bool:
        return all(
            any(fnmatchcase(text.lower(), pattern) for text in _get_match_strings(getattr(row, field)))
            == should_match
            for field, pattern, should_match in self._conditions
        )

    def filter_changed_rows(self, rows: Iterable[HostRow]) -> list[HostRow]:
        """Returns the rows that match, and those that matched at their previous change but no longer do."""
        selected_rows = []
        for row in rows:
            key, is_match = (row.host, row.user), self.matches(row)
            if is_match or key in self._matching_keys:
                selected_rows.append(row)
                (self._matching_keys.add if is_match else self._matching_keys.discard)(key)
        return selected_rows


def _get_match_strings(field_value: object) -> list[str]:
    """Returns the strings that a pattern is tested against. A dict entry gives `VALUE` and `KEY:VALUE`."""
    if isinstance(field_value, dict):
        return [text for key, value in field_value.items() for text in (value, f"{key}:{value}")]
    if isinstance(field_value, list):
        return field_value
    return ["null" if field_value is None else str(field_value)]


class FleetSummary(Struct):
    """The result of `stillme fleet --summary`."""

    may_arm_everyone: bool
    hosts: int
    ready: int
    not_ready: dict[str, int]
    """The number of hosts for each unmet requirement."""
    silent: int
    armed: int
    protecting: int
    lock_untried: int
    policy_broken: int
    hours: float
    alarms: int
    overruled: int
    versions: dict[str, int]
    policies: dict[str, int]


def summarize_fleet(rows: Sequence[HostRow]) -> FleetSummary:
    """Aggregates `rows`. A silent or offline host is counted according to its last message."""
    ready_count = sum(not row.not_ready for row in rows)
    return FleetSummary(
        may_arm_everyone=0 < ready_count == len(rows),
        hosts=len(rows),
        ready=ready_count,
        not_ready=_count_values(requirement for row in rows for requirement in row.not_ready),
        silent=sum(row.silent for row in rows),
        armed=sum(bool(row.armed) for row in rows),
        protecting=sum(row.protecting for row in rows),
        lock_untried=sum(row.lock == "untried" for row in rows),
        policy_broken=sum(row.policy_broken for row in rows),
        hours=round(sum(row.hours for row in rows), 1),
        alarms=sum(row.alarms for row in rows),
        overruled=sum(row.overruled for row in rows),
        versions=_count_values(row.version or "unknown" for row in rows),
        policies=_count_values(row.policy or "none" for row in rows),
    )


def _count_values(values: Iterable[str]) -> dict[str, int]:
    return dict(Counter(values).most_common())


def format_fleet_summary(summary: FleetSummary) -> Iterator[str]:
    verdict = "Yes" if summary.may_arm_everyone else "Not yet"
    yield f"May we arm everyone? {verdict}: {summary.ready:,} of {summary.hosts:,} are ready."
    yield from (f"  {count:>7,}  {requirement}" for requirement, count in summary.not_ready.items())
    yield f"Hosts: {summary.armed:,} armed, {summary.protecting:,} protecting, {summary.silent:,} silent."
    yield (
        f"Alarms in 14 days: {summary.alarms:,} in {summary.hours:,.0f} hours, "
        f"{summary.overruled:,} overruled."
    )
    yield (
        f"Hosts with an untested lock: {summary.lock_untried:,}; "
        f"with a broken policy: {summary.policy_broken:,}."
    )
    for label, counts in (("Versions", summary.versions), ("Policies", summary.policies)):
        entries = [f"{escape_unprintable(value)} ({count:,})" for value, count in counts.items()]
        suffix = " and more" * (len(entries) > _MAX_LISTED_VALUES)
        yield f"{label}: {', '.join(entries[:_MAX_LISTED_VALUES])}{suffix}"


def create_fleet_table(rows: Sequence[HostRow], height: int, warnings: Sequence[str]) -> Group:
    """Returns the live view: `warnings`, a count for each state, and the rows that fit in `height` lines."""
    state_counts = ", ".join(
        f"{count:,} {state}" for state, count in Counter(row.state for row in rows).items()
    )
    table = Table(
        *(Column(header, no_wrap=True, max_width=40) for header in _COLUMN_HEADERS), box=box.SIMPLE_HEAD
    )
    visible_rows = rows[: max(height - 6 - len(warnings), 1)]
    for row in visible_rows:
        color = STATE_COLORS.get(row.alarm or row.state, "magenta" if row.silent else None)
        table.add_row(*map(Text, format_row_cells(row)), style=color)
    suffix = f"; the {len(visible_rows):,} most severe are shown" if len(visible_rows) < len(rows) else ""
    heading = state_counts + suffix or "No hosts yet. Check --topic, and that this login may read it."
    return Group(*(Text(warning, "bold red") for warning in warnings), Text(heading, "bold"), table)


def format_row_cells(row: HostRow) -> list[str]:
    """Returns one escaped string for each column of the table."""
    notes = [
        *([f"was {row.last_state}"] if row.silent and row.last_state else []),
        *([f"{row.alarm} episode open"] if row.alarm and row.alarm != row.last_state else []),
        *([f"skipped {row.skipped:,}"] if row.skipped else []),
        *filter(None, [row.paused or row.unprotected]),
        *(f"{name} {health}" for name, health in row.sensors.items() if health in DEGRADED_HEALTH_VALUES),
        *(["still learning"] if row.learning and row.state != "learning" else []),
        *([f"{row.overruled:,} overruled"] if row.overruled else []),
    ]
    trust = "-" if row.trust is None else f"{row.trust:.2f}"
    locking = "protecting" if row.protecting else "armed only" if row.armed else "not armed"
    policy = f"{row.policy or '-'}{' broken' * row.policy_broken}"
    cells = (
        row.host,
        row.user,
        row.state,
        trust,
        _format_age(row.time),
        ", ".join(notes),
        locking,
        row.version or "-",
        policy,
    )
    return list(map(escape_unprintable, cells))


def _format_age(event_time: datetime | None) -> str:
    if event_time is None:
        return "never"
    age_seconds = max((datetime.now(UTC) - event_time).total_seconds(), 0)
    for unit, unit_seconds in (("d", 86_400), ("h", 3600), ("min", 60)):
        if age_seconds >= 2 * unit_seconds:
            return f"{age_seconds // unit_seconds:.0f} {unit} ago"
    return f"{age_seconds:.0f} s ago"
