"""The training recipe of the mouse model. No paper specifies one, so "default" is the only architecture."""

from functools import partial

from ..training.layers import PrototypeLoss
from ..training.recipe import EncoderRecipe, Recipe
from . import MODALITY
from .augmentation import AugmentedMouseSampler
from .channels import simulate_office_work, simulate_slow_polling
from .network import MouseNetwork
from .segmenter import MIN_WINDOW_SECONDS, MouseSegmenter

RECIPES = {
    "default": Recipe(
        training_segmenter=MODALITY.create_filtered_segmenter,
        probe_segmenters=[partial(MouseSegmenter, MIN_WINDOW_SECONDS), MouseSegmenter],
        encoder=EncoderRecipe(
            network=lambda _windows: MouseNetwork(),
            sampler=AugmentedMouseSampler,
            loss=lambda _subject_count: PrototypeLoss(),
            steps=1500,
            subjects_per_batch=60,
            learning_rate=1e-2,
            weight_decay=0.5,
            cohort_size=600,
        ),
        calibrates_across_sessions=True,
        conditions=[
            simulate_office_work,
            lambda samples: simulate_slow_polling(simulate_office_work(samples, seed=1)),
        ],
    )
}
