"""Synthesizes noise, and simulates codecs, rooms and noise on recorded speech, for training and evaluation.

A waveform is [samples] at RATE_HZ. A clip is a waveform of _CLIP_SECONDS.
"""

import io
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np
import soundfile
import soxr
from numpy.random import Generator
from scipy.signal import fftconvolve

from ..core.arrays import Floats
from ..core.samples import Audio, Sample
from .activity_detector import RATE_HZ
from .segmenter import MAX_GAP_SECONDS

_CLIP_SECONDS = 4
_CLIP_TIMES = np.arange(_CLIP_SECONDS * RATE_HZ) / RATE_HZ


def _generate_modulation(rng: Generator, points_per_second: float) -> Floats:
    """Returns a clip-length curve that interpolates linearly between standard normal control points."""
    point_count = max(2, round(points_per_second * _CLIP_SECONDS))
    return np.interp(_CLIP_TIMES, np.linspace(0, _CLIP_SECONDS, point_count), rng.normal(size=point_count))


def _generate_colored_noise(rng: Generator, sample_count: int) -> Floats:
    """Returns unit-variance noise [sample_count] with a random spectral envelope."""
    spectrum = np.fft.rfft(rng.normal(size=sample_count))
    warped_frequencies = np.linspace(0, 1, len(spectrum)) ** 0.5
    log_gains = (
        np.interp(warped_frequencies, np.linspace(0, 1, 10), rng.normal(0, 1, 10))
        - rng.uniform(0, 5) * warped_frequencies
    )
    noise = np.fft.irfft(spectrum * np.exp(log_gains), sample_count)
    return np.asarray(noise / noise.std())


def _mix_into_clip(clip: Floats, waveform: Floats, start_seconds: float) -> None:
    """Adds `waveform` to `clip` in place, truncating it at the end of `clip`."""
    start_index = int(start_seconds * RATE_HZ)
    clip[start_index : start_index + len(waveform)] += waveform[: max(len(clip) - start_index, 0)]


def _generate_ambient_noise(rng: Generator) -> Floats:
    """Returns a clip of amplitude-modulated noise, which simulates fans, wind and traffic."""
    envelope = np.exp(rng.uniform(0, 0.8) * _generate_modulation(rng, rng.uniform(0.5, 8)))
    return np.asarray(_generate_colored_noise(rng, len(_CLIP_TIMES)) * envelope)


def _generate_impulsive_noise(rng: Generator) -> Floats:
    """Returns a clip of decaying impulses at random times, which simulates keys, dishes and crackling."""
    t, clip = _CLIP_TIMES[:4000], np.zeros(len(_CLIP_TIMES))
    decay_seconds = np.exp(rng.uniform(np.log(0.002), np.log(0.05)))
    resonances = (np.sin(2 * np.pi * np.exp(rng.uniform(4.5, 8.7, (3, 1))) * t).sum(axis=0) for _ in range(4))
    impulses = [
        (_generate_colored_noise(rng, len(t)) + rng.random() * resonance) * np.exp(-t / decay_seconds)
        for resonance in resonances
    ]
    for start_seconds in rng.uniform(0, _CLIP_SECONDS, rng.integers(4, 100)):
        _mix_into_clip(clip, rng.lognormal(0, 0.6) * impulses[rng.integers(len(impulses))], start_seconds)
    return clip


def _generate_music(rng: Generator) -> Floats:
    """Returns a clip in which one to three synthetic instruments play random notes on a common beat."""
    clip, beat_seconds = np.zeros(len(_CLIP_TIMES)), rng.uniform(0.11, 0.5)
    for _ in range(rng.integers(1, 4)):
        harmonics = np.arange(1, rng.integers(2, 16))[:, None]
        amplitudes = rng.lognormal(0, 0.8, harmonics.shape) * harmonics ** -rng.uniform(0.3, 2)
        root_hz, note_seconds = np.exp(rng.uniform(4, 6.6)), beat_seconds * rng.choice([1, 1, 2, 4])
        t = _CLIP_TIMES[: int(RATE_HZ * note_seconds * rng.uniform(0.7, 2))]
        envelope = np.minimum(t / rng.uniform(0.002, 0.06), 1) * np.minimum((t[-1] - t) / 0.03, 1)
        envelope *= np.exp(-t * rng.uniform(0, 9)) * (1 + rng.uniform(0, 0.4) * np.sin(35 * t))
        vibrato = rng.choice([0, 0, 0.0003]) * np.sin(2 * np.pi * 5.5 * t)
        for start_seconds in np.arange(0, _CLIP_SECONDS, note_seconds):
            frequencies_hz = root_hz * 2 ** (rng.integers(0, 15) / 12) * harmonics
            sinusoids = np.sin((2 * np.pi * frequencies_hz * (t + vibrato)).astype(np.float32))
            note = (amplitudes * (frequencies_hz < RATE_HZ / 2) * sinusoids).sum(axis=0) * envelope
            _mix_into_clip(clip, note * (rng.random() < 0.85 or start_seconds == 0), start_seconds)
    return clip


def _generate_tonal_noise(rng: Generator) -> Floats:
    """Returns a clip of a frequency-modulated harmonic tone, which simulates engines, hum and sirens."""
    fundamental_hz = np.exp(
        rng.uniform(3.5, 7) + rng.uniform(0, 0.15) * _generate_modulation(rng, rng.uniform(0.5, 2))
    )
    harmonics = np.arange(1, 12)[:, None]
    amplitudes = (
        rng.lognormal(0, 1, harmonics.shape) / harmonics * (harmonics * fundamental_hz.max() < RATE_HZ / 2)
    )
    sinusoids = np.sin((2 * np.pi * harmonics * fundamental_hz.cumsum() / RATE_HZ).astype(np.float32))
    return np.asarray((amplitudes * sinusoids).sum(axis=0) * np.exp(0.4 * _generate_modulation(rng, 2)))


def _apply_codec(
    waveform: Floats, rate_hz: int, container: str, codec: str, compression_level: float | None = None
) -> Floats:
    """Resamples `waveform` to `rate_hz`, encodes and decodes it, and resamples it back to RATE_HZ."""
    file = io.BytesIO()
    resampled = soxr.resample(waveform, RATE_HZ, rate_hz).clip(-1, 1)
    soundfile.write(file, resampled, rate_hz, codec, format=container, compression_level=compression_level)
    file.seek(0)
    return np.asarray(soxr.resample(soundfile.read(file, len(resampled))[0], rate_hz, RATE_HZ))


def _simulate_room(waveform: Floats, rt60_seconds: float, seed: int) -> Floats:
    """Adds reverberation at a direct-to-reverberant ratio of 0 dB, decaying by 60 dB in `rt60_seconds`."""
    t = np.arange(round(rt60_seconds * RATE_HZ)) / RATE_HZ
    response = np.random.default_rng(seed).normal(size=len(t)) * 1000 ** (-t / rt60_seconds) * (t > 0.003)
    reverberation = fftconvolve(waveform, response / np.linalg.norm(response))[: len(waveform)]
    return np.asarray(waveform + reverberation) / np.sqrt(2)


def _add_noise(waveform: Floats, snr_db: float, seed: int) -> Floats:
    """Adds ambient (fan) and impulsive (keyboard) noise at a signal-to-noise ratio of `snr_db`."""
    rng = np.random.default_rng(seed)
    clips = (_generate_ambient_noise(rng), _generate_impulsive_noise(rng))
    noise = sum(clip / clip.std() for clip in clips) / np.sqrt(2)
    return np.asarray(waveform + np.resize(noise, len(waveform)) * waveform.std() * 10 ** (-snr_db / 20))


def _apply_effect(effect: Callable[[Floats], Floats], samples: Iterable[Sample]) -> Iterator[Audio]:
    """Applies `effect` to the waveform of each contiguous run of audio blocks in `samples`."""
    for run in _group_contiguous_blocks(
        sample for sample in samples if isinstance(sample, Audio) and sample.pcm
    ):
        waveform = np.frombuffer(b"".join(block.pcm for block in run), "<i2") / 32768
        output = effect(soxr.resample(waveform, run[0].rate, RATE_HZ))
        yield Audio(run[0].t, RATE_HZ, (32768 * output).round().clip(-32768, 32767).astype("<i2").tobytes())


def _group_contiguous_blocks(blocks: Iterable[Audio]) -> Iterator[list[Audio]]:
    """Splits `blocks` wherever the sample rate changes or the time jumps by more than MAX_GAP_SECONDS."""
    run: list[Audio] = []
    end_time = 0.0
    for block in blocks:
        if run and (block.rate != run[0].rate or abs(block.t - end_time) > MAX_GAP_SECONDS):
            yield run
            run = []
        run.append(block)
        end_time = block.t + len(block.pcm) / 2 / block.rate
    if run:
        yield run


def _create_channel(
    effect: Callable[..., Floats], **parameters: object
) -> Callable[[Iterable[Sample]], Iterator[Audio]]:
    return partial(_apply_effect, partial(effect, **parameters))


NOISE_GENERATORS = (
    _generate_ambient_noise,
    _generate_impulsive_noise,
    _generate_music,
    _generate_music,
    _generate_tonal_noise,
)
TRAINING_CHANNELS = (
    _create_channel(_apply_codec, rate_hz=8000, container="WAV", codec="ULAW"),
    _create_channel(_apply_codec, rate_hz=16_000, container="OGG", codec="VORBIS", compression_level=1.0),
    _create_channel(_simulate_room, rt60_seconds=0.4, seed=1),
    _create_channel(_add_noise, snr_db=12, seed=1),
)
# Only the recipe's `llr_scale` is tuned on these. All subjects get the same room and noise, because an
# intruder would share them with the owner.
EVALUATION_CHANNELS = {
    "8 kHz": _create_channel(_apply_codec, rate_hz=8000, container="WAV", codec="PCM_16"),
    "8 kHz, GSM": _create_channel(_apply_codec, rate_hz=8000, container="WAV", codec="GSM610"),
    "MP3": _create_channel(
        _apply_codec, rate_hz=16_000, container="MP3", codec="MPEG_LAYER_III", compression_level=0.9
    ),
    "room": _create_channel(_simulate_room, rt60_seconds=0.5, seed=2),
    "noise": _create_channel(_add_noise, snr_db=10, seed=2),
}
