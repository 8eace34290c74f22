"""Initialization and output for capture processes. It has minimal imports, to keep their memory use low."""

import os
import sys
import threading


def initialize_capture_process() -> None:
    """Discards standard error, and makes this process exit when its parent does."""
    # A warning or traceback could contain a sample, and the parent would parse it as output.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    threading.Thread(target=_exit_on_stdin_eof, daemon=True).start()


def write_line(line: str) -> None:
    sys.stdout.buffer.write(f"{line}\n".encode(errors="replace"))
    sys.stdout.buffer.flush()


def _exit_on_stdin_eof() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)
