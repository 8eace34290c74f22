"""Quality checks that reject typing that is synthetic, replayed, or not characteristic of the subject.

`rows` is always a raw keystroke window, [keystrokes, 3].
"""

import numpy as np

from ..core.arrays import Bools, Floats
from ..core.windows import Flaw, Window
from .layout import GAP, HOLD, KEY, KEY_CODES, MIN_VALID_HOLD_SECONDS, get_key_index

INJECTED_FRACTION_THRESHOLD = 0.3

_MIN_GAP_SPREAD_SECONDS = 0.005
_MIN_HOLD_SPREAD_SECONDS = 0.004
# Even with a dual-role home row and Space, a much larger fraction of holds stays valid.
_MIN_VALID_HOLD_FRACTION = 0.12

_MIN_DISTINCT_LETTERS = 6
_MAX_WASD_FRACTION = 0.55
_MAX_MEAN_HOLD_SECONDS = 0.3

# About 1 prose piece in 200 exceeds the start threshold. Mashing comes in runs, hence the hysteresis.
_MASHING_START_THRESHOLD = 0.77
_MASHING_CONTINUE_THRESHOLD = 0.6
_SIMULTANEOUS_GAP_TO_HOLD_RATIO = 0.3

_HISTORY_KEYSTROKES = 10_000
_REPLAY_TOLERANCE_SECONDS = 0.004
_REPLAY_MATCH_FRACTION = 0.7

_LETTER_MASK = np.array([code.startswith("Key") for code in KEY_CODES])
_WASD_INDICES = [get_key_index(f"Key{letter}") for letter in "WASD"]
_KEY_ROW_ORIGINS = {"QWERTYUIOP": 0, "ASDFGHJKL": 0.25 + 1j, "ZXCVBNM": 0.75 + 2j}
_KEY_POSITIONS = np.zeros(len(KEY_CODES), complex)
"""The physical position of each letter key, as x + iy in key widths. It does not depend on the layout."""
for _row, _origin in _KEY_ROW_ORIGINS.items():
    _KEY_POSITIONS[[get_key_index(f"Key{letter}") for letter in _row]] = _origin + np.arange(len(_row))


class KeystrokeQualityChecker:
    """Returns the flaw of each piece, if any. To detect replays it keeps past timings, but no key codes."""

    def __init__(self) -> None:
        self._timing_history = np.full((2, _HISTORY_KEYSTROKES), np.nan, np.float32)
        self._write_index, self._is_mashing = 0, False

    def __call__(self, piece: Window) -> Flaw | None:
        rows = piece.data
        if piece.flaw or _is_synthetic(rows):
            return "machine"
        timings = rows[:, [GAP, HOLD]].T
        if self._is_replay(timings):
            return "repeat"
        self._timing_history[:, (self._write_index + np.arange(len(rows))) % _HISTORY_KEYSTROKES] = timings
        self._write_index += len(rows)
        if not _is_text(rows):
            return "unusable"
        threshold = _MASHING_CONTINUE_THRESHOLD if self._is_mashing else _MASHING_START_THRESHOLD
        self._is_mashing = _compute_mashing_score(rows) > threshold
        return "unusable" if self._is_mashing else None

    def _is_replay(self, timings: Floats) -> bool:
        """Whether `timings` (gaps and holds in seconds, [2, keystrokes]) match the history at any offset."""
        keystroke_count = timings.shape[1]
        start_indices = []
        # Search from two anchor keystrokes, in case one of them was replayed out of order.
        for anchor_index in (keystroke_count // 3, 2 * keystroke_count // 3):
            anchor_matches = _match_timings(self._timing_history, timings[:, anchor_index, None])
            start_indices.append(np.flatnonzero(anchor_matches) - anchor_index)
        candidates = self._timing_history.take(
            np.concatenate(start_indices)[:, None] + np.arange(keystroke_count), axis=1, mode="wrap"
        )
        matches = _match_timings(candidates, timings[:, None])
        return bool(matches.sum(axis=1).max(initial=0) >= _REPLAY_MATCH_FRACTION * keystroke_count)


def _match_timings(history: Floats, timings: Floats) -> Bools:
    """Compares two broadcastable [2, ...] arrays, and returns [...]: True where both gap and hold match."""
    differences = np.abs(history - timings)
    gap_matches, hold_matches = differences <= _REPLAY_TOLERANCE_SECONDS
    return np.asarray(gap_matches & hold_matches)


def _is_synthetic(rows: Floats) -> bool:
    """Whether too few holds are valid, or the gaps or holds vary too little for human typing."""
    gaps, holds, keystroke_count = np.sort(rows[:, GAP]), np.sort(rows[:, HOLD]), len(rows)
    valid_holds = holds[holds >= MIN_VALID_HOLD_SECONDS]
    return bool(
        len(valid_holds) < _MIN_VALID_HOLD_FRACTION * keystroke_count
        or gaps[-keystroke_count // 5] - gaps[keystroke_count // 5] < _MIN_GAP_SPREAD_SECONDS
        or (
            len(valid_holds) > keystroke_count // 2
            and valid_holds[-2] - valid_holds[1] < _MIN_HOLD_SPREAD_SECONDS
        )
    )


def _compute_mashing_score(rows: Floats) -> float:
    """Returns the number of key-mashing indicators per letter. None depends on the language or layout.

    A letter counts 1 if it is adjacent to the previous letter, 1 if it repeats one of the previous four
    keys, and 2 if it is pressed almost simultaneously with the previous letter.
    """
    key_indices = rows[:, KEY].astype(int)
    is_letter = _LETTER_MASK[key_indices]
    positions = _KEY_POSITIONS[key_indices[is_letter]]
    distances = np.abs(positions[1:] - positions[:-1])
    is_adjacent = distances < 1.3
    is_repeated = np.zeros(len(key_indices), bool)
    for lag in range(1, 5):
        is_repeated[lag:] |= key_indices[lag:] == key_indices[:-lag]
    is_simultaneous = (
        (rows[1:, GAP] < _SIMULTANEOUS_GAP_TO_HOLD_RATIO * rows[:-1, HOLD]) & is_letter[1:] & is_letter[:-1]
    )
    return float(
        (is_adjacent.sum() + is_repeated[is_letter].sum() + 2 * is_simultaneous.sum()) / is_letter.sum()
    )


def _is_text(rows: Floats) -> bool:
    """Whether `rows` is text. The model is not trained on numbers, arrow keys or game input."""
    letter_counts = np.bincount(rows[:, KEY].astype(int), minlength=len(KEY_CODES)) * _LETTER_MASK
    return bool(
        np.count_nonzero(letter_counts) >= min(_MIN_DISTINCT_LETTERS, len(rows) // 3 + 1)
        and letter_counts[_WASD_INDICES].sum() <= _MAX_WASD_FRACTION * letter_counts.sum()
        and rows[:, HOLD].clip(max=0.6).mean() < _MAX_MEAN_HOLD_SECONDS
    )
