"""The voice networks: the log mel front end, the cepstral features for the GMM, and the default encoder.

`log_mel` is always [batch, frames, MEL_BAND_COUNT], in natural logarithms of power.
"""

import torch
from torch import Tensor, nn

from ..training.layers import Convolution, SequenceEncoder
from .activity_detector import FRAME_SAMPLES, HOP_SAMPLES, RATE_HZ

MEL_BAND_COUNT = 48
_MIN_FREQUENCY_HZ = 60.0
_MAX_FREQUENCY_HZ = 7600.0
_DFT_BIN_COUNT = FRAME_SAMPLES // 2 + 1
_DYNAMIC_RANGE = 14.0
"""In natural logarithms of power: about 60 dB."""

_ENERGY_EM_ITERATIONS = 4

_CONV2D_CHANNEL_COUNT = 16
_ENCODER_CHANNEL_COUNT = 144

_TELEPHONE_BAND_COUNT = 34
_FIRST_HIGH_BAND_INDEX = 38
# Standard deviations of a band's log energy over time. Noise and reverberation fill pauses, which lowers it.
_DEGRADED_ENERGY_STD = 1.6
_CLEAN_ENERGY_STD = 2.8
_HIGH_BAND_WEIGHT = 0.2


class LogMel(nn.Module):
    """The front end of the voice models and of the voice activity detector."""

    filter_bank: Tensor

    def __init__(self) -> None:
        super().__init__()
        min_mel, max_mel = _convert_hz_to_mel(torch.tensor([_MIN_FREQUENCY_HZ, _MAX_FREQUENCY_HZ])).tolist()
        band_edges = torch.linspace(min_mel, max_mel, MEL_BAND_COUNT + 2)
        bin_mels = _convert_hz_to_mel(torch.arange(_DFT_BIN_COUNT) * RATE_HZ / FRAME_SAMPLES)
        distances = (bin_mels[:, None] - band_edges[1:-1]).abs()
        self.register_buffer("filter_bank", (1 - distances / (band_edges[1] - band_edges[0])).relu())

    def forward(self, window: Tensor) -> Tensor:
        """Maps waveforms [batch, samples, 1] to log mel energies [batch, frames, MEL_BAND_COUNT]."""
        # The STFT is a convolution, which every runtime supports. Its kernels are computed when the graph
        # loads, so they are not stored.
        indices = torch.arange(FRAME_SAMPLES, device=window.device)
        angles = (indices[:_DFT_BIN_COUNT, None] * indices % FRAME_SAMPLES) * (2 * torch.pi / FRAME_SAMPLES)
        hann_window = 0.5 - 0.5 * (indices * (2 * torch.pi / FRAME_SAMPLES)).cos()
        kernels = (torch.cat([angles.cos(), angles.sin()]) * hann_window)[:, None]
        squares = nn.functional.conv1d(window.transpose(1, 2), kernels, stride=HOP_SAMPLES) ** 2
        power = squares[:, :_DFT_BIN_COUNT] + squares[:, _DFT_BIN_COUNT:]
        return (power.transpose(1, 2) @ self.filter_bank + 1e-7).log()


class Cepstra(nn.Module):
    """Extracts MFCCs, log energy and their deltas for the GMM, standardized over the speech frames."""

    cosines: Tensor

    def __init__(self, coefficient_count: int, delta_order: int) -> None:
        super().__init__()
        angles = (
            torch.pi
            * (torch.arange(MEL_BAND_COUNT)[:, None] + 0.5)
            * torch.arange(1, coefficient_count + 1)
            / MEL_BAND_COUNT
        )
        self.register_buffer("cosines", angles.cos())
        self.delta_order = delta_order

    def forward(self, log_mel: Tensor) -> tuple[Tensor, Tensor]:
        """Maps one window [1, frames, MEL_BAND_COUNT] to [frames, features] and a speech mask [frames]."""
        log_energy = log_mel[0].logsumexp(dim=1)
        features = [torch.cat([log_mel[0] @ self.cosines, log_energy[:, None]], dim=1)]
        for _ in range(self.delta_order):
            features.append(_compute_deltas(features[-1]))
        frames, speech_mask = torch.cat(features, dim=1), _compute_speech_mask(log_energy)
        weights = speech_mask.float() / speech_mask.sum().clamp(min=1)
        centered = frames - weights @ frames
        return centered / (weights @ centered**2 + 1e-4).sqrt(), speech_mask


class VoiceNetwork(nn.Module):
    """The default encoder: 2-D convolutions over log mel energies, then a sequence encoder."""

    def __init__(self) -> None:
        super().__init__()
        # Small kernels are shared across frequencies, so a few hundred speakers suffice to train them.
        self.patterns = nn.Sequential(
            _create_conv2d_block(1, _CONV2D_CHANNEL_COUNT, stride=(2, 1)),
            _create_conv2d_block(_CONV2D_CHANNEL_COUNT, _CONV2D_CHANNEL_COUNT, stride=(1, 2)),
            _create_conv2d_block(_CONV2D_CHANNEL_COUNT, 2 * _CONV2D_CHANNEL_COUNT, stride=(1, 2)),
        ).to(memory_format=torch.channels_last)
        self.stem = Convolution(
            2 * _CONV2D_CHANNEL_COUNT * MEL_BAND_COUNT // 4, _ENCODER_CHANNEL_COUNT, width=1
        )
        self.encoder = SequenceEncoder(_ENCODER_CHANNEL_COUNT, dilations=(1, 2, 3), pooled_channels=384)

    def valid_mask(self, log_mel: Tensor) -> Tensor:
        """Returns one signal quality weight in [0, 1] per window, as [batch, 1].

        Noise, reverberation and a narrow bandwidth lower it, because they make speakers more similar.
        """
        band_stds = clamp_dynamic_range(log_mel).std(dim=1)
        low_band_std = band_stds[:, :_TELEPHONE_BAND_COUNT].mean(dim=1)
        high_band_std = band_stds[:, _FIRST_HIGH_BAND_INDEX:].mean(dim=1)
        quality = ((low_band_std - _DEGRADED_ENERGY_STD) / (_CLEAN_ENERGY_STD - _DEGRADED_ENERGY_STD)).clamp(
            0.1, 1.0
        )
        return (quality * (1 - _HIGH_BAND_WEIGHT * (1 - high_band_std.clamp(max=1.0))))[:, None]

    def forward(self, log_mel: Tensor) -> Tensor:
        """Encodes log mel energies [batch, frames, MEL_BAND_COUNT] as [batch, VECTOR_SIZE]."""
        clamped = clamp_dynamic_range(log_mel)
        # Subtract the mean spectrum, so that an impostor gains nothing from using the owner's microphone.
        centered = clamped - clamped.mean(dim=1, keepdim=True)
        features = self.patterns(centered.unsqueeze(3).permute(0, 3, 1, 2)).permute(0, 2, 3, 1).flatten(2)
        hidden = self.stem(features.unsqueeze(1).permute(0, 3, 1, 2))
        vectors: Tensor = self.encoder(hidden.permute(0, 2, 3, 1).squeeze(1))
        return vectors


def clamp_dynamic_range(log_mel: Tensor) -> Tensor:
    """Clamps `log_mel` from below, at _DYNAMIC_RANGE under the maximum of each window."""
    return log_mel.maximum(log_mel.amax(dim=(1, 2), keepdim=True) - _DYNAMIC_RANGE)


def _convert_hz_to_mel(frequencies_hz: Tensor) -> Tensor:
    """Returns the mel scale without its constant factor, which cancels in the filter bank."""
    return (1 + frequencies_hz / 700).log()


def _compute_speech_mask(log_energy: Tensor) -> Tensor:
    """Fits two equal-variance Gaussians to `log_energy` [frames], and marks the frames of the higher one."""
    posterior = (log_energy > log_energy.mean()).float()
    for _ in range(_ENERGY_EM_ITERATIONS):
        prior = posterior.mean().clamp(0.01, 0.99)
        speech_mean = (posterior * log_energy).mean() / prior
        noise_mean = ((1 - posterior) * log_energy).mean() / (1 - prior)
        variance = (
            posterior * (log_energy - speech_mean) ** 2 + (1 - posterior) * (log_energy - noise_mean) ** 2
        ).mean() + 1e-3
        posterior = (
            (prior / (1 - prior)).log()
            + (speech_mean - noise_mean) * (log_energy - (speech_mean + noise_mean) / 2) / variance
        ).sigmoid()
    return posterior > 0.5


def _compute_deltas(frames: Tensor) -> Tensor:
    """Returns the unnormalized 5-point regression slope of [frames, features], in the same shape."""
    padded = torch.cat([frames[:1], frames[:1], frames, frames[-1:], frames[-1:]])
    return 2 * (padded[4:] - padded[:-4]) + padded[3:-1] - padded[1:-3]


def _create_conv2d_block(in_channels: int, out_channels: int, stride: tuple[int, int]) -> nn.Module:
    convolution = nn.Conv2d(in_channels, out_channels, 3, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))
