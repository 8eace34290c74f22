"""Signatures with several profiles. A second simulated typist represents the owner on another keyboard."""

import math

import pytest
from msgspec.structs import replace

from harness import write_recording
from scenes import PipelineHarness, enroll_signature, list_recent_embeddings
from stillme.collectors.simulated.subjects import Typist
from stillme.daemon.engine.adaptation import MAX_LONG_TERM_WINDOWS
from stillme.daemon.engine.signature import MAX_PROFILES, ReferenceComparator
from stillme.models.core.errors import StillmeError
from stillme.models.core.samples import Screen

UNLOCK_SAMPLES = [Screen(0, locked=True), Screen(9, locked=False)]


def set_source(source, keys):
    return [replace(key, source=source) for key in keys]


@pytest.fixture
def owner_on_other_keyboard():
    return Typist(13, gap_ms=210, hold_ms=40)


@pytest.mark.parametrize("is_enrolled_together", [True, False], ids=["two recordings", "--add"])
def test_two_styles_become_two_profiles_that_can_be_listed_and_forgotten(
    stillme, tmp_path, owner, owner_on_other_keyboard, intruder, is_enrolled_together
):
    def record_typing(typist, keystroke_count):
        return write_recording(
            tmp_path / str(len(list(tmp_path.iterdir()))), typist.type_keys(keystroke_count)
        )

    def get_replay_status(typist, expected_state):
        return stillme("replay", record_typing(typist, 500), "--expect", expected_state).status

    first_recording, second_recording = (
        record_typing(owner, 1500),
        record_typing(owner_on_other_keyboard, 1000),
    )
    if is_enrolled_together:
        stillme("enroll", "--from", first_recording, second_recording)
    else:
        stillme("enroll", "--from", first_recording)
        assert get_replay_status(owner_on_other_keyboard, "untrusted") == 0
        stillme("enroll", "--add", "--from", second_recording)
    stillme("enroll", "--add", "--from", record_typing(owner, 500))
    assert [(row["profile"], row["amount"]) for row in stillme("profiles", "--json").json] == [
        (1, 2000),
        (2, 1000),
    ]
    assert [
        get_replay_status(owner, "trusted"),
        get_replay_status(owner_on_other_keyboard, "trusted"),
        get_replay_status(intruder, "untrusted"),
    ] == [0, 0, 0]

    assert "no keystroke profile 3" in stillme("profiles", "forget", "keystroke", 3).error
    assert stillme("profiles", "forget", "keystroke", 2).status == 0
    assert "the only keystroke profile" in stillme("profiles", "forget", "keystroke", 1).error
    assert get_replay_status(owner_on_other_keyboard, "untrusted") == 0


def test_the_llr_is_penalized_by_the_log_of_the_profile_count_which_is_capped(owner):
    signature = enroll_signature(owner.type_keys(1500))
    windows, probe = (
        signature.profiles[0].enrolled_embeddings[1:],
        signature.profiles[0].enrolled_embeddings[:1],
    )
    signature.profiles = ()
    llrs = []
    for _ in range(MAX_PROFILES):
        signature.add_profile(windows)
        llrs.append(ReferenceComparator(signature).compute_llr(probe))
    assert llrs == pytest.approx([llrs[0] - math.log(count + 1) for count in range(MAX_PROFILES)], abs=1e-3)
    with pytest.raises(StillmeError, match="stillme profiles forget"):
        signature.add_profile(windows)


@pytest.mark.parametrize("is_unlocked", [False, True])
def test_an_unknown_keyboard_does_not_delay_detection(owner, intruder, is_unlocked):
    signature, keys = enroll_signature(set_source("laptop", owner.type_keys(1500))), intruder.type_keys(400)
    known_device, unknown_device = PipelineHarness(signature), PipelineHarness(signature)
    for harness in (known_device, unknown_device) if is_unlocked else ():
        harness.play(UNLOCK_SAMPLES)
    assert (
        unknown_device.play(set_source("unknown", keys))
        == known_device.play(set_source("laptop", keys))
        <= 125
    )
    assert unknown_device.signatures[0].profiles == signature.profiles


def test_a_new_keyboard_gets_a_profile_only_from_a_confirmed_owner(owner):
    harness = PipelineHarness(enroll_signature(set_source("laptop", owner.type_keys(1500))))
    (signature,) = harness.signatures
    harness.play(set_source("external", owner.type_keys(1000)))
    assert (harness.state, len(signature.profiles), list_recent_embeddings(signature)) == ("trusted", 1, [])
    harness.play([*UNLOCK_SAMPLES, *set_source("external", owner.type_keys(1000, start=10))])
    assert [profile.sources for profile in signature.profiles] == [{"laptop"}, {"external"}]
    assert [bool(profile.recent_embeddings) for profile in signature.profiles] == [False, True]


def test_long_term_embeddings_accumulate_over_days_up_to_the_limit(owner):
    harness = PipelineHarness(enroll_signature(owner.type_keys(1500)))
    (signature,) = harness.signatures
    harness.play(owner.type_keys(5000))
    assert len(signature.profiles[0].long_term_embeddings) == 1
    for _ in range(20):
        harness.play([*UNLOCK_SAMPLES, *owner.type_keys(400, start=10)], delay_seconds=8 * 3600)
    assert (len(signature.profiles[0].long_term_embeddings), signature.window_count) == (
        MAX_LONG_TERM_WINDOWS,
        12,
    )
