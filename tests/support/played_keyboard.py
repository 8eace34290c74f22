"""Fake keyboard and mouse collectors, which deliver minutes of timestamped input at once.

An X server timestamps keys as they arrive, and typing at a hundred times its speed is rightly rejected.
Run as `python played_keyboard.py FILE ARGUMENT...`, this is `stillme` with those collectors.
"""

import asyncio
import os
import sys
from pathlib import Path

import msgspec
from msgspec.structs import replace

from stillme.collectors import clock, registry
from stillme.daemon.cli import main
from stillme.models.core.samples import Key, Mouse, Pointer

DECODER = msgspec.json.Decoder(Key | Mouse | Pointer)
SAMPLE_TYPES = {"keystroke": (Key, Pointer), "mouse": (Mouse,)}


class FileCollector:
    """Emits the samples of `sample_types` that are appended to a file while it runs."""

    def __init__(self, path, sample_types):
        self._path, self._sample_types = path, sample_types

    def check(self):
        pass

    async def run(self, sink):
        with self._path.open("rb") as file:
            file.seek(0, os.SEEK_END)
            sink.report("up", "simulated")
            partial_line = b""
            while True:
                data = file.read(4096)
                *lines, partial_line = (partial_line + data).split(b"\n")
                for sample in map(DECODER.decode, lines):
                    if isinstance(sample, self._sample_types):
                        sink.emit(sample)
                await asyncio.sleep(0 if data else 0.01)


class FakeInputCapture:
    def __init__(self, path):
        self._path, self._now = path, clock.now()
        self.program = [sys.executable, "-P", __file__, path]
        path.touch()

    def create_collector(self, name, settings, home):
        if name in SAMPLE_TYPES:
            return FileCollector(self._path, SAMPLE_TYPES[name])
        return registry.create_collector(name, settings, home)

    def type(self, samples):
        """Delivers key or mouse samples, shifted to follow the previous ones."""
        shift = self._now + 0.2 - samples[0].t
        self._now = samples[-1].t + shift
        shifted = (replace(sample, t=round(sample.t + shift, 3)) for sample in samples)
        with self._path.open("ab") as file:
            file.write(msgspec.json.Encoder().encode_lines(shifted))


if __name__ == "__main__":
    sys.exit(main(sys.argv[2:], FakeInputCapture(Path(sys.argv[1])).create_collector))
