"""Trains the voice activity detector on real speech, model-labeled by its energy, and synthetic noise."""

from collections.abc import Iterator, Sequence

import numpy as np
import soxr
import torch
from numpy.random import Generator
from torch import Tensor, nn

from ..core.arrays import Floats
from ..core.dataset import Dataset
from ..core.progress import track_progress
from ..core.samples import Audio
from ..training.encoder import export_onnx
from ..training.layers import Convolution
from ..training.recipe import CropSampler
from .activity_detector import CHUNK_SAMPLES, CHUNK_SLOTS, HOP_SAMPLES, RATE_HZ, SLOT_SAMPLES
from .augmentation import add_reverberation, draw_spectral_gains, warp_spectrum
from .channels import NOISE_GENERATORS
from .network import MEL_BAND_COUNT, LogMel, clamp_dynamic_range

_DEFAULT_STEPS = 4000
_BATCH_SIZE = 128
_NOISE_CLIP_COUNT = 1000
_SLOT_FRAMES = SLOT_SAMPLES // HOP_SAMPLES
_CHUNK_FRAMES = CHUNK_SLOTS * _SLOT_FRAMES
_CHANNEL_COUNT = 64


class _DetectorNetwork(nn.Module):
    """The convolutional network of the voice activity detector. It is invariant to the input gain."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            Convolution(2 * MEL_BAND_COUNT, _CHANNEL_COUNT, 3, stride=2),
            Convolution(_CHANNEL_COUNT, _CHANNEL_COUNT, 3, stride=2),
            Convolution(_CHANNEL_COUNT, _CHANNEL_COUNT, 3),
            Convolution(_CHANNEL_COUNT, _CHANNEL_COUNT, 3, stride=2),
            Convolution(_CHANNEL_COUNT, _CHANNEL_COUNT, 3),
            Convolution(_CHANNEL_COUNT, _CHANNEL_COUNT, 3, dilation=2),
            nn.Conv2d(_CHANNEL_COUNT, 1, 1),
        )

    def forward(self, log_mel: Tensor) -> Tensor:
        """Maps log mel energies [batch, frames, MEL_BAND_COUNT] to speech logits [batch, slots]."""
        clamped = clamp_dynamic_range(log_mel)
        features = [
            clamped - clamped.mean(dim=(1, 2), keepdim=True),
            clamped - clamped.mean(dim=1, keepdim=True),
        ]
        logits: Tensor = self.layers(torch.cat(features, dim=2).unsqueeze(1).permute(0, 3, 1, 2))
        return logits.flatten(1)


def train_detector(datasets: Sequence[Dataset], *, steps: int | None, seed: int) -> bytes:
    """Trains the detector on the clean speech in `datasets`, and returns it as a serialized ONNX graph.

    The graph maps a waveform [1, CHUNK_SAMPLES, 1] to speech logits [1, CHUNK_SLOTS].
    """
    steps = steps or _DEFAULT_STEPS
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    front_end, network = LogMel(), _DetectorNetwork()
    noise_clips = (NOISE_GENERATORS[index % len(NOISE_GENERATORS)](rng) for index in range(_NOISE_CLIP_COUNT))
    noise_waveforms = (torch.from_numpy(clip / clip.std()).float()[None, :, None] for clip in noise_clips)
    noise_sampler = CropSampler([[front_end(waveform)[0].numpy()] for waveform in noise_waveforms])
    speech_sampler = CropSampler(
        [[_normalize_level(front_end(waveform)[0].numpy())] for waveform in _read_utterances(datasets)]
    )
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, max(steps, 20))
    for _ in track_progress(range(steps), "training"):
        log_mel, labels = map(torch.from_numpy, _synthesize_batch(speech_sampler, noise_sampler, rng))
        optimizer.zero_grad()
        torch.autograd.backward(nn.functional.binary_cross_entropy_with_logits(network(log_mel), labels))
        optimizer.step()
        scheduler.step()
    return export_onnx(nn.Sequential(front_end, network).eval(), np.zeros((CHUNK_SAMPLES, 1), np.float32))


def _read_utterances(datasets: Sequence[Dataset]) -> Iterator[Tensor]:
    """Yields each utterance of at least CHUNK_SAMPLES as a waveform [1, samples, 1] at RATE_HZ."""
    all_sessions = [
        session for dataset in datasets for sessions in dataset.subjects.values() for session in sessions
    ]
    for item in track_progress([item for session in all_sessions for item in session.get_items()], "reading"):
        blocks = [block for block in item.read() if isinstance(block, Audio)]
        waveform = np.frombuffer(b"".join(block.pcm for block in blocks), "<i2").astype(np.float32) / 32768
        if len(waveform) >= CHUNK_SAMPLES:
            yield torch.from_numpy(soxr.resample(waveform, blocks[0].rate, RATE_HZ))[None, :, None]


def _normalize_level(log_mel: Floats) -> Floats:
    """Shifts log mel energies [frames, MEL_BAND_COUNT] so that the 90th percentile of frame power is 1."""
    frame_power = np.exp(log_mel).sum(axis=1)
    log_level = np.log(np.percentile(frame_power, 90))
    return np.asarray(log_mel - log_level, dtype=np.float32)


def _synthesize_batch(
    speech_sampler: CropSampler, noise_sampler: CropSampler, rng: Generator
) -> tuple[Floats, Floats]:
    """Mixes random speech, noise and babble into a training batch.

    Returns log mel energies [batch, _CHUNK_FRAMES, MEL_BAND_COUNT] and speech labels [batch, CHUNK_SLOTS].
    """

    def draw_mel_power(sampler: CropSampler, clip_count: int = _BATCH_SIZE) -> Floats:
        crops = sampler.draw_crops(
            rng.integers(0, len(sampler), clip_count), rng, crop_count=1, crop_length=_CHUNK_FRAMES
        )
        return np.exp(crops[:, 0])

    def draw_mask(probability: float) -> Floats:
        """Draws [batch, 1, 1] values that are 1 with `probability`, otherwise 0."""
        return (rng.random((_BATCH_SIZE, 1, 1)) < probability).astype(np.float32)

    def randomize_level(power: Floats, min_db: float, max_db: float) -> Floats:
        """Equalizes each clip randomly, and scales its mean frame power to a level in [min_db, max_db]."""
        power = power * np.exp(draw_spectral_gains((_BATCH_SIZE,), rng, 0.7))
        target_power = 10 ** (rng.uniform(min_db, max_db, (_BATCH_SIZE, 1, 1)).astype(np.float32) / 10)
        mean_power: Floats = power.sum(axis=2).mean(axis=1)[:, None, None]
        return np.asarray(power * target_power / mean_power)

    speech = np.exp(warp_spectrum(np.log(draw_mel_power(speech_sampler)), rng, 0.1)) * draw_mask(0.55)
    # Mute one side of a random boundary, because speech also starts and stops within a chunk.
    is_before_boundary = np.arange(_CHUNK_FRAMES)[:, None] < rng.integers(
        -_CHUNK_FRAMES, 2 * _CHUNK_FRAMES, (_BATCH_SIZE, 1, 1)
    )
    speech *= 1 - draw_mask(0.4) * (is_before_boundary ^ (draw_mask(0.5) > 0))
    is_speech = (speech.sum(axis=2) > 0.01).reshape(_BATCH_SIZE, CHUNK_SLOTS, _SLOT_FRAMES).any(axis=2)
    babble = (
        np.stack([draw_mel_power(speech_sampler, 16) for _ in range(12)])
        .cumsum(axis=0)[5:]
        .reshape(-1, _CHUNK_FRAMES, MEL_BAND_COUNT)
    )
    babble = add_reverberation(babble[rng.integers(0, len(babble), _BATCH_SIZE)], rng, 0.8)
    background = randomize_level(draw_mel_power(noise_sampler), -20, 0)
    background = background + randomize_level(draw_mel_power(noise_sampler), -25, 0) * draw_mask(0.6)
    background += randomize_level(babble, -10, 5) * draw_mask(0.2)
    mixture = add_reverberation(
        speech * np.exp(draw_spectral_gains((_BATCH_SIZE,), rng, 0.5)) + randomize_level(background, -45, -8),
        rng,
        0.4,
    )
    return np.log(mixture + 1e-12), is_speech.astype(np.float32)
