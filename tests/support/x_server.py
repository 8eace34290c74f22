"""A headless X server (Xvfb), with key injection through xdotool."""

import os
import subprocess
from pathlib import Path

from stillme.collectors.input.keycodes import LINUX

KEYCODES = {code: number + 8 for number, code in LINUX.items()}


class XServer:
    def __init__(self):
        # Not the lowest free number: a parallel test would take it during a restart.
        display_numbers = range(100 + 10 * (os.getpid() % 4000), 50_000)
        self.display = next(
            f":{number}" for number in display_numbers if not Path(f"/tmp/.X11-unix/X{number}").exists()
        )
        self.start()

    def start(self):
        options = ["-displayfd", "1", "-screen", "0", "1600x900x8", "-nolisten", "tcp", "-noreset"]
        self._process = subprocess.Popen(
            ["Xvfb", self.display, *options],
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        assert self._process.stdout.readline(), "Xvfb did not start"

    def stop(self):
        self._process.terminate()
        self._process.wait()
        self._process.stdout.close()

    def type_keys(self, keys, speed=1.0):
        script, previous_time = [], keys[0].t
        for key in keys:
            action = "keydown" if key.down else "keyup"
            # Two digits, since xdotool treats a single digit as a key name and not as a keycode.
            script += [
                "sleep",
                f"{(key.t - previous_time) / speed:.4f}",
                action,
                "--delay",
                "0",
                f"{KEYCODES[key.code]:02}",
            ]
            previous_time = key.t
        subprocess.run(["xdotool", *script], check=True, env=os.environ | {"DISPLAY": self.display})
