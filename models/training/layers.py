"""The sequence encoder and the training losses that all modalities share."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

VECTOR_SIZE = 128


class Convolution(nn.Module):
    """A convolution over time, batch normalization and ReLU, on [batch, channel, 1, time].

    Only the 2-D form has fast channels-last CPU kernels. The filters are stored as a matrix, as Muon needs.
    """

    def __init__(
        self, in_channels: int, out_channels: int, width: int, dilation: int = 1, stride: int = 1
    ) -> None:
        super().__init__()
        self.filters = nn.Linear(width * in_channels, out_channels, bias=False).weight
        self.batch_norm = nn.BatchNorm2d(out_channels)
        self.width, self.dilation, self.stride = width, dilation, stride

    def forward(self, hidden: Tensor) -> Tensor:
        filters = self.filters.view(len(self.filters), 1, self.width, -1).permute(0, 3, 1, 2)
        padding = (0, self.dilation * (self.width // 2))
        hidden = nn.functional.conv2d(hidden, filters, None, (1, self.stride), padding, (1, self.dilation))
        return nn.functional.relu(self.batch_norm(hidden), inplace=True)


class SequenceEncoder(nn.Module):
    """Residual convolutions, attentive statistics pooling over time, and a projection to a unit vector."""

    def __init__(self, channels: int, dilations: tuple[int, ...], pooled_channels: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Convolution(channels, channels, 3, dilation) for dilation in dilations)
        self.expansion = Convolution(channels, pooled_channels, 1)
        self.attention = nn.Linear(channels, 1)
        self.projection = nn.Sequential(
            nn.BatchNorm1d(2 * pooled_channels),
            nn.Dropout(0.1),
            nn.Linear(2 * pooled_channels, VECTOR_SIZE),
            nn.BatchNorm1d(VECTOR_SIZE, affine=False),
        )

    def forward(self, sequence: Tensor, valid_mask: Tensor | None = None) -> Tensor:
        """Encodes `sequence` [batch, time, channel] as [batch, VECTOR_SIZE].

        Steps where `valid_mask` [batch, time] is 0 give context to the convolutions, but get almost no
        weight in the pooling.
        """
        hidden = sequence.unsqueeze(1).permute(0, 3, 1, 2)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        logits = self.attention(hidden.permute(0, 2, 3, 1)).squeeze(3)
        weights = (logits if valid_mask is None else logits + 6 * (valid_mask[:, None] - 1)).softmax(dim=2)
        expanded = self.expansion(hidden).permute(0, 2, 3, 1).squeeze(1)
        mean = (weights @ expanded).squeeze(1).float()
        mean_square = (weights @ (expanded * expanded)).squeeze(1).float()
        std = (mean_square - mean * mean).clamp(min=1e-4).sqrt()
        with torch.autocast(sequence.device.type, enabled=False):
            return nn.functional.normalize(self.projection(torch.cat([mean, std], dim=1)))


class PrototypeLoss(nn.Module):
    """A prototypical loss: it classifies each window by cosine against each subject's batch centroid."""

    def __init__(self, scale: float = 18.0, margin: float = 0.05) -> None:
        super().__init__()
        self.scale = scale
        self.margin = margin

    def forward(self, vectors: Tensor, _subject_indices: Tensor) -> Tensor:
        """Returns the scalar loss for `vectors` [subject, window, dimension]."""
        subject_count, window_count, _ = vectors.shape
        # Every centroid omits the query's window index, so target and non-target centroids are equally noisy.
        centroids = normalize(vectors.sum(dim=1, keepdim=True) - vectors, dim=2)
        cosines = torch.einsum("pwd,qwd->wpq", vectors, centroids)
        logits = self.scale * (cosines - self.margin * torch.eye(subject_count, device=vectors.device))
        return cross_entropy(
            logits.flatten(0, 1), torch.arange(subject_count, device=vectors.device).repeat(window_count)
        )


class SoftmaxLoss(nn.Module):
    """The classification loss of Baldwin et al., with one class per training subject."""

    def __init__(self, vector_size: int, subject_count: int) -> None:
        super().__init__()
        self.classifier = nn.Linear(vector_size, subject_count)

    def forward(self, vectors: Tensor, subject_indices: Tensor) -> Tensor:
        """Returns the scalar loss for `vectors` [subject, window, dimension] and their labels [subject]."""
        return cross_entropy(
            self.classifier(vectors.flatten(0, 1)), subject_indices.repeat_interleave(vectors.shape[1])
        )
