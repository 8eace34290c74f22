"""Simulated working days of chimeric subjects: typists paired with mouse users from another data set.

The field names of the result classes are JSON keys of `stillme evaluate takeover`.
"""

import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile
from statistics import median

from msgspec.structs import replace

from ....config.settings import TrustSettings
from ....models.core.dataset import Dataset
from ....models.core.progress import track_progress
from ....models.core.samples import Key, Sample
from ....models.keystroke import MODALITY as KEYSTROKE_MODALITY
from ....models.scoring.model import Model
from ...engine.signature import Signature
from .harness import (
    CachedModel,
    TakeoverTrialResult,
    compute_active_hours,
    compute_state_percentage,
    enroll_from_samples,
    run_genuine_session,
    run_unattended_trial,
    split_keystrokes,
)
from .mouse_protocol import VisitStatistics, enroll_passively
from .typing_protocol import split_enrollment_and_test_keys

# The minimum and maximum size of each task: keystrokes for "prose" and "command", otherwise seconds.
TASK_SIZE_RANGES = {
    "prose": (60, 400),
    "command": (5, 20),
    "pointing": (10, 90),
    "reading": (10, 60),
    "away": (120, 900),
}
OWNER_TASK_WEIGHTS = {"prose": 20, "command": 25, "pointing": 37, "reading": 15, "away": 3}
TASK_WEIGHTS_BY_INTRUDER_TYPE = {
    "works like the owner": OWNER_TASK_WEIGHTS | {"away": 0},
    "hardly types": {"command": 25, "pointing": 75},
}
TASK_SWITCH_SECONDS = 1.0
INTRUSION_SECONDS, INTRUDERS_PER_OWNER = 300.0, 3
MOUSE_SAMPLES_PER_SUBJECT = 40_000


@dataclass(frozen=True)
class IntruderStatistics:
    """The detection results for one type of intruder."""

    median_seconds: float | None
    """The median delay until `untrusted`; None if most trials never reached it."""
    visits: VisitStatistics


@dataclass(frozen=True)
class WorkingDayResult:
    """The result of the simulated days with one set of enrolled modalities."""

    dataset: str
    enrolled: str
    people: int
    hours: float
    """The duration of the owners' active use."""
    coverage: float
    """The percentage of `hours` spent in the state `trusted`."""
    time_suspect: float
    false_alarms: int
    intruders: Mapping[str, IntruderStatistics]


@dataclass(frozen=True)
class _ChimericSubject:
    keystroke_signature: Signature
    mouse_signature: Signature
    keys: list[Key]
    mouse_samples: list[Sample]


def evaluate_working_days(
    keystroke: tuple[Model, Dataset], mouse: tuple[Model, Dataset]
) -> Iterator[WorkingDayResult]:
    """Yields the result with only typing enrolled, then that of the same days with the mouse enrolled too."""
    subjects, settings = list(_create_chimeric_subjects(keystroke, mouse)), TrustSettings()
    if len(subjects) <= INTRUDERS_PER_OWNER:
        return
    for modality_count, enrolled in enumerate(("typing", "typing and mouse"), 1):
        sessions = []
        trials_by_type: dict[str, list[TakeoverTrialResult]] = {
            intruder_type: [] for intruder_type in TASK_WEIGHTS_BY_INTRUDER_TYPE
        }
        for index, owner in track_progress(list(enumerate(subjects)), f"working days, {enrolled}"):
            signatures = (owner.keystroke_signature, owner.mouse_signature)[:modality_count]
            day = compose_working_day(owner.keys, owner.mouse_samples, OWNER_TASK_WEIGHTS, seed=index)
            session = run_genuine_session(settings, signatures, day)
            sessions.append(session)
            for intruder in _select_intruders(subjects, index):
                for intruder_type, weights in TASK_WEIGHTS_BY_INTRUDER_TYPE.items():
                    day = compose_working_day(intruder.keys, intruder.mouse_samples, weights, seed=index)
                    trial = run_unattended_trial(
                        settings, session.signatures, _take_seconds(day, INTRUSION_SECONDS)
                    )
                    trials_by_type[intruder_type].append(trial)
        yield WorkingDayResult(
            f"{keystroke[1].name} and {mouse[1].name}, chimeric",
            enrolled,
            people=len(subjects),
            hours=compute_active_hours(sessions),
            coverage=compute_state_percentage(sessions, "trusted"),
            time_suspect=compute_state_percentage(sessions, "suspect"),
            false_alarms=sum(session.false_alarm_count for session in sessions),
            intruders={
                intruder_type: _summarize_intruders(trials)
                for intruder_type, trials in trials_by_type.items()
            },
        )


def compose_working_day(
    keys: Sequence[Key], mouse_samples: Iterable[Sample], task_weights: Mapping[str, int], seed: int
) -> Iterator[Sample]:
    """Draws tasks by `task_weights`, and fills them from `keys` and `mouse_samples` until either runs out."""
    rng, current_time, mouse_iterator = random.Random(seed), 0.0, iter(mouse_samples)
    while True:
        (task,) = rng.choices(list(task_weights), list(task_weights.values()))
        task_size = rng.randint(*TASK_SIZE_RANGES[task])
        task_samples: Sequence[Sample]
        if task in ("prose", "command"):
            task_samples, keys = split_keystrokes(keys, task_size)
        elif task == "pointing":
            task_samples = list(_take_seconds(mouse_iterator, task_size))
        else:
            current_time += task_size
            continue
        if not task_samples:
            return
        offset = current_time + TASK_SWITCH_SECONDS - task_samples[0].t
        yield from (replace(sample, t=sample.t + offset) for sample in task_samples)
        current_time = task_samples[-1].t + offset


def _create_chimeric_subjects(
    keystroke: tuple[Model, Dataset], mouse: tuple[Model, Dataset]
) -> Iterator[_ChimericSubject]:
    """Pairs each typist with a mouse user.

    There are fewer mouse users than typists, so each is reused with the next part of their samples.
    """
    keystroke_model, mouse_model = CachedModel(keystroke[0]), CachedModel(mouse[0])
    mouse_users = list(
        filter(None, (enroll_passively(mouse_model, sessions) for sessions in mouse[1].subjects.values()))
    )
    typists = split_enrollment_and_test_keys(keystroke[1], is_cross_day=False) if mouse_users else ()
    for index, (enrollment_keys, test_keys) in enumerate(typists):
        keystroke_signature = enroll_from_samples(KEYSTROKE_MODALITY, keystroke_model, enrollment_keys)
        mouse_signature, mouse_iterator = mouse_users[index % len(mouse_users)]
        if keystroke_signature and (mouse_samples := list(islice(mouse_iterator, MOUSE_SAMPLES_PER_SUBJECT))):
            yield _ChimericSubject(keystroke_signature, mouse_signature, test_keys, mouse_samples)


def _select_intruders(subjects: Sequence[_ChimericSubject], owner_index: int) -> list[_ChimericSubject]:
    """Returns the INTRUDERS_PER_OWNER subjects after the owner, except those with the owner's mouse user."""
    owner = subjects[owner_index]
    candidates = (
        subjects[(owner_index + offset) % len(subjects)] for offset in range(1, INTRUDERS_PER_OWNER + 1)
    )
    return [subject for subject in candidates if subject.mouse_signature is not owner.mouse_signature]


def _take_seconds(samples: Iterator[Sample], seconds: float) -> Iterator[Sample]:
    """Yields the samples that are less than `seconds` after the first one."""
    if first := next(samples, None):
        yield first
        yield from takewhile(lambda sample: sample.t < first.t + seconds, samples)


def _summarize_intruders(trials: Sequence[TakeoverTrialResult]) -> IntruderStatistics:
    median_seconds = median(trial.seconds_to_untrusted for trial in trials)
    return IntruderStatistics(
        round(median_seconds, 1) if median_seconds <= INTRUSION_SECONDS else None,
        VisitStatistics.from_trials(trials),
    )
