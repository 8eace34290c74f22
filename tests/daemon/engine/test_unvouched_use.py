"""Unvouched use (sustained input with no evidence for the owner), on simulated subjects."""

import pytest

from motions import simulate_games, simulate_jigglers
from scenes import PipelineHarness, concatenate_samples, enroll_signature, replace_keys
from stillme.collectors.simulated.subjects import MouseUser, Typist
from stillme.daemon.engine.lock_state import LockScreen, LockState, LockStateMachine
from stillme.daemon.engine.trust.filter import UNVOUCHED
from stillme.models.core.samples import Key, Mouse, Pointer, Screen

ABSENCE_SECONDS = 3600
NAVIGATION_KEYS = replace_keys(
    Typist(5, gap_ms=250).type_keys(900), ["ArrowDown", "ArrowUp", "Tab", "Enter", "F5"]
)
GAME_SAMPLES = concatenate_samples(*simulate_games().values(), *simulate_games().values())


@pytest.fixture(scope="module")
def keystroke_signature():
    return enroll_signature(Typist(11, gap_ms=160, hold_ms=80).type_keys(1500))


@pytest.fixture(scope="module")
def mouse_user():
    return MouseUser(1, stroke_ms=300, hold_ms=70)


@pytest.fixture(scope="module")
def owner_signatures(keystroke_signature, mouse_user):
    return keystroke_signature, enroll_signature(mouse_user.point_and_click(200))


def create_unlocked_harness(*signatures, **settings):
    harness = PipelineHarness(*signatures, **settings)
    harness.play([Screen(0, locked=False)])
    return harness


@pytest.mark.parametrize("samples", [NAVIGATION_KEYS, GAME_SAMPLES], ids=["arrows", "game"])
def test_two_minutes_of_unvouched_use_after_an_absence_become_suspect(owner_signatures, samples):
    harness = create_unlocked_harness(*owner_signatures)
    harness.play(samples, delay_seconds=ABSENCE_SECONDS)
    last_event = harness.state_events[-1]
    assert (last_event.state, last_event.reason, harness.pipeline.filter.doubt) == (
        "suspect",
        UNVOUCHED,
        "suspect",
    )
    assert last_event.t - ABSENCE_SECONDS == pytest.approx(120, abs=5)


def test_evidence_for_the_owner_ends_the_suspect_state(owner_signatures, mouse_user):
    harness = create_unlocked_harness(*owner_signatures)
    harness.play(NAVIGATION_KEYS, delay_seconds=ABSENCE_SECONDS)
    harness.play(mouse_user.point_and_click(40))
    harness.play(GAME_SAMPLES)
    assert [event.state for event in harness.state_events[-3:]] == ["suspect", "trusted", "unknown"]


def test_pauses_and_a_jiggler_do_not_reset_the_unvouched_timer(owner_signatures):
    harness = create_unlocked_harness(*owner_signatures)
    harness.play(
        [
            Mouse(20 * index + is_return / 20, 1 - 2 * is_return, 0)
            for index in range(15)
            for is_return in (0, 1)
        ]
    )
    for keys in (NAVIGATION_KEYS[:600], NAVIGATION_KEYS[600:1200]):
        assert not harness.has_alarmed
        harness.play(keys, delay_seconds=20)
        harness.play([Mouse(0, 1, 0)], delay_seconds=0 if harness.has_alarmed else 200)
    assert harness.state_events[-1].reason == UNVOUCHED


def test_unscorable_input_from_a_confirmed_or_recognized_owner_raises_no_alarm(owner_signatures, mouse_user):
    confirmed_harness, recognized_harness = (
        create_unlocked_harness(*owner_signatures),
        create_unlocked_harness(*owner_signatures),
    )
    recognized_harness.play(mouse_user.point_and_click(30), delay_seconds=ABSENCE_SECONDS)
    for harness in (confirmed_harness, recognized_harness):
        for samples in (GAME_SAMPLES, NAVIGATION_KEYS):
            harness.play(samples, delay_seconds=30)
        assert (harness.state, harness.has_alarmed) == ("unknown", False)


def test_scrolling_and_paging_are_not_active_use(owner_signatures):
    harness = create_unlocked_harness(*owner_signatures)
    harness.play([Mouse(index / 2, scroll=-1) for index in range(1200)], delay_seconds=ABSENCE_SECONDS)
    harness.play(
        [
            Key(8 * index + is_release / 10, "PageDown", not is_release)
            for index in range(300)
            for is_release in (0, 1)
        ]
    )
    assert not harness.has_alarmed


@pytest.mark.parametrize(("setting", "expects_alarm"), [("auto", False), ("always", True)])
def test_with_only_a_keystroke_signature_detection_must_be_enabled_explicitly(
    keystroke_signature, mouse_user, setting, expects_alarm
):
    for samples in ([Pointer(second) for second in range(200)], mouse_user.point_and_click(200)):
        harness = create_unlocked_harness(keystroke_signature, unvouched_use=setting)
        harness.play(samples, delay_seconds=ABSENCE_SECONDS)
        assert harness.has_alarmed == expects_alarm


def test_detection_is_off_while_capture_is_degraded_or_when_set_to_never(owner_signatures):
    degraded_harness, disabled_harness = (
        create_unlocked_harness(*owner_signatures),
        create_unlocked_harness(*owner_signatures, unvouched_use="never"),
    )
    degraded_harness.pipeline.is_capture_degraded = True
    for harness in (degraded_harness, disabled_harness):
        harness.play(NAVIGATION_KEYS, delay_seconds=ABSENCE_SECONDS)
        assert not harness.has_alarmed


def test_unvouched_use_locks_only_with_lock_unvouched():
    lock_machine = LockStateMachine(LockState(armed=True))
    assert lock_machine.apply_decision("unvouched", "mouse", 0) == []
    effects = [lock_machine.apply_decision("unvouched", "mouse", now, lock_unvouched=True) for now in (1, 2)]
    assert effects == [[LockScreen("use that nobody vouched for")]] * 2


@pytest.mark.parametrize("name", simulate_jigglers())
def test_a_jiggler_neither_keeps_trust_nor_updates_a_signature(owner_signatures, name):
    harness = create_unlocked_harness(*owner_signatures)
    harness.play(concatenate_samples(*[simulate_jigglers()[name]] * 3))
    assert harness.state != "trusted"
    assert not harness.updated_signatures
