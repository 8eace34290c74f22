"""Capture from evdev input devices, emulated by umockdev."""

from evdev import ecodes

from harness import read_samples
from stillme.collectors.input.evdev_readers import KEYBOARDS
from tablet import build_umockdev_command

KEYBOARD_CODES = (ecodes.KEY_A, ecodes.KEY_Z, ecodes.KEY_SPACE)


def test_on_wayland_keys_are_read_from_evdev(stillme, desktop, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_SESSION_TYPE", "wayland")
    key_events = [
        (0.0, ecodes.KEY_A, 1),
        (0.6, ecodes.KEY_A, 2),
        (0.7, ecodes.KEY_A, 0),
        (0.8, ecodes.KEY_SPACE, 1),
    ]
    events = [
        event
        for t, key, value in key_events
        for event in ((t, ecodes.EV_KEY, key, value), (t, ecodes.EV_SYN, 0, 0))
    ]
    stillme("sensors", "enable", "keystroke", "--yes")
    stillme.command_prefix = build_umockdev_command(tmp_path, events, KEYBOARD_CODES)
    recorder = stillme.start("record", tmp_path / "r", "--plaintext", "--duration", 4.5)
    recorder.expect_line("keystroke is up: reading Slate")
    recorder.wait()
    keys = read_samples(tmp_path / "r")
    assert [(round(key.t - keys[0].t, 3), key.code, key.down) for key in keys] == [
        (0, "KeyA", True),
        (0.7, "KeyA", False),
        (0.8, "Space", True),
    ]


def test_on_wayland_a_touchpad_gives_motion_and_scrolling_but_no_jump_between_touches(
    stillme, desktop, monkeypatch, tmp_path
):
    monkeypatch.setenv("XDG_SESSION_TYPE", "wayland")
    touch, one_finger, two_fingers, left_button = (
        ecodes.BTN_TOUCH,
        ecodes.BTN_TOOL_FINGER,
        ecodes.BTN_TOOL_DOUBLETAP,
        ecodes.BTN_LEFT,
    )
    reports = [
        ({touch: 1, one_finger: 1}, (500, 500)),
        ({}, (510, 495)),
        ({touch: 0, one_finger: 0}, None),
        ({touch: 1, one_finger: 1}, (2000, 100)),
        ({}, (2003, 100)),
        ({left_button: 1}, None),
        ({one_finger: 0, two_fingers: 1}, (900, 300)),
        ({}, (900, 430)),
    ]
    events = [
        (index / 10, *event)
        for index, (keys, position) in enumerate(reports)
        for event in (
            *((ecodes.EV_KEY, code, value) for code, value in keys.items()),
            *((ecodes.EV_ABS, axis, value) for axis, value in enumerate(position or ())),
            (ecodes.EV_SYN, 0, 0),
        )
    ]
    stillme("sensors", "enable", "mouse", "--yes")
    stillme.command_prefix = build_umockdev_command(
        tmp_path, events, (touch, one_finger, two_fingers, left_button)
    )
    recorder = stillme.start("record", tmp_path / "r", "--plaintext", "--duration", 4.5)
    recorder.expect_line("mouse is up: reading Slate")
    recorder.wait()
    samples = read_samples(tmp_path / "r")
    assert [
        (round(sample.t - samples[0].t, 3), sample.dx, sample.dy, sample.button, sample.scroll)
        for sample in samples
    ] == [
        (0, 10, -5, None, None),
        (0.3, 3, 0, None, None),
        (0.4, None, None, "left", None),
        (0.6, None, None, None, -2),
    ]


def test_devices_are_not_read_when_the_session_owner_is_unknown(stillme, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_SESSION_TYPE", "wayland")
    stillme.command_prefix = build_umockdev_command(tmp_path, [], KEYBOARD_CODES)
    stillme.start_daemon()
    sensor = stillme.get_sensor_status("keystroke")
    assert sensor["health"] == "down"
    assert "whose desktop" in sensor["detail"]


def test_an_unreadable_keyboard_makes_capture_partial():
    assert [KEYBOARDS.get_health(names, 2)[0] for names in ([], ["a"], ["a", "b"])] == [
        "down",
        "partial",
        "up",
    ]
