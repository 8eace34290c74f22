"""Hot-plugging (with pipes as devices, since umockdev cannot), event parsing and sample rates."""

import asyncio
import os
import struct
from contextlib import closing
from types import SimpleNamespace

from evdev import ecodes

from stillme.collectors.input import evdev
from stillme.collectors.input.evdev_readers import KeyboardReader, MouseReader
from stillme.collectors.microphone.capture_process import select_sample_rate


class PipedKeyboard(evdev.InputDevice):
    def __init__(self, path):
        path.touch()
        self.get_name = lambda: path.name
        self.fd, self._write_fd = os.pipe2(os.O_NONBLOCK)

    def press_key(self, key):
        os.write(self._write_fd, struct.pack("llHHi", 5, 0, ecodes.EV_KEY, key, 1))

    def unplug(self):
        """Makes every later read fail, as for an unplugged device."""
        self.press_key(ecodes.KEY_C)
        self._original_fd, write_only_fd = os.dup(self.fd), os.open(os.devnull, os.O_WRONLY)
        os.dup2(write_only_fd, self.fd)
        os.close(write_only_fd)

    def close(self):
        os.close(self.fd)
        os.close(self._write_fd)


def test_plugging_or_unplugging_a_keyboard_does_not_affect_the_others(tmp_path, monkeypatch):
    devices_by_path, keys, scans = {}, [], asyncio.Queue()
    monkeypatch.setattr(evdev, "MIN_RESCAN_SECONDS", 0.01)
    monkeypatch.setattr(evdev, "DEVICE_DIRECTORY", tmp_path)
    monkeypatch.setattr(evdev, "list_readable_nodes", lambda: list(devices_by_path))
    monkeypatch.setattr(evdev, "InputDevice", devices_by_path.get)

    async def wait_for_devices(*names):
        async with asyncio.timeout(10):
            while sorted(await scans.get()) != list(names):
                pass

    async def run_scenario():
        monitor = evdev.DeviceMonitor(lambda _device, source: KeyboardReader(keys.append, source))
        monitor_task = asyncio.create_task(monitor.run(scans.put_nowait))
        first_keyboard = devices_by_path[str(tmp_path / "a")] = PipedKeyboard(tmp_path / "a")
        await wait_for_devices("a")
        second_keyboard = devices_by_path[str(tmp_path / "b")] = PipedKeyboard(tmp_path / "b")
        first_keyboard.press_key(ecodes.KEY_A)
        await wait_for_devices("a", "b")
        devices_by_path.pop(str(tmp_path / "a")).unplug()
        second_keyboard.press_key(ecodes.KEY_B)
        await wait_for_devices("b")
        monitor_task.cancel()
        await asyncio.wait([monitor_task])
        assert monitor_task.cancelled()

    asyncio.run(run_scenario())
    assert [key.code for key in keys] == ["KeyA", "KeyB"]


def test_the_evdev_constants_match_the_kernel():
    constants = {name: value for name, value in vars(evdev).items() if name in ecodes.ecodes}
    assert len(constants) > 25
    assert constants == {name: ecodes.ecodes[name] for name in constants}


def test_mouse_movement_is_accumulated_and_flushed_before_a_click():
    samples = []
    reader = MouseReader(samples.append, "a mouse", {ecodes.BTN_LEFT})
    for millisecond in range(20):
        for event in (
            (ecodes.EV_REL, ecodes.REL_X, 2),
            (ecodes.EV_REL, ecodes.REL_Y, -1),
            (ecodes.EV_SYN, 0, 0),
        ):
            reader.handle_event(millisecond / 1000, *event)
    reader.handle_event(0.025, ecodes.EV_KEY, ecodes.BTN_LEFT, 1)
    reader.handle_event(0.5, ecodes.EV_REL, ecodes.REL_WHEEL, -1)
    assert [(sample.t, sample.dx, sample.dy, sample.down, sample.scroll) for sample in samples] == [
        (0, 2, -1, None, None),
        (0.016, 32, -16, None, None),
        (0.019, 6, -3, None, None),
        (0.025, None, None, True, None),
        (0.5, None, None, None, -1),
    ]


def test_a_sound_card_that_rejects_16_khz_is_opened_at_its_default_rate():
    def reject_settings(*_, **__):
        raise ValueError("Invalid sample rate")

    sounddevice = SimpleNamespace(PortAudioError=ValueError, check_input_settings=reject_settings)
    assert select_sample_rate(sounddevice, {"index": 0, "default_samplerate": 44_100.0}) == 44_100


def test_a_truncated_event_does_not_corrupt_later_events(tmp_path):
    os.mkfifo(node := tmp_path / "event")
    device, event = evdev.InputDevice(node), (1, 2, ecodes.EV_KEY, ecodes.KEY_A, 1)
    with closing(device), node.open("wb", buffering=0) as writer:
        for trailing_bytes in (b"cut", b""):
            writer.write(struct.pack("llHHi", *event) + trailing_bytes)
            assert list(device.read_events()) == [event]
