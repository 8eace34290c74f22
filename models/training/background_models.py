"""Builds a bundle's universal background models (UBMs) and its cohorts for score normalization."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from msgspec.structs import replace
from torch import nn

from ..core.arrays import Floats
from ..core.dataset import Dataset
from ..core.modality import Modality
from ..core.progress import track_progress
from ..core.windows import Window
from ..evaluation.protocols import embed_subjects
from ..scoring.dvector import l2_normalize, pool_embeddings
from ..scoring.embedding import Embedding
from ..scoring.gmm import train_gmm_by_splitting
from ..scoring.model import Model
from ..scoring.verifier import MixtureParameters, StoredMixture, VerifierParameters
from .recipe import MixtureRecipe, Recipe, WindowsBySubject

MIN_STORED_UBM_COMPONENTS = 16
# More frames add training time but no accuracy. The limit also bounds memory use.
MAX_UBM_TRAINING_FRAMES = 500_000

CHANNEL_SUBJECT_STRIDE = 4
"""Every nth cohort subject is added again under each simulated channel."""
# In a smaller cohort, those entries would be among the nearest neighbors of every window.
MIN_COHORT_SIZE_FOR_CHANNELS = 40


def train_ubms(recipe: MixtureRecipe, windows: WindowsBySubject, seed: int) -> MixtureParameters:
    """Trains UBMs of increasing size on an equal quota of frames from each subject."""
    frame_extractor, rng = recipe.frames(), np.random.default_rng(seed)
    frames_per_subject = max(1, MAX_UBM_TRAINING_FRAMES // len(windows))
    augmented = (
        [recipe.augment_window(window, rng) for window in subject_windows] for subject_windows in windows
    )
    blocks = [
        block
        for subject_windows in augmented
        for block in _sample_frames(frame_extractor, subject_windows, frames_per_subject, rng)
    ]
    mixtures = track_progress(
        train_gmm_by_splitting(blocks, recipe.components), "background model", recipe.components.bit_length()
    )
    ubms = [
        StoredMixture.from_mixture(mixture)
        for mixture in mixtures
        if len(mixture.weights) >= MIN_STORED_UBM_COMPONENTS
    ]
    return MixtureParameters(ubms, recipe.relevance, has_optional_features=recipe.has_optional_features)


def add_cohorts(
    modality: Modality, recipe: Recipe, model: Model, datasets: Sequence[Dataset]
) -> VerifierParameters:
    """Returns the model's verifier parameters with d-vector and GMM cohorts drawn from `datasets`.

    Subjects on the same unusual equipment score as similar, so the cohorts also include subjects under
    each simulated channel.
    """
    parameters, backend = model.bundle.verifier, model.verifier.mixture
    cohort_size = recipe.encoder.cohort_size if recipe.encoder else 0
    cohort_datasets = [dataset.select_subjects(list(dataset.subjects)[:cohort_size]) for dataset in datasets]

    def embed_datasets(
        selected_datasets: Sequence[Dataset], embed: Callable[[Window], Embedding] = model.embed
    ) -> list[Sequence[Embedding]]:
        return [
            embeddings
            for dataset in selected_datasets
            for embeddings in embed_subjects(modality, dataset, embed).values()
            if embeddings
        ]

    if not (cohort := embed_datasets(cohort_datasets)):
        return parameters
    if recipe.encoder and len(cohort) >= MIN_COHORT_SIZE_FOR_CHANNELS:
        subsets = [
            dataset.select_subjects(list(dataset.subjects)[::CHANNEL_SUBJECT_STRIDE])
            for dataset in cohort_datasets
        ]
        for channel in recipe.encoder.cohort_channels:
            cohort += embed_datasets(subsets, partial(_embed_through_channel, channel, model))
        for transform in recipe.conditions if recipe.conditions_can_change else ():
            cohort += embed_datasets([dataset.transform_samples(transform) for dataset in subsets])
    parameters = replace(
        parameters, cohort=l2_normalize(pool_embeddings(cohort).mean).astype("<f2").tobytes()
    )
    if recipe.mixture and recipe.mixture.cohort_size and backend and parameters.mixture:
        indices = np.unique(np.linspace(0, len(cohort) - 1, recipe.mixture.cohort_size).astype(int))
        # Truncate to the size of a typical enrollment, so that cohort scores resemble impostor scores.
        mean_shifts = backend.compute_mean_shifts(
            [cohort[index][: modality.windows_to_learn] for index in indices]
        )
        parameters = replace(
            parameters, mixture=replace(parameters.mixture, cohort=mean_shifts.astype("<f2").tobytes())
        )
    return parameters


def _sample_frames(
    frame_extractor: nn.Module, windows: Sequence[Floats], max_count: int, rng: np.random.Generator
) -> list[Floats]:
    """Samples up to `max_count` of one subject's frames, as one [frame, feature] block per feature set."""
    frames_by_feature_mask: dict[bytes, list[Floats]] = {}
    for window in windows:
        frames, frame_mask = frame_extractor(torch.from_numpy(window)[None])
        frames_by_feature_mask.setdefault(frames[0].isnan().numpy().tobytes(), []).append(
            frames[frame_mask].numpy()
        )
    return [
        rng.permutation(np.concatenate(arrays))[: max_count // len(frames_by_feature_mask)].copy()
        for arrays in frames_by_feature_mask.values()
    ]


def _embed_through_channel(channel: Callable[[Floats], Floats], model: Model, window: Window) -> Embedding:
    return model.embed(dataclasses.replace(window, data=channel(window.data)))
