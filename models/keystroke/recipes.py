"""The training recipe of each keystroke architecture."""

from functools import partial

from ..training.layers import VECTOR_SIZE, PrototypeLoss, SoftmaxLoss
from ..training.recipe import EncoderRecipe, Recipe
from . import MODALITY
from .augmentation import AugmentedKeystrokeSampler, WholeWindowSampler
from .channels import HOME_ROW_CODES, SPACE_CODES, simulate_dual_role_rows
from .network import KeystrokeNetwork, PaperKeystrokeNetwork
from .segmenter import KeystrokeSegmenter

_PROBE_SEGMENTERS = [
    partial(MODALITY.create_filtered_segmenter, window_count) for window_count in (0, 0.4, 1)
]

RECIPES = {
    "default": Recipe(
        training_segmenter=partial(MODALITY.create_filtered_segmenter, 0),
        probe_segmenters=_PROBE_SEGMENTERS,
        encoder=EncoderRecipe(
            network=lambda _windows: KeystrokeNetwork(),
            sampler=AugmentedKeystrokeSampler,
            loss=lambda _subject_count: PrototypeLoss(scale=20, margin=0.1),
            steps=9000,
            subjects_per_batch=128,
            learning_rate=1.2e-2,
            weight_decay=0.3,
            dataset_weights={"bbmas": 0.5, "aalto": 0.55, "neuroqwerty": 0.08},
            cohort_size=600,
            cohort_channels=[
                partial(simulate_dual_role_rows, codes=codes)
                for codes in (SPACE_CODES, HOME_ROW_CODES, SPACE_CODES + HOME_ROW_CODES)
            ],
        ),
        # Aalto subjects type too little for the takeover protocol, so few are held out.
        validation_fractions={"aalto": 0.049},
    ),
    "paper": Recipe(
        training_segmenter=KeystrokeSegmenter,
        probe_segmenters=_PROBE_SEGMENTERS,
        encoder=EncoderRecipe(
            network=PaperKeystrokeNetwork,
            sampler=WholeWindowSampler,
            loss=partial(SoftmaxLoss, VECTOR_SIZE),
            steps=2500,
            subjects_per_batch=64,
            learning_rate=5e-3,
            weight_decay=0.5,
        ),
    ),
}
