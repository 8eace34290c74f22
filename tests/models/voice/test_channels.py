import numpy as np
import pytest
from msgspec.structs import replace

from harness import write_recording
from stillme.collectors.simulated.subjects import Speaker
from stillme.models.core.samples import concatenate_streams
from stillme.models.voice.channels import EVALUATION_CHANNELS, TRAINING_CHANNELS


def decode_waveform(blocks):
    return np.frombuffer(b"".join(block.pcm for block in blocks), "<i2").astype(float)


@pytest.mark.parametrize("channel", [*TRAINING_CHANNELS, *EVALUATION_CHANNELS.values()])
def test_channel_changes_the_waveform_and_preserves_timing(channel):
    input_blocks = list(concatenate_streams(Speaker(1).speak_sentences(2) for _ in range(2)))
    output_blocks = list(channel(input_blocks))
    assert [round(block.t) for block in output_blocks] == [0, round(input_blocks[len(input_blocks) // 2].t)]
    input_waveform, output_waveform = decode_waveform(input_blocks), decode_waveform(output_blocks)
    assert len(output_waveform) == len(input_waveform)
    assert 0.001 < (output_waveform - input_waveform).std() / input_waveform.std() < 2


def test_impostor_on_the_owners_narrowband_headset_is_never_trusted(stillme, data):
    case_directory = data.parent / "cases" / "headset-8khz"
    assert stillme("enroll", "--from", case_directory / "enrol").status == 0
    impostor_events = stillme("replay", case_directory / "stranger.opus", "--json").json
    assert "trusted" not in {event["state"] for event in impostor_events}
    assert stillme("replay", case_directory / "owner.opus", "--expect", "trusted").status == 0


def test_wideband_impostor_is_untrusted(stillme, data):
    case_directory = data.parent / "cases" / "headset-8khz" / "wideband"
    stillme("enroll", "--from", case_directory / "enrol")
    assert stillme("replay", case_directory / "stranger.opus", "--expect", "untrusted").status == 0


def test_each_microphone_has_a_separate_profile(stillme, tmp_path):
    for source, options in (("laptop", ()), ("headset", ("--add",))):
        blocks = [replace(block, source=source) for block in Speaker(1).speak_sentences(20)]
        stillme("enroll", *options, "--from", write_recording(tmp_path / source, blocks))
    profiles = stillme("profiles", "--json").json
    assert [profile["sources"] for profile in profiles] == [["laptop"], ["headset"]]
