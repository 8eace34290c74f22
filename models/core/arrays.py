"""NumPy array type aliases, and resampling."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.floating[Any]]
type Ints = NDArray[np.integer[Any]]
type Bools = NDArray[np.bool_]


def resample(times: Floats, values: Floats, rate_hz: float, row_count: int) -> Floats:
    """Resamples `values` [sample, channel], taken at `times` [sample] in seconds, to [row_count, channel].

    Output rows start at time zero, at `rate_hz`. Each is the mean of the linearly interpolated signal over
    its period, which also prevents aliasing when the sensor's rate is higher.
    """
    integral = np.zeros_like(values)
    np.cumsum((values[1:] + values[:-1]) * np.diff(times)[:, None] / 2, axis=0, out=integral[1:])
    edge_times = np.arange(row_count + 1) / rate_hz
    indices = (np.searchsorted(times, edge_times, "right") - 1).clip(0, len(times) - 2)
    offsets = (edge_times - times[indices])[:, None]
    slopes = (values[indices + 1] - values[indices]) / (times[indices + 1] - times[indices])[:, None]
    edge_integrals = integral[indices] + offsets * (values[indices] + slopes * offsets / 2)
    return np.asarray(np.diff(edge_integrals, axis=0) * rate_hz)
