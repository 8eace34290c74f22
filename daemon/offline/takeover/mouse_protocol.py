"""The takeover protocol for the mouse alone: impostors at the same desk, and intruders in real work.

The field names of the result classes are JSON keys of `stillme evaluate takeover`.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations

from ....config.settings import TrustSettings
from ....models.core.dataset import ENROLLMENT, FORGERY, Dataset, Session
from ....models.core.progress import track_progress
from ....models.core.samples import Sample, concatenate_streams
from ....models.mouse import MODALITY
from ....models.mouse.channels import normalize_pointer_speed
from ....models.mouse.evaluation import has_intruders
from ....models.scoring.model import Model
from ...engine.enrollment import Enroller
from ...engine.signature import Signature
from .harness import (
    ABSENCE_SECONDS,
    CachedModel,
    TakeoverTrialResult,
    compute_active_hours,
    compute_percentage,
    compute_state_percentage,
    enroll_from_samples,
    run_genuine_session,
    run_unattended_trial,
)

SECONDS_PER_MINUTE = 60.0
# These data sets have no keystrokes. This setting gives the behavior of a daemon with typing enrolled too.
TRUST_SETTINGS = TrustSettings(unvouched_use="always")


@dataclass(frozen=True)
class VisitStatistics:
    """The outcomes of `count` trials that begin after five idle minutes, as percentages of the trials."""

    count: int
    untrusted_within_a_minute: float
    untrusted: float
    doubted: float
    """The percentage that reached `suspect` or `untrusted`."""
    ever_trusted: float

    @classmethod
    def from_trials(cls, trials: Sequence[TakeoverTrialResult]) -> VisitStatistics:
        return cls(
            len(trials),
            compute_percentage([trial.seconds_to_untrusted <= SECONDS_PER_MINUTE for trial in trials]),
            compute_percentage([trial.seconds_to_untrusted < math.inf for trial in trials]),
            compute_percentage([trial.seconds_to_alarm < math.inf for trial in trials]),
            compute_percentage([trial.was_trusted for trial in trials]),
        )


@dataclass(frozen=True)
class SameDeskResult:
    """The result of probing each subject's signature with the later sessions of every subject."""

    dataset: str
    people: int
    owners: VisitStatistics
    strangers: VisitStatistics


@dataclass(frozen=True)
class RealWorkResult:
    """The result on a data set of real work, in which some sessions are labeled as an intruder's."""

    dataset: str
    people: int
    hours: float
    """The duration of the owners' active use. `time_suspect` and `time_trusted` are percentages of it."""
    false_alarms: int
    false_alarms_per_40_hours: float
    time_suspect: float
    time_trusted: float
    intruders: VisitStatistics


def evaluate_mouse_takeover(model: Model, dataset: Dataset) -> Iterator[SameDeskResult | RealWorkResult]:
    """Yields the real-work result if `dataset` labels intruders, and otherwise the same-desk result.

    The same-desk protocol yields nothing unless at least two subjects can be enrolled.
    """
    model = CachedModel(model)
    if has_intruders(dataset):
        yield _evaluate_real_work(model, dataset)
        return
    subjects = [
        (signature, list(concatenate_streams(sessions[1:])))
        for sessions in normalize_pointer_speed(dataset).subjects.values()
        if sessions[1:] and (signature := enroll_from_samples(MODALITY, model, sessions[0]))
    ]
    if len(subjects) > 1:
        pairs = track_progress(list(permutations(subjects, 2)), f"{dataset.name}: impostors")
        impostor_trials = [
            run_unattended_trial(TRUST_SETTINGS, [signature], probe) for (signature, _), (_, probe) in pairs
        ]
        owner_trials = [
            run_unattended_trial(TRUST_SETTINGS, [signature], probe) for signature, probe in subjects
        ]
        yield SameDeskResult(
            dataset.name,
            len(subjects),
            VisitStatistics.from_trials(owner_trials),
            VisitStatistics.from_trials(impostor_trials),
        )


def enroll_passively(model: Model, sessions: Sequence[Session]) -> tuple[Signature, Iterator[Sample]] | None:
    """Enrolls from the start of the genuine `sessions`, as the daemon does in the background.

    Returns the signature and the owner's remaining samples, or None if the samples do not suffice.
    """
    genuine_sessions = sorted(
        (session for session in sessions if not session.has_label(FORGERY)),
        key=lambda session: not session.has_label(ENROLLMENT),
    )
    enroller = Enroller(Signature(MODALITY, model))
    samples = concatenate_streams(genuine_sessions, ABSENCE_SECONDS)
    for sample in samples:
        if enroller.push(sample):
            enroller.update_progress()
            if enroller.signature.progress == 1:
                return enroller.signature, samples
    return None


def _evaluate_real_work(model: Model, dataset: Dataset) -> RealWorkResult:
    owner_results, intruder_trials = [], []
    for sessions in track_progress(list(dataset.subjects.values()), f"{dataset.name}: accounts"):
        if enrollment := enroll_passively(model, sessions):
            signature, remaining_samples = enrollment
            owner_result = run_genuine_session(TRUST_SETTINGS, [signature], remaining_samples)
            owner_results.append(owner_result)
            intruder_trials += [
                run_unattended_trial(TRUST_SETTINGS, owner_result.signatures, session)
                for session in sessions
                if session.has_label(FORGERY)
            ]
    hours = compute_active_hours(owner_results)
    false_alarm_count = sum(result.false_alarm_count for result in owner_results)
    return RealWorkResult(
        dataset.name,
        people=len(owner_results),
        hours=hours,
        false_alarms=false_alarm_count,
        false_alarms_per_40_hours=round(40 * false_alarm_count / (hours or 1), 2),
        time_suspect=compute_state_percentage(owner_results, "suspect"),
        time_trusted=compute_state_percentage(owner_results, "trusted"),
        intruders=VisitStatistics.from_trials(intruder_trials),
    )
