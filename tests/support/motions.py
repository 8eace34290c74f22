"""Simulated motion that is no evidence: a phone that is not walked with, jigglers and games."""

import cmath
import math
import random
from functools import cache

import numpy as np
from scipy.signal import butter, sosfilt

from stillme.models.core.samples import Imu, Mouse

_RATE_HZ = 100
_GRAVITY = 9.81


def create_imu_samples(accel, gyro):
    """Converts `accel` (m/s²) and `gyro` (rad/s), each [samples, 3] at 100 Hz, to Imu samples."""
    rows = zip(accel.tolist(), gyro.tolist(), strict=True)
    return [
        Imu(index / _RATE_HZ, tuple(accel_row), tuple(gyro_row))
        for index, (accel_row, gyro_row) in enumerate(rows)
    ]


def simulate_cycling(seed, seconds=60):
    rng = np.random.default_rng(seed)
    phase = _generate_phase(rng, rng.uniform(0.7, 1.5), seconds)
    thigh_angle = (
        0.85 + rng.uniform(0.3, 0.45) * np.sin(phase) + rng.uniform(0, 0.06) * np.sin(2 * phase + seed)
    )
    hip_accel = rng.uniform(0, 1) * np.sin(2 * phase + 2 * seed)
    return _simulate_limb(rng, thigh_angle, rng.uniform(0.08, 0.25), rng.uniform(0.2, 1.5), hip_accel)


def simulate_handheld_walking(seed, seconds=60):
    rng = np.random.default_rng(seed)
    phase = _generate_phase(rng, rng.uniform(0.8, 1), seconds)
    swing_amplitude = rng.uniform(0.25, 0.45) * np.exp(
        _generate_bandpass_noise(rng, len(phase), (0.03, 0.15), 0.25)[:, 0]
    )
    shoulder_accel = 1.8 * np.sin(2 * phase + seed) + 0.5 * np.sin(4 * phase) + 0.3 * np.sin(6 * phase + 1)
    return _simulate_limb(rng, swing_amplitude * np.sin(phase), 0.6, joint_accel=shoulder_accel)


def simulate_running(seed, seconds=60):
    rng = np.random.default_rng(seed)
    return _simulate_ballistic_steps(rng, rng.uniform(2.3, 3), seconds, rng.uniform(0.65, 0.9), 0.45)


def simulate_jumping(seed, seconds=60):
    rng = np.random.default_rng(seed)
    return _simulate_ballistic_steps(rng, rng.uniform(1.2, 2.4), seconds, rng.uniform(0.5, 0.8), 0.1)


def simulate_driving(seed, seconds=60):
    """Simulates a car's suspension sway and the periodic impacts of joints in the road."""
    rng = np.random.default_rng(seed)
    sample_count, phase = seconds * _RATE_HZ, _generate_phase(rng, rng.uniform(0.6, 2.4), seconds)
    impacts = rng.uniform(0, 3) * np.exp(-(phase % (2 * np.pi))) * np.sin(3 * phase)
    sway = _generate_bandpass_noise(rng, sample_count, (1, 1.6), rng.uniform(0.2, 1))
    vibration = _generate_bandpass_noise(rng, sample_count, (8, 30), 0.3)
    return create_imu_samples(
        sway + vibration + np.outer(_GRAVITY + impacts, [0, 0.6, 0.8]),
        _generate_bandpass_noise(rng, sample_count, (0.5, 3), 0.04),
    )


def _generate_bandpass_noise(rng, sample_count, band_hz, std):
    """Returns noise [sample_count, 3] within `band_hz`, with standard deviation `std`."""
    sections = butter(2, band_hz, "band", fs=_RATE_HZ, output="sos")
    noise = sosfilt(sections, rng.normal(size=(3, sample_count))).T
    return std * noise / noise.std()


def _generate_phase(rng, frequency_hz, seconds):
    """Returns the phase [samples], in radians, of an oscillation whose frequency drifts by about 2%."""
    drift = _generate_bandpass_noise(rng, seconds * _RATE_HZ, (0.05, 0.5), 1)[:, 0]
    return 2 * np.pi * frequency_hz * np.cumsum(1 + 0.02 * drift) / _RATE_HZ


def _simulate_limb(rng, angle, radius_meters, vibration_std=0.1, joint_accel=0):
    """Simulates a phone on a limb, `radius_meters` from the joint.

    `angle` is [samples], in radians from the vertical. `joint_accel` is upward, in m/s².
    """
    angular_velocity = np.gradient(angle) * _RATE_HZ
    vertical_accel = _GRAVITY + joint_accel
    radial = vertical_accel * np.cos(angle) + radius_meters * angular_velocity**2
    tangential = vertical_accel * np.sin(angle) + radius_meters * np.gradient(angular_velocity) * _RATE_HZ
    accel_noise = _generate_bandpass_noise(rng, len(angle), (3, 30), vibration_std)
    gyro_noise = _generate_bandpass_noise(rng, len(angle), (1, 15), 0.02 + vibration_std / 12)
    return create_imu_samples(
        np.column_stack([0.1 * tangential, radial, tangential]) + accel_noise,
        np.outer(angular_velocity, [1, 0.2, 0.1]) + gyro_noise,
    )


def _simulate_ballistic_steps(rng, steps_per_second, seconds, contact_fraction, swing_radians):
    """Simulates steps with ground contact during `contact_fraction` of each, and free fall for the rest."""
    phase = _generate_phase(rng, steps_per_second / 2, seconds)
    contact_progress = phase / np.pi % 1 / contact_fraction
    ground_accel = (
        _GRAVITY * np.pi / 2 / contact_fraction * np.sin(np.pi * contact_progress) * (contact_progress < 1)
    )
    return _simulate_limb(rng, 0.2 + swing_radians * np.sin(phase), 0.12, 0.5, ground_accel - _GRAVITY)


def sample_pointer_path(path, seconds=45, rate_hz=60):
    """Returns the mouse samples of `path`, a function from time in seconds to x + iy in pixels."""
    samples, position = [], 0j
    for step in range(round(seconds * rate_hz)):
        delta = path(step / rate_hz) - position
        dx, dy = round(delta.real), round(delta.imag)
        position += complex(dx, dy)
        if step and (dx or dy):
            samples.append(Mouse(round(step / rate_hz, 3), dx, dy))
    return samples


def create_smooth_path(seed, x_amplitude, y_amplitude):
    """Returns a smooth, aperiodic path for `sample_pointer_path`: a sum of eight random sinusoids."""
    rng = random.Random(seed)
    sinusoids = [(rng.uniform(0.3, 6), rng.uniform(0, 6), rng.uniform(0, 6)) for _ in range(8)]
    return lambda t: sum(
        complex(
            x_amplitude * math.sin(frequency * t + x_phase),
            y_amplitude * math.sin(1.3 * frequency * t + y_phase),
        )
        / frequency
        for frequency, x_phase, y_phase in sinusoids
    )


@cache
def simulate_jigglers():
    """Returns the samples of several mouse jigglers, by movement pattern."""
    rng = random.Random(1)
    return {
        "periodic jump": sample_pointer_path(lambda t: 5 * (int(t) % 2), 150),
        "random jump": sample_pointer_path(
            lambda t: random.Random(int(t / 2)).randint(-80, 80) * (1 + 1j), 300
        ),
        "fast circle": sample_pointer_path(lambda t: 100 * cmath.exp(2j * t)),
        "slow circle": sample_pointer_path(lambda t: 40 * cmath.exp(0.3j * t)),
        "triangle wave": sample_pointer_path(lambda t: 200 * abs(t % 2 - 1) * (1 + 1j)),
        "sine wave": sample_pointer_path(lambda t: 200 * math.sin(3 * t) * (1 + 1j)),
        "jitter": sample_pointer_path(lambda _: complex(rng.randint(-9, 9), rng.randint(-9, 9))),
        "random walk": [Mouse(index / 20, rng.randint(-9, 9), rng.randint(-9, 9)) for index in range(900)],
        "smooth path": sample_pointer_path(create_smooth_path(2, 200, 200)),
    }


@cache
def simulate_games():
    """Returns the samples of several kinds of game input, by description."""
    return {
        "horizontal camera control": sample_pointer_path(create_smooth_path(3, 600, 40)),
        "clicking while moving": _add_periodic_clicks(
            sample_pointer_path(create_smooth_path(4, 500, 250)), 0.43, 0.08
        ),
        "moving with a button held": _add_periodic_clicks(
            sample_pointer_path(create_smooth_path(5, 400, 300)), 4, 3.7
        ),
    }


def _add_periodic_clicks(samples, interval_seconds, hold_seconds):
    clicks = [
        Mouse(index * interval_seconds + hold_seconds * (not is_down), button="left", down=is_down)
        for index in range(int(samples[-1].t / interval_seconds))
        for is_down in (True, False)
    ]
    return sorted(samples + clicks, key=lambda sample: sample.t)
