"""The takeover protocol for typing: the enrollment split, the owner and intruder pairs, and the statistics.

The field names of the result classes are JSON keys of `stillme evaluate takeover`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from typing import NamedTuple

import numpy as np
from msgspec import convert
from scipy.stats import chi2

from ....config.settings import TrustSettings
from ....models.core.dataset import Dataset
from ....models.core.progress import track_progress
from ....models.core.samples import Key, concatenate_streams
from ....models.evaluation.metrics import compute_eer
from ....models.evaluation.protocols import create_ordered_trials, embed_subjects
from ....models.keystroke import MODALITY
from ....models.keystroke.channels import HOME_ROW_CODES, SPACE_CODES
from ....models.scoring.model import Model
from ...engine.signature import Signature
from ...engine.trust.filter import SENSITIVITIES
from .harness import (
    CachedModel,
    GenuineSessionResult,
    TakeoverTrialResult,
    compute_percentage,
    count_keystrokes,
    enroll_from_samples,
    insert_pauses,
    run_genuine_session,
    run_takeover_trial,
    shift_keys,
    simulate_dual_role_keyboard,
    split_keystrokes,
)

MIN_KEYSTROKES = 3000
ENROLLMENT_KEYSTROKES = 1500
OWNER_KEYSTROKES_BEFORE_TAKEOVER = 300
IMMEDIATE_GAP_SECONDS, PAUSE_SECONDS = 0.2, 30.0
KEYSTROKES_BETWEEN_PAUSES = 300
SHORT_VISIT_KEYSTROKES = 85
MAX_SUBJECTS_FOR_ALL_PAIRS, INTRUDERS_PER_OWNER = 40, 3

# Data sets whose sessions are on different days. The first two sessions each need this many keystrokes.
CROSS_DAY_DATASETS, MIN_KEYSTROKES_PER_DAY = ("neuroqwerty",), 600

KEYBOARD_TRIAL_KEYSTROKES, MAX_KEYBOARD_PAIRS = 600, 100
DUAL_ROLE_CODES_BY_KEYBOARD = {
    "plain": (),
    "dual-role Space": SPACE_CODES,
    "dual-role home row": HOME_ROW_CODES,
}


@dataclass(frozen=True)
class FalseAlarmStatistics:
    """The transitions to `untrusted` during the owners' typing."""

    count: int
    per_100k: float
    """The count per 100,000 keystrokes."""
    interval: tuple[float, float]
    """The 95% confidence interval of `per_100k`."""
    owners: int
    """The number of owners with at least one false alarm."""
    time_suspect: float
    """The percentage of keystrokes typed in the state `suspect`."""


@dataclass(frozen=True)
class DetectionStatistics:
    """Detection delays in keystrokes, and rates in percent. A percentile is None if it is infinite."""

    median_keystrokes: int | None
    keystrokes_90th_percentile: int | None
    caught_within_250: float
    caught_within_500: float
    never_caught: float
    learnt: float
    """The percentage of intruders to whose typing the signature was left adapted."""


@dataclass(frozen=True)
class KeyboardResult:
    """The outcome counts when the owner and the impostor use the same simulated keyboard."""

    pairs: int
    strangers_caught: int
    owners_accused: int


@dataclass(frozen=True)
class TypingTakeoverResult:
    """The result for one data set and sensitivity. Only the default sensitivity has the optional fields."""

    dataset: str
    sensitivity: str
    another_day: bool
    people: int
    not_enrolled: int
    """The number of subjects excluded from `people` because their enrollment had too little prose."""
    owner_keystrokes: int
    false_alarms: FalseAlarmStatistics
    after_a_pause: DetectionStatistics
    at_once: DetectionStatistics
    false_alarms_with_pauses: FalseAlarmStatistics | None = None
    after_all_the_owners_typing: DetectionStatistics | None = None
    short_visits_caught: float | None = None
    keyboards: Mapping[str, KeyboardResult] | None = None
    ordered_eer: float | None = None


class _Subject(NamedTuple):
    enrollment_keys: list[Key]
    test_keys: list[Key]
    signature: Signature


def evaluate_typing_takeover(model: Model, dataset: Dataset) -> Iterator[TypingTakeoverResult]:
    """Yields one result per sensitivity, or nothing if fewer than two subjects can be enrolled."""
    model, is_cross_day = CachedModel(model), dataset.name in CROSS_DAY_DATASETS
    splits = list(split_enrollment_and_test_keys(dataset, is_cross_day=is_cross_day))
    subjects = [
        _Subject(enrollment_keys, test_keys, signature)
        for enrollment_keys, test_keys in splits
        if (signature := enroll_from_samples(MODALITY, model, enrollment_keys))
    ]
    for sensitivity in SENSITIVITIES if len(subjects) > 1 else ():
        runner = _TrialRunner(dataset.name, convert({"sensitivity": sensitivity}, TrustSettings), subjects)
        sessions = runner.run_owner_sessions(lambda keys: keys)
        result = TypingTakeoverResult(
            dataset.name,
            sensitivity,
            is_cross_day,
            people=len(subjects),
            not_enrolled=len(splits) - len(subjects),
            owner_keystrokes=sum(session.keystrokes_by_state.total() for session in sessions),
            false_alarms=_summarize_false_alarms(sessions),
            after_a_pause=_summarize_detections(runner.run_takeovers(PAUSE_SECONDS)),
            at_once=_summarize_detections(runner.run_takeovers(IMMEDIATE_GAP_SECONDS)),
        )
        if sensitivity == TrustSettings().sensitivity:
            paused_sessions = runner.run_owner_sessions(
                lambda keys: insert_pauses(keys, KEYSTROKES_BETWEEN_PAUSES, PAUSE_SECONDS)
            )
            result = replace(
                result,
                false_alarms_with_pauses=_summarize_false_alarms(paused_sessions),
                after_all_the_owners_typing=_summarize_detections(
                    runner.run_takeovers(PAUSE_SECONDS, previous_sessions=sessions)
                ),
                short_visits_caught=compute_percentage(
                    [trial.keystrokes_to_untrusted < np.inf for trial in runner.run_short_visits()]
                ),
                keyboards={
                    name: runner.run_keyboard_trials(model, dual_role_codes)
                    for name, dual_role_codes in DUAL_ROLE_CODES_BY_KEYBOARD.items()
                },
                ordered_eer=_compute_ordered_eer(model, dataset),
            )
        yield result


def split_enrollment_and_test_keys(
    dataset: Dataset, *, is_cross_day: bool
) -> Iterator[tuple[list[Key], list[Key]]]:
    """Yields the enrollment keys and the test keys of each subject who has enough keystrokes.

    The test keys are the second session if `is_cross_day`, and otherwise all keys after the enrollment.
    """
    for sessions in dataset.subjects.values():
        session_groups = [[session] for session in sessions[:2]] if is_cross_day else [sessions]
        streams = [
            [key for key in concatenate_streams(group) if isinstance(key, Key)] for group in session_groups
        ]
        enrollment_keys, remaining_keys = split_keystrokes(streams[0], ENROLLMENT_KEYSTROKES)
        if (
            is_cross_day
            and len(streams) == 2
            and min(map(count_keystrokes, streams)) >= MIN_KEYSTROKES_PER_DAY
        ):
            yield enrollment_keys, streams[1]
        elif not is_cross_day and count_keystrokes(streams[0]) >= MIN_KEYSTROKES:
            yield enrollment_keys, remaining_keys


class _TrialRunner:
    """Runs each kind of trial on one data set's enrolled subjects, at one sensitivity."""

    def __init__(self, dataset_name: str, settings: TrustSettings, subjects: Sequence[_Subject]) -> None:
        self._label = f"{dataset_name}, {settings.sensitivity}"
        self._settings, self._subjects = settings, subjects
        subject_count = len(subjects)
        self._pairs = (
            list(permutations(range(subject_count), 2))
            if subject_count <= MAX_SUBJECTS_FOR_ALL_PAIRS
            else [
                (owner, (owner + offset) % subject_count)
                for owner in range(subject_count)
                for offset in range(1, INTRUDERS_PER_OWNER + 1)
            ]
        )
        """The (owner, intruder) indices into `subjects`."""

    def run_owner_sessions(self, transform: Callable[[list[Key]], list[Key]]) -> list[GenuineSessionResult]:
        """Replays each subject's test keys, after `transform`, against that subject's signature."""
        return [
            run_genuine_session(self._settings, [subject.signature], transform(subject.test_keys))
            for subject in track_progress(self._subjects, f"{self._label}: owners")
        ]

    def run_takeovers(
        self, gap_seconds: float, previous_sessions: Sequence[GenuineSessionResult] = ()
    ) -> list[TakeoverTrialResult]:
        """Runs a trial for each pair, in which the intruder starts `gap_seconds` after the owner stops.

        The owner types their first OWNER_KEYSTROKES_BEFORE_TAKEOVER test keystrokes. With
        `previous_sessions`, they type their last ones instead, and the signatures are the adapted ones.
        """
        signatures = [session.signatures for session in previous_sessions] or [
            [subject.signature] for subject in self._subjects
        ]
        owner_keys = [
            split_keystrokes(keys, count_keystrokes(keys) - OWNER_KEYSTROKES_BEFORE_TAKEOVER)[1]
            if previous_sessions
            else split_keystrokes(keys, OWNER_KEYSTROKES_BEFORE_TAKEOVER)[0]
            for keys in (subject.test_keys for subject in self._subjects)
        ]
        return [
            run_takeover_trial(
                self._settings,
                signatures[owner],
                owner_keys[owner],
                shift_keys(self._subjects[intruder].test_keys, owner_keys[owner][-1].t + gap_seconds),
            )
            for owner, intruder in track_progress(self._pairs, f"{self._label}: intruders")
        ]

    def run_short_visits(self) -> list[TakeoverTrialResult]:
        """Runs a trial for each pair, in which the intruder types SHORT_VISIT_KEYSTROKES after startup."""
        probes = [
            split_keystrokes(subject.test_keys, SHORT_VISIT_KEYSTROKES)[0] for subject in self._subjects
        ]
        return [
            run_takeover_trial(self._settings, [self._subjects[owner].signature], (), probes[intruder])
            for owner, intruder in self._pairs
        ]

    def run_keyboard_trials(self, model: Model, dual_role_codes: Sequence[str]) -> KeyboardResult:
        """Enrolls and tests each subject on a simulated keyboard, with the next subject as the impostor."""
        subjects = self._subjects[:MAX_KEYBOARD_PAIRS]
        prefixes = (split_keystrokes(subject.test_keys, KEYBOARD_TRIAL_KEYSTROKES)[0] for subject in subjects)
        probes = [simulate_dual_role_keyboard(keys, dual_role_codes) for keys in prefixes]
        detected_count = false_alarm_count = 0
        for index, subject in enumerate(subjects):
            enrollment_keys = simulate_dual_role_keyboard(subject.enrollment_keys, dual_role_codes)
            if not (signature := enroll_from_samples(MODALITY, model, enrollment_keys)):
                # A failure to enroll counts as both a false alarm and a missed impostor.
                false_alarm_count += 1
                continue
            trial = run_takeover_trial(self._settings, [signature], (), probes[(index + 1) % len(probes)])
            detected_count += trial.keystrokes_to_untrusted < np.inf
            session = run_genuine_session(self._settings, [signature], probes[index])
            false_alarm_count += session.false_alarm_count > 0
        return KeyboardResult(len(subjects), detected_count, false_alarm_count)


def _summarize_false_alarms(sessions: Sequence[GenuineSessionResult]) -> FalseAlarmStatistics:
    alarm_count = sum(session.false_alarm_count for session in sessions)
    keystroke_count = sum(session.keystrokes_by_state.total() for session in sessions)
    # The exact Poisson interval, because a bootstrap interval is degenerate when there are no alarms.
    bounds = (
        chi2.ppf(0.025, 2 * alarm_count) / 2 if alarm_count else 0,
        chi2.ppf(0.975, 2 * alarm_count + 2) / 2,
    )
    rate, lower_bound, upper_bound = (
        round(100_000 * float(count) / keystroke_count, 2) for count in (alarm_count, *bounds)
    )
    suspect_count = sum(session.keystrokes_by_state["suspect"] for session in sessions)
    return FalseAlarmStatistics(
        alarm_count,
        rate,
        (lower_bound, upper_bound),
        sum(session.false_alarm_count > 0 for session in sessions),
        round(100 * suspect_count / keystroke_count, 2),
    )


def _summarize_detections(trials: Sequence[TakeoverTrialResult]) -> DetectionStatistics:
    delays = np.array([trial.keystrokes_to_untrusted for trial in trials])
    median, percentile_90 = (
        int(delay) if delay < np.inf else None
        for delay in np.quantile(delays, [0.5, 0.9], method="inverted_cdf")
    )
    return DetectionStatistics(
        median,
        percentile_90,
        compute_percentage(delays <= 250),
        compute_percentage(delays <= 500),
        compute_percentage(delays == np.inf),
        compute_percentage([trial.was_learned for trial in trials]),
    )


def _compute_ordered_eer(model: Model, dataset: Dataset) -> float:
    """Returns the EER in percent for one-window probes, as `stillme evaluate keystroke` reports it."""
    trials = create_ordered_trials(embed_subjects(MODALITY, dataset, model.embed))
    return round(100 * compute_eer(trials.compute_llrs(model), trials.is_target), 2)
