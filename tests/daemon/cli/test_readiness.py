from datetime import date, timedelta

import pytest

from stillme.config.paths import Home
from stillme.daemon.store.state import DailyUsage, UsageStatistics, write_usage_statistics


def write_usage(day_count, *, trusted_fraction=0.8, alarm_count=0, lock_worked=True):
    daily_usage = {
        date.today() - timedelta(age_days): DailyUsage(7200, 7200 * trusted_fraction, alarm_count)
        for age_days in range(day_count)
    }
    write_usage_statistics(
        Home.from_environment(), UsageStatistics(days=daily_usage, lock_worked=lock_worked)
    )


@pytest.mark.parametrize(
    ("usage", "expected_missing"),
    [
        ({"day_count": 6}, []),
        ({"day_count": 4}, ["not observed for long enough"]),
        ({"day_count": 6, "trusted_fraction": 0.3}, ["too little verified"]),
        ({"day_count": 6, "alarm_count": 1}, ["too many alarms"]),
        ({"day_count": 6, "lock_worked": None}, ["the lock is untried"]),
        ({"day_count": 6, "lock_worked": False}, ["the lock fails"]),
    ],
)
def test_readiness_depends_on_the_usage_statistics(stillme, enrolled, usage, expected_missing):
    stillme("sensors", "enable", "keystroke", "--yes")
    write_usage(**usage)
    (readiness,) = stillme("readiness", "--json").json
    assert (readiness["ready"], [requirement["name"] for requirement in readiness["missing"]]) == (
        not expected_missing,
        expected_missing,
    )
    assert ("Not ready yet" in stillme("arm").out) == bool(expected_missing)


def test_readiness_is_the_same_with_a_running_daemon(stillme, enrolled, keyboard, desktop, lock_listener):
    stillme("sensors", "enable", "keystroke", "--yes")
    write_usage(6, alarm_count=1)
    output_without_daemon = stillme("readiness").out
    for fragment in (
        "Do not arm yet",
        "6, with 12 hours",
        "80%",
        "6 times",
        "keystroke  1  any device; from 1,500",
    ):
        assert fragment in output_without_daemon
    stillme.start_daemon()
    assert stillme("readiness").out == output_without_daemon


def test_readiness_suggests_setup_if_no_sensor_is_enabled(stillme):
    assert "No sensor is on. Run `stillme setup`." in stillme("readiness").out
