from dataclasses import replace

import pytest

from stillme.daemon.engine.lock_state import Alarm
from stillme.daemon.engine.trust.belief import Evidence
from stillme.daemon.engine.trust.filter import TrustFilter


class Watch(TrustFilter):
    def __init__(self, doubt=None):
        super().__init__(0, 120, Alarm(doubt))
        self.t = 0
        self.wait_until(0)
        self.start("started", learning=False)

    def wait(self, seconds):
        self.t += seconds
        self.wait_until(self.t)

    def give(self, llr, pieces=1, *, direct=True, flaw=None):
        for _ in range(pieces):
            self.wait(1)
            self.weigh(
                Evidence(self.t, "toy" if direct else "ambient toy", llr, 1, 1, direct, flaw, by_hand=direct)
            )
        return self.state

    def pieces_until(self, state, llr):
        return next(count for count in range(1, 200) if self.give(llr) == state)


def test_one_piece_however_odd_raises_no_alarm_and_a_second_does():
    watch = Watch()
    watch.give(5, 5)
    assert watch.give(-100) != "untrusted"
    assert watch.give(-100) == "untrusted"


def test_hours_of_the_owner_bank_no_more_than_a_minute():
    minute, hours = Watch(), Watch()
    minute.give(5, 10)
    hours.give(5, 5000)
    assert minute.pieces_until("untrusted", -1) == hours.pieces_until("untrusted", -1)


def test_trusted_ends_as_soon_as_trust_is_under_0_8():
    watch, seen = Watch(), []
    watch.give(5, 5)
    while watch.give(-0.7) != "untrusted":
        seen.append((watch.state, watch.trust))
    assert list(dict(seen)) == ["trusted", "unknown", "suspect"]
    assert min(trust for state, trust in seen if state == "trusted") >= 0.8


def test_ambient_evidence_neither_raises_doubt_nor_ends_it():
    watch = Watch()
    assert (watch.give(-9, 20, direct=False), watch.doubt) == ("suspect", None)
    watch.wait(121)
    assert watch.state == "unknown"
    watch.give(-9, 3)
    assert watch.give(9, 20, direct=False) == "untrusted"
    assert watch.trust < 0.02


def test_after_a_silence_suspect_reads_as_unknown_but_the_doubt_stays():
    watch = Watch()
    watch.pieces_until("suspect", -0.7)
    watch.wait(121)
    assert (watch.state, watch.doubt) == ("unknown", "suspect")
    assert watch.give(9, 20, direct=False) == "unknown"
    assert (watch.give(5, 4), watch.doubt) == ("trusted", None)


def test_a_pause_wipes_no_evidence_against_the_owner():
    steady, paused = Watch(), Watch()
    for watch in (steady, paused):
        watch.give(-0.5, 2)
    paused.pause("paused")
    paused.start("resumed", learning=False)
    assert paused.pieces_until("untrusted", -0.5) <= steady.pieces_until("untrusted", -0.5)


@pytest.mark.parametrize("doubt", ["suspect", "untrusted"])
def test_an_earlier_doubt_stands_until_the_owner_is_found(doubt):
    watch = Watch(doubt)
    assert (watch.state, watch.shares) == (doubt, {})
    assert watch.give(9, 5, flaw="repeat") == doubt
    assert watch.pieces_until("trusted", 5) <= 7


def pointing(llr):
    return Evidence(0, "mouse", llr, 0.75, 1, direct=True, faint=True)


def states_after(idle_seconds, evidence):
    """The owner unlocks, and so much later each piece of evidence follows ten seconds of use."""
    trust, now, states = TrustFilter(0, 120, Alarm()), idle_seconds, []
    trust.start("", learning=False)
    trust.wait_until(0)
    trust.confirm("")
    for each in evidence:
        for _ in range(10):
            trust.wait_until(now := now + 1)
            trust.notice_touch()
        trust.weigh(replace(each, t=now))
        states.append(trust.state)
    return states


def test_mildly_low_mouse_scores_raise_an_alarm_only_after_a_long_absence():
    assert states_after(300, [pointing(-2.5)] * 4)[-1] == "untrusted"
    assert set(states_after(60, [pointing(-2.5)] * 200)) <= {"trusted", "unknown"}
    assert "untrusted" not in states_after(300, [pointing(3)] * 40 + [pointing(-2.5)] * 20)
    assert states_after(0, [pointing(-6)] * 8)[-1] == "untrusted"


def test_the_mouse_cannot_end_an_alarm_that_typing_raised():
    typing = Evidence(0, "keystroke", -7, 1, 1, direct=True)
    assert set(states_after(300, [typing] + [pointing(4)] * 30)) == {"untrusted"}
    assert states_after(300, [pointing(-6)] * 2 + [replace(typing, llr=5)] * 3)[1::3] == [
        "untrusted",
        "trusted",
    ]


def test_a_voice_does_not_vouch_for_someone_whom_direct_evidence_has_not_accepted():
    voice = Evidence(0, "voice", 5, 1, 1, direct=False, by_hand=False)
    assert states_after(0, [voice] * 3 + [pointing(-3)] * 3)[-1] == "unknown"
