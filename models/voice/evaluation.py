"""The evaluation protocols for voice models: enroll on the first session, and test on the others."""

from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np

from ..core.dataset import Dataset
from ..core.samples import Audio, Sample
from ..evaluation.gmm_comparisons import compare_client_models
from ..evaluation.report import (
    ErrorRateRow,
    Evaluator,
    ItemsBySubject,
    MetricRow,
    compute_eer_row,
    compute_unscored_rate,
    concatenate_items,
    embed_items,
    flatten_sessions,
)
from ..scoring.model import Model
from ..scoring.trials import Trials
from ..scoring.verifier import EmbeddingGroups
from . import MODALITY
from .activity_detector import RATE_HZ
from .channels import EVALUATION_CHANNELS

_PROTOCOL = "across sessions"
_STRONG_LLR = 2


def evaluate(model: Model, dataset: Dataset) -> Iterator[ErrorRateRow | MetricRow]:
    """Yields cross-session error rates, on the original audio and under each of EVALUATION_CHANNELS."""
    evaluator, clean_items = Evaluator(model, dataset.name), embed_items(MODALITY, dataset, model)
    trials = create_utterance_trials(clean_items)
    yield from evaluator.compute_headline_rows(_PROTOCOL, [trials], "session", "utterance")
    yield from evaluator.compute_headline_rows(
        _PROTOCOL, [create_session_trials(clean_items)], "session", "session"
    )
    yield from evaluator.compute_per_score_rows(_PROTOCOL, [trials], "session", "utterance")
    yield from compare_client_models(evaluator, _PROTOCOL, trials, "session", "utterance")
    yield compute_unscored_rate(dataset.name, clean_items, "utterances")
    for channel_name, channel in EVALUATION_CHANNELS.items() if trials.has_impostors else ():
        degraded_items = embed_items(MODALITY, dataset.transform_samples(channel), model)
        for reference_items, probe_items, label in (
            (degraded_items, degraded_items, "in both"),
            (clean_items, degraded_items, "in the test only"),
            (degraded_items, clean_items, "at enrolment only"),
        ):
            yield from _evaluate_condition(
                evaluator, f"{channel_name}, {label}", create_utterance_trials(reference_items, probe_items)
            )
    yield from _evaluate_condition(evaluator, "as recorded", trials)


def measure_false_speech_rate(clips: Mapping[str, Callable[[], Iterable[Sample]]]) -> Iterator[MetricRow]:
    """Yields the percentage of time segmented as speech, for each non-speech clip and for all together."""
    durations_by_clip = {}
    for name, read_samples in clips.items():
        blocks = [block for block in read_samples() if isinstance(block, Audio)]
        speech_seconds = sum(len(window.data) for window in MODALITY.segment_streams([blocks])) / RATE_HZ
        durations_by_clip[name] = (speech_seconds, sum(len(block.pcm) / 2 / block.rate for block in blocks))
    durations_by_clip["all"] = tuple(np.sum(list(durations_by_clip.values()), axis=0))
    for name, (speech_seconds, total_seconds) in durations_by_clip.items():
        percentage = round(100 * float(speech_seconds / (total_seconds or 1)), 2)
        yield MetricRow("Time scored as speech", "noise", name, percentage, "%")


def create_utterance_trials(
    reference_items: ItemsBySubject, probe_items: ItemsBySubject | None = None
) -> Trials:
    """Creates trials with one probe for each utterance after the first session.

    `probe_items` holds the same subjects on another channel, and defaults to `reference_items`.
    """
    return _create_trials(
        reference_items,
        {name: flatten_sessions(sessions[1:]) for name, sessions in (probe_items or reference_items).items()},
    )


def create_session_trials(items_by_subject: ItemsBySubject) -> Trials:
    """Creates trials with one probe for each session after the first."""
    return _create_trials(
        items_by_subject,
        {name: list(map(concatenate_items, sessions[1:])) for name, sessions in items_by_subject.items()},
    )


def _create_trials(reference_items: ItemsBySubject, probes: Mapping[str, EmbeddingGroups]) -> Trials:
    """Creates trials that compare `probes` with each subject's first session in `reference_items`."""
    references = {
        name: concatenate_items(flatten_sessions(sessions[:1])) for name, sessions in reference_items.items()
    }
    return Trials.from_groups(references, probes)


def _evaluate_condition(
    evaluator: Evaluator, condition: str, trials: Trials
) -> Iterator[ErrorRateRow | MetricRow]:
    """Yields the EER, and the percentages of impostor and target LLRs wrong by more than _STRONG_LLR."""
    if not trials.has_impostors:
        return
    llrs, is_target = trials.compute_llrs(evaluator.model), trials.is_target
    dataset_name = evaluator.dataset_name
    yield compute_eer_row(
        "Other equipment", dataset_name, condition, [trials.label_scores(llrs)], "session", "utterance"
    )
    for table_name, is_error in (
        (f"Strangers above +{_STRONG_LLR}", llrs[~is_target] > _STRONG_LLR),
        (f"Owners below -{_STRONG_LLR}", llrs[is_target] < -_STRONG_LLR),
    ):
        yield MetricRow(table_name, dataset_name, condition, round(100 * float(is_error.mean()), 2), "%")
