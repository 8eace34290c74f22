"""Estimates the stride period, and distinguishes walking from other periodic motion.

`motion` is [samples, 6] at RATE_HZ: `accel` ([samples, 3], in m/s²), then `gyro` ([samples, 3], in rad/s).
All checks use only dot products of sensor vectors, so they are invariant to the phone's orientation and to
the inverted acceleration sign of iOS.

The checks test for properties of walking, so they need no negative examples. At least 95% of the training
subjects' walking passes each one.
"""

import numpy as np

from ..core.arrays import Floats

RATE_HZ = 50
MIN_STRIDE_SAMPLES = 38
MAX_STRIDE_SAMPLES = 90

# In m/s².
_GRAVITY_RANGE = (5.0, 14.0)
_VERTICAL_ACCEL_STD_RANGE = (0.35, 9.0)
_MAX_STEP_ACCEL_RMS = 5.0
_FREE_FALL_ACCEL_THRESHOLD = 3.5

# In rad/s.
_MIN_GYRO_RMS = 0.2
_FAST_ROTATION_GYRO_RMS = 2.2

_MIN_AUTOCORRELATION = 0.3
# Walking correlates clearly better at two steps than at one. Shaking correlates equally at every cycle.
_AUTOCORRELATION_PEAK_MARGIN = 0.1
_MIN_STRIDE_AMPLITUDE_RATIO = 0.4
# Added to each sensor's variance, so that a sensor that measures only noise gets little weight.
_VARIANCE_FLOORS = np.array([0.05, 0.005])

_MIN_STEP_POWER_FRACTION = 0.75
_MIN_STEP_POWER_FRACTION_FAST_ROTATION = 0.85
_MAX_FUNDAMENTAL_POWER_FRACTION = 0.83
_MAX_FREE_FALL_FRACTION = 0.1
_MIN_HEEL_STRIKE_AMPLITUDE_RATIO = 0.15
# Harmonics of the stride frequency, limited by the sample rate of the slowest phones.
_HEEL_STRIKE_HARMONIC_RANGE = (4, 9)


def compute_vertical_acceleration(motion: Floats) -> Floats | None:
    """Returns the zero-mean acceleration along gravity, as [samples] in m/s².

    Returns None if gravity or the standard deviation of the result is outside the range for walking.
    """
    mean_accel = motion[:, :3].mean(axis=0)
    gravity = float(np.sqrt(mean_accel @ mean_accel))
    if not _GRAVITY_RANGE[0] < gravity < _GRAVITY_RANGE[1]:
        return None
    vertical_accel = motion[:, :3] @ (mean_accel / gravity) - gravity
    min_std, max_std = _VERTICAL_ACCEL_STD_RANGE
    return vertical_accel if min_std < vertical_accel.std() < max_std else None


def estimate_stride_samples(motion: Floats) -> float | None:
    """Returns the stride period in samples, or None if `motion` is not periodic at a walking cadence.

    `motion` must span at least two strides.
    """
    correlations = _compute_autocorrelation(motion, min(MAX_STRIDE_SAMPLES, len(motion) // 2) + 1)
    interior = correlations[1:-1]
    peak_lags = np.flatnonzero((interior > correlations[:-2]) & (interior >= correlations[2:])) + 1
    peak_values = correlations[peak_lags]
    if not len(peak_lags) or peak_values.max() < _MIN_AUTOCORRELATION:
        return None
    lag = int(peak_lags[peak_values > peak_values.max() - _AUTOCORRELATION_PEAK_MARGIN][0])
    if lag < MIN_STRIDE_SAMPLES:
        return None
    # Parabolic interpolation gives sub-sample precision.
    left, peak, right = correlations[lag - 1 : lag + 2]
    return float(lag + (left - right) / (2 * (left - 2 * peak + right)))


def is_steady(motion: Floats, stride_count: int) -> bool:
    """Whether `motion` consists of `stride_count` correlated strides of comparable amplitude."""
    vertical_accel = compute_vertical_acceleration(motion)
    if vertical_accel is None:
        return False
    sample_count = len(vertical_accel) // stride_count * stride_count
    stride_stds = vertical_accel[:sample_count].reshape(stride_count, -1).std(axis=1)
    return bool(
        stride_stds.min() > _MIN_STRIDE_AMPLITUDE_RATIO * stride_stds.max()
        and _compute_autocorrelation(motion, round(len(motion) / stride_count))[-1] > _MIN_AUTOCORRELATION
    )


def is_walking(motion: Floats, stride_count: int) -> bool:
    """Whether `motion`, which must span exactly `stride_count` strides, passes every walking check."""
    accel, gyro = motion[:, :3], motion[:, 3:]
    gyro_rms = np.sqrt((gyro**2).sum(axis=1).mean())
    is_rotating_fast = gyro_rms > _FAST_ROTATION_GYRO_RMS
    return bool(
        # A phone in a car vibrates, but barely rotates.
        gyro_rms > _MIN_GYRO_RMS
        and _compute_step_power_fraction(accel, stride_count)
        > (_MIN_STEP_POWER_FRACTION_FAST_ROTATION if is_rotating_fast else _MIN_STEP_POWER_FRACTION)
        and _has_continuous_ground_contact(accel, stride_count)
        and _has_heel_strikes(accel, stride_count)
        and not _is_sinusoidal_rotation(gyro, stride_count)
    )


def _compute_autocorrelation(motion: Floats, max_lag: int) -> Floats:
    """Returns the normalized autocorrelation of `motion` at lags 0 to `max_lag`, as [max_lag + 1]."""
    # Smooth first: heel strikes never align to the sample, and would dominate the result.
    smoothed = motion[:-3] + motion[1:-2] + motion[2:-1] + motion[3:]
    centered = (smoothed - smoothed.mean(axis=0)) / 4
    sensor_variances = (centered**2).mean(axis=0).reshape(2, 3).sum(axis=1)
    scaled = centered / np.sqrt(sensor_variances + _VARIANCE_FLOORS).repeat(3)
    spectrum = np.fft.rfft(scaled, 512, axis=0)
    products = np.fft.irfft((spectrum.real**2 + spectrum.imag**2).sum(axis=1))[: max_lag + 1]
    energy = np.concatenate([[0], (scaled**2).sum(axis=1).cumsum()])
    lags = np.arange(max_lag + 1)
    return np.asarray(products / np.sqrt(energy[-1 - lags] * (energy[-1] - energy[lags]) + 1e-9))


def _compute_power_spectrum(signals: Floats) -> Floats:
    """Returns the power of mean-removed [samples] or [samples, axes], summed over the axes.

    The result is [samples // 2 + 1], and its index is the number of cycles in the whole signal.
    """
    spectrum = np.fft.rfft((signals - signals.mean(axis=0)).reshape(len(signals), -1), axis=0, norm="forward")
    return np.asarray(2 * (spectrum.real**2 + spectrum.imag**2).sum(axis=1))


def _compute_step_power_fraction(accel: Floats, stride_count: int) -> float:
    """Returns the fraction of vertical power above 1.5 times the stride frequency.

    The torso rises twice per stride, whereas a swinging hand or a pedaling leg rises once.
    """
    power = _compute_power_spectrum(accel @ accel.mean(axis=0))
    return float(power[round(1.5 * stride_count) :].sum() / power.sum())


def _has_continuous_ground_contact(accel: Floats, stride_count: int) -> bool:
    """Whether `accel` lacks the free fall and the hard landings of running and jumping."""
    magnitude = np.linalg.norm(accel, axis=1)
    is_free_fall = np.convolve(magnitude, np.full(5, 1 / 5), "valid") < _FREE_FALL_ACCEL_THRESHOLD
    return bool(
        is_free_fall.mean() < _MAX_FREE_FALL_FRACTION
        and _compute_power_spectrum(magnitude)[2 * stride_count] < _MAX_STEP_ACCEL_RMS**2
    )


def _has_heel_strikes(accel: Floats, stride_count: int) -> bool:
    """Whether high-frequency power is concentrated at stride harmonics, unlike that of road vibration."""
    power = _compute_power_spectrum(accel)
    min_harmonic, max_harmonic = _HEEL_STRIKE_HARMONIC_RANGE
    bins = np.arange(min_harmonic * stride_count - 1, max_harmonic * stride_count + 2)
    harmonic_power, noise_power = power[bins[bins % stride_count == 0]], power[bins[bins % stride_count > 0]]
    return bool(
        (harmonic_power - noise_power.mean()).sum() > _MIN_HEEL_STRIKE_AMPLITUDE_RATIO**2 * power.sum()
    )


def _is_sinusoidal_rotation(gyro: Floats, stride_count: int) -> bool:
    """Whether nearly all rotation power is at the stride frequency, as for a swinging arm or pedaling leg.

    Ground contact gives a walking leg strong harmonics.
    """
    power = _compute_power_spectrum(gyro)
    fundamental_power = power[stride_count - 1 : stride_count + 2].sum()
    return bool(fundamental_power > _MAX_FUNDAMENTAL_POWER_FRACTION * power.sum())
