"""A running QEMU guest, controlled through a root shell and an emulated keyboard and mouse."""

import base64
import json
import re
import shlex
import socket
import subprocess
import time
from contextlib import suppress

from desktops import OWNER

QCODES = {"Space": "spc", "Enter": "ret"}
DEFAULT_TIMEOUT_SECONDS = 180
DESKTOP_ENVIRONMENT_SCRIPT = """export XDG_RUNTIME_DIR=/run/user/$(id -u); cd
eval "$(systemctl --user show-environment |
    sed -nE '/^(WAYLAND_|DISP|XAUTH|XDG_|DBUS_)[A-Z_]*=[^$]/s/^/export /p')"
"""


def wait_until(description, condition, timeout_seconds=DEFAULT_TIMEOUT_SECONDS):
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} s waiting for {description}"
        time.sleep(0.5)
    return result


class Guest:
    """A virtual machine without a network. Changes to its disk are discarded when it stops."""

    def __init__(self, image_directory, payload_disk, output_directory):
        self.output_directory = output_directory
        kernel_arguments = "root=/dev/vda rw console=ttyS0 tsc=reliable clocksource=tsc mitigations=off"
        # Use emulation, since nested KVM is unreliable. NumPy crashes on newer emulated CPUs.
        options = f"""-accel tcg -cpu Nehalem -M q35 -smp 2 -m 3G -nic none -display none -vga none
            -device virtio-gpu-pci,xres=800,yres=600 -device qemu-xhci
            -kernel {image_directory}/vmlinuz -initrd {image_directory}/initrd.img
            -serial file:{output_directory}/console
            -drive file={image_directory}/disk,format=raw,if=virtio,snapshot=on
            -drive file={payload_disk},format=raw,if=virtio,readonly=on
            -serial unix:{output_directory}/shell,server,nowait
            -qmp unix:{output_directory}/qmp,server,nowait"""
        self._process = subprocess.Popen(
            ["qemu-system-x86_64", *options.split(), "-append", kernel_arguments]
        )
        self._connect_sockets()
        wait_until("the guest's shell", self._is_shell_ready, 600)

    def _connect_sockets(self):
        self._shell, qmp_socket = (
            wait_until(name, lambda name=name: self._try_connect(name)) for name in ("shell", "qmp")
        )
        self._qmp = qmp_socket.makefile("rw")
        self._qmp.readline()
        self.execute_qmp("qmp_capabilities")

    def stop(self):
        self._process.kill()
        self._process.wait()

    def _try_connect(self, name):
        with suppress(OSError):
            connection = socket.socket(socket.AF_UNIX)
            connection.connect(str(self.output_directory / name))
            return connection

    def _is_shell_ready(self):
        with suppress(TimeoutError):
            return self.run_script("true", timeout_seconds=3)[0] == 0

    def run_script(self, script, user=None, timeout_seconds=900):
        """Runs `script` as root, or as `user` in their desktop environment. Returns (status, output)."""
        if user:
            user_prefix = f"setpriv --reuid {user} --regid {user} --init-groups --reset-env sh -lc"
            script = f"{user_prefix} {shlex.quote(DESKTOP_ENVIRONMENT_SCRIPT + script)}"
        marker, encoded_script = f"end{time.monotonic_ns()}", base64.b64encode(script.encode()).decode()
        command = f'setsid -w sh -c "$(echo {encoded_script} | base64 -d)" </dev/null >/run/output 2>&1'
        self._shell.sendall(f"\n{command}; s=$?; echo {marker}; cat /run/output; echo {marker} $s\n".encode())
        self._shell.settimeout(timeout_seconds)
        output = b""
        while not (
            match := re.search(f"(?s){marker}\n(.*){marker} (\\d+)\n", output.decode(errors="replace"))
        ):
            if not (chunk := self._shell.recv(65536)):
                raise ConnectionError("the guest closed the shell connection")
            output += chunk
        return int(match[2]), match[1].strip()

    def run_checked(self, script, user=None):
        """Returns the output of `script`, and asserts that its exit status is 0."""
        status, output = self.run_script(script, user)
        assert status == 0, f"`{script}` exited with status {status}: {output}"
        return output

    def run_as_owner(self, script):
        return self.run_checked(script, OWNER)

    def is_process_running(self, name, user=OWNER):
        return self.run_script(f"pgrep -u {user} {name}")[0] == 0

    def execute_qmp(self, command, **arguments):
        self._qmp.write(json.dumps({"execute": command, "arguments": arguments}) + "\n")
        self._qmp.flush()
        while "event" in (reply := json.loads(self._qmp.readline())):
            pass
        assert "return" in reply, reply
        return reply["return"]

    def play_samples(self, samples, should_stop=lambda: False):
        """Plays key and mouse `samples` in real time. Checks `should_stop` whenever no key is down."""
        start_time, pressed_key_count = time.monotonic() - samples[0].t, 0
        for sample in samples:
            time.sleep(max(0, start_time + sample.t - time.monotonic()))
            if code := getattr(sample, "code", None):
                self._send_key(QCODES.get(code, code.removeprefix("Key").lower()), sample.down)
                pressed_key_count += 1 if sample.down else -1
                if not pressed_key_count and should_stop():
                    return
            elif sample.button:
                self._send_input_events(("btn", {"button": sample.button, "down": sample.down}))
            else:
                self.move_mouse(sample.dx, sample.dy)

    def move_mouse(self, dx, dy):
        self._send_input_events(("rel", {"axis": "x", "value": dx}), ("rel", {"axis": "y", "value": dy}))

    def press_keys(self, *qcodes):
        for qcode in qcodes:
            for is_down in (True, False):
                self._send_key(qcode, is_down)
                time.sleep(0.08)

    def save_screenshot(self, name):
        self.execute_qmp("screendump", filename=str(self.output_directory / f"{name}.png"), format="png")

    def _send_key(self, qcode, is_down):
        self._send_input_events(("key", {"down": is_down, "key": {"type": "qcode", "data": qcode}}))

    def _send_input_events(self, *events):
        self.execute_qmp(
            "input-send-event", events=[{"type": event_type, "data": data} for event_type, data in events]
        )
