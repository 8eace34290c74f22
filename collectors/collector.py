"""The interfaces between the daemon and a live source of samples."""

from typing import Literal, Protocol

from ..models.core.samples import Sample

type Health = Literal["starting", "up", "waiting", "partial", "down", "off"]


class Sink(Protocol):
    """Receives a collector's samples and health."""

    def emit(self, sample: Sample) -> None:
        """Receives a sample. Its `t` is on `clock.now`, and must not decrease within one source."""

    def drop(self) -> None:
        """Counts one discarded message."""

    def report(self, health: Health, detail: str, *, is_idle: bool = False) -> None:
        """Sets the health. `is_idle` marks a `waiting` sensor that is configured but has no input."""


class Collector(Protocol):
    def check(self) -> None:
        """Raises StillmeError if a prerequisite is missing and retrying cannot help."""

    async def run(self, sink: Sink) -> None:
        """Collects samples until cancelled. Raises if the source is lost, and can then be called again."""
