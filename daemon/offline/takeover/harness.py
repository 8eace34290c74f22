"""Replays owners and intruders through the pipeline, and measures the outcome in keystrokes and in seconds.

It also has the transforms that the protocols apply to streams of key events.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from itertools import chain, islice

import numpy as np

from ....collectors.readers.key_logs import create_key_events
from ....config.settings import TrustSettings
from ....models.core.arrays import Bools
from ....models.core.modality import Modality
from ....models.core.samples import Key, Sample, Screen
from ....models.core.windows import Window
from ....models.keystroke import MODALITY as KEYSTROKE_MODALITY
from ....models.keystroke.channels import simulate_dual_role_times
from ....models.keystroke.segmenter import RollingKeystrokeSegmenter
from ....models.scoring.embedding import Embedding
from ....models.scoring.model import Model
from ...engine.enrollment import enroll_from_recordings
from ...engine.pipeline import Pipeline
from ...engine.signature import Signature
from ...events.event import ALARM_STATES, State

ABSENCE_SECONDS = 300.0

# Summary windows only produce score events, which the harness ignores.
_KEYSTROKE_WITHOUT_SUMMARIES = replace(
    KEYSTROKE_MODALITY, rolling=lambda: RollingKeystrokeSegmenter(emits_summaries=False)
)


class CachedModel(Model):
    """A model that caches its embeddings, because the same windows occur in many trials."""

    def __init__(self, model: Model) -> None:
        super().__init__(model.bundle)
        self._cache: dict[tuple[bytes, float, str | None], Embedding] = {}

    def embed(self, window: Window) -> Embedding:
        key = window.data.tobytes(), window.window_count, window.source
        if key not in self._cache:
            self._cache[key] = super().embed(window)
        return self._cache[key]


@dataclass(frozen=True)
class GenuineSessionResult:
    """The outcome of replaying an owner's input."""

    keystrokes_by_state: Counter[State]
    active_seconds_by_state: Mapping[State, float]
    false_alarm_count: int
    """The number of transitions to `untrusted`."""
    signatures: Sequence[Signature]
    """Copies of the signatures, after adaptation to the session."""


@dataclass(frozen=True)
class TakeoverTrialResult:
    """The outcome of one takeover trial. A delay counts from the first probe sample, and may be infinite."""

    keystrokes_to_untrusted: float
    seconds_to_untrusted: float
    seconds_to_alarm: float
    """The delay until `suspect` or `untrusted`."""
    was_trusted: bool
    """Whether the state was `trusted` after any probe sample."""
    was_learned: bool
    """Whether a signature was left adapted to some of the probe samples."""


class _PipelineDriver:
    """Runs a pipeline on copies of `signatures`. No other code in this package calls the pipeline."""

    def __init__(self, settings: TrustSettings, signatures: Sequence[Signature]) -> None:
        self._settings = settings
        self.signatures = list(map(copy, signatures))
        self.restart()

    @property
    def state(self) -> State:
        return self._pipeline.filter.state

    @property
    def active_seconds(self) -> float:
        """The duration of active use since the last restart."""
        return self._pipeline.filter.use.active_seconds

    def restart(self) -> None:
        """Starts a new pipeline with no evidence. The signatures keep their adaptation."""
        self._pipeline = Pipeline(self._settings)
        self._pipeline.set_signatures(self.signatures)

    def push(self, sample: Sample) -> None:
        self._pipeline.push(sample)

    def flush(self) -> None:
        """Scores the samples that are still buffered."""
        self._pipeline.finish()


def enroll_from_samples(modality: Modality, model: Model, samples: Iterable[Sample]) -> Signature | None:
    """Returns a signature enrolled from `samples`, or None if `stillme enroll` would reject them."""
    modality = _KEYSTROKE_WITHOUT_SUMMARIES if modality is KEYSTROKE_MODALITY else modality
    for enroller in enroll_from_recordings([samples], lambda _: Signature(modality, model), [modality.name]):
        enroller.complete()
        return None if enroller.failure_reason else enroller.signature
    return None


def run_genuine_session(
    settings: TrustSettings, signatures: Sequence[Signature], samples: Iterable[Sample]
) -> GenuineSessionResult:
    """Replays the owner's `samples`, and restarts the pipeline after each false alarm."""
    return _replay_owner(_PipelineDriver(settings, signatures), samples)


def run_takeover_trial(
    settings: TrustSettings,
    signatures: Sequence[Signature],
    owner_samples: Sequence[Sample],
    probe_samples: Iterable[Sample],
    *,
    should_flush: bool = True,
) -> TakeoverTrialResult:
    """Replays `owner_samples`, and then `probe_samples` until the state is `untrusted`.

    Both must be on one timeline. Alarms during `owner_samples` do not count. With `should_flush`, the
    samples that are still buffered at the end are scored too, as they would be after an idle timeout.
    """
    driver = _PipelineDriver(settings, signatures)
    _replay_owner(driver, owner_samples)
    # The owner's last input may still be in the adaptation buffer, and adds at most one window.
    max_owner_adaptations = _count_adaptations(driver.signatures) + bool(owner_samples)
    seconds_to_state: dict[State, float] = {}
    start_time, elapsed_seconds, keystroke_count = None, 0.0, 0
    for sample in probe_samples:
        start_time = sample.t if start_time is None else start_time
        elapsed_seconds = sample.t - start_time
        keystroke_count += _is_key_press(sample)
        driver.push(sample)
        seconds_to_state.setdefault(driver.state, elapsed_seconds)
        if "untrusted" in seconds_to_state:
            break
    if should_flush and "untrusted" not in seconds_to_state:
        driver.flush()
        seconds_to_state.setdefault(driver.state, elapsed_seconds)
    return TakeoverTrialResult(
        keystrokes_to_untrusted=keystroke_count if "untrusted" in seconds_to_state else math.inf,
        seconds_to_untrusted=seconds_to_state.get("untrusted", math.inf),
        seconds_to_alarm=min(
            (seconds for state, seconds in seconds_to_state.items() if state in ALARM_STATES),
            default=math.inf,
        ),
        was_trusted="trusted" in seconds_to_state,
        was_learned=_count_adaptations(driver.signatures) > max_owner_adaptations,
    )


def run_unattended_trial(
    settings: TrustSettings, signatures: Sequence[Signature], probe_samples: Iterable[Sample]
) -> TakeoverTrialResult:
    """Runs a trial in which the owner unlocks the screen and leaves, ABSENCE_SECONDS before the probe."""
    remaining = iter(probe_samples)
    first = list(islice(remaining, 1))
    unlock = [Screen(sample.t - ABSENCE_SECONDS, locked=False) for sample in first]
    return run_takeover_trial(settings, signatures, unlock, chain(first, remaining), should_flush=False)


def compute_active_hours(sessions: Iterable[GenuineSessionResult]) -> float:
    return round(_sum_active_seconds(sessions) / 3600, 1)


def compute_state_percentage(sessions: Sequence[GenuineSessionResult], state: State) -> float:
    """Returns the percentage of the active use in `sessions` that was spent in `state`."""
    seconds = sum(session.active_seconds_by_state.get(state, 0) for session in sessions)
    return round(100 * seconds / (_sum_active_seconds(sessions) or 1), 2)


def compute_percentage(flags: Sequence[bool] | Bools) -> float:
    """Returns the percentage of `flags` that are true, or 0 if there are none."""
    return round(100 * float(np.mean(flags)), 2) if len(flags) else 0


def count_keystrokes(keys: Sequence[Key]) -> int:
    return sum(key.down for key in keys)


def split_keystrokes(keys: Sequence[Key], keystroke_count: int) -> tuple[list[Key], list[Key]]:
    """Returns the presses and releases of the first `keystroke_count` keystrokes, and those of the rest."""
    parts: tuple[list[Key], list[Key]] = ([], [])
    for index, key in _enumerate_keystrokes(keys):
        parts[index >= keystroke_count].append(key)
    return parts


def shift_keys(keys: Sequence[Key], start_time: float) -> Iterator[Key]:
    """Yields `keys`, shifted in time so that the first is at `start_time`."""
    offset = start_time - keys[0].t
    return (Key(key.t + offset, key.code, key.down) for key in keys)


def insert_pauses(keys: Sequence[Key], interval_keystrokes: int, pause_seconds: float) -> list[Key]:
    """Returns `keys` with a pause of `pause_seconds` after every `interval_keystrokes` keystrokes."""
    shifted = (
        Key(key.t + index // interval_keystrokes * pause_seconds, key.code, key.down)
        for index, key in _enumerate_keystrokes(keys)
    )
    return sorted(shifted, key=lambda key: key.t)


def simulate_dual_role_keyboard(keys: Sequence[Key], dual_role_codes: Collection[str]) -> list[Key]:
    """Returns `keys` as reported by a keyboard on which `dual_role_codes` act as modifiers when held."""
    presses, releases = (
        {index: key for index, key in _enumerate_keystrokes(keys) if key.down == is_down}
        for is_down in (True, False)
    )
    indices = [index for index in presses if index in releases]
    codes = [presses[index].code for index in indices]
    press_ms, release_ms = (
        np.array([1000 * events[index].t for index in indices]) for events in (presses, releases)
    )
    is_dual_role, tick_ms = np.array([code in dual_role_codes for code in codes]), 1
    reported_press_ms, reported_release_ms = simulate_dual_role_times(
        press_ms, release_ms, is_dual_role, tick_ms
    )
    return create_key_events(
        zip(codes, reported_press_ms.tolist(), reported_release_ms.tolist(), strict=True)
    )


def _replay_owner(driver: _PipelineDriver, samples: Iterable[Sample]) -> GenuineSessionResult:
    keystrokes: Counter[State] = Counter()
    active_seconds: dict[State, float] = defaultdict(float)
    false_alarm_count = 0
    for sample in samples:
        previous_state, previous_seconds = driver.state, driver.active_seconds
        driver.push(sample)
        active_seconds[previous_state] += driver.active_seconds - previous_seconds
        keystrokes[driver.state] += _is_key_press(sample)
        if driver.state == "untrusted":
            driver.restart()
            false_alarm_count += 1
    return GenuineSessionResult(keystrokes, active_seconds, false_alarm_count, driver.signatures)


def _count_adaptations(signatures: Iterable[Signature]) -> int:
    return sum(profile.adaptation_count for signature in signatures for profile in signature.profiles)


def _sum_active_seconds(sessions: Iterable[GenuineSessionResult]) -> float:
    return sum(sum(session.active_seconds_by_state.values()) for session in sessions)


def _is_key_press(sample: Sample) -> bool:
    return type(sample) is Key and sample.down


def _enumerate_keystrokes(keys: Sequence[Key]) -> Iterator[tuple[int, Key]]:
    """Yields each event with the index of its keystroke. A release has the index of its press."""
    index_by_code: dict[str, int] = {}
    press_count = 0
    for key in keys:
        if key.down:
            index_by_code[key.code], press_count = press_count, press_count + 1
        yield index_by_code.get(key.code, 0), key
