"""Simulates other devices and tasks on recorded mouse input, for training and evaluation."""

import math
import random
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from ..core.dataset import Dataset, Session
from ..core.samples import Mouse, Sample
from . import MODALITY
from .segmenter import HELD

_TARGET_PIXELS_PER_STEP = 8.0
_SLOW_POLL_SECONDS = 0.1
_STROKE_GAP_SECONDS = 0.05
_PAUSE_PROBABILITY = 0.5
_SMALL_MOVE_PROBABILITY = 0.5
_CLICK_KEEP_PROBABILITY = 0.45


def normalize_pointer_speed(dataset: Dataset) -> Dataset:
    """Scales each subject's movement to the same median speed, as if all subjects used one computer."""
    return Dataset(
        dataset.name, {name: _normalize_sessions(sessions) for name, sessions in dataset.subjects.items()}
    )


def simulate_slow_polling(samples: Iterable[Sample]) -> Iterator[Mouse]:
    """Simulates a remote desktop, which sends accumulated movement at 10 Hz and before each button event."""
    dx = dy = 0.0
    next_poll_time = -math.inf
    for sample in _filter_mouse_samples(samples):
        if (dx or dy) and (sample.t > next_poll_time or sample.button):
            yield Mouse(min(next_poll_time, sample.t), dx, dy)
            dx = dy = 0
        if sample.t > next_poll_time:
            next_poll_time = max(next_poll_time + _SLOW_POLL_SECONDS, sample.t)
        if sample.dx or sample.dy:
            dx, dy = dx + (sample.dx or 0), dy + (sample.dy or 0)
        elif sample.button:
            yield sample


def simulate_office_work(samples: Iterable[Sample], seed: int = 0) -> Iterator[Mouse]:
    """Makes input from a pointing game resemble office work.

    Strokes become shorter and slower, pauses and small movements are inserted, and some clicks are dropped.
    """
    rng, output_time, previous_time = random.Random(seed), 0.0, math.nan
    gain = time_scale = 1.0
    pending_movement, should_keep_click = 0j, True
    for sample in _filter_mouse_samples(samples):
        gap_seconds, previous_time = 0 if math.isnan(previous_time) else sample.t - previous_time, sample.t
        if gap_seconds > _STROKE_GAP_SECONDS and not sample.button:
            gain, time_scale = min(rng.lognormvariate(-0.6, 0.9), 2), rng.lognormvariate(0.1, 0.2)
            while rng.random() < _PAUSE_PROBABILITY:
                output_time += rng.expovariate(2)
                if rng.random() < _SMALL_MOVE_PROBABILITY:
                    yield Mouse(output_time, rng.randint(-3, 3), rng.randint(-3, 3))
        if sample.down:
            should_keep_click = rng.random() < _CLICK_KEEP_PROBABILITY
            output_time += rng.expovariate(4) * (rng.random() < _PAUSE_PROBABILITY / 2)
        output_time += gap_seconds * (1 if sample.button else time_scale)
        pending_movement += gain * complex(sample.dx or 0, sample.dy or 0)
        if rounded_movement := complex(round(pending_movement.real), round(pending_movement.imag)):
            pending_movement -= rounded_movement
            yield Mouse(output_time, rounded_movement.real, rounded_movement.imag)
        if sample.button and should_keep_click:
            yield Mouse(output_time, button=sample.button, down=sample.down)


def _normalize_sessions(sessions: Sequence[Session]) -> list[Session]:
    """Scales one subject's sessions so that the median nonzero speed is _TARGET_PIXELS_PER_STEP."""
    speeds = np.concatenate(
        [[], *(np.hypot(*window.data[:, :HELD].T) for window in MODALITY.segment_streams(sessions))]
    )
    gain = _TARGET_PIXELS_PER_STEP / float(np.median(speeds[speeds > 0])) if speeds.any() else 1

    def scale_movement(samples: Iterable[Sample]) -> Iterator[Mouse]:
        for sample in _filter_mouse_samples(samples):
            yield (
                Mouse(sample.t, gain * (sample.dx or 0), gain * (sample.dy or 0))
                if sample.dx or sample.dy
                else sample
            )

    return [Session(partial(scale_movement, session)) for session in sessions]


def _filter_mouse_samples(samples: Iterable[Sample]) -> Iterator[Mouse]:
    return (sample for sample in samples if isinstance(sample, Mouse))
