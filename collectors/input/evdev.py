"""Discovers and reads Linux evdev input devices, including hot-plugged ones."""

import asyncio
import fcntl
import os
import struct
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path
from typing import NamedTuple, NoReturn, Protocol

from ...models.core.samples import MAX_SOURCE_LENGTH, Sample
from .. import clock
from ..clock import DeviceClock
from ..collector import Health, Sink
from ..directory_watch import watch_directories
from ..session.logind import check_session_reachable

# From linux/input-event-codes.h.
EV_SYN, EV_KEY, EV_REL, EV_ABS = range(4)
SYN_REPORT, SYN_DROPPED = 0, 3
KEY_A, KEY_Z, KEY_SPACE, BTN_MISC = 30, 44, 57, 0x100
BTN_LEFT, BTN_RIGHT, BTN_MIDDLE, BTN_SIDE, BTN_EXTRA = range(0x110, 0x115)
BTN_TOOL_PEN, BTN_TOOL_RUBBER, BTN_TOOL_FINGER = 0x140, 0x141, 0x145
BTN_TOUCH, BTN_TOOL_DOUBLETAP = 0x14A, 0x14D
REL_X, REL_Y, REL_WHEEL = 0, 1, 8
ABS_X, ABS_Y, ABS_PRESSURE, ABS_TILT_X, ABS_TILT_Y = 0, 1, 0x18, 0x1A, 0x1B

DEVICE_DIRECTORY = Path("/dev/input")
RESCAN_SECONDS, RESCAN_WITH_INOTIFY_SECONDS, MIN_RESCAN_SECONDS = 2.0, 60.0, 0.5
MAX_EVENTS_PER_READ = 1024
MAX_BATCH_SECONDS = 0.025
"""The maximum delay between reads of a mouse or pen."""
# The kernel's buffer for a reader holds 8 * (axis count + 8) events, rounded up to a power of two: at
# least 128 for a mouse or pen. An overflow discards all of them.
MAX_BATCH_EVENTS = 96
TIMER_LATENCY_SECONDS = 0.003
RATE_WINDOW_REPORTS = 8

_INPUT_EVENT_STRUCT, _ABSINFO_STRUCT = struct.Struct("llHHi"), struct.Struct("6i")
_BITMASK_BYTES, _SYSFS_WORD_BITS = 96, sys.maxsize.bit_length() + 1
# The command numbers of the ioctls that read, and one complete request code.
_EVIOCGNAME, _EVIOCGKEY, _EVIOCGBIT, _EVIOCGABS = 0x06, 0x18, 0x20, 0x40
_EVIOCSCLOCKID = 0x400445A0

type InputEvent = tuple[int, int, int, int, int]
"""(seconds, microseconds, event type, code, value)"""


class AxisInfo(NamedTuple):
    """The kernel's `struct input_absinfo`."""

    value: int
    min: int
    max: int
    fuzz: int
    flat: int
    resolution: int


class InputDevice:
    """An evdev device, opened read-only. Its methods raise OSError after it is unplugged."""

    def __init__(self, path: str) -> None:
        self.fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        # Wall-clock timestamps can jump. DeviceClock compensates for drivers that cannot switch clocks.
        with suppress(OSError):
            fcntl.ioctl(self.fd, _EVIOCSCLOCKID, struct.pack("i", time.CLOCK_MONOTONIC))

    def get_name(self) -> str:
        return self._query_bytes(_EVIOCGNAME, 256).partition(b"\0")[0].decode(errors="replace")

    def get_supported_codes(self, event_type: int) -> set[int]:
        """Returns the key or axis codes that the device reports for `event_type`."""
        is_supported = event_type in self._query_bitmask(_EVIOCGBIT)
        return self._query_bitmask(_EVIOCGBIT + event_type) if is_supported else set()

    def get_held_keys(self) -> set[int]:
        return self._query_bitmask(_EVIOCGKEY)

    def get_axis_info(self, code: int) -> AxisInfo:
        return AxisInfo(*_ABSINFO_STRUCT.unpack(self._query_bytes(_EVIOCGABS + code, _ABSINFO_STRUCT.size)))

    def read_events(self) -> Iterator[InputEvent]:
        """Returns the pending events, without blocking."""
        with suppress(BlockingIOError):
            data = os.read(self.fd, MAX_EVENTS_PER_READ * _INPUT_EVENT_STRUCT.size)
            # The kernel returns whole events, but an emulated device can lose bytes.
            return _INPUT_EVENT_STRUCT.iter_unpack(data[: len(data) - len(data) % _INPUT_EVENT_STRUCT.size])
        return iter(())

    def close(self) -> None:
        os.close(self.fd)

    def _query_bitmask(self, command: int) -> set[int]:
        return _decode_bitmask(int.from_bytes(self._query_bytes(command, _BITMASK_BYTES), "little"))

    def _query_bytes(self, command: int, byte_count: int) -> bytes:
        # The request code is _IOC(_IOC_READ, 'E', command, byte_count).
        return fcntl.ioctl(self.fd, 2 << 30 | byte_count << 16 | ord("E") << 8 | command, bytes(byte_count))


class DeviceReader(Protocol):
    """Converts one device's events to samples."""

    max_batch_seconds: float
    """The maximum time to let events accumulate after a read."""

    def handle_event(self, t: float, event_type: int, code: int, value: int) -> None: ...

    def resynchronize(self, t: float) -> None:
        """Resets the state after lost events. Lost button changes follow as calls of `handle_event`."""


class _FillTimeEstimator:
    """Estimates the minimum time in which a device produces MAX_BATCH_EVENTS events.

    It keeps the minimum, since a fast mouse reports seldom while it moves slowly and can speed up at once.
    """

    def __init__(self) -> None:
        self.seconds: float | None = None
        # The timestamp of each recent report, and the index of its last event.
        self._reports: deque[tuple[float, int]] = deque(maxlen=RATE_WINDOW_REPORTS)

    def add_report(self, timestamp: float, event_index: int) -> None:
        if len(self._reports) == RATE_WINDOW_REPORTS:
            start_time, start_index = self._reports[0]
            # The absolute value, since a wall clock can be set back.
            seconds = abs(timestamp - start_time) * MAX_BATCH_EVENTS / (event_index - start_index)
            self.seconds = seconds if self.seconds is None else min(self.seconds, seconds)
        self._reports.append((timestamp, event_index))


class _DeviceConnection:
    """Passes an open device's events to its reader, and recovers from overflows of the kernel's buffer."""

    def __init__(self, device: InputDevice, source: str, reader: DeviceReader) -> None:
        self.device, self.source, self.reader = device, source, reader
        self._clock, self._fill_time = DeviceClock(), _FillTimeEstimator()
        self._is_dropping, self._event_count = False, 0
        self._held_buttons: set[int] = set()

    def get_batch_seconds(self) -> float:
        """Returns how long the next read can wait without an overflow; 0 until the event rate is known."""
        seconds = (self._fill_time.seconds or 0) - TIMER_LATENCY_SECONDS
        return max(0, min(seconds, self.reader.max_batch_seconds))

    def process_pending_events(self) -> None:
        arrival_time, device_time, t = clock.now(), None, 0.0
        events, current_buttons = list(self.device.read_events()), None
        for index, (seconds, microseconds, event_type, code, value) in enumerate(events):
            if device_time != (device_time := seconds + microseconds / 1e6):
                t = self._clock.place(device_time, arrival_time)
            if is_report := event_type == EV_SYN and code == SYN_REPORT:
                self._fill_time.add_report(device_time, self._event_count + index)
            if event_type == EV_SYN and code == SYN_DROPPED:
                self._is_dropping = True
            elif not self._is_dropping:
                self._dispatch_event(t, event_type, code, value)
            elif is_report:
                self._is_dropping, current_buttons = False, self._query_held_buttons()
                self.reader.resynchronize(t)
                self._set_held_buttons(t, _rewind_buttons(current_buttons, events[index + 1 :]))
        self._event_count += len(events)
        if current_buttons is not None:
            # The query also removed from the kernel's buffer any button event that followed the read.
            self._set_held_buttons(t, current_buttons)

    def _dispatch_event(self, t: float, event_type: int, code: int, value: int) -> None:
        if event_type == EV_KEY and code >= BTN_MISC:
            (self._held_buttons.add if value else self._held_buttons.discard)(code)
        self.reader.handle_event(t, event_type, code, value)

    def _query_held_buttons(self) -> set[int]:
        # Keyboard keys are excluded: a synthesized keystroke would have false timing.
        with suppress(OSError):
            return {code for code in self.device.get_held_keys() if code >= BTN_MISC}
        return set()

    def _set_held_buttons(self, t: float, buttons: Set[int]) -> None:
        """Synthesizes the events that change the reader's held buttons to `buttons`."""
        for code in sorted(self._held_buttons ^ buttons):
            self._dispatch_event(t, EV_KEY, code, int(code in buttons))


class DeviceMonitor:
    """Opens and reads the devices that `create_reader` accepts. It never grabs a device."""

    def __init__(self, create_reader: Callable[[InputDevice, str], DeviceReader | None]) -> None:
        """`create_reader` takes a device and its samples' source name, and returns None to ignore it."""
        self._create_reader = create_reader
        self._connections: dict[str, _DeviceConnection] = {}
        self._ignored_nodes: set[tuple[str, int]] = set()

    async def run(self, on_scan: Callable[[list[str]], object]) -> NoReturn:
        """Reads devices until cancelled. After each scan, calls `on_scan` with the open devices' names."""
        self._reader_error: Exception | None = None
        self._rescan_requested = asyncio.Event()
        try:
            with watch_directories([DEVICE_DIRECTORY], self._rescan_requested.set) as has_inotify:
                while not self._reader_error:
                    self._rescan_requested.clear()
                    self._scan_devices()
                    on_scan([connection.source for connection in self._connections.values()])
                    with suppress(TimeoutError):
                        await asyncio.wait_for(
                            self._rescan_requested.wait(),
                            RESCAN_WITH_INOTIFY_SECONDS if has_inotify else RESCAN_SECONDS,
                        )
                    # Prevents a busy loop if a device fails as soon as it is opened.
                    await asyncio.sleep(MIN_RESCAN_SECONDS)
            raise self._reader_error
        finally:
            for path in list(self._connections):
                self._close_device(path)

    def _scan_devices(self) -> None:
        ignored_nodes = set()
        for path in set(list_readable_nodes()) - self._connections.keys():
            with suppress(OSError):
                # Opening a device can take tens of milliseconds, so ignored devices are cached.
                node_id = (path, Path(path).stat().st_ctime_ns)
                if node_id in self._ignored_nodes or not self._open_device(path):
                    ignored_nodes.add(node_id)
        self._ignored_nodes = ignored_nodes

    def _open_device(self, path: str) -> bool:
        """Starts reading the device at `path`. Returns False if `create_reader` ignores it."""
        with ExitStack() as cleanup:
            device = cleanup.enter_context(closing(InputDevice(path)))
            source = self._choose_source_name(device.get_name())
            if not (reader := self._create_reader(device, source)):
                return False
            cleanup.pop_all()
        self._connections[path] = _DeviceConnection(device, source, reader)
        self._register_descriptor(path)
        return True

    def _register_descriptor(self, path: str) -> None:
        if connection := self._connections.get(path):
            asyncio.get_running_loop().add_reader(connection.device.fd, self._on_readable, path)

    def _choose_source_name(self, device_name: str) -> str:
        """Returns `device_name`, which is the same on any port, with a numeric suffix if it is in use."""
        base_name = device_name[: MAX_SOURCE_LENGTH - 10]
        used_names = {connection.source for connection in self._connections.values()}
        candidates = chain([base_name], (f"{base_name} {number}" for number in count(2)))
        return next(name for name in candidates if name not in used_names)

    def _on_readable(self, path: str) -> None:
        connection = self._connections[path]
        try:
            connection.process_pending_events()
        except OSError:
            self._close_device(path)
        except Exception as error:  # noqa: BLE001 - raised by `run`; the event loop would log its message
            self._close_device(path)
            self._reader_error = self._reader_error or error
        else:
            if delay_seconds := connection.get_batch_seconds():
                asyncio.get_running_loop().remove_reader(connection.device.fd)
                asyncio.get_running_loop().call_later(delay_seconds, self._register_descriptor, path)

    def _close_device(self, path: str) -> None:
        device = self._connections.pop(path).device
        asyncio.get_running_loop().remove_reader(device.fd)
        self._rescan_requested.set()
        with suppress(OSError):
            device.close()


@dataclass(frozen=True)
class DeviceKind:
    """A category of devices, such as keyboards: how to recognize and read them."""

    singular_name: str
    plural_name: str
    permission: str
    """The argument of `stillme allow` that grants access to them."""
    matches: Callable[[Set[int], Set[int]], bool]
    """Takes a device's key and button codes, and its relative and absolute axis codes."""
    create_reader: Callable[[Callable[[Sample], object], str, Set[int]], DeviceReader]
    """Takes the sample callback, the source name, and the device's key and button codes."""

    def list_nodes(self) -> list[Path]:
        """Returns the matching device nodes, even unreadable ones: sysfs shows capabilities to all users."""
        return [
            DEVICE_DIRECTORY / directory.name
            for directory in Path("/sys/class/input").glob("event*")
            if self.matches(
                _read_capabilities(directory, "key"),
                _read_capabilities(directory, "rel") | _read_capabilities(directory, "abs"),
            )
        ]

    def has_readable_node(self) -> bool:
        return any(os.access(node, os.R_OK) for node in self.list_nodes())

    def get_health(self, open_names: list[str], device_count: int) -> tuple[Health, str]:
        """Returns the health and its detail, when `open_names` of `device_count` devices are being read."""
        hint = f"run `stillme allow {self.permission}`"
        if not open_names:
            return "down", f"no {self.singular_name} is readable by this user; {hint}"
        if device_count > len(open_names):
            return "partial", f"reading only {len(open_names)} of {device_count} {self.plural_name}; {hint}"
        return "up", f"reading {', '.join(open_names)}"

    async def collect_samples(self, sink: Sink) -> NoReturn:
        # evdev delivers every user's input, so capture requires logind to identify the active session.
        await check_session_reachable()

        def create_matching_reader(device: InputDevice, source: str) -> DeviceReader | None:
            keys = device.get_supported_codes(EV_KEY)
            axes = device.get_supported_codes(EV_REL) | device.get_supported_codes(EV_ABS)
            return self.create_reader(sink.emit, source, keys) if self.matches(keys, axes) else None

        await DeviceMonitor(create_matching_reader).run(
            lambda open_names: sink.report(*self.get_health(open_names, len(self.list_nodes())))
        )


def list_readable_nodes() -> list[str]:
    return [str(node) for node in DEVICE_DIRECTORY.glob("event*") if os.access(node, os.R_OK)]


def _read_capabilities(sysfs_directory: Path, capability_name: str) -> set[int]:
    """Returns the codes in a sysfs capability bitmask: hexadecimal words, the most significant first."""
    try:
        words = (sysfs_directory / "device/capabilities" / capability_name).read_text().split()
    except OSError:
        return set()
    bitmask = sum(int(word, 16) << (_SYSFS_WORD_BITS * index) for index, word in enumerate(reversed(words)))
    return _decode_bitmask(bitmask)


def _decode_bitmask(bitmask: int) -> set[int]:
    return {code for code in range(bitmask.bit_length()) if bitmask >> code & 1}


def _rewind_buttons(held_buttons: Set[int], events: Sequence[InputEvent]) -> set[int]:
    """Returns the buttons that were held before `events`, given the `held_buttons` after them."""
    buttons = set(held_buttons)
    for _, _, event_type, code, value in reversed(events):
        if event_type == EV_KEY and code >= BTN_MISC:
            (buttons.discard if value else buttons.add)(code)
    return buttons
