"""The whole daemon in the test's own process, on a simulated clock, sensors and desktop session."""

import asyncio
import time
from collections import defaultdict
from contextlib import suppress

import pytest
from msgspec.structs import replace

from stillme.collectors.clock import Clock
from stillme.collectors.session.lock_listeners import LockListener
from stillme.daemon.actions import reactions
from stillme.daemon.control.client import is_running
from stillme.daemon.service.daemon import Daemon
from stillme.models.core import registry
from stillme.models.core.errors import StillmeError

MODALITY_BY_SAMPLE_TYPE = {registry.get_modality(name).sample_type: name for name in registry.MODALITIES}


class FakeCollector:
    sink = None

    def check(self):
        pass

    async def run(self, sink):
        self.sink = sink
        sink.report("up", "simulated")
        try:
            await asyncio.Event().wait()
        finally:
            self.sink = None


class FakeSession:
    def __init__(self):
        self.is_locked, self.lock_behavior, self.lock_request_count = False, "works", 0

    async def follow(self, report, _on_unlock_signal):
        self._report = report
        report(is_locked=self.is_locked)
        await asyncio.Event().wait()

    async def lock(self):
        self.lock_request_count += 1
        if self.lock_behavior == "raises":
            raise StillmeError("cannot lock the screen")
        if self.lock_behavior == "works":
            asyncio.get_running_loop().call_soon(self.set_locked, True)

    def set_locked(self, is_locked):
        self.is_locked = is_locked
        self._report(is_locked=is_locked)


class FakeLockListener(LockListener):
    def rescan(self, now):
        self.name = "fake-listener"


class SimulatedDaemon:
    def __init__(self, home):
        self.home, self.now, self.wall_offset = home, 1000.0, time.time()
        self.collectors, self.session, self.notifications = defaultdict(FakeCollector), FakeSession(), []
        self.patch = pytest.MonkeyPatch()
        self.patch.setattr(reactions, "show_notification", self._record_notification)
        self.loop, self.task = asyncio.new_event_loop(), None
        self.loop.time = lambda: self.now

    def close(self):
        self.stop()
        self.loop.close()
        self.patch.undo()

    def start(self):
        self.daemon = self.call_in_loop(self._create_daemon)
        self.task = self.loop.create_task(self.daemon.run())
        while not is_running(self.home):
            self.advance()
            assert not self.task.done(), self.task.exception()
        self.advance()

    def stop(self):
        if self.task:
            self.task.cancel()
            with suppress(asyncio.CancelledError):
                self.loop.run_until_complete(self.task)
        for task in asyncio.all_tasks(self.loop):
            task.cancel()
        self.advance()

    def advance(self, seconds=0):
        """Lets time pass in one step, and runs whatever is then due."""

        async def run_ready_tasks():
            for step in (0, seconds):
                self.now += step
                for _ in range(15):
                    await asyncio.sleep(0)

        self.loop.run_until_complete(run_ready_tasks())

    def call_in_loop(self, function):
        async def call():
            return function()

        return self.loop.run_until_complete(call())

    def send(self, command):
        result = self.loop.run_until_complete(self.daemon.execute_command(command))
        self.advance()
        return result

    def get_status(self):
        return self.daemon.reporter.get_status()

    def set_locked(self, is_locked):
        self.call_in_loop(lambda: self.session.set_locked(is_locked))
        self.advance()

    def confirm_by_unlock(self):
        self.set_locked(True)
        self.advance(10)
        self.set_locked(False)

    def play(self, samples):
        """Delivers samples at their own pace, until their sensor stops."""

        async def deliver():
            offset = self.now + 0.2 - samples[0].t
            for sample in samples:
                self.now = sample.t + offset
                await asyncio.sleep(0)
                if not (sink := self.collectors[MODALITY_BY_SAMPLE_TYPE[type(sample)]].sink):
                    return
                sink.emit(replace(sample, t=self.now))

        self.loop.run_until_complete(deliver())
        self.advance()

    def _create_daemon(self):
        return Daemon(
            self.home,
            clock=Clock(lambda: self.now, lambda: self.wall_offset + self.now),
            create_collector=lambda name, _settings, _home: self.collectors[name],
            session=self.session,
            lock_listener=FakeLockListener(),
        )

    async def _record_notification(self, text, _buttons=None, *, is_urgent=False):
        self.notifications.append(text)
