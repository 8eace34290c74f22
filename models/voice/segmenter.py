"""Segments audio into utterances. A raw window is a waveform [samples, 1] at 16 kHz, without long pauses."""

import math
from collections.abc import Iterable

import numpy as np
import soxr

from ..core.arrays import Floats
from ..core.samples import Audio
from ..core.windows import Window
from .activity_detector import RATE_HZ, SLOT_SAMPLES, VoiceActivityDetector

STANDARD_WINDOW_SECONDS = 4
MAX_GAP_SECONDS = 0.5

_MIN_WINDOW_SECONDS = 1.2
_MAX_WINDOW_SECONDS = 10.0
_MIN_REMAINDER_SECONDS = 0.5
_BUFFER_TIMEOUT_SECONDS = 20.0

_MIN_ONSET_SLOTS = 3
_HANGOVER_SLOTS = 1
_END_PAUSE_SLOTS = 8

type _Slot = tuple[float, Floats]
"""A slot's start time and waveform."""


class UtteranceSegmenter:
    """Emits a window of speech after each pause, or when the buffer reaches `max_window_seconds`."""

    def __init__(self, max_window_seconds: float = _MAX_WINDOW_SECONDS) -> None:
        self._max_window_slots = round(max_window_seconds * RATE_HZ / SLOT_SAMPLES)
        self._speech_slots: list[_Slot] = []
        self._reset_stream(RATE_HZ)
        self._stream_end_time = self._next_slot_time = -math.inf

    def _reset_stream(self, rate_hz: int) -> None:
        self._input_rate_hz, self._is_stream_open = rate_hz, False
        self._resampler = soxr.ResampleStream(rate_hz, RATE_HZ, 1) if rate_hz != RATE_HZ else None
        self._detector = VoiceActivityDetector()
        self._onset_slots: list[_Slot] = []
        self._pause_slot_count = _END_PAUSE_SLOTS

    def push(self, sample: Audio) -> list[Window]:
        is_discontinuous = (
            sample.rate != self._input_rate_hz or abs(sample.t - self._stream_end_time) > MAX_GAP_SECONDS
        )
        windows = self.interrupt() if is_discontinuous else []
        if is_discontinuous:
            self._reset_stream(sample.rate)
            if sample.t - self._stream_end_time > _BUFFER_TIMEOUT_SECONDS:
                self._speech_slots.clear()
        waveform = np.frombuffer(sample.pcm, "<i2").astype(np.float32) / 32768
        self._stream_end_time = sample.t + len(waveform) / sample.rate
        if self._resampler:
            waveform = self._resampler.resample_chunk(waveform)
        if not self._is_stream_open:
            self._is_stream_open, self._next_slot_time = True, sample.t
        return windows + self._process_slots(self._detector.push(waveform))

    def interrupt(self) -> list[Window]:
        if not self._is_stream_open:
            return []
        windows = self._process_slots(self._detector.flush())
        self._reset_stream(self._input_rate_hz)
        return windows + self._flush_speech(_MIN_WINDOW_SECONDS)

    def remainder(self) -> list[Window]:
        return self._flush_speech(_MIN_REMAINDER_SECONDS)

    def _process_slots(self, labeled_slots: Iterable[tuple[Floats, bool]]) -> list[Window]:
        """Buffers the detector's speech slots, and returns the windows that they complete."""
        windows = []
        for waveform, is_speech in labeled_slots:
            slot = (self._next_slot_time, waveform)
            self._next_slot_time += SLOT_SAMPLES / RATE_HZ
            self._onset_slots = [*self._onset_slots, slot] if is_speech else []
            # Fewer than _MIN_ONSET_SLOTS speech slots can continue an utterance, but cannot start one.
            if is_speech and (
                len(self._onset_slots) >= _MIN_ONSET_SLOTS or self._pause_slot_count < _END_PAUSE_SLOTS
            ):
                self._speech_slots += self._onset_slots
                self._onset_slots, self._pause_slot_count = [], 0
            else:
                self._pause_slot_count += 1
                if self._pause_slot_count <= _HANGOVER_SLOTS:
                    self._speech_slots.append(slot)
            if (
                self._pause_slot_count == _END_PAUSE_SLOTS
                or len(self._speech_slots) >= self._max_window_slots
            ):
                windows += self._flush_speech(_MIN_WINDOW_SECONDS)
            elif self._pause_slot_count * SLOT_SAMPLES > _BUFFER_TIMEOUT_SECONDS * RATE_HZ:
                self._speech_slots.clear()
        return windows

    def _flush_speech(self, min_seconds: float) -> list[Window]:
        """Returns the buffered speech as a window. Less than `min_seconds` stays buffered for later."""
        speech_seconds = len(self._speech_slots) * SLOT_SAMPLES / RATE_HZ
        if speech_seconds < min_seconds:
            return []
        times, waveforms = zip(*self._speech_slots, strict=True)
        self._speech_slots = []
        window_count = speech_seconds / STANDARD_WINDOW_SECONDS
        return [Window(times[-1], np.concatenate(waveforms)[:, None], window_count, start=times[0])]
