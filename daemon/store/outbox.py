"""Stores the undelivered events of each output, and the position of the event stream."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from hashlib import sha256

import msgspec

from ...config.paths import Home
from ...models.core.errors import StillmeError
from ..events.event import Event
from .database import Database
from .history import encode_event_row

_SCHEMA_VERSION = 1
# The name of the counter for `seq`. The other counters are named after outputs, whose names are not empty.
_SEQ_COUNTER = ""
_SCHEMA = """
    CREATE TABLE IF NOT EXISTS waiting (
        output TEXT NOT NULL, serial INTEGER NOT NULL,
        time REAL NOT NULL, kind TEXT NOT NULL, modality TEXT, event TEXT NOT NULL,
        PRIMARY KEY (output, serial)
    );
    CREATE TABLE IF NOT EXISTS serials (output TEXT PRIMARY KEY, serial INTEGER NOT NULL);
    CREATE TABLE IF NOT EXISTS marks (name TEXT PRIMARY KEY, event TEXT NOT NULL)
"""


class HighWaterMark:
    """The highest value of a counter, stored in the name of an empty file so that a full disk accepts it."""

    def __init__(self, home: Home, counter_name: str) -> None:
        self._directory, self._prefix = (
            home.private_directory,
            f"unsaved-{sha256(counter_name.encode()).hexdigest()[:12]}-",
        )
        suffixes = (path.name.removeprefix(self._prefix) for path in self._directory.glob(f"{self._prefix}*"))
        self.value = max((int(suffix) for suffix in suffixes if suffix.isdecimal()), default=0)

    def advance_to(self, number: int) -> None:
        if number > self.value:
            old_path, new_path = (
                self._directory / f"{self._prefix}{value}" for value in (self.value, number)
            )
            with suppress(OSError):
                try:
                    old_path.replace(new_path)
                except FileNotFoundError:
                    new_path.touch(0o600)
                self.value = number


class Outbox(Database):
    def __init__(self, home: Home) -> None:
        super().__init__(home, "outbox", _SCHEMA_VERSION, _SCHEMA, "marks")
        self._unsaved_marks: dict[str, Event] = {}
        self._high_water_marks: dict[str, HighWaterMark] = {}

    def add_events(self, event: Event, events_by_output: Mapping[str, Sequence[Event]]) -> None:
        """Stores `events_by_output`, and records `event` as the position of the stream.

        Their `seq` and `serial` numbers count as issued even if the write fails.
        """
        # Store only the position, without personal data, since `forget` does not delete the marks table.
        checkpoint = Event(event.schema, event.seq, event.kind, 0, event.state, 0.5)
        checkpoint = msgspec.structs.replace(
            checkpoint, episode=event.episode, peak=event.peak, finding=event.finding
        )
        self._unsaved_marks |= {"latest": checkpoint} if event.seq else {}
        self._unsaved_marks |= {"finding": checkpoint} if event.finding else {}
        serials = {output: events[-1].serial or 0 for output, events in events_by_output.items()}
        counter_values = serials | ({_SEQ_COUNTER: event.seq} if event.seq else {})
        try:
            with self.open_transaction() as connection:
                rows = (
                    (output, queued_event.serial, *encode_event_row(queued_event))
                    for output in events_by_output
                    for queued_event in events_by_output[output]
                )
                connection.executemany("INSERT INTO waiting VALUES (?, ?, ?, ?, ?, ?)", rows)
                connection.executemany("REPLACE INTO serials VALUES (?, ?)", serials.items())
                marks = ((name, msgspec.json.encode(mark)) for name, mark in self._unsaved_marks.items())
                connection.executemany("REPLACE INTO marks VALUES (?, ?)", marks)
        finally:
            for counter_name, number in counter_values.items():
                self._get_high_water_mark(counter_name).advance_to(number)
        self._unsaved_marks.clear()

    def read_stream_position(self) -> tuple[int, Event | None]:
        """Returns the last issued `seq` and the last event with a finding, as far as they are readable."""
        marks = {}
        with suppress(StillmeError), self.open_transaction() as connection:
            rows = connection.execute("SELECT name, event FROM marks")
            marks = {name: msgspec.json.decode(text, type=Event) for name, text in rows}
        saved_seq = marks["latest"].seq if "latest" in marks else 0
        return max(saved_seq, self._get_high_water_mark(_SEQ_COUNTER).value), marks.get("finding")

    def get_last_issued_serial(self, output: str) -> int:
        """Returns the last serial issued for `output`, even if its event was not stored, or 0."""
        return self._get_high_water_mark(output).value

    def read_serial_range(self, output: str) -> tuple[int, int]:
        """Returns the last serial that is no longer pending, and the last serial that was issued."""
        query = "SELECT (SELECT min(serial) - 1 FROM waiting WHERE output = ?1), "
        query += "(SELECT serial FROM serials WHERE output = ?1)"
        with self.open_transaction() as connection:
            completed_serial, last_serial = connection.execute(query, (output,)).fetchone()
        last_serial = max(last_serial or 0, self.get_last_issued_serial(output))
        return last_serial if completed_serial is None else completed_serial, last_serial

    def read_events(self, output: str, after_serial: int, max_count: int) -> list[Event]:
        query = "SELECT event FROM waiting WHERE output = ? AND serial > ? ORDER BY serial LIMIT ?"
        with self.open_transaction() as connection:
            rows = connection.execute(query, (output, after_serial, max_count)).fetchall()
            return [msgspec.json.decode(text, type=Event) for (text,) in rows]

    def remove_events(self, output: str, max_serial: int) -> None:
        with self.open_transaction() as connection:
            connection.execute("DELETE FROM waiting WHERE output = ? AND serial <= ?", (output, max_serial))

    def prune_removed_outputs(self, expiry_time: float, configured_outputs: Collection[str]) -> None:
        """Deletes the events before `expiry_time` of outputs that are not in `configured_outputs`.

        Newer events are kept, because the output may be configured again.
        """
        with self.open_transaction() as connection:
            for (output,) in connection.execute("SELECT output FROM serials").fetchall():
                if output not in configured_outputs:
                    connection.execute(
                        "DELETE FROM waiting WHERE output = ? AND time < ?", (output, expiry_time)
                    )

    def delete_events(self, modality: str | None) -> None:
        """Deletes the events of `modality`, or all if it is None. Receivers see a gap in the serials."""
        with self.open_transaction() as connection:
            connection.execute("DELETE FROM waiting WHERE ?1 IS NULL OR modality = ?1", (modality,))
        self.purge_deleted_rows()

    def _get_high_water_mark(self, counter_name: str) -> HighWaterMark:
        if counter_name not in self._high_water_marks:
            self._high_water_marks[counter_name] = HighWaterMark(self._home, counter_name)
        return self._high_water_marks[counter_name]
