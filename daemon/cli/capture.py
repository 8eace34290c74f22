"""Captures live samples in a command's own process, for `record` and `pair`."""

import asyncio
import logging
from collections.abc import Callable, Collection
from functools import partial

from ...collectors import clock, registry
from ...collectors.collector import Collector
from ...collectors.session.monitor import SessionMonitor
from ...collectors.session.state import SessionState
from ...collectors.supervisor import Supervisor
from ...config.paths import Home
from ...config.settings import Settings
from ...models.core.errors import NotRunningError
from ...models.core.samples import Sample, Screen
from ..control.client import get_status
from ..events.describe import escape_unprintable
from ..service.sensors import CollectorFactory, SensorManager
from ..store.consent import read_enabled_sensors
from ..store.installation import Installation

TICK_SECONDS = 0.2

log = logging.getLogger(__name__)


async def capture(  # noqa: C901 - counts the callbacks
    installation: Installation,
    names: Collection[str],
    on_sample: Callable[[Sample], object],
    seconds: float | None = None,
    on_tick: Callable[[], object] = lambda: None,
    create_collector: CollectorFactory | None = None,
) -> None:
    """Runs until `on_sample` returns True or raises, `seconds` pass, or consent to a sensor is withdrawn.

    A lock screen gives no samples, only `Screen` marks. `on_tick` is called every TICK_SECONDS.
    """
    finished = asyncio.get_running_loop().create_future()

    def run_callback(callback: Callable[[], object]) -> None:
        try:
            if not finished.done() and callback() is True:
                finished.set_result(None)
        except OSError as error:
            # A full disk is not the sensor's fault, and restarting the sensor would hide it.
            finished.set_exception(error)

    def deliver_sample(sample: Sample) -> None:
        if isinstance(sample, Screen) or session.accepts_sample(sample):
            run_callback(partial(on_sample, sample))

    def handle_session_change(previous: SessionState, is_password_checked: bool) -> None:
        is_locked = session.state.has_lock_screen
        if is_password_checked or previous.has_lock_screen != is_locked:
            deliver_sample(
                Screen(clock.now(), is_locked, without_password=not (is_locked or is_password_checked))
            )

    session = SessionMonitor(installation.settings.screen_lock, handle_session_change, _log_health)
    sensors = SensorManager(
        installation.home, create_collector or _create_command_collector, deliver_sample, _log_health
    )
    async with session.monitor_session():
        sensors.start_sensors(names, installation.settings)
        try:
            deadline = clock.now() + (float("inf") if seconds is None else seconds)
            while not finished.done() and (remaining_seconds := deadline - clock.now()) > 0:
                if not set(names) <= set(read_enabled_sensors(installation.home)):
                    log.warning("consent was withdrawn, so capture ends here")
                    break
                session.poll_lockers()
                run_callback(on_tick)
                await asyncio.wait([finished], timeout=min(TICK_SECONDS, remaining_seconds))
        finally:
            await sensors.close()
    if finished.done():
        finished.result()


def _create_command_collector(name: str, settings: Settings, home: Home) -> Collector:
    if name != "gait":
        return registry.create_collector(name, settings, home)
    from ...collectors.phone.collector import PhoneCollector

    return PhoneCollector(settings.phone, home, partial(_is_daemon_collecting, home, name))


def _is_daemon_collecting(home: Home, name: str) -> bool:
    try:
        return get_status(home).sensors[name].health != "off"
    except NotRunningError:
        return False


def _log_health(sensor: Supervisor) -> None:
    level = logging.INFO if sensor.health in ("up", "waiting") else logging.WARNING
    log.log(level, "%s is %s: %s", sensor.name, sensor.health, escape_unprintable(sensor.detail))
