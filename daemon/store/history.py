"""Stores past events in SQLite.

Individual scores reveal when the user typed, and what kind of text. They are stored only around an episode,
where they explain an alarm. Otherwise each minute's scores are reduced to one summary per modality.
"""

import math
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import islice
from statistics import fmean
from uuid import uuid4

import msgspec
from msgspec.structs import replace

from ...config.paths import Home
from ..events.event import Event
from .database import Database

_SCHEMA_VERSION = 1
_MAX_EVENTS = 500_000
EVENTS_PER_PAGE = 1000
_CLOCK_GRACE_SECONDS = 86_400
_EPISODE_MARGIN_SECONDS = 300
_MAX_UNSAVED_EVENTS = 10_000
_DECODER = msgspec.json.Decoder(Event)
_SCHEMA = """
    CREATE TABLE IF NOT EXISTS events (
        time REAL NOT NULL, kind TEXT NOT NULL, modality TEXT, event TEXT NOT NULL
    );
    CREATE INDEX IF NOT EXISTS by_time ON events (time)
"""


def encode_event_row(event: Event) -> tuple[float, str, str | None, str]:
    """Returns the values of the columns time, kind, modality and event."""
    return _parse_timestamp(event), event.kind, event.modality, msgspec.json.encode(event).decode()


class History(Database):
    def __init__(self, home: Home) -> None:
        super().__init__(home, "history", _SCHEMA_VERSION, _SCHEMA, "events")

    def add_events(self, events: Iterable[Event], superseded_events: Iterable[Event] = ()) -> None:
        with self.open_transaction() as connection:
            connection.executemany("INSERT INTO events VALUES (?, ?, ?, ?)", map(encode_event_row, events))
            connection.executemany(
                "DELETE FROM events WHERE time = ?1 AND event = ?4", map(encode_event_row, superseded_events)
            )

    def add_missing_events(self, events: Iterable[Event]) -> None:
        """Adds the events that are not stored yet, in pages, so that a running daemon can still write."""
        query = "INSERT INTO events SELECT ?1, ?2, ?3, ?4 WHERE NOT EXISTS "
        query += "(SELECT 1 FROM events WHERE time = ?1 AND event = ?4)"
        rows = map(encode_event_row, events)
        while page := list(islice(rows, EVENTS_PER_PAGE)):
            with self.open_transaction() as connection:
                connection.executemany(query, page)

    def read_events(self, since: float = 0, kinds: Collection[str] = ()) -> Iterator[Event]:
        """Yields the events from the Unix time `since`, oldest first, filtered by `kinds` if given.

        Each page is read in its own transaction, so a slow caller holds no lock on the file.
        """
        query = "SELECT time, rowid, kind, event FROM events WHERE (time, rowid) > (?, ?) "
        query += "ORDER BY time, rowid LIMIT ?"
        cursor = (since, 0)
        while self.path.exists():
            with self.open_transaction() as connection:
                rows = connection.execute(query, (*cursor, EVENTS_PER_PAGE)).fetchall()
                page = [_DECODER.decode(text) for *_, kind, text in rows if not kinds or kind in kinds]
            if not rows:
                return
            yield from page
            cursor = rows[-1][:2]

    def prune_events(self, now: float, keep_seconds: float) -> float:
        """Deletes expired events and those beyond _MAX_EVENTS, and returns the expiry cutoff as Unix time.

        `keep_seconds` counts back from the last event that is at least a day old, not from `now`. So a clock
        that is wrong for less than a day, in either direction, deletes nothing early.
        """
        with self.open_transaction() as connection:
            query = "SELECT time FROM events NOT INDEXED WHERE time <= ? ORDER BY rowid DESC LIMIT 1"
            (reference_time,) = connection.execute(query, (now - _CLOCK_GRACE_SECONDS,)).fetchone() or (0,)
            expiry_time = float(reference_time) - keep_seconds
            # A row inserted after a retained row is newer regardless of its timestamp, so keep it.
            first_kept_query = "SELECT rowid FROM events NOT INDEXED WHERE time BETWEEN ?1 AND ?2 LIMIT 1"
            connection.execute(
                f"DELETE FROM events WHERE time < ?1 AND rowid < ({first_kept_query})",
                (expiry_time, reference_time),
            )
            excess_query = "SELECT rowid FROM events ORDER BY rowid DESC LIMIT 1 OFFSET ?"
            connection.execute(f"DELETE FROM events WHERE rowid <= ({excess_query})", (_MAX_EVENTS,))
        return expiry_time

    def delete_events(self, modality: str | None) -> None:
        """Deletes the events of `modality`, or all events if it is None."""
        with self.open_transaction() as connection:
            connection.execute("DELETE FROM events WHERE ?1 IS NULL OR modality = ?1", (modality,))
        self.purge_deleted_rows()


@dataclass
class _MinuteBucket:
    """The score events of one minute, and their summaries once the minute has ended."""

    end_time: float
    """In seconds of Unix time."""
    scores: list[Event] = field(default_factory=list)
    summaries: list[Event] = field(default_factory=list)


class HistoryWriter:
    """Writes live events to the history, summarizing the scores outside episodes."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._buckets: deque[_MinuteBucket] = deque()
        self._last_event: Event | None = None
        self._keep_scores_until = -math.inf
        self._unsaved_events: deque[Event] = deque(maxlen=_MAX_UNSAVED_EVENTS)
        self._superseded_summaries: list[Event] = []

    def add_event(self, event: Event) -> None:
        """Stores or buffers `event`. If the write fails, this raises, and the next call retries it."""
        now = _parse_timestamp(event)
        end_time = 60 * (now // 60 + 1)
        if event.audit == "forgot":
            self._buckets.clear()
        if self._buckets and (self._buckets[-1].end_time != end_time or event.audit == "stopped"):
            self._summarize_bucket(self._buckets[-1], now)
        while self._buckets and self._buckets[0].scores[-1].t < event.t - _EPISODE_MARGIN_SECONDS:
            self._buckets.popleft()
        if event.episode:
            self._keep_scores_until = event.t + _EPISODE_MARGIN_SECONDS
            self._restore_individual_scores()
        if event.kind == "score" and event.t > self._keep_scores_until:
            if not self._buckets or self._buckets[-1].summaries:
                self._buckets.append(_MinuteBucket(end_time))
            self._buckets[-1].scores.append(event)
        elif event.kind != "heartbeat":
            self._unsaved_events.append(event)
        self._last_event = event
        if self._unsaved_events:
            self._history.add_events(self._unsaved_events, superseded_events=self._superseded_summaries)
            self._unsaved_events.clear()
            self._superseded_summaries.clear()

    def _summarize_bucket(self, bucket: _MinuteBucket, now: float) -> None:
        if bucket.summaries or not self._last_event:
            return
        end_time = now if bucket.end_time - 60 <= now < bucket.end_time else bucket.end_time
        for modality, last_score in {score.modality: score for score in bucket.scores}.items():
            llrs = [
                0 if score.flaw else score.llr or 0 for score in bucket.scores if score.modality == modality
            ]
            summary = replace(
                last_score,
                t=round(last_score.t + end_time - _parse_timestamp(last_score), 1),
                time=datetime.fromtimestamp(end_time, UTC).isoformat(timespec="milliseconds"),
                state=self._last_event.state,
                trust=self._last_event.trust,
                llr=round(fmean(llrs), 1),
                flaw=None,
                scores=len(llrs),
                id=str(uuid4()),
            )
            bucket.summaries.append(summary)
        self._unsaved_events += bucket.summaries

    def _restore_individual_scores(self) -> None:
        """Queues the buffered scores for storage, replacing their summaries."""
        for bucket in self._buckets:
            self._unsaved_events += bucket.scores
            self._superseded_summaries += bucket.summaries
        self._buckets.clear()


def _parse_timestamp(event: Event) -> float:
    return datetime.fromisoformat(event.time or "").timestamp()
