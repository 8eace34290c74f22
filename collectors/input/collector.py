"""The collectors for the keyboard, the mouse and pen tablets."""

import asyncio
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import msgspec

from ...config.paths import Home
from ...config.settings import Settings
from ...models.core.errors import StillmeError
from ...models.core.samples import Key, KeyRepeatFilter, Mouse, Pointer
from ..child import ChildProcess, start_capture_process
from ..collector import Sink
from .event_encoder import KEYSTROKE_SENSOR, MOUSE_SENSOR

if TYPE_CHECKING:
    from .evdev import DeviceKind

START_TIMEOUT_SECONDS = 10
_USES_X11 = sys.platform not in ("win32", "darwin")
_NO_TABLET_MESSAGE = "no pen tablet is readable by this user; plug one in, or run `stillme allow tablet`"
_SAMPLE_DECODER: msgspec.json.Decoder[Key | Mouse | Pointer] = msgspec.json.Decoder(Key | Mouse | Pointer)

type _CaptureMessage = Key | Mouse | Pointer | Literal["ready", "ended"]


class _SharedCaptureProcess:
    """One capture process for the keyboard and the mouse.

    It restarts whenever a sensor subscribes or unsubscribes, so that it captures only the enabled sensors.
    """

    def __init__(self) -> None:
        self._sensor_by_queue: dict[asyncio.Queue[_CaptureMessage], str] = {}
        self._task: asyncio.Task[None] | None = None

    @contextmanager
    def subscribe_sensor(self, sensor: str) -> Iterator[asyncio.Queue[_CaptureMessage]]:
        """Yields a queue that receives the messages for `sensor` during the block."""
        queue: asyncio.Queue[_CaptureMessage] = asyncio.Queue()
        self._sensor_by_queue[queue] = sensor
        self._restart_process()
        try:
            yield queue
        finally:
            del self._sensor_by_queue[queue]
            self._restart_process()

    def _restart_process(self) -> None:
        if self._task:
            self._task.cancel()
        self._task = (
            asyncio.create_task(self._run_process(), name="input-capture") if self._sensor_by_queue else None
        )

    async def _run_process(self) -> None:
        sensors = sorted(set(self._sensor_by_queue.values()))
        with (
            suppress(OSError, ValueError),
            start_capture_process(f"{__package__}.capture_process", *sensors) as process,
        ):
            async with asyncio.timeout(START_TIMEOUT_SECONDS):
                await _wait_until_ready(process)
            self._dispatch_message("ready", *sensors)
            while line := await process.read_line():
                sample = _SAMPLE_DECODER.decode(line)
                self._dispatch_message(
                    sample, MOUSE_SENSOR if isinstance(sample, Mouse) else KEYSTROKE_SENSOR
                )
        self._dispatch_message("ended", *sensors)

    def _dispatch_message(self, message: _CaptureMessage, *sensors: str) -> None:
        for queue, sensor in self._sensor_by_queue.items():
            if sensor in sensors:
                queue.put_nowait(message)


_CAPTURE_PROCESS = _SharedCaptureProcess()


@dataclass(frozen=True)
class DesktopInputCollector:
    """Collects keyboard or mouse samples, from evdev devices or from the shared capture process."""

    sensor: str
    sample_description: str
    """The name of its samples in messages, such as "keystrokes"."""
    backend: str
    """The setting `keyboard.source`."""
    get_device_kind: Callable[[], DeviceKind]
    """Called only on Linux, since it imports the evdev modules."""

    def check(self) -> None:
        if _USES_X11 and not os.environ.get("DISPLAY") and not self._should_use_evdev():
            raise StillmeError(
                f"no display to take {self.sample_description} from: DISPLAY is not set. Run this in a "
                "terminal on your desktop, or name its X server (DISPLAY=:0). Without a display, try "
                "`stillme demo` or `stillme replay`."
            )

    async def run(self, sink: Sink) -> None:
        self.check()
        if self._should_use_evdev():
            await self.get_device_kind().collect_samples(sink)
        display_name = f"X display {os.environ['DISPLAY']}" if _USES_X11 else "the desktop"
        error_message = f"cannot listen to {display_name}. {_get_troubleshooting_hint()}"
        repeat_filter = KeyRepeatFilter()
        with _CAPTURE_PROCESS.subscribe_sensor(self.sensor) as queue:
            while (message := await queue.get()) != "ended":
                if isinstance(message, str):
                    error_message, repeat_filter = f"lost {display_name}", KeyRepeatFilter()
                    self._report_health(sink, display_name)
                elif not isinstance(message, Key) or repeat_filter.accepts(message):
                    sink.emit(message)
        raise StillmeError(error_message)

    def _should_use_evdev(self) -> bool:
        """Returns whether to read evdev devices instead of X11, which on Wayland is only a fallback."""
        if (
            sys.platform != "linux"
            or self.backend == "pynput"
            or not (self.backend == "evdev" or is_wayland_session())
        ):
            return False
        return (
            self.backend == "evdev"
            or self.get_device_kind().has_readable_node()
            or not os.environ.get("DISPLAY")
        )

    def _report_health(self, sink: Sink, display_name: str) -> None:
        if is_wayland_session():
            limitation = (
                f"on Wayland, {display_name} shows only the {self.sample_description} in X11 programs"
            )
            sink.report("partial", f"{limitation}; run `stillme setup`")
        else:
            sink.report("up", f"listening to {display_name}")


class TabletCollector:
    """Collects pen samples from evdev tablets."""

    def check(self) -> None:
        """Never fails, since the dashboard's writing pad works on every system."""

    async def run(self, sink: Sink) -> None:
        if sys.platform != "linux":
            sink.report("waiting", "tablets are read only on Linux; write on the pad of `stillme dashboard`")
            await asyncio.Event().wait()
        from .evdev import DeviceMonitor, InputDevice
        from .evdev_readers import TabletReader, is_tablet

        def create_reader(device: InputDevice, source: str) -> TabletReader | None:
            return TabletReader(device, source, sink.emit) if is_tablet(device) else None

        def report_health(device_names: list[str]) -> None:
            if device_names:
                sink.report("up", f"reading {', '.join(device_names)}")
            else:
                sink.report("waiting", _NO_TABLET_MESSAGE)

        await DeviceMonitor(create_reader).run(report_health)


def create_keyboard_collector(settings: Settings, _home: Home) -> DesktopInputCollector:
    return DesktopInputCollector("keystroke", "keystrokes", settings.keyboard.source, _get_keyboard_kind)


def create_mouse_collector(settings: Settings, _home: Home) -> DesktopInputCollector:
    return DesktopInputCollector("mouse", "mouse movements", settings.keyboard.source, _get_mouse_kind)


def create_tablet_collector(_settings: Settings, _home: Home) -> TabletCollector:
    return TabletCollector()


def is_wayland_session() -> bool:
    return _USES_X11 and (
        bool(os.environ.get("WAYLAND_DISPLAY")) or os.environ.get("XDG_SESSION_TYPE") == "wayland"
    )


async def _wait_until_ready(process: ChildProcess) -> None:
    while (line := await process.read_line()).strip() != b"ready":
        if not line:
            raise OSError("the capture process exited before it was ready")


def _get_troubleshooting_hint() -> str:
    if sys.platform == "darwin":
        return "Allow Accessibility and Input Monitoring in System Settings, under Privacy & Security."
    if _USES_X11:
        return "Check that DISPLAY and XAUTHORITY name your desktop's X server, and that it supports RECORD."
    return "Run stillme in your own desktop session."


def _get_keyboard_kind() -> DeviceKind:
    from .evdev_readers import KEYBOARDS

    return KEYBOARDS


def _get_mouse_kind() -> DeviceKind:
    from .evdev_readers import MICE

    return MICE
