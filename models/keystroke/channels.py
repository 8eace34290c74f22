"""Simulates keyboards with dual-role (tap-hold) keys, for training and evaluation."""

from collections.abc import Iterable

import numpy as np

from ..core.arrays import Bools, Floats
from .layout import GAP, HOLD, KEY, get_key_index

SPACE_CODES = ("Space",)
HOME_ROW_CODES = (*(f"Key{letter}" for letter in "ASDFJKL"), "Semicolon")


def simulate_dual_role_times(
    press_times: Floats, release_times: Floats, is_dual_role: Bools, tick: float
) -> tuple[Floats, Floats]:
    """Returns the press and release times that dual-role keys report, in the unit of `tick`.

    All arrays are [..., keystrokes], in press order. A dual-role key is sent when it is released, as a press
    and a release `tick` apart. Keys pressed while it was held are queued behind it.
    """
    queue_delays = 2 * tick * np.arange(press_times.shape[-1])
    send_times = (
        np.maximum.accumulate(np.where(is_dual_role, release_times, press_times) - queue_delays, axis=-1)
        + queue_delays
    )
    return send_times, np.maximum(release_times * ~is_dual_role, send_times + tick)


def simulate_dual_role_rows(rows: Floats, codes: Iterable[str], tick: float = 0.001) -> Floats:
    """Returns a copy of raw windows [..., keystrokes, 3], retimed as if `codes` were dual-role keys."""
    press_times: Floats = rows[..., GAP].cumsum(axis=-1, dtype=np.float64)
    is_dual_role = np.isin(rows[..., KEY], list(map(get_key_index, codes)))
    press_times, release_times = simulate_dual_role_times(
        press_times, press_times + rows[..., HOLD], is_dual_role, tick
    )
    rows = rows.copy()
    rows[..., GAP], rows[..., HOLD] = np.diff(press_times, axis=-1, prepend=0), release_times - press_times
    return rows
