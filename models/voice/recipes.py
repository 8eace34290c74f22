"""The training recipe of each voice architecture."""

from functools import partial

from ..training.layers import PrototypeLoss
from ..training.recipe import EncoderRecipe, MixtureRecipe, Recipe
from .augmentation import AugmentedSpeechSampler
from .channels import TRAINING_CHANNELS
from .network import Cepstra, LogMel, VoiceNetwork
from .segmenter import UtteranceSegmenter

# Validate only on LibriSpeech: it alone has several sessions per speaker, and within-session scores are
# too optimistic.
_create_voice_recipe = partial(
    Recipe,
    training_segmenter=UtteranceSegmenter,
    probe_segmenters=[partial(UtteranceSegmenter, 2), UtteranceSegmenter],
    front_end=LogMel,
    validation_fractions={"librispeech": 0.45, "librispeech-singles": 0, "speechocean762": 0},
    calibrates_across_sessions=True,
)

RECIPES = {
    "default": _create_voice_recipe(
        encoder=EncoderRecipe(
            network=lambda _windows: VoiceNetwork(),
            sampler=AugmentedSpeechSampler,
            loss=lambda _subject_count: PrototypeLoss(),
            steps=2500,
            subjects_per_batch=96,
            learning_rate=1e-2,
            weight_decay=0.7,
            dataset_weights={"librispeech": 0.25, "speechocean762": 0.45},
            cohort_size=300,
        ),
        mixture=MixtureRecipe(
            partial(Cepstra, 19, delta_order=1), components=256, relevance=12, cohort_size=120
        ),
        conditions=TRAINING_CHANNELS,
        conditions_can_change=True,
        uses_spread=False,
        llr_scale=0.45,
    ),
    "paper": _create_voice_recipe(
        mixture=MixtureRecipe(partial(Cepstra, 12, delta_order=0), components=256, relevance=16)
    ),
}
