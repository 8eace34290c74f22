"""The file output: one event per line, with rotation by size."""

import logging
import math
import os
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from ...config.files import open_owner_only
from ...config.outputs import FileOutput
from ...models.core.errors import StillmeError
from ..events.event import Event
from ..events.formats import get_renderer
from .sender import Origin, Sender, format_delivery_error

log = logging.getLogger(__name__)


class FileSender(Sender):
    """Appends events to a file, and rotates the file when it reaches its size limit."""

    def __init__(self, settings: FileOutput, origin: Origin) -> None:
        self._settings, self._path = settings, origin.home.resolve_path(settings.path)
        self._render_event, self._has_rotation_failed = get_renderer(settings.format), False

    def send(self, events: Sequence[Event]) -> Iterator[Event]:
        if self._path.exists() and not self._path.is_file():
            raise StillmeError(f"{self._path} is not a regular file")
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        pending_events, max_bytes = list(reversed(events)), self._settings.rotate_at_megabytes * 1e6
        while pending_events:
            if self._path.exists() and self._path.stat().st_size >= max_bytes and not self._rotate_files():
                max_bytes = math.inf
            # Reopened for each batch, so that an external tool can rotate the file.
            with open(self._path, "a+b", opener=open_owner_only) as file:
                if file.tell():
                    # A crash or a full disk may have truncated the last line.
                    file.seek(-1, os.SEEK_END)
                    file.write(b"" if file.read(1) == b"\n" else b"\n")
                while True:
                    event = pending_events.pop()
                    file.write(f"{self._render_event(event)}\n".encode())
                    if not pending_events or file.tell() >= max_bytes:
                        break
                file.flush()
                os.fsync(file.fileno())
            yield event

    def test(self, event: Event) -> str:
        self.send_event(event)
        return f"written to {self._path}"

    def _rotate_files(self) -> bool:
        """Returns whether the rotation succeeded. Repeated failures never overwrite a rotated file."""
        paths = [Path(f"{self._path}.{index}") for index in range(self._settings.keep_files + 1)]
        try:
            if not paths[0].exists():
                self._path.replace(paths[0])
            free_index = next(
                (index for index, path in enumerate(paths) if not path.exists()), len(paths) - 1
            )
            for source, destination in reversed(list(pairwise(paths[: free_index + 1]))):
                source.replace(destination)
        except OSError as error:
            if not self._has_rotation_failed:
                log.warning(
                    "%s cannot be rotated and will keep growing: %s", self._path, format_delivery_error(error)
                )
            self._has_rotation_failed = True
        else:
            self._has_rotation_failed = False
        return not self._has_rotation_failed


create = FileSender
