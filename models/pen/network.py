"""The pen networks: the feature extractor for the GMM, and the default encoder."""

import torch
from torch import Tensor, nn

from ..training.layers import Convolution, SequenceEncoder
from .segmenter import ALTITUDE, AZIMUTH, CONTACT, PRESSURE

_CHANNEL_COUNT = 96


class PenFeatures(nn.Module):
    """Extracts 25 features per sample for the GMM.

    If `should_standardize`, each feature is standardized within the window, as in the paper. Otherwise the
    absolute pressure and pen angles are preserved.
    """

    def __init__(self, *, should_standardize: bool) -> None:
        super().__init__()
        self.should_standardize = should_standardize

    def forward(self, window: Tensor) -> tuple[Tensor, Tensor]:
        """Maps one raw window [1, samples, 6] to frames [samples, 25] and an all-true mask [samples]."""
        path = _normalize_path(window)
        velocity = _compute_derivative(path)
        speed, acceleration = _compute_norm(velocity), _compute_derivative(velocity)
        direction = velocity / (speed + 0.02)
        direction_change = _compute_direction_change(velocity / speed)
        neighbor_speeds = _stack_neighbors(speed, 5)
        # The azimuth is unwrapped, so shift it as a whole until its mean is in [0, 360).
        azimuth = window[..., AZIMUTH, None] - 360 * (window[..., AZIMUTH].mean() / 360).floor()
        grip = torch.cat(
            [5 * window[..., PRESSURE, None], azimuth / 30, window[..., ALTITUDE, None] / 8], dim=2
        )
        features = [
            path / (path.std(dim=1, keepdim=True) + 1e-3),
            *(
                signal.asinh()
                for signal in (
                    velocity,
                    speed,
                    3 * acceleration,
                    3 * _compute_norm(acceleration),
                    3 * _compute_derivative(speed),
                )
            ),
            neighbor_speeds.amin(dim=0) / neighbor_speeds.amax(dim=0),
            *(_compute_angle(direction), direction, _compute_angle(direction_change), direction_change),
            ((speed + 0.05) / (_compute_angle(direction_change).abs() + 0.02)).log(),
            *(_compute_log_length_to_width(path, speed, point_count) for point_count in (5, 7)),
            *(grip, (5 * _compute_derivative(grip)).asinh()),
        ]
        frames = torch.cat(features, dim=2)[0]
        if self.should_standardize:
            frames = (frames - frames.mean(dim=0)) / (frames.std(dim=0) + 1e-3)
        return frames, window[0, :, CONTACT] > -1


class PenNetwork(nn.Module):
    """The default encoder: a sequence encoder over the pen's velocity, direction change and contact."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = Convolution(10, _CHANNEL_COUNT, width=5, stride=2)
        self.encoder = SequenceEncoder(_CHANNEL_COUNT, dilations=(1, 2, 4, 8), pooled_channels=320)

    def forward(self, window: Tensor) -> Tensor:
        """Encodes the x, y and contact columns of [batch, samples, columns] as [batch, VECTOR_SIZE]."""
        velocity = _compute_derivative(_normalize_path(window))
        speed = _compute_norm(velocity)
        direction = velocity / (speed + 0.05)
        motion_features = [
            velocity.asinh(),
            (speed + 0.1).log(),
            direction,
            _compute_direction_change(direction),
            (2 * _compute_derivative(velocity)).asinh(),
        ]
        features = torch.cat([*motion_features, 2 * window[..., CONTACT, None] - 1], dim=2)
        hidden = self.stem(features.unsqueeze(1).permute(0, 3, 1, 2))
        vectors: Tensor = self.encoder(hidden.permute(0, 2, 3, 1).squeeze(1))
        return vectors


def _shift_signal(signal: Tensor, offset: int) -> Tensor:
    """Returns `signal[:, i + offset]` for each i of [batch, samples, columns], clamping the index."""
    indices = torch.arange(signal.shape[1], device=signal.device)
    return signal.index_select(1, (indices + offset).clamp(min=0).minimum(indices[-1]))


def _stack_neighbors(signal: Tensor, point_count: int) -> Tensor:
    """Stacks centered sliding windows of `signal` as [point_count, batch, samples, columns]."""
    return torch.stack(
        [_shift_signal(signal, offset) for offset in range(-(point_count // 2), point_count // 2 + 1)]
    )


def _compute_derivative(signal: Tensor) -> Tensor:
    """Returns the central difference of [batch, samples, columns], per sample."""
    return (_shift_signal(signal, 1) - _shift_signal(signal, -1)) / 2


def _compute_norm(vectors: Tensor) -> Tensor:
    """Returns the Euclidean norm of [batch, samples, columns] as [batch, samples, 1]."""
    # Clamp instead of adding an epsilon: the ONNX exporter treats an addend this small as zero.
    return (vectors * vectors).sum(dim=2, keepdim=True).clamp(min=1e-12).sqrt()


def _compute_angle(vectors: Tensor) -> Tensor:
    """Returns the angle of [batch, samples, 2] as [batch, samples, 1], in radians.

    Uses the half-angle formula, which is smooth around zero.
    """
    return 2 * (vectors[..., 1:] / (_compute_norm(vectors) + vectors[..., :1] + 1e-3)).atan()


def _normalize_path(window: Tensor) -> Tensor:
    """Returns the centered path [batch, samples, 2], in units of the mean pen-down distance per sample."""
    path, weights = window[..., :2], window[..., CONTACT, None] + 1e-3
    weighted_speeds = _compute_norm(_compute_derivative(path)) * weights
    mean_speed = weighted_speeds.sum(dim=1, keepdim=True) / weights.sum(dim=1, keepdim=True)
    return (path - path.mean(dim=1, keepdim=True)) / mean_speed


def _compute_direction_change(direction: Tensor) -> Tensor:
    """Returns the cosine and sine of the angle between consecutive unit vectors, as [batch, samples, 2]."""
    previous = _shift_signal(direction, -1)
    sine = previous[..., :1] * direction[..., 1:] - previous[..., 1:] * direction[..., :1]
    return torch.cat([(previous * direction).sum(dim=2, keepdim=True), sine], dim=2)


def _compute_log_length_to_width(path: Tensor, speed: Tensor, point_count: int) -> Tensor:
    """Returns log(path length / x extent) over `point_count` neighboring samples, as [batch, samples, 1]."""
    x = _stack_neighbors(path[..., :1], point_count)
    log_length = (_stack_neighbors(speed, point_count).sum(dim=0) + 0.1).log()
    return log_length - (x.amax(dim=0) - x.amin(dim=0) + 0.1).log()
