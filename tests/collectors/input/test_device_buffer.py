"""Reads fast mice and pens through a model of the kernel's evdev buffer, in simulated time."""

import asyncio
import math
import os
import selectors
from collections import deque

import pytest

from stillme.collectors import clock
from stillme.collectors.input import evdev
from stillme.collectors.input.evdev import (
    ABS_PRESSURE,
    ABS_TILT_X,
    ABS_TILT_Y,
    ABS_X,
    ABS_Y,
    BTN_LEFT,
    BTN_TOOL_FINGER,
    BTN_TOOL_RUBBER,
    BTN_TOUCH,
    EV_ABS,
    EV_KEY,
    EV_REL,
    EV_SYN,
    REL_X,
    REL_Y,
    SYN_DROPPED,
    SYN_REPORT,
    AxisInfo,
)
from stillme.collectors.input.evdev_readers import MouseReader, TabletReader

PEN_AXES = (ABS_X, ABS_Y, ABS_PRESSURE, ABS_TILT_X, ABS_TILT_Y)
# The kernel rounds 8 * (axis count + 8) up to a power of two, which gives this for 1 to 8 axes.
BUFFER_EVENTS = 128
WAKE_LATENCY_SECONDS = 0.0003


class SimulatedDevice:
    """`reports` are (seconds, events). The event loop is blocked during `stall_interval`."""

    def __init__(self, reports, stall_interval=(0, 0)):
        self.fd = os.open(os.devnull, os.O_RDONLY)
        self.reports, self.stall_interval, self.buffer = deque(reports), stall_interval, []
        self.now, self.read_count, self._held_keys = 0.0, 0, set()

    def advance_time(self, seconds):
        start, end = self.stall_interval
        self.now = end if start <= seconds < end else seconds
        while self.reports and self.reports[0][0] <= self.now:
            t, events = self.reports.popleft()
            timestamp = divmod(round(t * 10**6), 10**6)
            for event_type, code, value in (*events, (EV_SYN, SYN_REPORT, 0)):
                if event_type == EV_KEY:
                    (self._held_keys.add if value else self._held_keys.discard)(code)
                if len(self.buffer) == BUFFER_EVENTS - 1:
                    self.buffer = [(*timestamp, EV_SYN, SYN_DROPPED, 0)]
                self.buffer.append((*timestamp, event_type, code, value))

    def read_events(self):
        events, self.buffer = self.buffer, []
        self.read_count += 1
        return iter(events)

    def get_held_keys(self):
        return set(self._held_keys)

    def get_name(self):
        return "simulated"

    def get_supported_codes(self, _event_type):
        return set(PEN_AXES)

    def get_axis_info(self, _code):
        return AxisInfo(0, 0, 100_000, 0, 0, 0)

    def close(self):
        os.close(self.fd)


class SimulatedSelector(selectors.SelectSelector):
    def __init__(self, device):
        super().__init__()
        self._device = device

    def select(self, timeout=None):
        device, key = self._device, self.get_map().get(self._device.fd)
        # epoll rounds a timeout up to whole milliseconds.
        wake_time = device.now + math.ceil(timeout * 1000) / 1000
        if key and device.reports:
            wake_time = min(wake_time, device.reports[0][0])
        if timeout and not (key and device.buffer):
            device.advance_time(wake_time + WAKE_LATENCY_SECONDS)
        return [(key, selectors.EVENT_READ)] if key and device.buffer else []


@pytest.fixture
def capture_samples(tmp_path, monkeypatch):
    def run_capture(device, create_reader):
        samples, duration_seconds = [], device.reports[-1][0] + 1
        monkeypatch.setattr(clock, "now", lambda: device.now)
        monkeypatch.setattr(evdev, "DEVICE_DIRECTORY", tmp_path)
        monkeypatch.setattr(evdev, "list_readable_nodes", lambda: [str(tmp_path)])
        monkeypatch.setattr(evdev, "InputDevice", lambda _path: device)
        monitor = evdev.DeviceMonitor(lambda *_: create_reader(device, samples.append))
        loop = asyncio.SelectorEventLoop(SimulatedSelector(device))
        loop.time = clock.now
        with pytest.raises(TimeoutError):
            asyncio.run(asyncio.wait_for(monitor.run(list), duration_seconds), loop_factory=lambda: loop)
        return samples

    return run_capture


def create_mouse_reader(_device, emit):
    return MouseReader(emit, "mouse", {BTN_LEFT})


def create_pen_reader(device, emit):
    return TabletReader(device, "pen", emit)


def create_mouse_reports(rate_hz, button_states, start_time=0):
    """Returns one second of reports that move by (1, 1). `button_states` maps times to BTN_LEFT values."""
    buttons = {round(t * rate_hz): [(EV_KEY, BTN_LEFT, state)] for t, state in button_states.items()}
    movement = [(EV_REL, REL_X, 1), (EV_REL, REL_Y, 1)]
    return [(start_time + index / rate_hz, movement + buttons.get(index, [])) for index in range(rate_hz + 1)]


def create_pen_reports(rate_hz, key_events):
    keys = {round(t * rate_hz): [(EV_KEY, *event)] for t, event in key_events.items()}
    return [
        (index / rate_hz, [(EV_ABS, axis, index) for axis in PEN_AXES] + keys.get(index, []))
        for index in range(rate_hz + 1)
    ]


@pytest.mark.parametrize("rate_hz", [125, 500, 1000, 2000, 4000, 8000])
def test_a_mouse_loses_no_movement_or_click(capture_samples, rate_hz):
    clicks = {index / 10: index % 2 for index in range(1, 11)}
    reports = create_mouse_reports(rate_hz, clicks) + create_mouse_reports(rate_hz, clicks, start_time=3)
    samples = capture_samples(device := SimulatedDevice(reports), create_mouse_reader)
    # The last report's movement follows its release, and stays in the accumulator.
    assert sum(sample.dx or 0 for sample in samples) >= len(reports) - 1
    assert [sample.down for sample in samples if sample.button] == [True, False] * 10
    assert device.read_count / 2 <= (45 if rate_hz <= 1000 else rate_hz / 8)


@pytest.mark.parametrize("rate_hz", [200, 500, 1000, 2000, 4000, 8000])
def test_a_pen_loses_no_sample(capture_samples, rate_hz):
    device = SimulatedDevice(create_pen_reports(rate_hz, {0: (BTN_TOUCH, 1)}))
    assert [sample.x for sample in capture_samples(device, create_pen_reader)] == list(range(rate_hz + 1))
    assert rate_hz > 500 or device.read_count <= 50


def test_a_mouse_that_speeds_up_overflows_only_once(capture_samples):
    rates_hz = [500, 8000, 500, 8000]
    reports = [
        report
        for index, rate_hz in enumerate(rates_hz)
        for report in create_mouse_reports(rate_hz, {}, start_time=1.001 * index)
    ]
    samples = capture_samples(SimulatedDevice(reports), create_mouse_reader)
    assert sum(sample.dx for sample in samples) >= len(reports) - 0.05 * 8000


@pytest.mark.parametrize(
    "button_states",
    [{0.1: 1, 0.4: 0}, {0.4: 1, 0.9: 0}, {0.4: 1, 0.599: 0}, {0.1: 1, 0.4: 0, 0.599: 1, 0.9: 0}],
    ids=["lost release", "lost press", "lost press, buffered release", "lost release, buffered press"],
)
def test_an_overflow_loses_no_button_state(capture_samples, button_states):
    device = SimulatedDevice(create_mouse_reports(1000, button_states), stall_interval=(0.3, 0.6))
    clicks = [sample for sample in capture_samples(device, create_mouse_reader) if sample.button]
    assert [sample.down for sample in clicks] == list(map(bool, button_states.values()))
    assert [sample.t for sample in clicks] == pytest.approx(list(button_states), abs=0.2)


@pytest.mark.parametrize("key_event", [(BTN_TOUCH, 0), (BTN_TOOL_RUBBER, 1)])
def test_a_pen_stroke_that_ends_during_an_overflow_has_no_later_samples(capture_samples, key_event):
    device = SimulatedDevice(
        create_pen_reports(200, {0: (BTN_TOUCH, 1), 0.4: key_event}), stall_interval=(0.3, 0.6)
    )
    assert max(sample.t for sample in capture_samples(device, create_pen_reader) if sample.down) < 0.31


def test_a_touch_that_starts_during_an_overflow_moves_the_pointer(capture_samples):
    reports = create_pen_reports(200, {0.4: (BTN_TOUCH, 1), 0.41: (BTN_TOOL_FINGER, 1)})
    samples = capture_samples(
        SimulatedDevice(reports, stall_interval=(0.3, 0.6)),
        lambda _device, emit: MouseReader(emit, "touchpad", {BTN_LEFT, BTN_TOOL_FINGER}),
    )
    assert sum(sample.dx for sample in samples) >= 0.35 * 200
