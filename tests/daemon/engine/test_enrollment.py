import pytest

from harness import write_recording
from scenes import PipelineHarness, concatenate_samples, create_blank_signature, replace_keys, retime_keys

LOW_QUALITY_CASES = {
    "arrows": (lambda keys: replace_keys(keys, ["ArrowUp", "ArrowLeft", "ArrowDown"]), "is not prose"),
    "a game": (lambda keys: replace_keys(keys, ["KeyW", "KeyA", "KeyS", "KeyD"]), "is not prose"),
    "the number pad": (lambda keys: replace_keys(keys, [f"Numpad{n}" for n in range(10)]), "is not prose"),
    "a remote desktop": (lambda keys: retime_keys(keys, hold=lambda *_: 1), "releases each key at once"),
}


@pytest.mark.parametrize(("transform", "expected_reason"), LOW_QUALITY_CASES.values(), ids=LOW_QUALITY_CASES)
def test_low_quality_typing_is_never_enrolled(stillme, home, tmp_path, owner, transform, expected_reason):
    keys = transform(owner.type_keys(1500))
    error = stillme("enroll", "--from", write_recording(tmp_path / "low-quality", keys)).error
    assert "found 0 keystrokes, need 500; left out 1,500" in error
    assert expected_reason in error
    assert not list(home.glob("signatures/*"))

    harness = PipelineHarness(migration_targets=[create_blank_signature("keystroke")])
    harness.play(keys)
    assert [(event.progress, expected_reason in event.reason) for event in harness.events] == [(0, True)]


def test_only_the_prose_of_a_mixed_recording_is_enrolled(stillme, tmp_path, owner):
    mixed_keys = concatenate_samples(
        owner.type_keys(500), LOW_QUALITY_CASES["arrows"][0](owner.type_keys(2000)), owner.type_keys(500)
    )
    (row,) = stillme("enroll", "--from", write_recording(tmp_path / "mixed", mixed_keys), "--json").json
    assert row["amount"] == 1000


@pytest.mark.parametrize("keystrokes_before_guest", [0, 250, 500, 1000])
def test_passive_enrollment_keeps_the_owner_wherever_a_guest_interrupts(
    owner, intruder, keystrokes_before_guest
):
    harness = PipelineHarness(migration_targets=[signature := create_blank_signature("keystroke")])
    harness.play(
        concatenate_samples(
            owner.type_keys(keystrokes_before_guest),
            intruder.type_keys(1000),
            owner.type_keys(1625 - keystrokes_before_guest),
        )
    )
    assert signature.progress == 1
    assert "discarded 1000 keystrokes" in next(
        event.reason for event in harness.events if event.kind == "audit"
    )
    assert PipelineHarness(signature).play(intruder.type_keys(200))
    assert PipelineHarness(signature).play(owner.type_keys(500)) is None
