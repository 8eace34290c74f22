"""Simulated subjects, one class for each modality.

`seed` determines a subject's characteristics. Each call generates new content with those characteristics,
with timestamps from `start` seconds.
"""

import cmath
import random
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

import numpy as np

from ...models.core.arrays import Floats
from ...models.core.samples import Audio, Imu, Key, Mouse, Pen
from ..readers.key_logs import create_key_events

_WORDS = (
    "the and that with from have this they will would there their what about which when make like time "
    "just know take people into year your good some could them other than then look only come over think "
    "also back after work first well even want because these give most report meeting number change line "
    "of to in it is on as at we be"
)

_MOUSE_POLL_SECONDS = 1 / 60

# The amplitudes of the first six stride harmonics. Rows: acceleration x, y (up), z, angular velocity x, y, z.
_STRIDE_HARMONIC_AMPLITUDES = np.array(
    [
        [1.2, 0.7, 0.9, 0.5, 0.5, 0.3],
        [0.9, 2.8, 1.1, 1.2, 0.7, 0.6],
        [1.3, 1.9, 1.2, 0.9, 0.6, 0.4],
        [1.5, 0.7, 0.4, 0.2, 0.1, 0.1],
        [0.4, 0.5, 0.5, 0.3, 0.2, 0.1],
        [0.3, 0.3, 0.2, 0.1, 0.1, 0.1],
    ]
)
_IMU_GRAVITY = np.array([0, 9.81, 0, 0, 0, 0])
_IMU_NOISE_STDS = np.array([0.2, 0.2, 0.2, 0.04, 0.04, 0.04])

AUDIO_RATE_HZ = 16_000
_FRAME_SAMPLES = 80
_BLOCK_SAMPLES = 4000
# The first three formants of six vowels.
_VOWEL_FORMANTS_HZ = np.array(
    [
        [730, 1090, 2440],
        [530, 1840, 2480],
        [270, 2290, 3010],
        [570, 840, 2410],
        [300, 870, 2240],
        [640, 1190, 2390],
    ]
)

_PEN_RATE_HZ = 100


class Typist:
    """Generates key events, with a characteristic hold time per key and gap per digraph."""

    def __init__(self, seed: int, *, gap_ms: float | None = None, hold_ms: float | None = None) -> None:
        self._rng = rng = random.Random(seed)
        median_gap_ms = gap_ms or rng.uniform(130, 300)
        median_hold_ms = hold_ms or rng.uniform(65, 130)
        self._hold_ms_by_key: dict[str, float] = defaultdict(
            lambda: median_hold_ms * rng.lognormvariate(0, 0.18)
        )
        self._gap_ms_by_digraph: dict[tuple[str, str], float] = defaultdict(
            lambda: median_gap_ms * rng.lognormvariate(0, 0.3)
        )

    def type_keys(self, keystroke_count: int, start: float = 0.0) -> list[Key]:
        """Returns the press and release events of `keystroke_count` keystrokes of random words."""
        return create_key_events(islice(self._generate_keystrokes(round(1000 * start)), keystroke_count))

    def _generate_keystrokes(self, press_ms: int) -> Iterator[tuple[str, int, int]]:
        """Yields (code, press_ms, release_ms) indefinitely, starting after `press_ms`."""
        rng = self._rng
        release_ms_by_key: dict[str, int] = {}
        previous_code = "Space"
        while True:
            word = rng.choice(_WORDS.split())
            if rng.random() < 0.1:
                press_ms += round(rng.expovariate(1 / 600))
            for code in (*(f"Key{letter.upper()}" for letter in word), "Space"):
                press_ms += round(self._gap_ms_by_digraph[previous_code, code] * rng.lognormvariate(0, 0.25))
                press_ms = max(press_ms, release_ms_by_key.get(code, 0) + 20)
                hold_ms = round(self._hold_ms_by_key[code] * rng.lognormvariate(0, 0.14))
                release_ms_by_key[code] = press_ms + hold_ms
                yield code, press_ms, release_ms_by_key[code]
                previous_code = code


class MouseUser:
    """Generates mouse samples, with a characteristic stroke duration, curvature, undershoot and click."""

    def __init__(self, seed: int, *, stroke_ms: float | None = None, hold_ms: float | None = None) -> None:
        self._rng = rng = random.Random(seed)
        self._stroke_seconds = (stroke_ms or rng.uniform(250, 550)) / 1000
        self._hold_seconds = (hold_ms or rng.uniform(60, 150)) / 1000
        self._arc_radians, self._undershoot = rng.uniform(-0.3, 0.3), rng.uniform(0.05, 0.2)
        self._t, self._position = 0.0, 0j

    def point_and_click(self, seconds: float, start: float = 0.0) -> list[Mouse]:
        """Returns the samples of clicking on random targets, until at least `seconds` have elapsed."""
        self._t = start
        samples: list[Mouse] = []
        while self._t < start + seconds:
            target = complex(self._rng.uniform(0, 1400), self._rng.uniform(0, 800))
            relative_error = complex(self._rng.gauss(self._undershoot, 0.04), self._rng.gauss(0, 0.04))
            samples += self._generate_stroke(
                target - (target - self._position) * relative_error, self._add_jitter(self._stroke_seconds)
            )
            samples += self._generate_stroke(target, self._add_jitter(0.7 * self._stroke_seconds))
            for is_down, delay_seconds in ((True, 0.3 * self._stroke_seconds), (False, self._hold_seconds)):
                self._t += self._add_jitter(delay_seconds)
                samples.append(Mouse(round(self._t, 3), button="left", down=is_down))
            self._t += self._add_jitter(0.4 * self._stroke_seconds)
        return samples

    def _add_jitter(self, seconds: float) -> float:
        return seconds * self._rng.lognormvariate(0, 0.22)

    def _generate_stroke(self, target: complex, seconds: float) -> Iterator[Mouse]:
        """Moves to `target` (x + iy, in pixels) along a slight arc, with a minimum-jerk speed profile."""
        origin, step_count = self._position, max(round(seconds / _MOUSE_POLL_SECONDS), 2)
        for step in range(1, step_count + 1):
            time_fraction = step / step_count
            progress = time_fraction**3 * (10 - 15 * time_fraction + 6 * time_fraction**2)
            rotation = cmath.exp(1j * self._arc_radians * (1 - progress))
            position = origin + (target - origin) * progress * rotation
            dx, dy = round((position - self._position).real), round((position - self._position).imag)
            self._t += _MOUSE_POLL_SECONDS
            self._position += complex(dx, dy)
            if dx or dy:
                yield Mouse(round(self._t, 3), dx, dy)


class Walker:
    """Generates IMU samples, as a Fourier series of the stride with characteristic coefficients."""

    def __init__(self, seed: int, *, steps_per_second: float | None = None) -> None:
        self._rng = rng = np.random.default_rng(seed)
        self.steps_per_second = steps_per_second or rng.uniform(1.6, 2.1)
        amplitudes = _STRIDE_HARMONIC_AMPLITUDES * rng.lognormal(0, 0.25, _STRIDE_HARMONIC_AMPLITUDES.shape)
        self._coefficients = amplitudes * np.exp(2j * np.pi * rng.random(amplitudes.shape))

    def walk_steps(self, step_count: int, start: float = 0.0, rate_hz: float = 100) -> list[Imu]:
        """Returns the samples of `step_count` steps, sampled at `rate_hz`."""
        times = np.arange(round(step_count / self.steps_per_second * rate_hz)) / rate_hz
        phase_drift = self._rng.normal(0, 0.015, step_count + 1).cumsum()
        step_phase = times * self.steps_per_second
        stride_phase = (step_phase + np.interp(step_phase, np.arange(step_count + 1), phase_drift)) / 2
        basis = np.exp(2j * np.pi * stride_phase[:, None] * np.arange(1, self._coefficients.shape[1] + 1))
        noise = self._rng.normal(0, _IMU_NOISE_STDS, (len(times), 6))
        rows = (basis @ self._coefficients.T).real + _IMU_GRAVITY + noise
        return [
            Imu(round(start + t, 6), (ax, ay, az), (gx, gy, gz))
            for t, (ax, ay, az, gx, gy, gz) in zip(times.tolist(), rows.round(4).tolist(), strict=True)
        ]


class Speaker:
    """Generates audio samples with a source-filter model, with a characteristic pitch and formants."""

    def __init__(self, seed: int, *, pitch_hz: float | None = None) -> None:
        self._rng = rng = np.random.default_rng(seed)
        self._pitch_hz = pitch_hz or rng.uniform(90, 230)
        self._vowel_formants_hz = (
            _VOWEL_FORMANTS_HZ
            * (self._pitch_hz / 120) ** 0.3
            * rng.lognormal(0, 0.06, _VOWEL_FORMANTS_HZ.shape)
        )
        self._upper_formants_hz = rng.uniform((3200, 4200), (3900, 5000))
        self._fricative_center_hz = rng.uniform(3500, 6500)

    def speak_sentences(self, seconds: int, start: float = 0.0, sentence_seconds: int = 3) -> list[Audio]:
        """Returns about `seconds` of sentences of random syllables, each followed by 1 s of silence."""
        sentences = (
            self._synthesize_sentence(sentence_seconds) for _ in range(0, seconds, sentence_seconds + 1)
        )
        waveform = np.concatenate([np.pad(sentence, (0, AUDIO_RATE_HZ)) for sentence in sentences])
        pcm = (3000 * waveform + self._rng.normal(0, 8, len(waveform))).astype("<i2")
        return [
            Audio(start + index / AUDIO_RATE_HZ, AUDIO_RATE_HZ, pcm[index : index + _BLOCK_SAMPLES].tobytes())
            for index in range(0, len(pcm), _BLOCK_SAMPLES)
        ]

    def _synthesize_sentence(self, seconds: int) -> Floats:
        """Returns a waveform [seconds * AUDIO_RATE_HZ] of random syllables, with about unit variance."""
        rng, frame_count = self._rng, seconds * AUDIO_RATE_HZ // _FRAME_SAMPLES
        syllable_starts = np.concatenate([[0], rng.uniform(28, 60, frame_count // 28).cumsum()])
        syllable_count = len(syllable_starts)
        syllable_positions = np.interp(np.arange(frame_count), syllable_starts, np.arange(syllable_count))
        syllable_indices, syllable_fractions = syllable_positions.astype(int), syllable_positions % 1

        def interpolate_targets(targets: Floats) -> Floats:
            """Interpolates one value per syllable to one value per frame."""
            return np.interp(syllable_positions, np.arange(len(targets)) + 0.6, targets)

        vowels = self._vowel_formants_hz[rng.integers(len(_VOWEL_FORMANTS_HZ), size=syllable_count)]
        formants_hz = [
            *(interpolate_targets(targets)[:, None] for targets in vowels.T),
            *self._upper_formants_hz,
        ]
        pitch_hz = self._pitch_hz * np.exp(
            interpolate_targets(rng.normal(0, 0.12, syllable_count))
            - 0.15 * np.arange(frame_count) / frame_count
        )
        bins_hz = np.fft.rfftfreq(2 * _FRAME_SAMPLES, 1 / AUDIO_RATE_HZ)
        vocal_tract_gains = np.prod(
            [
                1 / np.abs(1 - (bins_hz / formant_hz) ** 2 + 1j * bins_hz * 130 / formant_hz**2)
                + np.zeros((frame_count, 1))
                for formant_hz in formants_hz
            ],
            axis=0,
        )
        voicing_envelope = (
            np.sin(np.pi * ((syllable_fractions - 0.2) / 0.8).clip(0, 1)) ** 0.7
            * rng.uniform(0.4, 1, syllable_count)[syllable_indices]
        )
        is_fricative = (syllable_fractions < 0.25) * (rng.random(syllable_count) < 0.5)[syllable_indices]
        pulses = np.diff(np.floor(pitch_hz.repeat(_FRAME_SAMPLES).cumsum() / AUDIO_RATE_HZ), prepend=0)
        voiced = _filter_frames(pulses, vocal_tract_gains / (1 + bins_hz / 500) * voicing_envelope[:, None])
        unvoiced = _filter_frames(
            rng.normal(size=len(pulses)),
            is_fricative[:, None] * np.exp(-(((bins_hz - self._fricative_center_hz) / 1800) ** 2)),
        )
        return np.asarray(voiced / voiced.std() + 0.4 * unvoiced)


class Writer:
    """Generates pen samples with an oscillator model, with a characteristic frequency, slant and grip."""

    def __init__(self, seed: int, *, loops_per_second: float | None = None) -> None:
        self._rng = rng = np.random.default_rng(seed)
        self._loops_per_second = loops_per_second or rng.uniform(3, 5.5)
        self._slant, self._loop_width, self._phase_offset = rng.uniform((-0.4, 0.4, 0.6), (0.7, 1.1, 2.4))
        self._stroke_seconds = rng.uniform(0.4, 1.4)
        # Pressure, azimuth and altitude.
        self._mean_grip = rng.uniform((0.3, 100, 45), (0.75, 200, 70))

    def write_cursive(self, seconds: int, start: float = 0.0) -> list[Pen]:
        """Returns the samples of `seconds` of cursive loops, including hover samples between strokes."""
        times = np.arange(seconds * _PEN_RATE_HZ) / _PEN_RATE_HZ

        def draw_drift(std: float) -> Floats:
            """Draws [samples] of Gaussian noise, interpolated linearly from six points per second."""
            return np.interp(times, np.arange(6 * seconds + 1) / 6, self._rng.normal(0, std, 6 * seconds + 1))

        phase = 2 * np.pi * self._loops_per_second * np.exp(draw_drift(0.2)).cumsum() / _PEN_RATE_HZ
        dy = np.exp(draw_drift(0.4)) * np.sin(phase)
        dx = (
            0.35
            + self._loop_width
            * np.exp(draw_drift(0.3))
            * np.sin(phase + self._phase_offset + draw_drift(0.5))
            + self._slant * dy
        )
        warped_times = np.exp(draw_drift(0.4)).cumsum() / _PEN_RATE_HZ
        contact_mask = warped_times % (self._stroke_seconds + 0.16) < self._stroke_seconds
        grip = self._mean_grip + np.column_stack(
            [draw_drift(0.05) - 0.05 * dy, draw_drift(3), draw_drift(1.5)]
        )
        rows = np.column_stack(
            [start + times, 10 * dx.cumsum(), -10 * dy.cumsum(), grip[:, 0].clip(0, 1), grip[:, 1:]]
        )
        return [
            Pen(t, x, y, is_down, *grip_values)
            for (t, x, y, *grip_values), is_down in zip(
                rows.round(4).tolist(), contact_mask.tolist(), strict=True
            )
        ]


def _filter_frames(source: Floats, gains: Floats) -> Floats:
    """Applies a time-varying filter to `source` [frames * _FRAME_SAMPLES] by overlap-add.

    `gains` is the magnitude response for each frame, [frames, _FRAME_SAMPLES + 1].
    """
    impulse_responses = np.fft.fftshift(np.fft.irfft(gains), axes=1) * np.hanning(2 * _FRAME_SAMPLES)
    filtered_frames = np.fft.irfft(
        np.fft.rfft(source.reshape(-1, _FRAME_SAMPLES), 3 * _FRAME_SAMPLES)
        * np.fft.rfft(impulse_responses, 3 * _FRAME_SAMPLES)
    )
    segments = filtered_frames.reshape(-1, 3, _FRAME_SAMPLES)
    return np.asarray(sum(np.roll(segments[:, lag], lag, axis=0) for lag in range(3))).ravel()
