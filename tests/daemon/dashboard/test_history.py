"""The History view and the replay report, tested in Chromium."""

import time
from contextlib import closing
from datetime import UTC, datetime

from browsing import HTML_INJECTION, expect, get_dashboard_url, save_screenshot
from harness import write_recording
from stillme.config.paths import Home
from stillme.daemon.dashboard import report
from stillme.daemon.events.event import Event
from stillme.daemon.store.history import History

HOUR_SECONDS = 3600


def store_events(*rows):
    """Adds events to the history. Each row is (age in seconds, kind, state, other fields)."""
    now = time.time()
    with closing(History(Home.from_environment())) as history:
        history.add_events(
            Event(
                1,
                kind=kind,
                t=-age_seconds,
                state=state,
                time=datetime.fromtimestamp(now - age_seconds, UTC).isoformat(),
                **{"seq": 1, "trust": 0.5} | fields,
            )
            for age_seconds, kind, state, fields in rows
        )


def test_timeline_has_gaps_after_the_daemon_stops_or_crashes(stillme, keyboard, enrolled, page):
    store_events(
        (20 * HOUR_SECONDS, "state", "trusted", {}),
        (18 * HOUR_SECONDS, "audit", "trusted", {"audit": "stopped"}),
        (17 * HOUR_SECONDS, "audit", "unknown", {"audit": "armed", "seq": 0}),
        (10 * HOUR_SECONDS, "audit", "unknown", {"audit": "started"}),
        (10 * HOUR_SECONDS, "state", "trusted", {}),
        (9 * HOUR_SECONDS, "score", "trusted", {"modality": "keystroke", "llr": 3}),
        (5 * HOUR_SECONDS, "audit", "unknown", {"audit": "disarmed", "seq": 0}),
    )
    stillme.start_daemon()
    page.goto(f"{get_dashboard_url(stillme)}#history")
    expect(page.locator(".band.trusted")).to_have_count(2)
    day_width = page.locator(".gridline").first.bounding_box()["width"]
    band_widths = page.locator(".band").evaluate_all(
        "bands => bands.map(band => band.getBoundingClientRect().width)"
    )
    assert [hours for width in band_widths if (hours := round(24 * width / day_width))] == [2, 1]


def test_short_alarm_is_visible_and_dated_in_a_full_week(stillme, keyboard, enrolled, page):
    def generate_minute_rows(age_minutes):
        state = "unknown" if age_minutes % 7 < 2 else "trusted"
        if age_minutes % 7 in (1, 6):
            yield 60 * age_minutes, "state", state, {"trust": 0.5 if age_minutes % 7 < 2 else 0.99}
        yield 60 * age_minutes, "score", state, {"modality": "keystroke", "llr": 3, "trust": 0.99}

    def generate_episode_rows(age_seconds, peak):
        fields = {"episode": peak, "peak": peak, "reason": "testing"}
        yield age_seconds, "score", peak, fields | {"modality": "keystroke", "llr": -5}
        yield age_seconds, "state", peak, fields | {"finding": "opened", "armed": True}
        if peak == "untrusted":
            yield age_seconds - 5, "action", peak, fields | {"action": "lock", "ok": False}
        yield age_seconds - 20, "state", "trusted", fields | {"finding": "closed"}

    week_rows = (row for age_minutes in range(9000, 0, -1) for row in generate_minute_rows(age_minutes))
    store_events(
        *week_rows,
        *generate_episode_rows(100 * HOUR_SECONDS + 30, "untrusted"),
        *generate_episode_rows(50 * HOUR_SECONDS + 30, "suspect"),
    )
    stillme.start_daemon()
    page.goto(f"{get_dashboard_url(stillme)}#history")
    page.get_by_role("button", name="Last week").click()
    expect(page.locator("summary")).to_contain_text(["Suspect", "The lock failed. Ended after 20 s."])
    expect(page.locator("summary").last).to_contain_text(
        f"{datetime.fromtimestamp(time.time() - 100 * HOUR_SECONDS):%b}"
    )
    save_screenshot(page, "week")
    assert page.locator(".marker.untrusted").bounding_box()["width"] >= 2.5
    expect(page.locator(".bar.negative")).to_have_count(2)
    assert not page.locator(".trust-line").get_attribute("d")


def test_digest_omits_and_counts_the_oldest_events_over_its_limit(monkeypatch):
    monkeypatch.setattr(report, "MAX_PRIORITY_EVENTS", 3)
    digest = report.EventDigest()
    for seq in range(10):
        digest.add(Event(1, seq, "score" if seq % 2 else "state", seq, "trusted", 1))
    assert digest.to_dict()["omitted"] == 2
    assert [event.seq for event in digest.to_dict()["events"]] == [4, 5, 6, 7, 8, 9]


def test_replay_report_is_self_contained_and_escapes_recording_names(
    stillme, enrolled, owner, intruder, page, tmp_path
):
    recording = write_recording(
        tmp_path / "<" / f"script>{HTML_INJECTION}", owner.type_keys(300) + intruder.type_keys(200, start=100)
    )
    events = stillme("replay", recording, "--json", "--report", tmp_path / "report.html").json
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.locator("h2")).to_have_text(str(recording))
    expect(page.locator("svg .bar")).to_have_count(16)
    expect(page.locator("details")).to_contain_text("someone else is here")
    page.locator("summary").click()
    alarm = next(event for event in events if event["kind"] == "state" and event["state"] == "untrusted")
    alarm_row = page.locator("details > ul > li", has_text="Untrusted")
    for time_element in (alarm_row.locator("> time"), page.locator("summary time")):
        expect(time_element).to_have_text(f"{alarm['t']:.1f} s")
    expect(alarm_row.locator(".evidence time")).to_have_count(len(alarm["evidence"]))
    save_screenshot(page, "report")
    assert "already exists" in stillme("replay", recording, "--report", recording).error
