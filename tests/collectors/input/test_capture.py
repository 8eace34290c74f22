import json
import subprocess
import time

import psutil
import pytest

from harness import read_samples, wait_until
from stillme.collectors.clock import DeviceClock
from stillme.collectors.input import keycodes
from stillme.collectors.input.event_encoder import InputEventEncoder
from stillme.collectors.input.pynput_backend import (
    encode_macos_key,
    encode_macos_mouse,
    encode_windows_key,
    encode_windows_mouse,
)
from stillme.models.core.samples import Key
from stillme.models.keystroke.layout import KEY_CODES


def encode_events(encode_event, *events):
    """Returns each encoded sample's field values, without `type` and `t`."""
    encoder = InputEventEncoder(("keystroke", "mouse"))
    for event in events:
        encode_event(encoder, *event)
    return [tuple(json.loads(line).values())[2:] for line in encoder.pop_lines()]


def start_recording(stillme, path, *sensors):
    for name in sensors:
        stillme("sensors", "enable", name, "--yes")
    recorder = stillme.start("record", path, "--plaintext")
    for _ in sensors:
        recorder.expect_line(" is up")
    return recorder


def stop_recording_after(recorder, path, sample_count):
    """Waits first, since the X server delays recorded events until it next writes to a client."""
    wait_until(lambda: path.read_text().count("\n") > sample_count)
    assert recorder.stop() == 0
    return [json.loads(line) for line in path.read_text().splitlines()[1:]]


def test_x11_captures_physical_keys_without_auto_repeat(stillme, x_server, tmp_path):
    recorder = start_recording(stillme, tmp_path / "r", "keystroke")
    # Shift is released first, so A's press and release have different keysyms. A is held until it repeats.
    typed_keys = [
        Key(0, "ShiftLeft", True),
        Key(0.1, "KeyA", True),
        Key(0.2, "ShiftLeft", False),
        Key(1.5, "KeyA", False),
    ]
    x_server.type_keys(typed_keys)
    stop_recording_after(recorder, tmp_path / "r", len(typed_keys))
    keys = read_samples(tmp_path / "r")
    assert [(key.code, key.down) for key in keys] == [(key.code, key.down) for key in typed_keys]
    assert keys[3].t - keys[1].t > 1.39


def test_with_only_keyboard_consent_the_mouse_produces_only_pointer_samples(stillme, x_server, tmp_path):
    recorder = start_recording(stillme, tmp_path / "r", "keystroke")
    script = "mousemove 5 5 mousemove 17 23 click 1 click 4"
    subprocess.run(["xdotool", *script.split()], check=True)
    assert [line.keys() for line in stop_recording_after(recorder, tmp_path / "r", 1)] == [{"t", "type"}]


def test_x11_captures_movement_buttons_and_scrolling_but_no_position_and_no_key(stillme, x_server, tmp_path):
    recorder = start_recording(stillme, tmp_path / "r", "mouse")
    script = "mousemove 200 100 sleep 0.1 mousemove 203 99 key a mousedown 3 sleep 0.3 mouseup 3 click 5"
    subprocess.run(["xdotool", *script.split()], check=True)
    lines = stop_recording_after(recorder, tmp_path / "r", 4)
    times = [line.pop("t") for line in lines]
    assert lines == [
        {"type": "mouse", "dx": 3, "dy": -1},
        {"type": "mouse", "button": "right", "down": True},
        {"type": "mouse", "button": "right", "down": False},
        {"type": "mouse", "scroll": -1},
    ]
    assert times[2] - times[1] >= 0.29


def test_keyboard_and_mouse_share_one_process_and_disabling_one_keeps_the_other(stillme, x_server, owner):
    stillme("sensors", "enable", "mouse", "--yes")
    daemon = psutil.Process(stillme.start_daemon().process.pid)

    def send_input_and_count_samples():
        x_server.type_keys(owner.type_keys(1), speed=20)
        subprocess.run(["xdotool", "click", "1"], check=True)
        return [stillme.get_status()["sensors"][name].get("samples", 0) for name in ("keystroke", "mouse")]

    wait_until(lambda: all(send_input_and_count_samples()))
    assert [child.cmdline()[-2:] for child in daemon.children()] == [["keystroke", "mouse"]]
    stillme("sensors", "disable", "keystroke")
    key_count, click_count = send_input_and_count_samples()
    wait_until(lambda: send_input_and_count_samples()[1] > click_count + 4)
    assert send_input_and_count_samples()[0] == key_count
    assert [child.cmdline()[-2:] for child in daemon.children()] == [
        ["stillme.collectors.input.capture_process", "mouse"]
    ]


def test_a_1000_hz_mouse_is_downsampled_to_about_60_hz_without_losing_movement():
    encoder = InputEventEncoder(["mouse"])
    for millisecond in range(1001):
        encoder.add_position(millisecond / 1000, 2 * millisecond, -millisecond, False)
    samples = [json.loads(line) for line in encoder.pop_lines()]
    assert 60 <= len(samples) <= 66
    assert [sum(sample[axis] for sample in samples) for axis in ("dx", "dy")] == [2000, -1000]


@pytest.mark.parametrize("table", [keycodes.LINUX, keycodes.WINDOWS, keycodes.MACOS])
def test_each_keycode_table_covers_the_keys_that_the_models_use(table):
    assert set(KEY_CODES) - set(table.values()) == {"Unidentified", "Shift", "Control", "Alt", "Meta"}


def test_the_linux_keycode_table_matches_the_kernel_constants():
    from evdev import ecodes

    for keycode, code in keycodes.LINUX.items():
        if code.startswith(("Key", "Digit", "Arrow")) or code[-1].isdigit():
            name = (
                code.removeprefix("Key").removeprefix("Digit").removeprefix("Arrow").replace("Numpad", "KP")
            )
            assert ecodes.ecodes[f"KEY_{name.upper()}"] == keycode


def test_windows_events_distinguish_arrow_keys_from_the_numpad():
    assert encode_events(encode_windows_key, (1500, 0x4B, 0), (1600, 0x4B, 0x91)) == [
        ("Numpad4", True, False),
        ("ArrowLeft", False, True),
    ]


def test_macos_modifiers_use_side_specific_flags_and_caps_lock_is_ignored():
    now = time.monotonic_ns()
    events = (10, now, 0x31, 0, False), (12, now, 0x38, 0x20004, False), (12, now, 0x39, 0x10000, False)
    assert encode_events(encode_macos_key, *events) == [("Space", True, False), ("ShiftLeft", False, False)]


def test_windows_and_macos_mouse_events_become_the_same_samples():
    expected = [(4, -2, False), ("right", True, False), ("right", False, True), (-1, False)]
    windows_events = [
        (0x200, (10, 10), 0, 0),
        (0x200, (14, 8), 0, 0),
        (0x204, (14, 8), 0, 0),
        (0x205, (14, 8), 0, 1),
    ]
    windows_events += [(0x20A, (14, 8), 0xFF88 << 16, 0), (0x20E, (14, 8), 120 << 16, 0)]
    assert (
        encode_events(
            encode_windows_mouse, *((event_type, 0, *fields) for event_type, *fields in windows_events)
        )
        == expected
    )
    macos_events = [
        (5, (10.2, 10), 0, False),
        (6, (14.1, 8), 0, False),
        (3, (14, 8), 0, False),
        (4, (14, 8), 0, True),
    ]
    macos_events += [(22, (14, 8), -1, False)]
    assert (
        encode_events(
            encode_macos_mouse,
            *((event_type, time.monotonic_ns(), *fields) for event_type, *fields in macos_events),
        )
        == expected
    )


def test_the_device_clock_preserves_intervals_despite_late_delivery_and_handles_wraparound():
    clock = DeviceClock()
    device_and_arrival_times = [(4294967.0, 100.0), (4294967.125, 100.9), (0.2, 101.0), (0.3, 101.5)]
    assert [clock.place(*times) for times in device_and_arrival_times] == [100.0, 100.125, 101.0, 101.1]


def test_a_corrupt_timestamp_does_not_stall_the_clock():
    clock = DeviceClock()
    clock.place(5, 1000)
    assert clock.place(2.0**60, 1000.01) <= 1002.01
    assert clock.place(8, 1003) == 1003
