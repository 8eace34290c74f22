"""Fits and evaluates the fusion rules on chimeric subjects: writers paired with unrelated speakers."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from operator import attrgetter

import numpy as np

from ..core import registry
from ..core.arrays import Floats
from ..core.dataset import Dataset
from ..core.errors import StillmeError
from ..core.samples import Sample, concatenate_streams
from ..core.windows import Segmenter, Window
from ..evaluation.metrics import compute_min_cllr
from ..evaluation.report import (
    ErrorRateRow,
    MetricRow,
    compute_detailed_row,
    compute_eer_row,
    concatenate_items,
    embed_items,
    flatten_sessions,
)
from ..pen.evaluation import ENROLLMENT_LINE_COUNT, create_line_trials
from ..pen.segmenter import MAX_PEN_UP_SECONDS, WritingSegmenter
from ..scoring.calibration import fit_logistic_regression
from ..scoring.model import Model
from ..scoring.trials import ScoredTrials, Trials
from ..voice.evaluation import create_session_trials, create_utterance_trials
from ..voice.segmenter import UtteranceSegmenter
from .challenge import FORMAT_VERSION, MIN_SECONDS, FusionModel, FusionRule, passes_thresholds

PAIRING_COUNT = 10
MAX_PROBES_PER_SUBJECT = 12
PEN_WEIGHTS = np.linspace(0, 1, 11)
SHORT_PROBE, LONG_PROBE = "1 line, 1 utterance", "5 lines, 1 session"

type ModelAndDataset = tuple[Model, Dataset]


@dataclass(frozen=True)
class _ChimericTrials:
    """The trials of one random pairing of writers with speakers, each with a pen LLR and a voice LLR."""

    pen: ScoredTrials
    voice_llrs: Floats

    def fuse_scores(self, rule: FusionRule) -> ScoredTrials:
        return self.pen._replace(scores=rule.fuse_llrs(self.pen.scores, self.voice_llrs))


def fit_fusion_model(pen: ModelAndDataset, voice: ModelAndDataset, *, seed: int, command: str) -> FusionModel:
    """Fits every fusion rule on validation subjects, using probes of about the size of a challenge."""
    pairings = _create_pairings_by_probe_size(pen, voice, seed)[SHORT_PROBE]
    llrs = np.concatenate([np.column_stack([trials.pen.scores, trials.voice_llrs]) for trials in pairings])
    is_target = np.concatenate([trials.pen.is_target for trials in pairings])

    def fit_rule(projection: Floats) -> FusionRule:
        """Fits an offset, and one weight per row of `projection` [feature, (pen, voice)]."""
        features = np.column_stack([llrs @ projection.T, np.ones(len(llrs))])
        coefficients = fit_logistic_regression(
            features, is_target, np.where(is_target, 1 / is_target.sum(), 1 / (~is_target).sum())
        )
        return FusionRule(
            *(round(float(value), 4) for value in (*(coefficients[:-1] @ projection), coefficients[-1]))
        )

    best_weight = min(
        PEN_WEIGHTS, key=lambda weight: compute_min_cllr(llrs @ [weight, 1 - weight], is_target)
    )
    rules = {
        "calibrated": fit_rule(np.eye(2)),
        "sum": fit_rule(np.ones((1, 2))),
        "weighted": fit_rule(np.array([[best_weight, 1 - best_weight]])),
        "z-norm": fit_rule(1 / llrs.std(axis=0, keepdims=True)),
    }
    fitted_on = f"chimeric pairs of validation people from {pen[1].name} and {voice[1].name}"
    return FusionModel(FORMAT_VERSION, command, fitted_on, rules)


def evaluate(
    fusion: FusionModel, pen: ModelAndDataset, voice: ModelAndDataset
) -> Iterator[ErrorRateRow | MetricRow]:
    """Yields the pass rates under voice replay, then the error rates of each fusion rule and pen weight."""
    calibrated_rule = fusion.rules["calibrated"]
    yield from _evaluate_voice_replay(calibrated_rule, pen, voice)
    dataset_name = f"{pen[1].name} + {voice[1].name}"
    sweep = {f"pen weight {weight:.1f}": FusionRule(weight, 1 - weight, 0) for weight in PEN_WEIGHTS}
    for probe_size, pairings in _create_pairings_by_probe_size(pen, voice).items():
        fused = [trials.fuse_scores(calibrated_rule) for trials in pairings]
        yield compute_detailed_row(dataset_name, "chimeric", fused, "first", probe_size)
        for table, rules in (("Fusion rules", fusion.rules), ("Weight sweep", sweep)):
            for rule_name, rule in rules.items():
                fused = [trials.fuse_scores(rule) for trials in pairings]
                yield compute_eer_row(table, dataset_name, "chimeric", fused, "first", probe_size, rule_name)


def _create_pairings_by_probe_size(
    pen: ModelAndDataset, voice: ModelAndDataset, seed: int = 0
) -> dict[str, list[_ChimericTrials]]:
    (pen_model, pen_dataset), (voice_model, voice_dataset) = pen, voice
    writers = embed_items(registry.get_modality("pen"), pen_dataset, pen_model)
    speakers = embed_items(registry.get_modality("voice"), voice_dataset, voice_model)
    trials_by_probe_size = {
        LONG_PROBE: (create_line_trials(writers, 5), create_session_trials(speakers)),
        SHORT_PROBE: (create_line_trials(writers, 1), create_utterance_trials(speakers)),
    }
    return {
        probe_size: list(_pair_subjects((pen_model, pen_trials), (voice_model, voice_trials), seed))
        for probe_size, (pen_trials, voice_trials) in trials_by_probe_size.items()
    }


def _pair_subjects(
    pen: tuple[Model, Trials], voice: tuple[Model, Trials], seed: int = 0
) -> Iterator[_ChimericTrials]:
    """Yields the scored trials of PAIRING_COUNT random one-to-one pairings of writers with speakers."""
    (_, pen_trials), (_, voice_trials) = pen, voice
    if not pen_trials.has_impostors or not voice_trials.has_impostors:
        raise StillmeError(
            "fusion needs at least 2 writers with more than 10 lines, and 2 speakers with 2 sessions"
        )
    pen_llrs, voice_llrs = (trials.compute_llrs(model) for model, trials in (pen, voice))
    subject_count = min(len(pen_trials.reference_subject_ids), len(voice_trials.reference_subject_ids))
    rng = np.random.default_rng(seed)
    for _ in range(PAIRING_COUNT):
        writers, speakers = (
            rng.permutation(len(trials.reference_subject_ids))[:subject_count]
            for trials in (pen_trials, voice_trials)
        )
        probes = []
        for subject_id, (writer, speaker) in enumerate(zip(writers, speakers, strict=True)):
            index_pairs = list(
                product(
                    np.flatnonzero(pen_trials.is_target[writer]),
                    np.flatnonzero(voice_trials.is_target[speaker]),
                )
            )
            probes += [(subject_id, *pair) for pair in rng.permutation(index_pairs)[:MAX_PROBES_PER_SUBJECT]]
        subject_ids, pen_indices, voice_indices = np.array(probes).T
        reference_ids, probe_ids = (
            ids.ravel() for ids in np.broadcast_arrays(np.arange(subject_count)[:, None], subject_ids)
        )
        scored = ScoredTrials(
            pen_llrs[np.ix_(writers, pen_indices)].ravel(),
            reference_ids == probe_ids,
            reference_ids,
            probe_ids,
        )
        yield _ChimericTrials(scored, voice_llrs[np.ix_(speakers, voice_indices)].ravel())


def _evaluate_voice_replay(
    rule: FusionRule, pen: ModelAndDataset, voice: ModelAndDataset, seed: int = 0
) -> Iterator[MetricRow]:
    """Yields the pass rates of owners, and of impostors who replay the owner's voice.

    Every attempt has the minimum duration of writing and speech, and the voice LLR of a target trial.
    """
    pen_trials, voice_trials = _create_min_length_pen_trials(*pen), _create_min_length_voice_trials(*voice)
    if not (pen_trials.has_impostors and voice_trials.has_impostors):
        return
    pen_llrs = pen_trials.compute_llrs(pen[0])
    target_voice_llrs = voice_trials.compute_llrs(voice[0])[voice_trials.is_target]
    voice_llrs = np.random.default_rng(seed).choice(target_voice_llrs, pen_llrs.shape)
    has_passed = np.vectorize(partial(passes_thresholds, rule=rule))(pen_llrs, voice_llrs)
    table = f"Pass the challenge, on {MIN_SECONDS['pen']} s of writing and {MIN_SECONDS['voice']} s of speech"
    for row_name, mask in (
        ("owners", pen_trials.is_target),
        ("strangers with the owner's voice", ~pen_trials.is_target),
    ):
        percentage = round(100 * float(has_passed[mask].mean()), 2)
        yield MetricRow(table, f"{pen[1].name} + {voice[1].name}, chimeric", row_name, percentage, "%")


def _create_min_length_pen_trials(model: Model, dataset: Dataset) -> Trials:
    """Creates trials that enroll on the first lines, and probe with MIN_SECONDS["pen"] of later writing."""
    pen, get_time = registry.get_modality("pen"), attrgetter("t")
    writers, probes = embed_items(pen, dataset, model), {}
    for subject_id, sessions in dataset.subjects.items():
        lines = [item.read() for session in sessions for item in session.get_items()]
        samples = list(concatenate_streams(lines[ENROLLMENT_LINE_COUNT:], MAX_PEN_UP_SECONDS))
        attempts = (
            samples[
                bisect_left(samples, window.start, key=get_time) : bisect_right(
                    samples, window.t, key=get_time
                )
            ]
            for window in _segment_min_length_windows("pen", [samples], WritingSegmenter)
        )
        # As in a live challenge, segment each attempt into standard windows, which are then pooled.
        probes[subject_id] = [list(map(model.embed, pen.segment_streams([attempt]))) for attempt in attempts]
    enrollment = {
        subject_id: concatenate_items(flatten_sessions(sessions)[:ENROLLMENT_LINE_COUNT])
        for subject_id, sessions in writers.items()
    }
    return Trials.from_groups(enrollment, probes)


def _create_min_length_voice_trials(model: Model, dataset: Dataset) -> Trials:
    """Creates trials that enroll on the first session, and probe with MIN_SECONDS["voice"] of later ones."""
    speakers = embed_items(registry.get_modality("voice"), dataset.select_sessions(slice(1)), model)
    probes = {
        subject_id: list(
            map(model.embed, _segment_min_length_windows("voice", sessions[1:], UtteranceSegmenter))
        )
        for subject_id, sessions in dataset.subjects.items()
    }
    enrollment = {
        subject_id: concatenate_items(flatten_sessions(sessions)) for subject_id, sessions in speakers.items()
    }
    return Trials.from_windows(enrollment, probes)


def _segment_min_length_windows(
    modality_name: str, streams: Iterable[Iterable[Sample]], create_segmenter: Callable[[float], Segmenter]
) -> list[Window]:
    """Segments `streams` into windows of MIN_SECONDS[modality_name], and drops those that are shorter."""
    modality, seconds = registry.get_modality(modality_name), MIN_SECONDS[modality_name]
    windows = modality.segment_streams(streams, partial(create_segmenter, seconds))
    return [window for window in windows if window.window_count * modality.units_per_window > 0.97 * seconds]
