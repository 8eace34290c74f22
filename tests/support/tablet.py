"""Emulates an evdev pen tablet with umockdev; with other `buttons`, a keyboard."""

import struct

from evdev import ecodes

DEVICE_NODE = "/dev/input/event7"
AXIS_RANGES = {
    ecodes.ABS_X: (0, 60_000),
    ecodes.ABS_Y: (0, 60_000),
    ecodes.ABS_PRESSURE: (0, 4092),
    ecodes.ABS_TILT_X: (-64, 63),
    ecodes.ABS_TILT_Y: (-64, 63),
}
START_DELAY_SECONDS = 3


def _encode_bitmask(byte_count, codes):
    return sum(1 << code for code in codes).to_bytes(byte_count, "little")


def _format_timestamp(seconds):
    # Not zero-padded: umockdev parses microseconds with a leading zero as octal.
    return "{}.{}".format(*divmod(round(seconds * 10**6), 10**6))


def build_pen_events(samples):
    """Returns (seconds, event type, code, value) tuples. The pen is tilted along the x axis only."""
    events, is_touching = [], False
    min_x, min_y = min(sample.x for sample in samples), min(sample.y for sample in samples)
    for sample in samples:
        changes = [
            (ecodes.EV_ABS, ecodes.ABS_X, round(sample.x - min_x)),
            (ecodes.EV_ABS, ecodes.ABS_Y, round(sample.y - min_y)),
        ]
        changes += [
            (ecodes.EV_ABS, ecodes.ABS_PRESSURE, round(4092 * (sample.pressure or 0))),
            (ecodes.EV_ABS, ecodes.ABS_TILT_X, 30),
        ]
        if sample.down != is_touching:
            changes.append((ecodes.EV_KEY, ecodes.BTN_TOUCH, int(is_touching := sample.down)))
        events += [
            (sample.t - samples[0].t, *change) for change in (*changes, (ecodes.EV_SYN, ecodes.SYN_REPORT, 0))
        ]
    return events


def build_umockdev_command(directory, events, buttons=(ecodes.BTN_TOOL_PEN, ecodes.BTN_TOUCH)):
    """Writes the device files to `directory`, and returns the prefix for a command that uses the device."""
    properties = (f"DEVNAME={DEVICE_NODE}", "SUBSYSTEM=input", "MAJOR=13", "MINOR=71")
    description = [
        "P: /devices/virtual/input/input7/event7",
        "N: input/event7",
        *(f"E: {assignment}" for assignment in properties),
    ]
    ioctl_responses = [
        ("EVIOCGVERSION", struct.pack("i", 0x10001)),
        ("EVIOCGID", struct.pack("4H", 3, 1, 1, 1)),
        ("EVIOCGEFFECTS", bytes(4)),
        ("EVIOCGNAME(0)", b"Slate".ljust(256, b"\0")),
        *(
            ("EVIOCGBIT(0)", _encode_bitmask(byte_count, (ecodes.EV_SYN, ecodes.EV_KEY, ecodes.EV_ABS)))
            for byte_count in (4, 96)
        ),
        ("EVIOCGBIT(1)", _encode_bitmask(96, buttons)),
        ("EVIOCGBIT(3)", _encode_bitmask(96, AXIS_RANGES)),
        ("EVIOCGKEY(0)", _encode_bitmask(96, buttons)),
        *(
            (f"EVIOCGABS({axis})", struct.pack("6i", 0, *axis_range, 0, 0, 0))
            for axis, axis_range in AXIS_RANGES.items()
        ),
    ]
    files = {
        "tablet.umockdev": [
            *description,
            "A: dev=13:71",
            f"A: device/capabilities/key={sum(1 << code for code in buttons if code < 64):x}",
        ],
        "tablet.ioctl": [
            f"@DEV {DEVICE_NODE}",
            *(f"{name} 0 {data.hex().upper()}" for name, data in ioctl_responses),
        ],
        "tablet.events": [
            "E: 0.000000 0000 0000 0",
            *(
                f"E: {_format_timestamp(START_DELAY_SECONDS + t)} {event_type:04x} {code:04x} {value}"
                for t, event_type, code, value in events
            ),
        ],
    }
    for name, lines in files.items():
        (directory / name).write_text("\n".join(lines) + "\n")
    description_path, ioctl_path, events_path = (directory / name for name in files)
    return [
        "umockdev-run",
        "-d",
        description_path,
        "-i",
        f"{DEVICE_NODE}={ioctl_path}",
        "-e",
        f"{DEVICE_NODE}={events_path}",
        "--",
    ]
