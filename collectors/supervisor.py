"""Keeps one collector running: restarts it when it fails, and tracks its health and counts."""

import asyncio
import logging
import traceback
from collections.abc import Callable
from typing import NoReturn

from ..models.core.errors import StillmeError
from ..models.core.samples import Pointer, Sample
from . import clock
from .collector import Collector, Health

INITIAL_RETRY_SECONDS = 0.5
MAX_RETRY_SECONDS = 10.0

log = logging.getLogger(__name__)


class Supervisor:
    """Runs a collector, and is its `Sink`."""

    def __init__(
        self,
        name: str,
        collector: Collector,
        on_sample: Callable[[Sample], object],
        on_health: Callable[[Supervisor], object],
    ) -> None:
        self.name = name
        self.health: Health = "starting"
        self.detail, self.is_idle = "", False
        self.sample_count = self.dropped_count = 0
        self.last_sample_time: float | None = None
        self._collector, self._on_sample, self._on_health = collector, on_sample, on_health

    def emit(self, sample: Sample) -> None:
        if not isinstance(sample, Pointer):
            self.sample_count += 1
            self.last_sample_time = sample.t
        self._on_sample(sample)

    def drop(self) -> None:
        self.dropped_count += 1

    def report(self, health: Health, detail: str, *, is_idle: bool = False) -> None:
        self.is_idle = is_idle
        if (health, detail) != (self.health, self.detail):
            self.health, self.detail = health, detail
            self._on_health(self)

    async def run(self) -> NoReturn:
        failure_count = 0
        while True:
            start_time = clock.now()
            self.report("down", await self._run_collector())
            failure_count = 1 if clock.now() - start_time > MAX_RETRY_SECONDS else failure_count + 1
            await asyncio.sleep(
                clock.compute_backoff(failure_count, INITIAL_RETRY_SECONDS, MAX_RETRY_SECONDS)
            )

    async def _run_collector(self) -> str:
        """Runs the collector until it stops, and returns the reason."""
        try:
            await self._collector.run(self)
        except StillmeError as error:
            return str(error)
        except Exception as error:  # noqa: BLE001 - one sensor's failure must not stop the others
            # The exception's message could contain a sample; its type and traceback cannot.
            log.debug("%s crashed at:\n%s", self.name, "".join(traceback.format_tb(error.__traceback__)))
            return f"crashed with {type(error).__name__}"
        return "stopped"
