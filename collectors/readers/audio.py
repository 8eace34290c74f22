"""Reads WAV, FLAC, Ogg and MP3 files, with any sample rate and channel count, as mono audio samples."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile

from ...models.core.errors import StillmeError
from ...models.core.samples import AUDIO_RATE_RANGE_HZ, Audio


class _UnseekableSoundFile(soundfile.SoundFile):  # type: ignore[misc]
    """Disables the seek that soundfile does after every read, which corrupts the next frame of an MP3."""

    def seekable(self) -> bool:
        return False


def read_audio(path: Path) -> Iterator[Audio]:
    """Yields 0.5 s blocks of 16-bit mono PCM at the file's sample rate."""
    min_rate_hz, max_rate_hz = AUDIO_RATE_RANGE_HZ
    try:
        with path.open("rb") as file, _UnseekableSoundFile(file) as sound_file:
            rate_hz, frame_count = sound_file.samplerate, 0
            if not min_rate_hz <= rate_hz <= max_rate_hz:
                raise StillmeError(
                    f"{path}: sample rate {rate_hz} Hz is outside {min_rate_hz} to {max_rate_hz} Hz"
                )
            while len(block := sound_file.read(rate_hz // 2, dtype="float32", always_2d=True)):
                if not np.isfinite(block).all():
                    raise StillmeError(
                        f"{path}: NaN or infinity in the audio after {frame_count / rate_hz:.1f} s"
                    )
                mono = (block.mean(axis=1) * 32768).round().clip(-32768, 32767)
                yield Audio(frame_count / rate_hz, rate_hz, mono.astype("<i2").tobytes())
                frame_count += len(block)
    except soundfile.LibsndfileError as error:
        raise StillmeError(f"{path}: the sound file is damaged or truncated: {error.error_string}") from None
