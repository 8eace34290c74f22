"""The child process that captures the sensors in its arguments. Prints `ready`, then one line per sample.

In a separate process, scoring cannot delay capture, a crash in native code does not end the daemon, killing
it reliably releases the keyboard, and the pointer's position never reaches the daemon.
"""

import sys

from ..capture_io import initialize_capture_process, write_line
from .event_encoder import InputEventEncoder

if sys.platform in ("win32", "darwin"):
    from .pynput_backend import capture_events
else:
    from .x11 import capture_events


def main() -> None:
    initialize_capture_process()
    encoder = InputEventEncoder(sys.argv[1:])
    for batch_index, _ in enumerate(capture_events(encoder)):
        if lines := ([] if batch_index else ["ready"]) + encoder.pop_lines():
            write_line("\n".join(lines))


if __name__ == "__main__":
    main()
