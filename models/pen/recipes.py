"""The training recipe of each pen architecture."""

from functools import partial

from ..training.layers import PrototypeLoss
from ..training.recipe import EncoderRecipe, MixtureRecipe, Recipe
from .augmentation import AugmentedWritingSampler, augment_grip, simulate_signature_datasets
from .network import PenFeatures, PenNetwork
from .segmenter import WritingSegmenter

_create_pen_recipe = partial(
    Recipe,
    training_segmenter=WritingSegmenter,
    probe_segmenters=[partial(WritingSegmenter, 2.5), WritingSegmenter],
)

RECIPES = {
    "default": _create_pen_recipe(
        encoder=EncoderRecipe(
            network=lambda _windows: PenNetwork(),
            sampler=AugmentedWritingSampler,
            loss=lambda _subject_count: PrototypeLoss(),
            steps=4000,
            subjects_per_batch=56,
            learning_rate=1e-2,
            weight_decay=1.0,
            dataset_weights={"emothaw": 0.15},
            cohort_size=300,
        ),
        mixture=MixtureRecipe(
            partial(PenFeatures, should_standardize=False),
            components=128,
            relevance=4,
            augment_window=augment_grip,
            has_optional_features=True,
        ),
        uses_spread=False,
        validation_fractions={"digilets": 1},
        text_dependent_datasets={"digilets": simulate_signature_datasets},
    ),
    "paper": _create_pen_recipe(
        mixture=MixtureRecipe(partial(PenFeatures, should_standardize=True), components=256, relevance=16)
    ),
}
