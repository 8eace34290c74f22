"""Training recipes, in which a modality configures one architecture, and a sampler of training crops."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import cast

import numpy as np
from numpy.random import Generator
from torch import nn

from ..core.arrays import Floats, Ints
from ..core.dataset import Dataset, SampleTransform
from ..core.errors import StillmeError
from ..core.windows import Segmenter

type WindowsBySubject = Sequence[Sequence[Floats]]
"""The front end's output [time, feature] for each window, by subject index and in time order."""

type BatchSampler = Callable[[Ints, Generator], Floats]
"""Takes subject indices, and returns augmented windows of equal length: [subject, window, time, feature]."""


@dataclass(frozen=True)
class EncoderRecipe:
    """The training configuration of an encoder: its network, batch sampler, loss and optimizer settings."""

    network: Callable[[WindowsBySubject], nn.Module]
    sampler: Callable[[WindowsBySubject], BatchSampler]
    loss: Callable[[int], nn.Module]
    """Creates the loss module from the number of training subjects."""
    steps: int
    subjects_per_batch: int
    learning_rate: float
    weight_decay: float
    dataset_weights: Mapping[str, float] = field(default_factory=dict)
    """The relative sampling weight of each data set, by name. The default is 1."""
    cohort_size: int = 0
    """The maximum number of training subjects per data set in the score normalization cohort."""
    cohort_channels: Sequence[Callable[[Floats], Floats]] = ()
    """Each simulates an unusual device on a raw window. Its users would otherwise score as similar."""


@dataclass(frozen=True)
class MixtureRecipe:
    """The training configuration of a GMM-UBM: its features, size and MAP relevance factor."""

    frames: Callable[[], nn.Module]
    """Creates the module that maps one window to its frames [frame, feature] and their mask [frame]."""
    components: int
    relevance: float
    cohort_size: int = 0
    """The number of training subjects, over all data sets, in the score normalization cohort."""
    has_optional_features: bool = False
    augment_window: Callable[[Floats, Generator], Floats] = lambda window, _rng: window
    """Augments a window before the UBM is trained on it."""


@dataclass(frozen=True)
class Recipe:
    """The training configuration of one architecture: segmenters, encoder or GMM or both, and calibration."""

    training_segmenter: Callable[[], Segmenter]
    probe_segmenters: Sequence[Callable[[], Segmenter]]
    """One for each window length that the verifier is calibrated for, with the standard length last."""
    encoder: EncoderRecipe | None = None
    mixture: MixtureRecipe | None = None
    front_end: Callable[[], nn.Module] = nn.Identity
    """Creates a feature extractor with no trainable weights, whose output is computed once per window."""
    validation_fractions: Mapping[str, float] = field(default_factory=dict)
    """Overrides VALIDATION_FRACTION by data set name. A value of 1 validates on an unseen device."""
    calibrates_across_sessions: bool = False
    """Whether calibration probes come only from later sessions, in data sets that have them."""
    conditions: Sequence[SampleTransform] = ()
    """Each simulates other equipment or another task. The model is also trained and calibrated under it."""
    conditions_can_change: bool = False
    """Whether a condition can differ between enrollment and probe, as when the owner puts on a headset."""
    uses_spread: bool = True
    """Whether to calibrate on a signature's spread. False where it mostly reflects varying window sizes."""
    llr_scale: float | None = None
    """The verifier's `llr_scale`, for when one shared calibration is overconfident in the worst condition."""
    text_dependent_datasets: Mapping[str, Callable[[Dataset], Iterable[Dataset]]] = field(
        default_factory=dict
    )
    """By data set name, a function that derives data sets in each of which all subjects repeat one text.
    The named data set's validation subjects are used only for the text-dependent calibration."""


def load_recipe(modality: str, architecture: str) -> Recipe:
    recipes = import_module(f"..{modality}.recipes", __package__).RECIPES
    if architecture not in recipes:
        raise StillmeError(f"there is no {architecture} architecture for {modality}")
    return cast(Recipe, recipes[architecture])


class CropSampler:
    """Samples training crops of equal length from the concatenation of each subject's windows."""

    def __init__(self, windows: WindowsBySubject) -> None:
        self._rows = np.concatenate([window for subject_windows in windows for window in subject_windows])
        self._row_counts = np.array([sum(map(len, subject_windows)) for subject_windows in windows])
        self._start_indices = self._row_counts.cumsum() - self._row_counts

    def __len__(self) -> int:
        return len(self._row_counts)

    def draw_crops(
        self, subject_indices: Ints, rng: Generator, *, crop_count: int, crop_length: int
    ) -> Floats:
        """Returns random crops as [subject, crop_count, crop_length, feature]."""
        row_counts = self._row_counts[subject_indices, None, None]
        # Stratify the crops over the subject's rows, so that the network cannot match two by their overlap.
        offsets = (
            rng.random((len(subject_indices), 1, 1)) + np.arange(crop_count)[:, None] / crop_count
        ) * row_counts
        offsets += rng.random((len(subject_indices), crop_count, 1)) * np.maximum(
            row_counts / crop_count - crop_length, 0
        )
        row_indices = (offsets.astype(int) + np.arange(crop_length)) % row_counts
        return np.asarray(self._rows[self._start_indices[subject_indices, None, None] + row_indices])
