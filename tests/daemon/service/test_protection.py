"""Gaps in protection that need minutes of time or a restart, on a simulated clock."""

import pytest

from harness import write_recording
from stillme.collectors.simulated.subjects import Speaker, Writer
from stillme.daemon import api
from stillme.daemon.control import commands
from stillme.models.core.errors import RefusedError, StillmeError


@pytest.fixture
def unarmed_daemon(stillme, enrolled, simulated):
    stillme("sensors", "enable", "keystroke", "--yes")
    return simulated


@pytest.fixture
def armed_daemon(stillme, unarmed_daemon):
    stillme("arm")
    return unarmed_daemon


def test_a_takeover_locks_again_after_a_restart_behind_the_lock_screen(armed_daemon, intruder):
    for lock_count in (1, 2):
        armed_daemon.start()
        assert armed_daemon.get_status().protecting
        armed_daemon.play(intruder.type_keys(200))
        assert armed_daemon.session.lock_request_count == lock_count
        armed_daemon.stop()
        armed_daemon.session.is_locked = False


def test_a_failed_lock_means_not_protecting_until_one_succeeds_even_after_a_restart(armed_daemon, intruder):
    armed_daemon.session.lock_behavior = "raises"
    armed_daemon.start()
    armed_daemon.play(intruder.type_keys(100))
    assert not armed_daemon.get_status().protecting
    armed_daemon.stop()
    armed_daemon.start()
    assert "request to lock failed" in armed_daemon.get_status().unprotected

    armed_daemon.session.lock_behavior = "works"
    armed_daemon.play(intruder.type_keys(100))
    armed_daemon.set_locked(False)
    assert armed_daemon.get_status().protecting


def test_an_unobserved_lock_keeps_capture_paused_until_resume(armed_daemon, intruder):
    armed_daemon.session.lock_behavior = "is ignored"
    armed_daemon.start()
    armed_daemon.play(intruder.type_keys(200))
    for seconds in (30, 86_400):
        armed_daemon.advance(seconds)
        assert (armed_daemon.get_status().state, armed_daemon.collectors["keystroke"].sink) == (
            "paused",
            None,
        )
    assert any("stillme resume" in text for text in armed_daemon.notifications)
    armed_daemon.send(commands.Resume())
    assert (armed_daemon.get_status().state, armed_daemon.get_status().protecting) == ("untrusted", False)


def test_losing_protection_notifies_once_even_with_notifications_disabled(stillme, unarmed_daemon, home):
    (home / "config.yaml").write_text("actions: {notify: false}")
    stillme("arm")
    unarmed_daemon.start()
    unarmed_daemon.confirm_by_unlock()
    unarmed_daemon.advance(20)
    assert unarmed_daemon.notifications == []

    unarmed_daemon.call_in_loop(
        lambda: unarmed_daemon.collectors["keystroke"].sink.report("down", "unplugged")
    )
    for _ in range(10):
        unarmed_daemon.advance(2)
    assert unarmed_daemon.notifications == [
        "stillme is armed but not protecting: the keystroke sensor is down."
    ]


def test_a_guest_who_resumes_may_not_enroll_until_the_owner_is_recognized(unarmed_daemon, owner):
    unarmed_daemon.start()
    unarmed_daemon.send(commands.AdmitGuest(600))
    unarmed_daemon.send(commands.Resume())
    with pytest.raises(RefusedError):
        unarmed_daemon.send(commands.Enroll("keystroke"))
    unarmed_daemon.play(owner.type_keys(100))
    unarmed_daemon.send(commands.Enroll("keystroke"))


def test_an_absence_ends_the_exemption_of_a_confirmed_enrollment(armed_daemon, stillme, owner, intruder):
    armed_daemon.start()
    armed_daemon.confirm_by_unlock()
    armed_daemon.send(commands.Enroll("keystroke", adds=True))
    armed_daemon.play(owner.type_keys(120))
    armed_daemon.advance(35)
    armed_daemon.play(intruder.type_keys(1500))
    assert (armed_daemon.get_status().doubt, armed_daemon.session.lock_request_count) == ("untrusted", 1)
    assert len(stillme("profiles", "--json").json) == 1


def test_a_check_fails_after_an_absence_until_the_owner_is_recognized(unarmed_daemon, owner, intruder):
    def get_absence():
        return unarmed_daemon.daemon.reporter.get_state_message().absence

    unarmed_daemon.start()
    unarmed_daemon.play(owner.type_keys(100))
    unarmed_daemon.advance(20)
    assert not get_absence()
    unarmed_daemon.advance(15)
    assert (unarmed_daemon.get_status().state, get_absence()) == ("trusted", True)
    unarmed_daemon.play(intruder.type_keys(10))
    assert get_absence()
    unarmed_daemon.advance(35)
    unarmed_daemon.play(owner.type_keys(150))
    assert not get_absence()


@pytest.mark.parametrize(
    ("jump_seconds", "expected_state"), [(3600, "unknown"), (-3600, "unknown"), (20, "trusted")]
)
def test_a_jump_of_the_wall_clock_gives_unknown_unless_it_is_small(
    unarmed_daemon, owner, jump_seconds, expected_state
):
    unarmed_daemon.start()
    unarmed_daemon.play(owner.type_keys(100))
    assert unarmed_daemon.get_status().state == "trusted"
    unarmed_daemon.wall_offset += jump_seconds
    unarmed_daemon.advance(2)
    status = unarmed_daemon.get_status()
    assert (status.state, status.doubt) == (expected_state, None)
    assert ("wall clock" in status.reason) == (expected_state == "unknown")


@pytest.mark.parametrize("should_restart", [False, True])
def test_setting_the_clock_back_does_not_prolong_a_pause(unarmed_daemon, should_restart):
    unarmed_daemon.start()
    unarmed_daemon.send(commands.Pause(600))
    if should_restart:
        unarmed_daemon.stop()
    unarmed_daemon.wall_offset -= 86_400
    if should_restart:
        unarmed_daemon.start()
    unarmed_daemon.advance(590)
    assert unarmed_daemon.get_status().state == "paused"
    unarmed_daemon.advance(20)
    assert unarmed_daemon.get_status().state == "unknown"


def test_during_a_challenge_only_its_result_lowers_doubt(stillme, unarmed_daemon, home, tmp_path, owner):
    writer = Writer(1, loops_per_second=4.8)
    samples = sorted(
        writer.write_cursive(60) + Speaker(1, pitch_hz=115).speak_sentences(40), key=lambda sample: sample.t
    )
    api.enroll(write_recording(tmp_path / "pen-and-voice", samples), home=home)
    for name in ("pen", "voice"):
        stillme("sensors", "enable", name, "--yes")
    (home / "private/untrusted").touch()
    unarmed_daemon.start()

    unarmed_daemon.send(commands.StartChallenge())
    unarmed_daemon.play(owner.type_keys(300))
    unarmed_daemon.play(writer.write_cursive(50))
    unarmed_daemon.send(commands.FinishActivity())
    status = unarmed_daemon.get_status()
    assert (status.activity.result, status.doubt) == ("inconclusive", "untrusted")

    for _ in range(4):
        unarmed_daemon.send(commands.StartChallenge())
        unarmed_daemon.send(commands.FinishActivity())
    with pytest.raises(StillmeError, match="5 failed attempts"):
        unarmed_daemon.send(commands.StartChallenge())
