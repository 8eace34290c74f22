"""Retention, summarization and secure deletion in the event history."""

import sqlite3
from contextlib import closing
from datetime import UTC, datetime
from itertools import count

import pytest

from harness import snapshot_directory
from stillme.config.paths import Home
from stillme.daemon.events.event import Event
from stillme.daemon.store.history import History, HistoryWriter

DAY_SECONDS, START_TIME = 86_400, 1_800_000_000
SEQUENCE = count(1)


def create_event(seconds, kind="audit", state="trusted", **fields):
    time = datetime.fromtimestamp(START_TIME + seconds, UTC).isoformat(timespec="milliseconds")
    return Event(1, next(SEQUENCE), kind, seconds, state, 0.9, time=time, **fields)


def create_score(seconds, llr=3.0, **fields):
    return create_event(seconds, "score", modality="keystroke", llr=llr, **fields)


@pytest.fixture
def history(home):
    with closing(History(Home.from_directory(home))) as history:
        yield history


def list_stored_days(history):
    return sorted(round(event.t / DAY_SECONDS) for event in history.read_events(-1e12))


def write_and_prune(history, *days):
    """Writes an event and prunes, as the daemon does, with the wall clock set to each of `days`."""
    for day in days:
        history.add_events([create_event(day * DAY_SECONDS)])
        history.prune_events(START_TIME + day * DAY_SECONDS, 30 * DAY_SECONDS)


def test_events_expire_one_day_after_the_retention_period_even_after_downtime(history):
    write_and_prune(history, *range(50))
    assert list_stored_days(history) == list(range(18, 50))
    write_and_prune(history, 200, 201)
    assert list_stored_days(history) == [200, 201]


@pytest.mark.parametrize("wrong_days", [[60], [60, 60.1, 60.9], [60, 20.1, 4000], [-20_000], [-20_000, 60]])
def test_a_clock_that_is_wrong_for_less_than_a_day_deletes_no_events(history, wrong_days):
    written_days = [*range(20), *wrong_days, 21, 22, 23]
    write_and_prune(history, *written_days)
    assert list_stored_days(history) == sorted(map(round, written_days))


def test_scores_outside_episodes_are_stored_as_one_summary_per_minute_without_flaws(history):
    writer = HistoryWriter(history)
    for event in (
        create_score(1.234, 4),
        create_score(7, 2),
        create_score(31.5, -9, flaw="unusable"),
        create_event(70, "heartbeat"),
        create_score(75),
    ):
        writer.add_event(event)
    writer.add_event(create_event(80, audit="stopped"))
    first, second, _ = history.read_events()
    assert (first.scores, first.llr, first.flaw, first.t, first.time[-13:]) == (
        3,
        2,
        None,
        60,
        ":00.000+00:00",
    )
    assert (second.scores, second.t) == (1, 80)


def test_individual_scores_are_kept_from_five_minutes_before_an_episode_to_five_after(history):
    writer = HistoryWriter(history)
    for seconds in range(5, 2400, 10):
        writer.add_event(create_score(seconds, episode="e" if 1200 < seconds < 1300 else None))
    writer.add_event(create_event(2400, "heartbeat"))
    stored_events = list(history.read_events())
    assert [event.t for event in stored_events if not event.scores] == list(range(905, 1600, 10))
    assert sum(event.scores or 1 for event in stored_events) == 240


def test_forget_discards_buffered_scores(history):
    writer = HistoryWriter(history)
    for event in (
        create_score(1),
        create_event(2, audit="forgot"),
        create_event(3, "state", "suspect", episode="e"),
    ):
        writer.add_event(event)
    assert [event.kind for event in history.read_events()] == ["audit", "state"]


def test_forget_purges_deleted_rows_despite_a_concurrent_reader(stillme, home, history):
    history.add_events(create_score(seconds, reason="a private matter") for seconds in range(3000))
    history.add_events([create_event(0, reason="to be kept")])
    with closing(sqlite3.connect(history.path)) as reader:
        next(rows := reader.execute("SELECT * FROM events"))
        assert stillme("forget", "keystroke", "--yes").status == 0
        assert not any(b"a private matter" in contents for contents in snapshot_directory(home).values())
        history.add_events([create_event(1, reason="written afterwards")])
        rows.close()
    assert {"to be kept", "written afterwards"} <= {
        event["reason"] for event in stillme("history", "--json").json
    }
