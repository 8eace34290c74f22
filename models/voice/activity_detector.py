"""Streaming voice activity detection (VAD).

Audio is classified in slots of 80 ms (8 frames). The network takes overlapping chunks of CHUNK_SLOTS slots,
and the outer _CONTEXT_SLOTS slots at each end serve only as context.
"""

from collections.abc import Iterator
from functools import cache
from importlib.resources import files

import numpy as np

from ..core.arrays import Floats
from ..scoring.model import OnnxGraph

RATE_HZ = 16_000
HOP_SAMPLES = 160
FRAME_SAMPLES = 410
SLOT_SAMPLES = 8 * HOP_SAMPLES
CHUNK_SLOTS = 12
CHUNK_SAMPLES = CHUNK_SLOTS * SLOT_SAMPLES + FRAME_SAMPLES - HOP_SAMPLES

_MODEL_FILE_NAME = "voice-detector.onnx"
_CONTEXT_SLOTS = 3
_CHUNK_HOP_SAMPLES = (CHUNK_SLOTS - 2 * _CONTEXT_SLOTS) * SLOT_SAMPLES
_SPEECH_LOGIT_THRESHOLD = 0.5
# Less than the least significant bit of 16-bit audio, as from a muted microphone.
_SILENCE_STD = 3e-5


class VoiceActivityDetector:
    """Splits streamed audio into 80 ms slots, and classifies each as speech or non-speech."""

    def __init__(self) -> None:
        self._buffer: Floats = np.zeros(_CONTEXT_SLOTS * SLOT_SAMPLES, np.float32)

    def push(self, waveform: Floats) -> Iterator[tuple[Floats, bool]]:
        """Buffers `waveform` ([samples] at RATE_HZ), and yields each slot that now has enough right context.

        A slot is yielded as its waveform [SLOT_SAMPLES] and whether it is speech.
        """
        self._buffer = np.concatenate([self._buffer, waveform])
        while len(self._buffer) >= CHUNK_SAMPLES:
            chunk, self._buffer = self._buffer[:CHUNK_SAMPLES], self._buffer[_CHUNK_HOP_SAMPLES:]
            logits = (
                _load_graph()(chunk[:, None])[0][0] if chunk.std() > _SILENCE_STD else np.zeros(CHUNK_SLOTS)
            )
            for slot_index in range(_CONTEXT_SLOTS, CHUNK_SLOTS - _CONTEXT_SLOTS):
                yield (
                    chunk[slot_index * SLOT_SAMPLES : (slot_index + 1) * SLOT_SAMPLES],
                    bool(logits[slot_index] > _SPEECH_LOGIT_THRESHOLD),
                )

    def flush(self) -> Iterator[tuple[Floats, bool]]:
        """Pads the stream with silence, and yields the remaining slots."""
        return self.push(np.zeros(CHUNK_SAMPLES - _CONTEXT_SLOTS * SLOT_SAMPLES, np.float32))


@cache
def _load_graph() -> OnnxGraph:
    return OnnxGraph((files("stillme.models.weights") / _MODEL_FILE_NAME).read_bytes())
