"""A real PulseAudio server. Its null sink "room" connects playback to the virtual microphones."""

import os
import subprocess
import tempfile
from pathlib import Path

from harness import wait_until


class SoundServer:
    def __init__(self):
        # Not under pytest's tmp_path, which can be too long for a socket.
        self._directory = tempfile.TemporaryDirectory()
        self.address = f"unix:{self._directory.name}/socket"
        self._environment = os.environ | dict.fromkeys(
            ("HOME", "XDG_RUNTIME_DIR", "XDG_CONFIG_HOME"), self._directory.name
        )
        self._environment["PULSE_SERVER"] = self.address
        self.start()

    def start(self):
        modules = (
            f"module-native-protocol-unix socket={self._directory.name}/socket auth-anonymous=1",
            "module-null-sink sink_name=room rate=48000 channels=1 norewinds=1",
        )
        options = ["-n", "--daemonize=no", "--exit-idle-time=-1", "--use-pid-file=no", "--disable-shm=yes"]
        command = ["pulseaudio", *options, *(f"--load={module}" for module in modules)]
        self._process = subprocess.Popen(command, env=self._environment, stderr=subprocess.DEVNULL)
        wait_until(lambda: "room.monitor" in self.run_pactl("list", "short", "sources"))

    def stop(self):
        self._process.terminate()
        self._process.wait()
        Path(self._directory.name, "socket").unlink(missing_ok=True)

    def close(self):
        self.stop()
        self._directory.cleanup()

    def run_pactl(self, *arguments):
        return subprocess.run(
            ["pactl", *arguments], env=self._environment, capture_output=True, text=True
        ).stdout.strip()

    def add_microphone(self, name="headset"):
        """Adds a source that records the null sink, and returns the module ID for `remove_microphone`."""
        return self.run_pactl(
            "load-module", "module-remap-source", "master=room.monitor", f"source_name={name}"
        )

    def remove_microphone(self, module_id):
        self.run_pactl("unload-module", module_id)

    def play_file(self, path):
        subprocess.run(["paplay", "-d", "room", path], env=self._environment, check=True)
