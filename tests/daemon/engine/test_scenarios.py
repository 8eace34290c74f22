"""Trust scenarios built from real typing, gait and speech, concatenated and in some tests altered."""

import random
from functools import cache
from statistics import median

import pytest
from msgspec.structs import replace

from harness import read_samples
from scenes import (
    PipelineHarness,
    concatenate_samples,
    create_blank_signature,
    enroll_signature,
    list_recent_embeddings,
    merge_samples,
    replace_keys,
    retime_keys,
    slice_keystrokes,
)
from stillme.collectors.readers.parquet import read_parquet_table
from stillme.daemon.engine.enrollment import enroll_from_recordings
from stillme.daemon.engine.signature import Signature
from stillme.models.core.samples import Pointer, Screen
from stillme.models.scoring.bundle import read_bundle
from stillme.models.scoring.model import Model

# The first test subjects of each data set.
OWNER, OTHER_SUBJECTS = "8", ("13", "15", "31", "33", "34")
INTRUDER, LOOKALIKE = "15", "13"
SPEAKERS = ("84", "174")


@pytest.fixture(scope="module")
def get_keys(data):
    """A function that returns `count` keystrokes of a subject, from index `start`."""
    subjects = read_parquet_table(data / "keystroke" / "bbmas.parquet", "keystroke")
    return cache(
        lambda subject_id, start, count: slice_keystrokes(
            concatenate_samples(*subjects[subject_id]), start, count
        )
    )


@pytest.fixture(scope="module")
def signature(get_keys):
    return enroll_signature(get_keys(OWNER, 0, 1500))


@pytest.fixture
def harness(signature, get_keys):
    """A pipeline in the trusted state, after a minute of the owner's typing."""
    harness = PipelineHarness(signature)
    harness.play(get_keys(OWNER, 1500, 300))
    assert harness.state == "trusted"
    return harness


@pytest.fixture(scope="module")
def get_walk(data):
    subjects = read_parquet_table(data / "gait" / "bbmas.parquet", "gait")
    return lambda subject_id, session_index: list(subjects[subject_id][session_index])


@pytest.fixture(scope="module")
def get_speech(data):
    files = {
        speaker_id: sorted((data / "voice" / "librispeech" / speaker_id).iterdir()) for speaker_id in SPEAKERS
    }
    return lambda speaker_id, file_slice: concatenate_samples(
        *map(read_samples, files[speaker_id][file_slice]), gap_seconds=2
    )


def test_detection_is_not_delayed_by_an_hour_of_owner_typing_or_by_a_pause(get_keys):
    subjects, delays = (OWNER, *OTHER_SUBJECTS), {"minute": [], "hour": [], "pause": []}
    for owner in subjects:
        signature = enroll_signature(get_keys(owner, 0, 1500))
        after_minute, after_hour = PipelineHarness(signature), PipelineHarness(signature)
        after_minute.play(get_keys(owner, 1500, 300))
        # No subject typed for an hour, so the typing is repeated with slightly longer gaps each time.
        for extra_ms in (0, 9, 18, 27):
            if after_hour.now < 3600:
                after_hour.play(
                    retime_keys(
                        get_keys(owner, 0, 4500), gap=lambda _, gap, extra_ms=extra_ms: gap + extra_ms
                    )
                )
        assert after_hour.now > 3600
        for impostor in set(subjects) - {owner}:
            for name, harness, pause_seconds in (
                ("minute", after_minute, 0.3),
                ("hour", after_hour, 0.3),
                ("pause", after_minute, 600),
            ):
                delays[name].append(
                    harness.fork().play(get_keys(impostor, 1500, 500), delay_seconds=pause_seconds) or 9999
                )
    medians = {name: median(values) for name, values in delays.items()}
    assert medians["minute"] <= 100
    assert medians["hour"] <= medians["minute"] + 25
    assert medians["pause"] <= medians["minute"]


@pytest.mark.parametrize("input_kind", ["slow", "rare keys", "mouse"])
def test_an_intruder_with_little_usable_input_does_not_stay_trusted(harness, get_keys, input_kind):
    keys = get_keys(INTRUDER, 1500, 250)
    rare_codes = ["F5", "Home", "Backquote", "End", "Numpad7", "PageUp", "Insert"]
    samples = {
        "slow": retime_keys(keys, gap=lambda _, gap: 500 + gap),
        "rare keys": replace_keys(keys, rare_codes),
        "mouse": [Pointer(second) for second in range(45)],
    }[input_kind]
    harness.play(samples)
    assert harness.state != "trusted"


SYNTHETIC_TRANSFORMS = {
    "constant timing": lambda keys: retime_keys(keys, gap=lambda *_: 150, hold=lambda *_: 90),
    "3 ms holds": lambda keys: retime_keys(keys, hold=lambda *_: 3),
    "injected": lambda keys: [replace(key, injected=True) for key in keys],
}


@pytest.mark.parametrize("transform", SYNTHETIC_TRANSFORMS.values(), ids=SYNTHETIC_TRANSFORMS)
def test_synthetic_typing_is_never_trusted_and_becomes_suspect_when_sustained(signature, get_keys, transform):
    harness = PipelineHarness(signature)
    harness.play(transform(get_keys(OWNER, 1500, 600)))
    assert [event.state for event in harness.state_events] == ["suspect"]
    assert "machine-made" in harness.state_events[0].reason


@pytest.mark.parametrize("offset", [0, 12, 20])
def test_a_password_manager_burst_raises_no_alarm(harness, get_keys, offset):
    harness.play(get_keys(OWNER, 1800, 25 + offset))
    harness.play(retime_keys(get_keys(INTRUDER, 0, 40), gap=lambda *_: 8, hold=lambda *_: 3))
    harness.play(get_keys(OWNER, 1850, 200))
    assert not harness.has_alarmed
    assert harness.state == "trusted"


def test_an_exact_replay_is_flagged_as_a_repeat_and_not_trusted(harness, get_keys):
    harness.play(get_keys(OWNER, 1800, 500))
    harness.play(get_keys(OWNER, 1507, 700), delay_seconds=600)
    assert harness.state_events[-1].state == "unknown"
    assert {event.flaw for event in harness.events[-15:]} == {"repeat"}


@pytest.mark.parametrize("task", ["arrows", "game", "numbers"])
def test_non_prose_typing_by_the_owner_raises_no_alarm(harness, get_keys, task):
    keys, rng = get_keys(OWNER, 1800, 1000), random.Random(0)
    codes = {
        "arrows": ["ArrowDown", "ArrowRight", "ArrowUp"],
        "game": [*(f"Key{letter}" for letter in "WASD" * 4 + "ERF"), "Space", "ShiftLeft"],
        "numbers": [*(f"Digit{digit}" for digit in range(10)), "Period", "Tab", "Enter"],
    }[task]
    keys = replace_keys(keys, rng.choices(codes, k=1000))
    long_held_keys = retime_keys(keys, gap=lambda _, gap: 700 + gap, hold=lambda *_: rng.uniform(150, 690))
    harness.play(keys if task == "numbers" else long_held_keys)
    harness.play(get_keys(OWNER, 2800, 200))
    assert not harness.has_alarmed


def test_another_speaker_does_not_lower_trust_while_the_owner_types(signature, get_keys, get_speech):
    harness = PipelineHarness(signature, enroll_signature(get_speech(SPEAKERS[0], slice(6))))
    harness.play(get_keys(OWNER, 1500, 200))
    harness.play(merge_samples(get_keys(OWNER, 1700, 500), get_speech(SPEAKERS[1], slice(None))))
    assert sum(event.modality == "voice" and event.llr < 0 for event in harness.events) > 5
    assert [event.state for event in harness.state_events] == ["trusted"]


def test_the_owners_voice_or_gait_does_not_delay_detecting_an_intruders_typing(
    signature, get_keys, get_speech, get_walk
):
    def measure_detection_delay(ambient_signatures, ambient_samples):
        harness = PipelineHarness(signature, *ambient_signatures)
        harness.play(get_keys(OWNER, 1500, 300))
        keystroke_count = harness.play(merge_samples(get_keys(INTRUDER, 1500, 1000), ambient_samples))
        assert harness.state == "untrusted"
        alarm = next(event for event in harness.state_events if event.state == "untrusted")
        assert sum(alarm.shares.values()) == pytest.approx(1, abs=0.02)
        assert alarm.shares["keystroke"] > 0.3
        return keystroke_count

    baseline_delay = measure_detection_delay([], [])
    assert (
        measure_detection_delay(
            [enroll_signature(get_speech(SPEAKERS[0], slice(6)))], get_speech(SPEAKERS[0], slice(6, None))
        )
        <= baseline_delay
    )
    assert (
        measure_detection_delay([enroll_signature(get_walk(OWNER, 0))], get_walk(OWNER, 1)) <= baseline_delay
    )


def test_with_a_keystroke_signature_an_impostors_gait_is_only_suspect(signature, get_walk):
    harness = PipelineHarness(signature, enroll_signature(get_walk(OWNER, 0)))
    harness.play(get_walk(INTRUDER, 1))
    assert {event.state for event in harness.state_events} == {"suspect"}


def test_with_only_gait_or_only_voice_an_impostor_becomes_untrusted(get_walk, get_speech):
    gait_case = (get_walk(OWNER, 0), get_walk(OWNER, 1), get_walk(INTRUDER, 1))
    voice_case = (
        get_speech(SPEAKERS[0], slice(7)),
        get_speech(SPEAKERS[0], slice(7, None)),
        get_speech(SPEAKERS[1], slice(None)),
    )
    for enrollment_samples, owner_samples, impostor_samples in (gait_case, voice_case):
        harness = PipelineHarness(enroll_signature(enrollment_samples))
        harness.play(owner_samples)
        assert (harness.state, harness.has_alarmed) == ("trusted", False)
        harness.play(impostor_samples)
        assert harness.state == "untrusted"


@pytest.mark.parametrize("intruder", [INTRUDER, LOOKALIKE])
@pytest.mark.parametrize("turn_keystrokes", [25, 50, 200])
def test_alternating_with_the_owner_does_not_adapt_the_signature_to_the_intruder(
    signature, get_keys, turn_keystrokes, intruder
):
    harness = PipelineHarness(signature)
    for start in range(1500, 3500, turn_keystrokes):
        harness.play(get_keys(OWNER, start, turn_keystrokes))
        harness.play(get_keys(intruder, start - 1500, turn_keystrokes))
    adapted_delay, original_delay = (
        PipelineHarness(tested_signature).play(get_keys(intruder, 2000, 500))
        for tested_signature in (harness.signatures[0], signature)
    )
    assert adapted_delay <= original_delay + 25


def test_an_owner_who_slows_by_15_percent_stays_trusted(harness, get_keys):
    def slow_down(index, milliseconds):
        return milliseconds * (1 + 0.15 * min(index / 2500, 1))

    harness.play(retime_keys(get_keys(OWNER, 1800, 3000), gap=slow_down, hold=slow_down))
    assert (harness.state, harness.has_alarmed) == ("trusted", False)


@pytest.mark.parametrize("seconds", [130, 8 * 3600, 10**8], ids=["idle", "suspended", "clock jump"])
def test_time_without_evidence_gives_unknown_and_never_an_alarm(harness, get_keys, seconds):
    harness.play(get_keys(OWNER, 1800, 200), delay_seconds=seconds)
    assert [event.state for event in harness.state_events] == ["trusted", "unknown", "trusted"]


def test_a_lookalike_is_detected_and_not_added_to_the_signature(harness, get_keys):
    harness.play(get_keys(OWNER, 1800, 1500))
    embeddings_before = list_recent_embeddings(harness.signatures[0])
    assert harness.play(get_keys(LOOKALIKE, 1500, 1000))
    assert len(list_recent_embeddings(harness.signatures[0])) <= len(embeddings_before)


LOOKALIKE_XFAIL = pytest.mark.xfail(
    reason="after adapting to this owner's second style, the signature also accepts the lookalike"
)


@pytest.mark.parametrize("intruder", [INTRUDER, pytest.param(LOOKALIKE, marks=LOOKALIKE_XFAIL)])
def test_input_leading_up_to_an_alarm_is_not_added_to_the_signature(harness, get_keys, intruder):
    # This owner's later typing scores too low for adaptation unless an unlock has confirmed the owner.
    harness.play([Screen(0, locked=False)])
    harness.play(get_keys(OWNER, 1800, 1500))
    embeddings_before = list(list_recent_embeddings(harness.signatures[0]))
    assert harness.play(get_keys(intruder, 1500, 1000))
    harness.play([Screen(0, locked=True), Screen(5, locked=False)])
    assert embeddings_before
    assert all(
        any(embedding is old_embedding for old_embedding in embeddings_before)
        for embedding in list_recent_embeddings(harness.signatures[0])
    )


def test_adaptation_starts_sooner_after_an_unlock(signature, get_keys):
    without_unlock, with_unlock, without_adaptation = (
        PipelineHarness(signature),
        PipelineHarness(signature),
        PipelineHarness(signature, adapt=False),
    )
    for harness in (with_unlock, without_adaptation):
        harness.play([Screen(0, locked=False)])
    for harness in (without_unlock, with_unlock, without_adaptation):
        harness.play(get_keys(OWNER, 1500, 275))
    assert [
        len(list_recent_embeddings(harness.signatures[0]))
        for harness in (without_unlock, with_unlock, without_adaptation)
    ] == [0, 1, 0]


def test_passive_enrollment_discards_a_guests_typing(get_keys, signature):
    mixed_keys = concatenate_samples(
        get_keys(OWNER, 0, 625), get_keys(INTRUDER, 0, 375), get_keys(OWNER, 625, 1000)
    )
    harness = PipelineHarness(migration_targets=[create_blank_signature("keystroke")])
    harness.play(mixed_keys)
    (reason,) = (event.reason for event in harness.events if event.audit == "guest-discarded")
    # A window with keystrokes of both subjects may be kept or discarded.
    assert int(reason.split()[1]) == pytest.approx(375, abs=125)
    assert harness.state != "learning"
    assert enroll_from_recordings([get_keys(OWNER, 0, 1500)], create_blank_signature)[0].complete() == 0


def test_the_old_signature_scores_input_during_migration_to_a_new_model(signature, get_keys):
    migration_target = Signature(signature.modality, Model(read_bundle("keystroke", architecture="paper")))
    harness = PipelineHarness(signature, migration_targets=[migration_target])
    harness.play(get_keys(OWNER, 0, 700))
    assert harness.state == "trusted"
    assert 0 < migration_target.progress < 1
    harness.play(get_keys(OWNER, 700, 1100))
    harness.play([Screen(0, locked=False)])
    harness.play(get_keys(OWNER, 1800, 2900))
    assert harness.updated_signatures[-1] is migration_target
    assert migration_target.progress == 1


def test_the_mouse_trusts_owners_and_detects_most_impostors_on_shared_hardware(stillme, data):
    options = ("--sets", "sapimouse", "--people", "validation", "--data", data, "--json")
    (result,) = stillme("evaluate", "takeover", *options).json
    assert (result["owners"]["doubted"], result["owners"]["ever_trusted"] > 90) == (0, True)
    assert result["strangers"]["untrusted_within_a_minute"] > 70
    assert result["strangers"]["ever_trusted"] < 3
