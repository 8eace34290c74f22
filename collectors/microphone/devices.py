"""Selects the audio input, through PortAudio or a sound server."""

import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...models.core.errors import StillmeError

# The names of inputs that record the playback signal.
_LOOPBACK_PATTERN = re.compile(
    r"monitor of|\.monitor|loopback|stereo ?mix|what u hear|blackhole|soundflower|cable output", re.I
)
# Opening a Bluetooth input switches the headset to its hands-free profile, which degrades playback.
_BLUETOOTH_PATTERN = re.compile(
    r"bluez|bluealsa|bluetooth|hands-?free|bthhfenum|airpods|buds\b|^headset \(", re.I
)
_PA_INVALID_INDEX = 0xFFFFFFFF


class AudioInput(NamedTuple):
    """A microphone, or a monitor of the playback signal."""

    name: str
    description: str = ""
    is_monitor: bool = False
    bus: str = ""

    @property
    def is_loopback(self) -> bool:
        return self.is_monitor or bool(_LOOPBACK_PATTERN.search(self.name))

    @property
    def is_bluetooth(self) -> bool:
        return any(map(_BLUETOOTH_PATTERN.search, (self.name, self.bus)))


def select_input(inputs: Sequence[AudioInput], requested_name: str, default_name: str) -> AudioInput:
    """Returns the input that matches `requested_name` or, if that is empty, the default microphone.

    A loopback input is selected only by its full name, and a Bluetooth input only by `requested_name`.
    """
    query = requested_name.casefold()
    if exact_matches := [
        device
        for device in inputs
        if query and query in (device.name.casefold(), device.description.casefold())
    ]:
        return exact_matches[0]
    microphones = [device for device in inputs if not device.is_loopback]
    if requested_name:
        matches = [
            device for device in microphones if query in f"{device.name}\n{device.description}".casefold()
        ]
    else:
        wired_microphones = [device for device in microphones if not device.is_bluetooth]
        matches = [
            device for device in wired_microphones if device.name == default_name
        ] or wired_microphones[:1]
    if len({device.name for device in matches}) == 1:
        return matches[0]
    problem = (
        f"{'several microphones match' if matches else 'no microphone matches'} {requested_name!r}"
        if requested_name
        else "found only a Bluetooth microphone, and opening it would degrade the headset's playback"
        if microphones
        else "no microphone"
    )
    input_names = ", ".join(device.name for device in inputs) or "none"
    raise StillmeError(f"{problem}; set microphone.device in the settings. Inputs: {input_names}")


class SoundServer:
    """A connection to PulseAudio or PipeWire that selects a source and checks that the stream stays on it."""

    def __init__(self, connection: Any, requested_name: str) -> None:
        """Selects a source, and routes this process's next stream to it through the environment."""
        self._connection, self._requested_name = connection, requested_name
        self.source_name = self._select_source()
        os.environ["PULSE_SOURCE"] = os.environ["PIPEWIRE_NODE"] = self.source_name

    @classmethod
    def connect(cls, requested_name: str) -> SoundServer | None:
        """Connects to PulseAudio or PipeWire, or returns None if neither is running."""
        try:
            import pulsectl
        except ImportError, OSError:
            return None
        connection = pulsectl.Pulse("stillme", connect=False)
        try:
            connection.connect(autospawn=False)
        except pulsectl.PulseError:
            return None
        return cls(connection, requested_name or os.environ.get("PULSE_SOURCE", ""))

    def check_source(self) -> None:
        """Raises StillmeError if this process's stream is no longer on `source_name`.

        When a source is removed, the server silently moves its streams to another, often a playback monitor.
        """
        pid = str(os.getpid())
        for stream in self._connection.source_output_list():
            belongs_to_process = stream.proplist.get("application.process.id") == pid
            if belongs_to_process and self._connection.source_info(stream.source).name != self.source_name:
                raise StillmeError(f"lost the microphone {self.source_name}")

    def _select_source(self) -> str:
        sources = self._connection.source_list()
        inputs = [
            AudioInput(
                source.name,
                source.description,
                source.monitor_of_sink != _PA_INVALID_INDEX,
                " ".join(source.proplist.get(key, "") for key in ("device.bus", "device.api")),
            )
            for source in sources
        ]
        return select_input(
            inputs, self._requested_name, self._connection.server_info().default_source_name
        ).name
