"""Starts and stops the collectors, each under a supervisor, and reports their health."""

import asyncio
from collections.abc import Callable, Collection

from ...collectors.clock import SYSTEM_CLOCK, Clock
from ...collectors.collector import Collector
from ...collectors.supervisor import Supervisor
from ...config.paths import Home
from ...config.settings import Settings
from ...models.core.samples import Sample
from ..events.status import SensorStatus

type CollectorFactory = Callable[[str, Settings, Home], Collector]
"""Creates the collector of a modality."""


class SensorManager:
    def __init__(
        self,
        home: Home,
        create_collector: CollectorFactory,
        on_sample: Callable[[Sample], object],
        on_health: Callable[[Supervisor], object],
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        self._home, self._create_collector, self._clock = home, create_collector, clock
        self._on_sample, self._on_health = on_sample, on_health
        self._supervisors: dict[str, Supervisor] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}

    def start_sensors(self, names: Collection[str], settings: Settings) -> None:
        """Starts those of `names` that are not running."""
        for name in set(names) - self._tasks.keys():
            collector = self._create_collector(name, settings, self._home)
            supervisor = Supervisor(name, collector, self._on_sample, self._on_health)
            if previous := self._supervisors.get(name):
                supervisor.sample_count, supervisor.dropped_count = (
                    previous.sample_count,
                    previous.dropped_count,
                )
            self._supervisors[name] = supervisor
            self._tasks[name] = asyncio.create_task(supervisor.run(), name=name)

    def stop_sensors(self, reason: str, *, excluding: Collection[str] = ()) -> None:
        for name in self._tasks.keys() - set(excluding):
            self._tasks.pop(name).cancel()
            self._supervisors[name].report("off", reason)

    async def close(self) -> None:
        """Stops every sensor, and waits until each has released its device."""
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    def get_status(
        self, name: str, progress: float | None = None, stall_reason: str | None = None
    ) -> SensorStatus:
        if not (sensor := self._supervisors.get(name)):
            return SensorStatus(progress=progress)
        last_time = sensor.last_sample_time
        idle_seconds = None if last_time is None else round(max(0, self._clock.now() - last_time), 1)
        return SensorStatus(
            sensor.health,
            sensor.detail,
            sensor.sample_count,
            idle_seconds,
            progress,
            sensor.dropped_count,
            stall_reason,
            sensor.is_idle,
        )
