"""The training recipe of each gait architecture."""

from functools import partial

from ..training.layers import VECTOR_SIZE, PrototypeLoss, SoftmaxLoss
from ..training.recipe import EncoderRecipe, Recipe
from .augmentation import AugmentedGaitSampler, PlainGaitSampler
from .network import GaitNetwork, PaperGaitNetwork
from .segmenter import GaitSegmenter

RECIPES = {
    "default": Recipe(
        training_segmenter=GaitSegmenter,
        probe_segmenters=[GaitSegmenter],
        encoder=EncoderRecipe(
            network=lambda _windows: GaitNetwork(),
            sampler=AugmentedGaitSampler,
            loss=lambda _subject_count: PrototypeLoss(),
            steps=4000,
            subjects_per_batch=64,
            learning_rate=1e-2,
            weight_decay=0.5,
            dataset_weights={"sisfall": 0.7},
            cohort_size=600,
        ),
        validation_fractions={"ipol": 1},
    ),
    "paper": Recipe(
        training_segmenter=GaitSegmenter,
        probe_segmenters=[GaitSegmenter],
        encoder=EncoderRecipe(
            network=lambda _windows: PaperGaitNetwork(),
            sampler=PlainGaitSampler,
            loss=partial(SoftmaxLoss, VECTOR_SIZE),
            steps=3000,
            subjects_per_batch=64,
            learning_rate=3e-3,
            weight_decay=0.1,
        ),
    ),
}
