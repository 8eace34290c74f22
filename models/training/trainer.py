"""Trains and calibrates a model on labeled data sets, and returns it as a bundle."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial

import torch
from msgspec import UNSET
from msgspec.structs import replace
from torch import Tensor, nn

from ..core.arrays import Floats
from ..core.dataset import Dataset
from ..core.errors import StillmeError
from ..core.modality import Modality
from ..core.progress import track_progress
from ..evaluation.metrics import compute_eer
from ..evaluation.protocols import embed_subjects
from ..scoring.bundle import FORMAT_VERSION, Bundle, ModelCard
from ..scoring.calibration import ValidationSet, calibrate_text_dependent, calibrate_verifier
from ..scoring.model import Model
from ..scoring.verifier import VerifierParameters
from .background_models import add_cohorts, train_ubms
from .encoder import export_onnx, train_encoder
from .recipe import Recipe, load_recipe
from .subjects import MIN_SUBJECTS, VALIDATION_FRACTION, split_subjects

# The trial count is quadratic in this. Only `stillme evaluate` uses the remaining validation subjects.
MAX_CALIBRATION_SUBJECTS = 100


class InferenceNetwork(nn.Module):
    """The exported network, which maps a raw window to the outputs that `Model.embed` expects."""

    def __init__(self, recipe: Recipe, encoder: nn.Module | None) -> None:
        super().__init__()
        self.front_end, self.encoder = recipe.front_end(), encoder
        self.frame_extractor = recipe.mixture.frames() if recipe.mixture else None
        self.eval()

    def forward(self, window: Tensor) -> tuple[Tensor, ...]:
        features = self.front_end(window)
        outputs = [] if self.encoder is None else [self.encoder(features)]
        # An encoder that defines the method `valid_mask` also outputs the window's valid fraction.
        if compute_valid_mask := getattr(self.encoder, "valid_mask", None):
            outputs.append(compute_valid_mask(features).mean(dim=1))
        return (*outputs, *(() if self.frame_extractor is None else self.frame_extractor(features)))


def train_model(
    modality: Modality,
    datasets: Sequence[Dataset],
    test_subjects: Mapping[str, Collection[str]],
    *,
    architecture: str,
    seed: int,
    steps: int | None,
    device: str | None,
    command: str,
) -> Bundle:
    """Trains and calibrates a model on `datasets`, excluding `test_subjects` (IDs by data set name).

    `steps` defaults to the recipe's, and `device` to CUDA if available. `command` is recorded in the card.
    """
    recipe = load_recipe(modality.name, architecture)
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        raise StillmeError("torch finds no CUDA device; use --device cpu")
    fractions = recipe.validation_fractions
    splits = {
        dataset.name: split_subjects(
            dataset,
            test_subjects.get(dataset.name, ()),
            seed,
            fractions.get(dataset.name, VALIDATION_FRACTION),
        )
        for dataset in datasets
    }
    splits = {name: split for name, split in splits.items() if split.training or split.validation}
    training_datasets = [
        dataset.select_subjects(splits[dataset.name].training)
        for dataset in datasets
        if dataset.name in splits
    ]
    validation_datasets = [
        dataset.select_subjects(splits[dataset.name].validation[:MAX_CALIBRATION_SUBJECTS])
        for dataset in datasets
        if dataset.name in splits
    ]
    if not any(dataset.subjects for dataset in validation_datasets):
        raise StillmeError(
            f"training needs a data set with at least {MIN_SUBJECTS} subjects, not counting test subjects"
        )

    windows, dataset_names, example_window = _read_training_windows(modality, recipe, training_datasets)
    encoder = None
    if recipe.encoder:
        steps = steps or recipe.encoder.steps
        encoder = train_encoder(recipe.encoder, windows, dataset_names, steps=steps, seed=seed, device=device)
    mixture = train_ubms(recipe.mixture, windows, seed) if recipe.mixture else None
    uncalibrated = VerifierParameters([], b"", (1, 1), [], mixture)
    card = ModelCard(modality.name, architecture, command, seed, splits, validation_eer={})
    graph = export_onnx(InferenceNetwork(recipe, encoder), example_window)
    model = Model(Bundle(FORMAT_VERSION, card, graph, uncalibrated))

    create_validation_set = partial(_create_validation_set, modality, recipe, model)
    clean_sets: dict[str, ValidationSet] = {}
    calibration_sets, text_dependent_sets = list[ValidationSet](), list[ValidationSet]()
    for dataset in (dataset for dataset in validation_datasets if dataset.subjects):
        if derive_datasets := recipe.text_dependent_datasets.get(dataset.name):
            text_dependent_sets += map(create_validation_set, derive_datasets(dataset))
        else:
            clean_sets[dataset.name] = clean_set = create_validation_set(dataset)
            calibration_sets += [
                clean_set,
                *_simulate_conditions(modality, recipe, model, dataset, clean_set),
            ]
    verifier = calibrate_verifier(
        add_cohorts(modality, recipe, model, training_datasets), calibration_sets, seed, recipe.uses_spread
    )
    verifier = replace(verifier, llr_scale=recipe.llr_scale or UNSET)
    verifier = calibrate_text_dependent(verifier, text_dependent_sets, seed)
    model = Model(replace(model.bundle, verifier=verifier))
    validation_eer = {
        name: round(100 * compute_eer(trials.compute_llrs(model), trials.is_target), 2)
        for name, validation_set in clean_sets.items()
        if (trials := validation_set.create_trials(enrollment_size=3)).has_impostors
    }
    return replace(model.bundle, card=replace(card, validation_eer=validation_eer))


def _read_training_windows(
    modality: Modality, recipe: Recipe, datasets: Sequence[Dataset]
) -> tuple[list[list[Floats]], list[str], Floats]:
    """Returns each subject's windows after the front end, each subject's data set, and one raw window."""
    subjects = [(dataset.name, sessions) for dataset in datasets for sessions in dataset.subjects.values()]
    windows, dataset_names, front_end = [], [], recipe.front_end()
    for dataset_name, sessions in track_progress(subjects, "reading"):
        variants = [
            sessions,
            *(
                [session.transform_samples(transform) for session in sessions]
                for transform in recipe.conditions
            ),
        ]
        if raw_windows := [
            window.data
            for variant in variants
            for window in modality.segment_streams(variant, recipe.training_segmenter)
        ]:
            windows.append([front_end(torch.from_numpy(window)[None])[0].numpy() for window in raw_windows])
            dataset_names.append(dataset_name)
            example_window = raw_windows[0]
    if len(windows) < 2:
        raise StillmeError(
            f"training needs at least 2 subjects with a full window of {modality.unit}, got {len(windows)}"
        )
    return windows, dataset_names, example_window


def _create_validation_set(
    modality: Modality, recipe: Recipe, model: Model, dataset: Dataset
) -> ValidationSet:
    is_cross_session = (
        recipe.calibrates_across_sessions
        and sum(len(sessions) > 1 for sessions in dataset.subjects.values()) > 1
    )
    probe_dataset = dataset.select_sessions(slice(1, None)) if is_cross_session else dataset
    probes = [
        embed_subjects(modality, probe_dataset, model.embed, create_segmenter)
        for create_segmenter in recipe.probe_segmenters
    ]
    enrollment = (
        embed_subjects(modality, dataset.select_sessions(slice(1)), model.embed)
        if is_cross_session
        else probes[-1]
    )
    return ValidationSet(enrollment, probes, probes_include_enrollment=not is_cross_session)


def _simulate_conditions(
    modality: Modality, recipe: Recipe, model: Model, dataset: Dataset, clean_set: ValidationSet
) -> Iterator[ValidationSet]:
    """Yields a validation set per condition, and another with a clean enrollment if conditions can change."""
    for transform in recipe.conditions:
        matched_set = _create_validation_set(modality, recipe, model, dataset.transform_samples(transform))
        yield matched_set
        if recipe.conditions_can_change:
            yield dataclasses.replace(clean_set, probes=matched_set.probes)
