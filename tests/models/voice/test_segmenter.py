import numpy as np
import pytest
import soundfile
import soxr

from harness import read_samples
from stillme.collectors.microphone.devices import AudioInput, select_input
from stillme.collectors.simulated.subjects import Speaker
from stillme.models.core.errors import StillmeError
from stillme.models.core.samples import Audio
from stillme.models.voice import MODALITY

# Three seconds of speech at 16 kHz.
SENTENCE = np.frombuffer(b"".join(block.pcm for block in Speaker(0).speak_sentences(4)), "<i2")[:48_000]
AUDIO_INPUTS = [
    AudioInput("speakers.monitor", "Monitor of Speakers", True),
    AudioInput("Stereo Mix"),
    AudioInput("usb.0", "USB Headset"),
    AudioInput("usb.1", "USB Webcam"),
]


def create_silence(seconds):
    """Returns 16-bit PCM at 16 kHz that contains only a low noise floor."""
    return np.random.default_rng(0).normal(0, 8, round(16_000 * seconds)).astype("<i2")


def create_blocks(*waveforms, block_samples=4000):
    """Concatenates `waveforms`, and splits the result into Audio samples."""
    pcm = np.concatenate(waveforms)
    return [
        Audio(index / 16_000, 16_000, pcm[index : index + block_samples].tobytes())
        for index in range(0, len(pcm), block_samples)
    ]


def compute_window_durations(samples):
    """Segments `samples`, and returns the duration of each window in seconds."""
    return [len(window.data) / 16_000 for window in MODALITY.segment_streams([samples])]


def test_window_is_emitted_shortly_after_the_utterance_ends():
    segmenter = MODALITY.rolling()
    ((emit_time, window),) = [
        (block.t, window)
        for block in create_blocks(create_silence(2), SENTENCE, create_silence(5))
        for window in segmenter.push(block)
    ]
    assert 5 < emit_time < 6.6
    assert (window.start, window.t) == pytest.approx((2, 5), abs=0.4)


def test_long_speech_is_split_and_short_utterances_accumulate():
    durations = compute_window_durations(create_blocks(*[SENTENCE] * 9))
    assert max(durations) <= 10.3
    assert sum(durations) > 24
    silence = create_silence(3)
    assert compute_window_durations(create_blocks(SENTENCE[:11_000], silence)) == []
    two_short_utterances = create_blocks(SENTENCE[:11_000], silence, SENTENCE[11_000:24_000], silence)
    assert len(compute_window_durations(two_short_utterances)) == 1


def test_window_durations_are_invariant_to_block_size():
    small_blocks = create_blocks(SENTENCE, create_silence(2), SENTENCE, block_samples=333)
    large_blocks = create_blocks(SENTENCE, create_silence(2), SENTENCE, block_samples=10**6)
    assert compute_window_durations(small_blocks) == compute_window_durations(large_blocks)


def test_silence_produces_no_window():
    assert compute_window_durations(create_blocks(np.zeros(80_000, "<i2"), create_silence(5))) == []


@pytest.mark.parametrize(
    ("file_name", "rate_hz", "channel_count"),
    [("a.wav", 44_100, 2), ("a.flac", 96_000, 6), ("a.ogg", 8000, 1)],
)
def test_audio_files_are_read_at_any_rate_and_channel_count(tmp_path, file_name, rate_hz, channel_count):
    waveform = soxr.resample(SENTENCE / 32768, 16_000, rate_hz)
    soundfile.write(tmp_path / file_name, np.tile(waveform[:, None], channel_count), rate_hz)
    assert compute_window_durations(read_samples(tmp_path / file_name)) == pytest.approx([3], abs=0.4)


def test_corrupt_audio_file_is_rejected(tmp_path):
    (tmp_path / "a.wav").write_bytes(b"RIFF" + bytes(40))
    with pytest.raises(StillmeError, match=r"a\.wav: the sound file is damaged"):
        read_samples(tmp_path / "a.wav")


def test_under_2_percent_of_recorded_noise_is_segmented_as_speech(data):
    clips = [read_samples(path) for path in (data / "voice" / "noise").glob("*.opus")]
    speech_seconds = sum(sum(compute_window_durations(clip)) for clip in clips)
    assert speech_seconds < 0.02 * sum(clip[-1].t for clip in clips)


@pytest.mark.parametrize(
    ("requested_name", "default_name", "expected_name"),
    [
        ("", "usb.1", "usb.1"),
        ("", "speakers.monitor", "usb.0"),
        ("webcam", "", "usb.1"),
        ("Monitor of Speakers", "", "speakers.monitor"),
    ],
)
def test_microphone_is_selected_by_name(requested_name, default_name, expected_name):
    assert select_input(AUDIO_INPUTS, requested_name, default_name).name == expected_name


@pytest.mark.parametrize(
    ("requested_name", "expected_error"),
    [("usb", "several"), ("speakers", "no microphone"), ("mix", "no microphone")],
)
def test_ambiguous_name_or_partial_loopback_name_is_rejected(requested_name, expected_error):
    with pytest.raises(StillmeError, match=expected_error):
        select_input(AUDIO_INPUTS, requested_name, "")
