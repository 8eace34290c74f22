"""The gait encoders: the default architecture, and the filter-bank network of Baldwin et al."""

import torch
from torch import Tensor, nn

from ..training.layers import VECTOR_SIZE, Convolution, SequenceEncoder
from .quality import RATE_HZ

_CHANNEL_COUNT = 80

_PAPER_FILTER_COUNT = 10
_PAPER_MAX_FREQUENCY_HZ = 11.0
_PAPER_FREQUENCY_COUNT = 111


class GaitNetwork(nn.Module):
    """The default encoder: a sequence encoder over features that do not depend on the phone's orientation."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = Convolution(6, _CHANNEL_COUNT, width=7, stride=2)
        self.encoder = SequenceEncoder(_CHANNEL_COUNT, dilations=(1, 2, 4, 8), pooled_channels=256)

    def forward(self, window: Tensor) -> Tensor:
        """Encodes raw windows [batch, samples, 6] as [batch, VECTOR_SIZE]."""
        hidden = self.stem(_compute_invariant_features(window).unsqueeze(1).permute(0, 3, 1, 2))
        vectors: Tensor = self.encoder(hidden.permute(0, 2, 3, 1).squeeze(1))
        return vectors


class PaperGaitNetwork(nn.Module):
    """The network of Baldwin et al.: an MLP over filter-bank energies of the two sensors' magnitudes."""

    frequencies: Tensor
    filter_bank: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer(
            "frequencies", torch.linspace(0, _PAPER_MAX_FREQUENCY_HZ, _PAPER_FREQUENCY_COUNT)
        )
        spacing_hz = _PAPER_MAX_FREQUENCY_HZ / (_PAPER_FILTER_COUNT + 1)
        centers_hz = spacing_hz * torch.arange(1, _PAPER_FILTER_COUNT + 1)
        self.register_buffer(
            "filter_bank", (1 - (self.frequencies[:, None] - centers_hz).abs() / spacing_hz).relu()
        )
        self.layers = nn.Sequential(
            nn.BatchNorm1d(2 * _PAPER_FILTER_COUNT),
            *(nn.Linear(2 * _PAPER_FILTER_COUNT, 512), nn.ReLU(), nn.Dropout(0.5)),
            *(nn.Linear(512, 256), nn.ReLU(), nn.Dropout(0.75)),
            *(nn.Linear(256, VECTOR_SIZE), nn.ReLU(), nn.Dropout(0.75)),
        )

    def forward(self, window: Tensor) -> Tensor:
        """Encodes raw windows [batch, samples, 6] as [batch, VECTOR_SIZE]."""
        with torch.autocast(window.device.type, enabled=False):
            neighbors = _stack_neighbors(
                torch.stack([window[..., :3].norm(dim=2), window[..., 3:].norm(dim=2)], dim=1)
            )
            median = neighbors.sum(dim=0) - neighbors.amax(dim=0) - neighbors.amin(dim=0)
            signal = _stack_neighbors(median).mean(dim=0)
            signal = signal - signal.mean(dim=2, keepdim=True)
            t = torch.arange(signal.shape[2], device=window.device) / RATE_HZ
            angles = 2 * torch.pi * t[:, None] * self.frequencies
            periodogram = ((signal @ angles.cos()) ** 2 + (signal @ angles.sin()) ** 2) / signal.shape[2]
            # The paper specifies no scale. Linear power spans too many orders of magnitude for a small MLP.
            features = (periodogram @ self.filter_bank + 1e-3).log().flatten(1)
        vectors: Tensor = self.layers(features)
        return vectors


def _compute_invariant_features(window: Tensor) -> Tensor:
    """Maps raw windows [batch, samples, 6] to features of the same shape.

    They are the total, vertical and horizontal components of each sensor, and are invariant to rotation, to
    mirroring (left or right pocket), and to the inverted acceleration sign of iOS.
    """
    accel, gyro = window[..., :3], window[..., 3:]
    vertical_axis = nn.functional.normalize(accel.mean(dim=1, keepdim=True), dim=2)
    vertical_accel, yaw_rate = (accel * vertical_axis).sum(dim=2), (gyro * vertical_axis).sum(dim=2)
    accel_squared, gyro_squared = (accel * accel).sum(dim=2), (gyro * gyro).sum(dim=2)
    features = [
        (accel_squared.sqrt() - 9.8) / 3,
        (gyro_squared.sqrt() + 0.3).log() * 2,
        (vertical_accel - 9.8) / 3,
        ((accel_squared - vertical_accel * vertical_accel).clamp(min=0.0).sqrt() + 1).log() * 2 - 2,
        (yaw_rate.abs() + 0.3).log() * 2,
        ((gyro_squared - yaw_rate * yaw_rate).clamp(min=0.0).sqrt() + 0.3).log() * 2,
    ]
    return torch.stack(features, dim=2)


def _stack_neighbors(signal: Tensor) -> Tensor:
    """Stacks the 3-point sliding windows of [..., samples] as [3, ..., samples - 2]."""
    return torch.stack([signal[..., :-2], signal[..., 1:-1], signal[..., 2:]])
