"""Quality checks that reject mouse input that is synthetic, replayed, or not characteristic of the subject.

`movement` is [steps, 2] and `speed` is [steps], in pixels per step. `held` is the HELD column, [steps].
"""

import numpy as np

from ..core.arrays import Floats
from ..core.windows import Flaw, Window
from .segmenter import HELD

# Movement that lasts at most this many steps is a single device report, not a stroke.
_MAX_SINGLE_REPORT_STEPS = 7
_MIN_STROKE_FRACTION = 0.1

# Human speed varies far more than this.
_MIN_LOG_SPEED_STD = 0.45
# Human velocity changes gradually, so consecutive steps are correlated.
_MIN_STEP_CORRELATION = 0.3
# Net displacement over path length, per span of _STRAIGHTNESS_SPAN_STEPS. It is low for jitter.
_MIN_STRAIGHTNESS = 0.45
_STRAIGHTNESS_SPAN_STEPS = 15

# Outside action games, users pause between strokes, stop to click, and rarely hold a button.
_IDLE_SPEED_RATIO = 0.1
_MIN_IDLE_FRACTION = 0.12
_MAX_HELD_FRACTION = 0.75
_MIN_PRESS_COUNT = 4
_MAX_MOVING_PRESS_FRACTION = 0.7
# Camera control in a game is almost entirely horizontal.
_MIN_VERTICAL_FRACTION = 0.1

# The speed envelope has one value for every two steps.
_ENVELOPE_HISTORY_LENGTH = 15_000
_ENVELOPE_BLOCK_LENGTH = 62
_REPLAY_CORRELATION_THRESHOLD = 0.97


class MouseQualityChecker:
    """Returns the flaw of each window, if any. To detect replays it keeps past speeds, but no directions."""

    def __init__(self) -> None:
        self._envelope_history = np.zeros(0, np.float32)

    def __call__(self, window: Window) -> Flaw | None:
        movement, held = window.data[:, :HELD], window.data[:, HELD]
        speed = np.hypot(*movement.T)
        if window.flaw:
            return window.flaw
        if not _has_strokes(speed):
            return "unusable"
        if _is_synthetic(movement, speed):
            return "machine"
        if self._detect_replay(speed):
            return "repeat"
        return "unusable" if _is_game_input(movement, speed, held) else None

    def _detect_replay(self, speed: Floats) -> bool:
        """Appends `speed` to the history, and returns whether at least half of its blocks are repeats.

        A block is a repeat if it correlates with earlier input, in this window or before, at any offset and
        gain.
        """
        block_length = _ENVELOPE_BLOCK_LENGTH
        # Smooth first, because a replay is not aligned to the same step boundaries.
        envelope = np.convolve(np.sqrt(speed), [1, 2, 2, 1], "same")[::2].astype(np.float32)
        history = np.concatenate([self._envelope_history, envelope])[-_ENVELOPE_HISTORY_LENGTH:]
        self._envelope_history = history
        prefix_sums: Floats = np.cumulative_sum(
            [history, history**2], axis=1, dtype=float, include_initial=True
        )
        sums, square_sums = prefix_sums[:, block_length:] - prefix_sums[:, :-block_length]
        norms = np.sqrt(np.maximum(square_sums - sums**2 / block_length, 1e-3))
        block_starts = range(len(history) - len(envelope), len(history) - block_length + 1, block_length)
        repeat_count = 0
        for start in (index for index in block_starts if index >= block_length):
            block = history[start : start + block_length]
            products = np.correlate(history[:start], block - block.mean())
            max_product = (products / norms[: len(products)]).max()
            repeat_count += max_product > _REPLAY_CORRELATION_THRESHOLD * norms[start]
        return repeat_count > 0 and repeat_count >= len(block_starts) / 2


def _has_strokes(speed: Floats) -> bool:
    """Whether at least _MIN_STROKE_FRACTION of the steps belong to sustained movements."""
    run_lengths = np.diff(np.flatnonzero(np.diff(speed > 0, prepend=False, append=False)))[::2]
    stroke_steps = run_lengths[run_lengths > _MAX_SINGLE_REPORT_STEPS].sum()
    return bool(stroke_steps >= _MIN_STROKE_FRACTION * len(speed))


def _is_synthetic(movement: Floats, speed: Floats) -> bool:
    """Whether the speed is too constant, or the direction too erratic, for human movement."""
    is_moving = speed > 0
    # Smooth first, so that one-pixel dithering does not count as speed variation.
    smoothed_speed = np.convolve(speed, np.ones(3) / 3, "same")[is_moving]
    span_count = len(speed) // _STRAIGHTNESS_SPAN_STEPS
    spans = movement[: span_count * _STRAIGHTNESS_SPAN_STEPS].reshape(span_count, -1, 2)
    displacement = np.hypot(*spans.sum(axis=1).T).sum()
    return bool(
        np.log(smoothed_speed).std() < _MIN_LOG_SPEED_STD
        or (movement[1:] * movement[:-1]).sum() < _MIN_STEP_CORRELATION * (speed[1:] * speed[:-1]).sum()
        or displacement < _MIN_STRAIGHTNESS * speed.sum()
    )


def _is_game_input(movement: Floats, speed: Floats, held: Floats) -> bool:
    press_indices = np.flatnonzero((held[1:] > 0) & (held[:-1] == 0)) + 1
    is_moving_press = speed[press_indices] > np.median(speed[speed > 0]) / 2
    return bool(
        (speed < _IDLE_SPEED_RATIO * speed.mean()).mean() < _MIN_IDLE_FRACTION
        or held.mean() > _MAX_HELD_FRACTION
        or (len(press_indices) >= _MIN_PRESS_COUNT and is_moving_press.mean() > _MAX_MOVING_PRESS_FRACTION)
        or np.abs(movement[:, 1]).sum() < _MIN_VERTICAL_FRACTION * speed.sum()
    )
