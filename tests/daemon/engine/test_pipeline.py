import pytest
from msgspec.structs import replace

from harness import write_recording
from scenes import PipelineHarness, enroll_signature, merge_samples
from stillme.collectors.simulated.subjects import Speaker, Writer
from stillme.daemon import api
from stillme.models.core.samples import Screen


@pytest.mark.parametrize("interruption", ["pause", "lock", "consent toggle"])
def test_replay_detection_survives_an_interruption(owner, interruption):
    signature, keys = enroll_signature(owner.type_keys(1500)), owner.type_keys(300)
    harness = PipelineHarness(signature)
    harness.play(keys)
    if interruption == "pause":
        harness.pipeline.pause("paused")
        harness.pipeline.resume()
    elif interruption == "lock":
        harness.play([Screen(0, locked=True), Screen(9, locked=False)])
    else:
        harness.pipeline.set_signatures([], [], [signature.modality])
        harness.pipeline.set_signatures([signature])
    harness.events.clear()
    harness.play(keys, delay_seconds=200)
    assert {event.flaw for event in harness.events if event.kind == "score"} == {"repeat"}
    assert harness.state == "unknown"


def test_disabling_the_keyboard_does_not_let_voice_clear_its_alarm(owner, intruder):
    speaker = Speaker(1)
    typing_signature = enroll_signature(owner.type_keys(1500))
    voice_signature = enroll_signature(speaker.speak_sentences(40))
    harness = PipelineHarness(typing_signature, voice_signature)
    assert harness.play(intruder.type_keys(300))
    harness.pipeline.set_signatures([voice_signature], [], [typing_signature.modality])
    harness.play(speaker.speak_sentences(40))
    assert harness.events[-1].llr > 3
    assert harness.state == "untrusted"


def test_an_unlock_without_a_password_clears_no_alarm(owner, intruder):
    harness = PipelineHarness(enroll_signature(owner.type_keys(1500)))
    harness.play([*intruder.type_keys(300), Screen(200, True), Screen(202, False, without_password=True)])
    assert [event.state for event in harness.state_events][-2:] == ["paused", "untrusted"]


def test_two_devices_used_together_score_as_each_does_alone(home, tmp_path):
    writer = Writer(1)
    api.enroll(write_recording(tmp_path / "enrollment", writer.write_cursive(60)), home=home)
    pad = [replace(point, source="pad") for point in writer.write_cursive(8)]
    tablet = [
        replace(point, x=30 * point.x, y=30 * point.y, source="tablet") for point in writer.write_cursive(8)
    ]

    def compute_llrs(name, samples):
        return [event.llr for event in api.replay(write_recording(tmp_path / name, samples)) if event.llr]

    separate_llrs = compute_llrs("pad", pad) + compute_llrs("tablet", tablet)
    assert min(separate_llrs) > 5
    assert sorted(compute_llrs("both", merge_samples(pad, tablet))) == sorted(separate_llrs)
