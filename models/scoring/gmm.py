"""Gaussian mixture models (GMMs): likelihoods, MAP adaptation, and expectation-maximization (EM) training.

A client model is one subject's GMM, adapted from the universal background model (UBM).

Frames are arrays of shape [frame, feature]. A feature that a device does not measure is NaN in all frames
of a block and is marginalized out, which for diagonal Gaussians means omitting it from the sums.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..core.arrays import Bools, Floats, Ints

# A component this far below a frame's best log density has under 0.3% of the best one's responsibility.
PRUNE_NATS = 6.0
# Up to this many client models, gathering their rows is faster than looping over the components.
MAX_CLIENTS_TO_GATHER = 3

EM_ITERATIONS_PER_SPLIT = 6
FRAMES_PER_BLOCK = 2048
SPLIT_OFFSET_STANDARD_DEVIATIONS = 0.2
VARIANCE_FLOOR_FRACTION = 0.01
"""The minimum variance of a component, as a fraction of the training data's variance."""


class FrameBlock(NamedTuple):
    """Frames that all have the same set of features."""

    frames: Floats
    """[frame, feature], with zeros for missing features."""
    feature_mask: Bools
    """[feature]; False for missing features."""

    @classmethod
    def from_frames(cls, frames: Floats) -> FrameBlock:
        feature_mask = ~np.isnan(frames[0])
        frames = frames.astype(np.float32, copy=False)
        return cls(frames if feature_mask.all() else np.where(feature_mask, frames, 0), feature_mask)


@dataclass(frozen=True, slots=True)
class Alignment:
    """A sparse [component, frame] matrix of responsibilities, as parallel arrays sorted by component."""

    block: FrameBlock = field(repr=False)
    component_indices: Ints = field(repr=False)
    frame_indices: Ints = field(repr=False)
    responsibilities: Floats = field(repr=False)

    @property
    def frame_count(self) -> int:
        return len(self.block.frames)


class Mixture:
    """A diagonal-covariance GMM with `weights` [component], `means` and `variances` [component, feature]."""

    def __init__(self, weights: Floats, means: Floats, variances: Floats) -> None:
        self.weights, self.means, self.variances = (
            np.asarray(array, np.float32) for array in (weights, means, variances)
        )
        self.precisions = 1 / self.variances
        self._constants = -(self.means**2 * self.precisions + np.log(2 * np.pi * self.variances)) / 2
        self._full_projection = self._compute_projection(np.ones(self.means.shape[1], dtype=bool))

    def compute_joint_log_densities(self, block: FrameBlock) -> Floats:
        """Returns log p(frame, component) as [component, frame], using a single matrix product."""
        frames, feature_mask = block
        powers = np.concatenate([frames * frames, frames, np.ones((len(frames), 1), np.float32)], axis=1)
        projection = self._full_projection if feature_mask.all() else self._compute_projection(feature_mask)
        return np.asarray(projection @ powers.T)

    def compute_posteriors(self, block: FrameBlock) -> tuple[Floats, Floats]:
        """Returns the responsibilities [component, frame] and the log-likelihoods [frame]."""
        posteriors = self.compute_joint_log_densities(block)
        max_log_densities = posteriors.max(axis=0)
        posteriors -= max_log_densities
        # Without the clamp, subnormal floats would make the next product 100 times slower.
        np.exp(np.maximum(posteriors, -40, out=posteriors), out=posteriors)
        totals = posteriors.sum(axis=0)
        posteriors /= totals
        return posteriors, max_log_densities + np.log(totals)

    def align_frames(self, frames: Floats, prune_nats: float = PRUNE_NATS) -> Alignment:
        """Aligns each frame to the components whose log density is within `prune_nats` of the highest.

        A threshold is much faster than sorting for the top N.
        """
        block = FrameBlock.from_frames(frames)
        log_densities = self.compute_joint_log_densities(block)
        max_log_densities = log_densities.max(axis=0)
        flat_indices = np.flatnonzero(log_densities >= max_log_densities - prune_nats)
        component_indices = flat_indices // len(frames)
        frame_indices = flat_indices - component_indices * len(frames)
        densities = np.exp(log_densities.take(flat_indices) - max_log_densities.take(frame_indices))
        totals = np.bincount(frame_indices, densities).astype(np.float32)
        return Alignment(block, component_indices, frame_indices, densities / totals.take(frame_indices))

    def _compute_projection(self, feature_mask: Bools) -> Floats:
        """Returns the [component, 2 * features + 1] matrix that maps (x^2, x, 1) to joint log densities."""
        constant = np.log(self.weights) + self._constants @ feature_mask.astype(np.float32)
        return np.column_stack([-self.precisions / 2, self.means * self.precisions, constant])


def compute_sufficient_statistics(ubm: Mixture, alignment: Alignment) -> Floats:
    """Returns the zeroth- and first-order statistics as [2, component, feature]. They sum over windows."""
    frames, feature_mask = alignment.block
    responsibilities = np.zeros((len(ubm.weights), len(frames)), np.float32)
    responsibilities[alignment.component_indices, alignment.frame_indices] = alignment.responsibilities
    counts = np.bincount(
        alignment.component_indices, alignment.responsibilities, len(responsibilities)
    ).astype(np.float32)
    return np.stack([counts[:, None] * feature_mask, responsibilities @ frames])


def map_adapt_means(ubm: Mixture, client_statistics: Sequence[Floats], relevance: float) -> Floats:
    """Returns the MAP-adapted means minus the UBM's means, as [component, client, feature].

    `client_statistics` has each client's sufficient statistics. `relevance` is the weight of the UBM's
    means, in frames.
    """
    counts, sums = np.stack(client_statistics, axis=2)
    return np.asarray((sums - counts * ubm.means[:, None]) / (counts + relevance))


class ClientModels:
    """A batch of client GMMs, each the UBM plus its `mean_shifts` [component, client, feature]."""

    def __init__(self, ubm: Mixture, mean_shifts: Floats) -> None:
        # With shared weights and variances, a component's log ratio is linear in the frame.
        self._slopes = mean_shifts * ubm.precisions[:, None]
        self._ubm = ubm
        self._full_offsets = self._compute_offsets(np.ones(mean_shifts.shape[2], dtype=bool))
        self.has_all_features = np.all(np.any(mean_shifts, axis=0), axis=1)
        """[client]; whether the client was enrolled with every feature."""

    def compute_log_ratios(self, alignment: Alignment) -> Floats:
        """Returns the log-likelihood ratios [client] against the UBM, summed over the frames."""
        frames, feature_mask = alignment.block
        component_indices, rows = alignment.component_indices, frames.take(alignment.frame_indices, axis=0)
        if self._slopes.shape[1] <= MAX_CLIENTS_TO_GATHER:
            log_ratios = np.einsum("ncf,nf->nc", self._slopes.take(component_indices, axis=0), rows)
        else:
            bounds = pairwise(np.searchsorted(component_indices, np.arange(len(self._slopes) + 1)).tolist())
            log_ratios = np.concatenate(
                [rows[start:end] @ slope.T for slope, (start, end) in zip(self._slopes, bounds, strict=True)]
            )
        offsets = self._full_offsets if feature_mask.all() else self._compute_offsets(feature_mask)
        log_ratios += offsets.take(component_indices, axis=0)
        weighted_ratios = np.exp(log_ratios.clip(-60, 60).T) * alignment.responsibilities
        return np.array(
            [np.log(np.bincount(alignment.frame_indices, ratios)).sum() for ratios in weighted_ratios]
        )

    def _compute_offsets(self, feature_mask: Bools) -> Floats:
        """Returns the constant term of each log ratio, as [component, client]."""
        linear, quadratic = (
            (array * feature_mask)[..., None] for array in (self._ubm.means, self._ubm.variances / 2)
        )
        return np.asarray(-(self._slopes @ linear + self._slopes**2 @ quadratic)[..., 0])


def train_gmm_by_splitting(recordings: Iterable[Floats], component_count: int) -> Iterator[Mixture]:
    """Trains and yields GMMs of 1, 2, 4, ... components, up to `component_count`.

    `recordings` holds [frame, feature] arrays. It is iterated once per EM iteration, one block at a time.
    """
    feature_count = next(iter(recordings)).shape[1]
    mixture = run_em_iteration(
        Mixture(np.ones(1), np.zeros((1, feature_count)), np.ones((1, feature_count))),
        recordings,
        np.array(1e-6),
    )
    variance_floor = VARIANCE_FLOOR_FRACTION * mixture.variances
    yield mixture
    while len(mixture.weights) < component_count:
        mixture = _split_components(mixture)
        for _ in range(EM_ITERATIONS_PER_SPLIT):
            mixture = run_em_iteration(mixture, recordings, variance_floor)
        yield mixture


def train_gmm(recordings: Iterable[Floats], component_count: int) -> Mixture:
    """Returns the last GMM of `train_gmm_by_splitting`."""
    *_, largest = train_gmm_by_splitting(recordings, component_count)
    return largest


def run_em_iteration(mixture: Mixture, recordings: Iterable[Floats], variance_floor: Floats) -> Mixture:
    """Runs one EM iteration over `recordings`, each [frame, feature], and returns the updated GMM."""
    occupancy = np.zeros(len(mixture.weights))
    counts, sums, squared_sums = np.zeros((3, *mixture.means.shape))
    for frames in recordings:
        for start in range(0, len(frames), FRAMES_PER_BLOCK):
            block = FrameBlock.from_frames(frames[start : start + FRAMES_PER_BLOCK])
            responsibilities = mixture.compute_posteriors(block)[0]
            block_occupancy = responsibilities.sum(axis=1)
            occupancy += block_occupancy
            counts += block_occupancy[:, None] * block.feature_mask
            sums += responsibilities @ block.frames
            squared_sums += responsibilities @ block.frames**2
    # A component keeps its previous mean and variance for a feature whose soft count is at most 1.
    has_data, counts = counts > 1, np.maximum(counts, 1)
    means = np.where(has_data, sums / counts, mixture.means)
    variances = np.where(
        has_data, np.maximum(squared_sums / counts - means**2, variance_floor), mixture.variances
    )
    return Mixture((occupancy + 1e-6) / (occupancy + 1e-6).sum(), means, variances)


def _split_components(mixture: Mixture) -> Mixture:
    offsets = SPLIT_OFFSET_STANDARD_DEVIATIONS * np.sqrt(mixture.variances)
    means = np.vstack([mixture.means - offsets, mixture.means + offsets])
    return Mixture(np.tile(mixture.weights / 2, 2), means, np.tile(mixture.variances, (2, 1)))
