"""The child process that captures the microphone.

It prints `ready NAME`, then `sound SECONDS RATE BASE64` lines, or `error TEXT`. PortAudio enumerates
devices only once and can hang when the sound server exits, so each attempt uses a new process.
"""

import base64
import os
import queue
import sys
from contextlib import suppress
from typing import Any

from ...models.core.errors import StillmeError
from ..capture_io import initialize_capture_process, write_line
from ..clock import DeviceClock, now
from .devices import AudioInput, SoundServer, select_input

PREFERRED_RATE_HZ = 16_000
BLOCK_SECONDS = 0.24
BLOCKS_PER_SOURCE_CHECK = 2
BLOCK_TIMEOUT_SECONDS = 4
MAX_QUEUED_BLOCKS = 40


def _select_device(
    sounddevice: Any, server: SoundServer | None, requested_name: str
) -> tuple[dict[str, Any], str]:
    """Returns the PortAudio device to open, and the name of the input that it records."""
    devices = {
        device["name"]: device
        for device in reversed(sounddevice.query_devices())
        if device["max_input_channels"]
    }
    if server:
        if plugin_device := devices.get("pulse") or devices.get("pipewire"):
            return plugin_device, server.source_name
        raise StillmeError(
            "PortAudio cannot reach the sound server; install libasound2-plugins or pipewire-alsa"
        )
    default_name = next(
        (name for name, device in devices.items() if device["index"] == sounddevice.default.device[0]), ""
    )
    # Without a connection to the sound server, its ALSA plugin could be routed to a playback monitor.
    inputs = [AudioInput(name, is_monitor=name in ("pulse", "pipewire")) for name in devices]
    name = select_input(inputs, requested_name, default_name).name
    return devices[name], name


def select_sample_rate(sounddevice: Any, device: dict[str, Any]) -> int:
    """Returns PREFERRED_RATE_HZ if `device` supports it, or else the device's default rate."""
    with suppress(sounddevice.PortAudioError):
        sounddevice.check_input_settings(device["index"], 1, "int16", samplerate=PREFERRED_RATE_HZ)
        return PREFERRED_RATE_HZ
    return int(device["default_samplerate"])


def capture_audio(requested_name: str) -> None:
    """Prints 16-bit mono audio from the input `requested_name`, or from the default input if it is empty."""
    server = SoundServer.connect(requested_name) if sys.platform == "linux" else None
    try:
        import sounddevice
    except OSError:
        raise StillmeError("PortAudio is missing. Run: sudo apt-get install libportaudio2") from None
    device, input_name = _select_device(sounddevice, server, requested_name)
    rate_hz = select_sample_rate(sounddevice, device)
    blocks: queue.Queue[tuple[float, bytes]] = queue.Queue(MAX_QUEUED_BLOCKS)
    clock, total_frame_count = DeviceClock(), 0

    def on_block(pcm: bytes, frame_count: int, _time: object, _status: object) -> None:
        nonlocal total_frame_count
        with suppress(queue.Full):
            t = clock.place(total_frame_count / rate_hz, now() - frame_count / rate_hz)
            blocks.put_nowait((t, bytes(pcm)))
        total_frame_count += frame_count

    stream = sounddevice.RawInputStream(
        rate_hz, round(BLOCK_SECONDS * rate_hz), device["index"], 1, "int16", callback=on_block
    )
    stream.start()
    write_line(f"ready {input_name!a}")
    while True:
        if server:
            server.check_source()
        for _ in range(BLOCKS_PER_SOURCE_CHECK):
            t, pcm = blocks.get(timeout=BLOCK_TIMEOUT_SECONDS)
            write_line(f"sound {t} {rate_hz} {base64.b64encode(pcm).decode()}")


if __name__ == "__main__":
    initialize_capture_process()
    try:
        capture_audio(sys.argv[1])
    except StillmeError as error:
        write_line(f"error {error}".replace("\n", " "))
    finally:
        # Closing a stream can hang if its sound server has exited.
        os._exit(0)
