"""The default mouse encoder, with one branch for pointer movement and one for clicks."""

import torch
from torch import Tensor, nn

from ..training.layers import Convolution, SequenceEncoder
from .segmenter import HELD

_CLICK_WEIGHT = 0.7
_FEATURE_COUNT = 11
# Relative to the window's typical speed. Slower movement is dominated by pixel quantization.
_SPEED_FLOOR = 0.05


class MouseNetwork(nn.Module):
    """Pools movement and clicks separately, because their proportions depend on the task."""

    def __init__(self) -> None:
        super().__init__()
        self.strokes = _MaskedBranch(64, kernel_size=5, dilations=(1, 2, 4, 8), pooled_channels=192)
        self.clicks = _MaskedBranch(32, kernel_size=15, dilations=(2, 4), pooled_channels=64)

    def valid_mask(self, window: Tensor) -> Tensor:
        """Returns [batch, steps]: 1 for steps with movement, otherwise 0."""
        return (window[..., :HELD].abs().sum(dim=2) > 0).to(window.dtype)

    def forward(self, window: Tensor) -> Tensor:
        """Encodes raw windows [batch, steps, 3] as unit vectors [batch, VECTOR_SIZE]."""
        features, held = _compute_features(window), window[..., HELD]
        button_edge_mask = (4 * (held - _delay_one_step(held)).abs()).clamp(max=1.0)
        vectors = self.strokes(features, self.valid_mask(window)) + _CLICK_WEIGHT * self.clicks(
            features, button_edge_mask
        )
        return nn.functional.normalize(vectors)


class _MaskedBranch(nn.Module):
    """Encodes the steps that a mask selects, independently of their number."""

    def __init__(
        self, channel_count: int, kernel_size: int, dilations: tuple[int, ...], pooled_channels: int
    ) -> None:
        super().__init__()
        self.stem = Convolution(_FEATURE_COUNT, channel_count, kernel_size, stride=2)
        self.encoder = SequenceEncoder(channel_count, dilations, pooled_channels)

    def forward(self, features: Tensor, valid_mask: Tensor) -> Tensor:
        """Encodes [batch, steps, _FEATURE_COUNT] and a [batch, steps] mask as [batch, VECTOR_SIZE]."""
        hidden = self.stem(features.unsqueeze(1).permute(0, 3, 1, 2)).permute(0, 2, 3, 1).squeeze(1)
        vectors: Tensor = self.encoder(hidden, valid_mask.maximum(_delay_one_step(valid_mask))[:, ::2])
        return vectors


def _delay_one_step(values: Tensor) -> Tensor:
    """Shifts [batch, steps, ...] one step later in time, repeating the first step."""
    return torch.cat([values[:, :1], values[:, :-1]], dim=1)


def _compute_features(window: Tensor) -> Tensor:
    """Maps raw windows [batch, steps, 3] to [batch, steps, _FEATURE_COUNT].

    Speeds are divided by the window's typical speed, so the features are invariant to pointer gain.
    """
    movement, held = window[..., :HELD], window[..., HELD:]
    speed = (movement * movement).sum(dim=2, keepdim=True).sqrt()
    typical_speed = (
        (speed.sum(dim=1, keepdim=True) + 1e-6) / (speed.sqrt().sum(dim=1, keepdim=True) + 1e-6)
    ) ** 2
    speed = speed / typical_speed
    direction, log_speed = movement / typical_speed / (speed + _SPEED_FLOOR), (speed + _SPEED_FLOOR).log()
    (x, y), (previous_x, previous_y) = direction.chunk(2, dim=2), _delay_one_step(direction).chunk(2, dim=2)
    features = [
        direction * 1.5,
        (log_speed + 1.5) / 1.5,
        (log_speed - _delay_one_step(log_speed)) * 2,
        (previous_x * y - previous_y * x) * 5,
        (previous_x * x + previous_y * y) * 2 - 1,
        (speed / _SPEED_FLOOR * -4).exp() * 2,
        (speed / 3).tanh() * 3,
        held * 2,
        (held - _delay_one_step(held)).relu() * 4,
        (_delay_one_step(held) - held).relu() * 4,
    ]
    return torch.cat(features, dim=2)
