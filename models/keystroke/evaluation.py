"""The evaluation protocols for keystroke models."""

from collections.abc import Iterator
from functools import partial
from statistics import median

from ..core.dataset import Dataset
from ..evaluation.protocols import create_ordered_trials, embed_subjects
from ..evaluation.report import ErrorRateRow, Evaluator
from ..scoring.model import Model
from . import MODALITY
from .segmenter import KeystrokeSegmenter

_SHORT_WINDOW_KEYSTROKES = 50
_MIN_WINDOWS_FOR_PAPER_TABLES = 10


def evaluate(model: Model, dataset: Dataset) -> Iterator[ErrorRateRow]:
    """Yields the paper's tables, or error rates on short windows if the median subject types too little."""
    evaluator = Evaluator(model, dataset.name)
    embeddings_by_subject = embed_subjects(MODALITY, dataset, model.embed)
    if median(map(len, embeddings_by_subject.values())) >= _MIN_WINDOWS_FOR_PAPER_TABLES:
        yield from evaluator.compute_paper_tables(embeddings_by_subject)
    else:
        create_segmenter = partial(KeystrokeSegmenter, 2 * _SHORT_WINDOW_KEYSTROKES)
        trials = create_ordered_trials(embed_subjects(MODALITY, dataset, model.embed, create_segmenter))
        yield from evaluator.compute_headline_rows(
            f"ordered, {_SHORT_WINDOW_KEYSTROKES} keystrokes", [trials], 5, 1
        )
