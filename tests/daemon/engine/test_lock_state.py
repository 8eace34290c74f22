import tempfile
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from stillme.config.paths import Home
from stillme.daemon.control.authorization import is_allowed
from stillme.daemon.engine.lock_state import AskOwner, LockScreen, LockState, LockStateMachine, Notice
from stillme.daemon.engine.trust.belief import Evidence
from stillme.daemon.engine.trust.filter import TrustFilter
from stillme.daemon.store.state import read_lock_state, write_lock_state

ALARM_RANKS = {None: 0, "suspect": 1, "untrusted": 2}
TRUST_RANGES = {
    "trusted": (0.8, 1),
    "unknown": (0.268, 0.801),
    "suspect": (0.019, 0.27),
    "untrusted": (0, 0.02),
}
TAKEOVER_EFFECTS = [LockScreen("a takeover")]


class AlarmModel(RuleBasedStateMachine):
    """The lock state machine, its file and the detector, connected as in the daemon."""

    def __init__(self):
        super().__init__()
        self.directory = tempfile.TemporaryDirectory()
        self.home, self.wall_time, self.t = Home.from_directory(Path(self.directory.name)), 1e9, 0.0
        self.previous_level, self.can_lower_alarm, self.password_time = None, False, None
        self.machine = LockStateMachine(LockState())
        self.restart()

    def teardown(self):
        self.directory.cleanup()

    def apply_effects(self, effects):
        assert self.machine.state.armed or not has_lock_request(effects)
        if pause_reason := self.machine.get_pause_reason(self.wall_time):
            self.detector.pause(pause_reason)
        elif self.detector.state == "paused":
            self.detector.start("resumed", learning=False)

    @rule()
    def restart(self):
        write_lock_state(self.home, self.machine.state)
        assert read_lock_state(self.home) == self.machine.state
        self.machine = LockStateMachine(read_lock_state(self.home))
        self.detector = TrustFilter(0, 120, self.machine.alarm)
        self.detector.wait_until(self.t)
        self.detector.start("started", learning=False)
        self.apply_effects([])

    @rule(name=st.sampled_from(["arm", "disarm", "pause", "resume", "guest", "disable", "answer-no"]))
    def execute_command(self, name):
        machine, now = self.machine, self.wall_time
        transitions = {
            "arm": machine.arm,
            "disarm": machine.disarm,
            "pause": lambda: machine.pause(now, 300),
            "resume": lambda: machine.resume(now),
            "guest": lambda: machine.admit_guest(now, 3600),
            "disable": lambda: machine.withdraw_sensor(now),
            "answer-no": machine.close_question,
        }
        if is_allowed(name, machine.get_authorization_level(now)):
            self.apply_effects(transitions[name]())

    @rule(is_learning=st.booleans())
    def change_signatures(self, is_learning):
        if self.detector.state != "paused":
            self.detector.start("the signatures changed", learning=is_learning and bool(self.previous_level))

    @rule(seconds=st.sampled_from([1, 119, 121, 3601, 40 * 86_400]), step=st.sampled_from([0, 0, -1e6, 1e6]))
    def advance_time(self, seconds, step):
        self.t, self.wall_time = self.t + seconds, self.wall_time + seconds + step
        self.detector.wait_until(self.t)
        if step:
            self.detector.lose_track("the wall clock jumped")
        self.apply_effects(self.machine.advance_time(self.wall_time))

    @rule()
    def lock_and_unlock_without_a_password(self):
        self.detector.pause("locked")
        self.apply_effects(self.machine.record_lock_screen())

    @rule()
    def enter_wrong_password(self):
        self.apply_effects(self.machine.record_failed_confirmation(40))

    @precondition(lambda self: self.detector.state != "paused")
    @rule(
        llr=st.sampled_from([-9, -2, -0.5, 0.5, 6]),
        piece_count=st.sampled_from([1, 2, 9]),
        is_direct=st.booleans(),
        flaw=st.sampled_from([None, None, None, "machine", "unusable", "repeat"]),
    )
    def add_evidence(self, llr, piece_count, is_direct, flaw):
        self.can_lower_alarm = is_direct and llr > 0 and not flaw
        for _ in range(piece_count):
            if decision := self.detector.weigh(Evidence(self.t, "toy", llr, 1, 1, is_direct, flaw)):
                self.apply_effects(self.machine.apply_decision(decision, "toy", self.wall_time))

    @precondition(lambda self: self.detector.state not in ("paused", "untrusted"))
    @rule()
    def pass_challenge(self):
        self.can_lower_alarm = self.previous_level == "suspect"
        self.detector.vouch("passed")

    @rule()
    def enter_password(self):
        self.can_lower_alarm, self.password_time = True, self.t
        effects = self.machine.confirm(self.wall_time)
        self.detector.confirm("confirmed")
        self.apply_effects(effects)

    @invariant()
    def only_owner_evidence_or_a_password_lowers_the_alarm(self):
        level = self.machine.alarm.level
        assert self.can_lower_alarm or ALARM_RANKS[level] >= ALARM_RANKS[self.previous_level]
        self.previous_level, self.can_lower_alarm = level, False

    @invariant()
    def state_and_trust_agree_with_the_alarm(self):
        state, level = self.detector.state, self.machine.alarm.level
        assert (state == "untrusted") == (level == "untrusted") or state == "paused"
        assert state != "trusted" or not (level or self.machine.has_guest(self.wall_time))
        min_trust, max_trust = TRUST_RANGES.get(state, (0.5, 0.5))
        assert min_trust <= self.detector.trust <= max_trust

    @invariant()
    def only_a_recent_password_confirms(self):
        if self.machine.get_authorization_level(self.wall_time) == "confirmed":
            assert self.t - self.password_time < 120
            assert not self.machine.alarm.level


TestAlarmModel = AlarmModel.TestCase
TestAlarmModel.settings = settings(max_examples=150, stateful_step_count=40)


def has_lock_request(effects):
    return any(isinstance(effect, LockScreen) for effect in effects)


@pytest.fixture
def machine():
    return LockStateMachine(LockState(armed=True))


def test_every_alarm_requests_a_lock_if_armed(machine):
    assert machine.apply_decision("suspect", "keystroke", 0) == []
    assert [machine.apply_decision("untrusted", "keystroke", t) for t in (1, 2, 999)] == [
        TAKEOVER_EFFECTS
    ] * 3
    assert LockStateMachine(LockState()).apply_decision("untrusted", "keystroke", 0) == []


@pytest.mark.parametrize("end", ["resume", "timeout", "lock screen"])
@pytest.mark.parametrize(
    "identify_owner", [LockStateMachine.recognize_owner, lambda machine: machine.confirm(100)]
)
def test_guest_authorization_outlasts_guest_mode_until_the_owner_is_identified(end, identify_owner):
    machine = LockStateMachine(LockState())
    machine.admit_guest(0, 60)
    {
        "resume": lambda: machine.resume(1),
        "timeout": lambda: machine.advance_time(61),
        "lock screen": machine.record_lock_screen,
    }[end]()
    assert (machine.get_pause_reason(70), machine.get_authorization_level(70)) == (None, "guest")
    identify_owner(machine)
    assert machine.get_authorization_level(1000) == "unarmed"


@pytest.mark.parametrize(
    ("wall_time", "steady_time", "remaining_seconds"),
    [(10_100, 5100, 500), (10_050, 5100, 500), (100, 5100, 500), (100, 40, 560), (10_300, 40, 300)],
)
def test_setting_the_clock_back_does_not_prolong_a_pause(wall_time, steady_time, remaining_seconds):
    machine = LockStateMachine(LockState(clock_reference=(10_000, 5000)))
    machine.pause(10_000, 600)
    machine.correct_deadlines(wall_time, steady_time)
    assert machine.state.resume_at - wall_time == remaining_seconds


@pytest.mark.parametrize(("second_time", "is_suspended"), [(3000, True), (4000, False)])
def test_two_overruled_locks_within_an_hour_suspend_locking_for_an_hour(machine, second_time, is_suspended):
    machine.apply_decision("untrusted", "pen", 0)
    assert machine.confirm(10) == [AskOwner("pen")]
    assert (machine.get_open_question(11), machine.get_open_question(3611)) == ("pen", None)
    assert machine.apply_decision("untrusted", "keystroke", second_time) == TAKEOVER_EFFECTS
    assert any(isinstance(effect, Notice) for effect in machine.confirm(second_time)) == is_suspended
    expected = [] if is_suspended else [LockScreen("the owner walking away")]
    assert machine.record_owner_departure(second_time + 1) == expected
    if is_suspended:
        assert machine.apply_decision("untrusted", "keystroke", second_time + 3599) == []
    assert machine.apply_decision("untrusted", "keystroke", second_time + 3601) == TAKEOVER_EFFECTS


def test_an_ordinary_unlock_asks_nothing_and_confirms_until_an_alarm_or_a_guest(machine):
    assert machine.confirm(0) == []
    assert [machine.get_authorization_level(t) for t in (-1, 119, 120)] == ["armed", "confirmed", "armed"]
    machine.apply_decision("suspect", "keystroke", 1)
    machine.apply_decision("owner", "keystroke", 2)
    assert machine.get_authorization_level(3) == "armed"
    machine.confirm(4)
    machine.admit_guest(5, 60)
    assert machine.get_authorization_level(6) == "guest"


def test_guest_mode_requests_a_lock_only_if_it_times_out(machine):
    for end_guest_mode in (lambda: machine.resume(1), machine.record_lock_screen):
        machine.admit_guest(0, 60)
        assert not has_lock_request(end_guest_mode() + machine.advance_time(61))
        assert not machine.has_guest(1)
    machine.admit_guest(0, 60)
    assert machine.advance_time(59) == []
    assert LockScreen("the guest's time being up") in machine.advance_time(60)


def test_failed_password_prompts_request_a_lock_after_a_minute_in_total(machine):
    assert [bool(machine.record_failed_confirmation(25)) for _ in range(3)] == [False, False, True]
    machine.confirm(0)
    assert machine.record_failed_confirmation(25) == []
