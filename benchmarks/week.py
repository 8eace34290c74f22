"""Runs the real daemon for a simulated week, on a clock that skips every wait.

The sensors are simulated; the pipeline, store, control socket and a file output are real.
"""

import asyncio
import gc
import logging
import selectors
import sys
import threading
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import psutil
from msgspec.structs import replace

from stillme.collectors.clock import Clock
from stillme.collectors.collector import Sink
from stillme.config.paths import Home
from stillme.daemon import api
from stillme.daemon.service.daemon import Daemon
from stillme.daemon.store.history import History
from stillme.models.core.errors import StillmeError

from .common import measure_command, print_measurement, save_recording, use_temporary_home
from .subjects import create_generators

DAY_SECONDS, HOUR_SECONDS = 86_400, 3600
SETTINGS = """
history: {keep_days: 2}
actions: {notify: false}
outputs: [{type: file, path: events, rotate_at_megabytes: 1, keep_files: 2}]
"""
WORKING_HOURS, INTRUDER_HOUR, UNPLUGGED_HOUR = range(9, 17), 12, 20
UNITS_PER_HOUR = {"keystroke": 4000, "mouse": 300, "gait": 400, "voice": 120, "pen": 60}


class SkippingSelector(selectors.DefaultSelector):
    """Advances `now` instead of waiting."""

    now = 0.0

    def select(self, timeout: float | None = None) -> Any:
        ready_events = super().select(0)
        if not ready_events and timeout:
            self.now += timeout
        return ready_events


class SimulatedCollector:
    def __init__(self, name: str) -> None:
        self._name = name
        self._owner, self._intruder = create_generators(0)[name], create_generators(7)[name]

    def check(self) -> None:
        """Never fails."""

    async def run(self, sink: Sink) -> None:
        get_time = asyncio.get_running_loop().time
        sink.report("up", "simulated")
        while True:
            await asyncio.sleep(HOUR_SECONDS - get_time() % HOUR_SECONDS + 1)
            start_time = get_time()
            hour = start_time % DAY_SECONDS // HOUR_SECONDS
            if hour == UNPLUGGED_HOUR:
                raise StillmeError("unplugged")
            if hour in WORKING_HOURS:
                generator = self._intruder if hour == INTRUDER_HOUR else self._owner
                for sample in generator.generate(UNITS_PER_HOUR[self._name]):
                    await asyncio.sleep(start_time + sample.t - get_time())
                    sink.emit(replace(sample, t=start_time + sample.t))


class UnlockedSession:
    async def follow(self, on_state: Any, _on_unlock_signal: Any) -> None:
        on_state()
        await asyncio.Event().wait()

    async def lock(self) -> None:
        raise StillmeError("the simulated session has no lock screen")


async def simulate_week(home: Home) -> None:
    get_time, start_wall_time, process = asyncio.get_running_loop().time, time.time(), psutil.Process()
    daemon = Daemon(
        home,
        clock=Clock(get_time, lambda: start_wall_time + get_time()),
        create_collector=lambda name, _settings, _home: SimulatedCollector(name),
        session=UnlockedSession(),
    )
    daemon_task = asyncio.create_task(daemon.run())
    for day in range(1, 8):
        await asyncio.sleep(DAY_SECONDS * day - 2 * HOUR_SECONDS - get_time())
        for _ in range(20):
            reader, writer = await asyncio.open_unix_connection(home.private_directory / "control.sock")
            writer.write(b'{"version": 2, "size": 16}\n{"name":"watch"}')
            await reader.readline()
            writer.close()
        await asyncio.sleep(DAY_SECONDS * day - HOUR_SECONDS / 2 - get_time())
        gc.collect()
        with closing(History(home)) as history:
            event_count = sum(1 for _ in history.read_events())
        stored_bytes = sum(path.stat().st_size for path in home.data_directory.rglob("*") if path.is_file())
        print_measurement(
            f"day {day}",
            process.memory_info().rss / 1e6,
            f"MB, {process.num_fds()} descriptors, {len(asyncio.all_tasks())} tasks, "
            f"{threading.active_count()} threads, {sys.getallocatedblocks():,} objects; "
            f"{event_count:,} events, {stored_bytes / 1e6:.1f} MB stored",
        )
    daemon_task.cancel()
    await asyncio.wait([daemon_task])


def run_benchmark(directory: Path) -> None:
    for name, generator in create_generators(0).items():
        path = save_recording(directory / "owner.jsonl", generator.generate(generator.enrollment_size))
        api.enroll(path, home=directory)
        path.unlink()
        measure_command("sensors", "enable", name, "--yes")
    (directory / "config.yaml").write_text(SETTINGS)
    logging.disable()
    selector = SkippingSelector()
    loop = asyncio.SelectorEventLoop(selector)
    loop.time = lambda: selector.now
    loop.run_until_complete(simulate_week(Home.from_environment()))


if __name__ == "__main__":
    with use_temporary_home() as home_directory:
        run_benchmark(home_directory)
