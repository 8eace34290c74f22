"""Recognizes motion samples in the wrong unit, which would otherwise be scored as a way of walking."""

import math
from collections.abc import Iterable, Iterator
from statistics import fmean, pstdev

from .errors import StillmeError
from .samples import Imu, Sample

# Shorter than a window, so that no window of such samples is ever scored.
_BLOCK_SECONDS = 2.0
_MIN_BLOCK_SAMPLES = 10
_SAMPLE_INTERVAL_SECONDS = 0.04
# A phone falls freely for less than a block, so its mean acceleration cannot be this low in m/s².
_ACCEL_IN_G_RANGE = (0.7, 1.8)
# In rad/s, a walking leg stays under 4. A phone that spins faster on a table does not shake.
_MAX_GYRO_RMS, _MIN_SHAKING_ACCEL_STD = 10.0, 0.35


class UnitChecker:
    def __init__(self) -> None:
        self.error: str | None = None
        """Names the wrong unit of the latest complete block."""
        self._block: list[Imu] = []

    def push(self, sample: Imu) -> None:
        block = self._block
        if block and not 0 <= sample.t - block[-1].t < _BLOCK_SECONDS:
            block.clear()
        if not block or sample.t - block[-1].t >= _SAMPLE_INTERVAL_SECONDS:
            block.append(sample)
            if sample.t - block[0].t >= _BLOCK_SECONDS:
                self.error = _find_wrong_unit(block) if len(block) >= _MIN_BLOCK_SAMPLES else self.error
                block.clear()


def reject_wrong_units(samples: Iterable[Sample], origin: object) -> Iterator[Sample]:
    """Yields `samples`, and raises StillmeError at the first block of motion in a wrong unit."""
    checker = UnitChecker()
    for sample in samples:
        if type(sample) is Imu:
            checker.push(sample)
            if checker.error:
                raise StillmeError(f"{origin}: {checker.error}")
        yield sample


def _find_wrong_unit(block: list[Imu]) -> str | None:
    magnitudes = [math.hypot(*sample.accel) for sample in block]
    if _ACCEL_IN_G_RANGE[0] < fmean(magnitudes) < _ACCEL_IN_G_RANGE[1]:
        return "`accel` seems to be in g, or to lack gravity; expected m/s², with gravity"
    gyro_rms = math.sqrt(fmean(math.sumprod(sample.gyro, sample.gyro) for sample in block))
    if gyro_rms > _MAX_GYRO_RMS and pstdev(magnitudes) > _MIN_SHAKING_ACCEL_STD:
        return "`gyro` seems to be in degrees per second; expected rad/s"
    return None
