"""Collects audio from the microphone, through a capture process."""

import asyncio
import base64
from contextlib import suppress

from ...config.paths import Home
from ...config.settings import Settings
from ...models.core.errors import StillmeError
from ...models.core.samples import MAX_SOURCE_LENGTH, Audio
from ..child import ChildProcess, start_capture_process
from ..collector import Sink

READ_TIMEOUT_SECONDS = 10
MUTED_AFTER_BLOCKS = 20


class MicrophoneCollector:
    def __init__(self, device_name: str) -> None:
        self._device_name = device_name

    def check(self) -> None:
        """Never fails, since a microphone can be plugged in at any time."""

    async def run(self, sink: Sink) -> None:
        input_name, source, silent_block_count = None, None, 0
        with start_capture_process(f"{__package__}.capture_process", self._device_name) as process:
            while line := await _read_line_with_timeout(process):
                message_type, _, body = line.strip().partition(b" ")
                if message_type == b"error":
                    raise StillmeError(body.decode(errors="replace"))
                if message_type == b"ready":
                    input_name = body.decode()
                    source = input_name.strip("'")[:MAX_SOURCE_LENGTH]
                elif message_type == b"sound":
                    t, rate_hz, encoded_pcm = body.split()
                    pcm = base64.b64decode(encoded_pcm)
                    silent_block_count = 0 if pcm.strip(b"\0") else silent_block_count + 1
                    if silent_block_count < MUTED_AFTER_BLOCKS:
                        sink.report("up", f"listening to {input_name}")
                    else:
                        sink.report("waiting", f"{input_name} is muted or has no signal")
                    sink.emit(Audio(float(t), int(rate_hz), pcm, source=source))
        raise StillmeError(
            f"lost the microphone {input_name}" if input_name else "the microphone cannot be opened"
        )


async def _read_line_with_timeout(process: ChildProcess) -> bytes:
    """Returns the next line, or b"" at end of file or after READ_TIMEOUT_SECONDS."""
    with suppress(TimeoutError):
        return await asyncio.wait_for(process.read_line(), READ_TIMEOUT_SECONDS)
    return b""


def create(settings: Settings, _home: Home) -> MicrophoneCollector:
    return MicrophoneCollector(settings.microphone.device or "")
