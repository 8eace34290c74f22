"""The sample types that sensors produce, and helpers for sample streams.

Each sample is also one line of the native recording format.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

# The range accepts a Unix time in seconds, and rejects one in milliseconds.
type Seconds = Annotated[float, Meta(ge=-1e11, le=1e11)]
type Reading = Annotated[float, Meta(ge=-1e4, le=1e4)]
type Position = Annotated[float, Meta(ge=-1e12, le=1e12)]
type Displacement = Annotated[int, Meta(ge=-(10**6), le=10**6)] | Annotated[float, Meta(ge=-1e6, le=1e6)]
type Vector3 = tuple[Reading, Reading, Reading]

# Longer gaps between IMU samples are not interpolated.
MAX_IMU_GAP_SECONDS = 0.2
MAX_SOURCE_LENGTH = 200
AUDIO_RATE_RANGE_HZ = (4000, 768_000)
MAX_REPEAT_DELAY_SECONDS = 2.0
RELEASE_TIMEOUT_SECONDS = 10.0
MAX_HELD_KEYS = 256


class Sourced(Struct, frozen=True, gc=False, kw_only=True, omit_defaults=True):
    source: Annotated[str, Meta(max_length=MAX_SOURCE_LENGTH)] | None = None
    """An opaque ID of the device that produced the sample, if the system distinguishes devices."""


class Timed(Sourced, frozen=True, gc=False, tag_field="type", tag=str.lower):
    t: Seconds

    def __repr__(self) -> str:
        # Keeps the contents out of logs and tracebacks.
        return f"<{type(self).__name__}>"


class Key(Timed, frozen=True, tag="key"):
    code: Annotated[str, Meta(pattern="^[A-Za-z][A-Za-z0-9]{1,40}$")]
    down: bool
    injected: bool = False
    """Whether the system reports that software generated the event."""


class Mouse(Timed, frozen=True, tag="mouse"):
    """A relative movement, a button press or release, or a wheel rotation. Never an absolute position."""

    dx: Displacement | None = None
    dy: Displacement | None = None
    button: Annotated[str, Meta(pattern="^[a-z][a-z0-9]{0,20}$")] | None = None
    down: bool | None = None
    scroll: Displacement | None = None
    injected: bool = False

    def __post_init__(self) -> None:
        if (self.button is None) != (self.down is None):
            raise ValueError("`button` and `down` must come together")
        if self.dx is None and self.dy is None and self.button is None and self.scroll is None:
            raise ValueError("a mouse sample needs `dx` and `dy`, `button` and `down`, or `scroll`")


class Imu(Timed, frozen=True, tag="imu"):
    accel: Vector3
    gyro: Vector3


class Pen(Timed, frozen=True, tag="pen"):
    x: Position
    y: Position
    down: bool
    pressure: Annotated[float, Meta(ge=0, le=1)] | None = None
    azimuth: Reading | None = None
    altitude: Reading | None = None


class Audio(Timed, frozen=True, tag="audio"):
    rate: Annotated[int, Meta(ge=AUDIO_RATE_RANGE_HZ[0], le=AUDIO_RATE_RANGE_HZ[1])]
    pcm: bytes

    def __post_init__(self) -> None:
        if len(self.pcm) % 2:
            raise ValueError("`pcm` must hold whole 16-bit samples")


class Pointer(Timed, frozen=True, tag="pointer"):
    """Mouse activity without any detail of movement or buttons."""


class Screen(Timed, frozen=True, tag="screen"):
    locked: bool
    without_password: bool = False
    """Whether the unlock needed no authentication, as in a screen locker's grace period."""


type Sample = Key | Mouse | Imu | Pen | Audio | Pointer | Screen


def is_active_input(sample: Sample) -> bool:
    """Returns False for scrolling, which only indicates reading, and True for any other sample."""
    return type(sample) is not Mouse or sample.scroll is None


def concatenate_streams(streams: Iterable[Iterable[Sample]], gap_seconds: float = 10.0) -> Iterator[Sample]:
    """Concatenates streams with independent clocks, `gap_seconds` apart, on a timeline from zero."""
    start_time = end_time = 0.0
    for stream in streams:
        offset = None
        for sample in stream:
            offset = start_time - sample.t if offset is None else offset
            end_time = max(end_time, sample.t + offset)
            yield replace(sample, t=round(sample.t + offset, 6))
        start_time = end_time + gap_seconds


class KeyRepeatFilter:
    """Tracks which keys are down, to filter out auto-repeat and stray releases."""

    def __init__(self) -> None:
        self._last_press_times: dict[str, float] = {}
        self._newest_code: str | None = None

    def accepts(self, key: Key) -> bool:
        """Records `key`, and returns whether it is a physical press or release.

        Returns False for auto-repeat, and for a release whose press is unknown or has expired.
        """
        last_press_time = self._last_press_times.pop(key.code, None)
        if not key.down:
            return last_press_time is not None and key.t - last_press_time <= RELEASE_TIMEOUT_SECONDS
        self._last_press_times[key.code] = key.t
        if len(self._last_press_times) > MAX_HELD_KEYS:
            del self._last_press_times[next(iter(self._last_press_times))]
        # Only the newest key repeats, so a second press of another key means that its release was lost.
        is_repeat = (
            last_press_time is not None
            and key.code == self._newest_code
            and key.t - last_press_time <= MAX_REPEAT_DELAY_SECONDS
        )
        self._newest_code = key.code
        return not is_repeat


def convert_tilt_to_angles(tilt_x: float, tilt_y: float) -> tuple[float, float]:
    """Converts a pen's tilts in radians to (azimuth, altitude) in degrees.

    Azimuth is clockwise from the tablet's top edge, and altitude is the angle above its surface.
    """
    x, y = (math.tan(max(-1.55, min(tilt, 1.55))) for tilt in (tilt_x, tilt_y))
    azimuth = math.degrees(math.atan2(x, -y)) % 360
    altitude = 90 - math.degrees(math.atan(math.hypot(x, y)))
    return round(azimuth, 1), round(altitude, 1)
