"""Splits a data set's subjects into training, validation and test sets, and records its credit and terms."""

import math
from collections.abc import Collection

import numpy as np

from ..core.dataset import Dataset
from ..scoring.bundle import DatasetSplit

VALIDATION_FRACTION = 0.2
MAX_VALIDATION_SUBJECTS = 800
MIN_SUBJECTS = 4

DEFAULT_CREDIT = ("supplied by whoever trained this model", "not stated")
_LIBRISPEECH = ("Panayotov, Chen, Povey and Khudanpur, LibriSpeech, ICASSP 2015", "CC BY 4.0")

# The credit and the terms of use, by data set name.
CREDITS = {
    "aalto": (
        "Dhakal, Feit, Kristensson, Oulasvirta: Observations on Typing from 136M Keystrokes, CHI 2018",
        "non-commercial use, with attribution",
    ),
    "bbmas": (
        "Belman et al., SU-AIS BB-MAS, 2019, doi:10.21227/rpaz-0h66",
        "open access; licence text not seen",
    ),
    "klicke": (
        "Tian, Crossley and Van Waes, the KLiCKe corpus, Journal of Writing Research 2025",
        "public corpus; terms not seen",
    ),
    "neuroqwerty": ("Giancardo et al., Scientific Reports 2016; PhysioNet", "ODC-By, as others cite it"),
    "sapimouse": ("Antal, Fejér and Buza, SapiMouse, 2021", "not seen"),
    "librispeech": _LIBRISPEECH,
    "librispeech-singles": _LIBRISPEECH,
    "speechocean762": ("Zhang et al., speechocean762, Interspeech 2021", "free, commercial use too"),
    "iam_ondb": ("Liwicki and Bunke, IAM-OnDB, 2005", "non-commercial research"),
    "emothaw": ("Likforman-Sulem et al., EMOTHAW, IEEE THMS 2017", "not seen"),
    "digilets": ("CognitiveModeling/DigiLeTs on GitHub", "not seen"),
    "sisfall": ("Sucerquia, López and Vargas-Bonilla, SisFall, 2016", "not seen"),
    "ipol": ("ipol.im/pub/art/2023/497", "repository AGPL-3.0; data terms not seen"),
}


def split_subjects(
    dataset: Dataset,
    test_subject_ids: Collection[str],
    seed: int,
    validation_fraction: float = VALIDATION_FRACTION,
) -> DatasetSplit:
    """Randomly splits the subjects that are not in `test_subject_ids` into training and validation sets."""
    subject_ids = sorted(dataset.subjects.keys() - set(test_subject_ids))
    shuffled = [subject_ids[index] for index in np.random.default_rng(seed).permutation(len(subject_ids))]
    validation_count = min(max(2, math.ceil(validation_fraction * len(subject_ids))), MAX_VALIDATION_SUBJECTS)
    validation_count = validation_count if validation_fraction and len(subject_ids) >= MIN_SUBJECTS else 0
    credit, terms = CREDITS.get(dataset.name, DEFAULT_CREDIT)
    return DatasetSplit(
        credit,
        terms,
        sorted(shuffled[validation_count:]),
        sorted(shuffled[:validation_count]),
        sorted(test_subject_ids),
    )
