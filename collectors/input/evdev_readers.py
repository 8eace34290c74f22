"""Converts the evdev events of keyboards, mice and tablets to samples."""

import math
from collections.abc import Callable, Set
from contextlib import suppress

from ...models.core.samples import Key, KeyRepeatFilter, Mouse, Pen, convert_tilt_to_angles
from .evdev import (
    ABS_PRESSURE,
    ABS_TILT_X,
    ABS_TILT_Y,
    ABS_X,
    ABS_Y,
    BTN_EXTRA,
    BTN_LEFT,
    BTN_MIDDLE,
    BTN_MISC,
    BTN_RIGHT,
    BTN_SIDE,
    BTN_TOOL_DOUBLETAP,
    BTN_TOOL_FINGER,
    BTN_TOOL_PEN,
    BTN_TOOL_RUBBER,
    BTN_TOUCH,
    EV_ABS,
    EV_KEY,
    EV_REL,
    EV_SYN,
    KEY_A,
    KEY_SPACE,
    KEY_Z,
    MAX_BATCH_SECONDS,
    REL_WHEEL,
    REL_X,
    REL_Y,
    SYN_REPORT,
    DeviceKind,
    InputDevice,
)
from .event_encoder import MovementAccumulator
from .keycodes import LINUX

# A two-finger movement of this distance, about 2 mm on most touchpads, counts as one wheel notch.
TOUCHPAD_UNITS_PER_NOTCH = 60
_TYPING_KEYS = {KEY_A, KEY_Z, KEY_SPACE}
_AUTO_REPEAT_VALUE = 2
_BUTTON_NAMES = {
    BTN_LEFT: "left",
    BTN_RIGHT: "right",
    BTN_MIDDLE: "middle",
    BTN_SIDE: "other",
    BTN_EXTRA: "other",
}
_TOUCH_CODES = (BTN_TOUCH, BTN_TOOL_FINGER, BTN_TOOL_DOUBLETAP)
_PEN_AXES = (ABS_X, ABS_Y, ABS_PRESSURE, ABS_TILT_X, ABS_TILT_Y)


class KeyboardReader:
    max_batch_seconds = 0.0

    def __init__(self, emit: Callable[[Key], object], source: str) -> None:
        self._emit, self._source, self._repeat_filter = emit, source, KeyRepeatFilter()

    def handle_event(self, t: float, event_type: int, code: int, value: int) -> None:
        # A keyboard with a touchpad also reports its buttons as EV_KEY, from BTN_MISC up.
        if event_type == EV_KEY and value != _AUTO_REPEAT_VALUE and code < BTN_MISC:
            key = Key(t, LINUX.get(code, "Unidentified"), bool(value), source=self._source)
            if self._repeat_filter.accepts(key):
                self._emit(key)

    def resynchronize(self, t: float) -> None:
        self._repeat_filter = KeyRepeatFilter()


class MouseReader:
    """Reads a mouse or touchpad. Tap-to-click is not captured, since libinput synthesizes those clicks."""

    max_batch_seconds = MAX_BATCH_SECONDS

    def __init__(self, emit: Callable[[Mouse], object], source: str, key_codes: Set[int]) -> None:
        self._emit, self._source = emit, source
        self._movement = MovementAccumulator(lambda t, dx, dy: emit(Mouse(t, dx, dy, source=source)))
        self._dx = self._dy = 0
        self._position: dict[int, int] = {}
        self._has_new_position = False
        self._scroll_origin_y: int | None = None
        # A virtual machine's pointer also reports absolute positions, but has no touch state.
        self._is_touchpad = BTN_TOOL_FINGER in key_codes
        self._active_touch_codes: set[int] = set()

    def handle_event(self, t: float, event_type: int, code: int, value: int) -> None:
        if event_type == EV_SYN:
            self._finish_report(t)
        elif event_type == EV_REL:
            if code == REL_X:
                self._dx += value
            elif code == REL_Y:
                self._dy += value
            elif code == REL_WHEEL:
                self._emit_scroll(t, value)
        elif event_type == EV_ABS and code in (ABS_X, ABS_Y):
            self._position[code], self._has_new_position = value, True
        elif event_type == EV_KEY and code in _TOUCH_CODES:
            (self._active_touch_codes.add if value else self._active_touch_codes.discard)(code)
            self._reset_gesture()
        elif event_type == EV_KEY and code in _BUTTON_NAMES:
            self._movement.flush()
            self._emit(Mouse(t, button=_BUTTON_NAMES[code], down=bool(value), source=self._source))

    def resynchronize(self, t: float) -> None:
        self._dx = self._dy = 0
        self._position.clear()
        self._reset_gesture()

    def _reset_gesture(self) -> None:
        self._movement.reset_position()
        self._scroll_origin_y = None

    def _finish_report(self, t: float) -> None:
        """Converts the axis changes since the previous EV_SYN to movement or scrolling."""
        if self._dx or self._dy:
            self._movement.add_delta(t, self._dx, self._dy)
            self._dx = self._dy = 0
        elif self._has_new_position and len(self._position) == 2:
            self._has_new_position, x, y = False, self._position[ABS_X], self._position[ABS_Y]
            if not self._is_touchpad or self._active_touch_codes == {BTN_TOUCH, BTN_TOOL_FINGER}:
                self._movement.add_position(t, x, y)
            elif BTN_TOOL_DOUBLETAP in self._active_touch_codes:
                origin_y = y if self._scroll_origin_y is None else self._scroll_origin_y
                notches = int((origin_y - y) / TOUCHPAD_UNITS_PER_NOTCH)
                self._scroll_origin_y = y if notches else origin_y
                self._emit_scroll(t, notches)

    def _emit_scroll(self, t: float, notches: int) -> None:
        if notches:
            self._movement.flush()
            self._emit(Mouse(t, scroll=notches, source=self._source))


class TabletReader:
    max_batch_seconds = MAX_BATCH_SECONDS

    def __init__(self, device: InputDevice, source: str, emit: Callable[[Pen], object]) -> None:
        self._device, self._source, self._emit = device, source, emit
        supported_axes = device.get_supported_codes(EV_ABS)
        axis_infos = {axis: device.get_axis_info(axis) for axis in _PEN_AXES if axis in supported_axes}
        self._axis_infos = {axis: info for axis, info in axis_infos.items() if info.max > info.min}
        self._axis_values = {axis: info.value for axis, info in axis_infos.items()}
        # Some tablets scale both axes to the same range, so only their resolutions give the aspect ratio.
        x_resolution, y_resolution = (axis_infos[axis].resolution for axis in (ABS_X, ABS_Y))
        self._y_scale = x_resolution / y_resolution if x_resolution and y_resolution else 1
        self._is_touching = self._was_down = self._is_erasing = False

    def handle_event(self, t: float, event_type: int, code: int, value: int) -> None:
        if event_type == EV_ABS:
            self._axis_values[code] = value
        elif (event_type, code) == (EV_KEY, BTN_TOUCH):
            self._is_touching = bool(value)
        elif (event_type, code) == (EV_KEY, BTN_TOOL_RUBBER):
            self._is_erasing = bool(value)
        elif (event_type, code) == (EV_SYN, SYN_REPORT):
            self._emit_sample(t, is_down=self._is_touching and not self._is_erasing)

    def resynchronize(self, t: float) -> None:
        # End the stroke, so that no line connects the points before and after the lost events.
        self._emit_sample(t, is_down=False)
        with suppress(OSError):
            self._axis_values = {axis: self._device.get_axis_info(axis).value for axis in self._axis_infos}

    def _emit_sample(self, t: float, *, is_down: bool) -> None:
        """Emits a sample while the pen is down, and one when it lifts. Hovering is ignored."""
        if is_down or self._was_down:
            x, y = self._axis_values.get(ABS_X, 0), self._axis_values.get(ABS_Y, 0) * self._y_scale
            self._emit(
                Pen(t, x, y, is_down, self._compute_pressure(), *self._compute_angles(), source=self._source)
            )
        self._was_down = is_down

    def _compute_pressure(self) -> float | None:
        """Returns the pressure in [0, 1], or None if the tablet does not report it."""
        if not (info := self._axis_infos.get(ABS_PRESSURE)):
            return None
        fraction = (self._axis_values[ABS_PRESSURE] - info.min) / (info.max - info.min)
        return round(max(0.0, min(fraction, 1.0)), 4)

    def _compute_angles(self) -> tuple[float, float] | tuple[None, None]:
        """Returns the azimuth and altitude in degrees, or (None, None) if the tablet reports no tilt."""
        tilts_radians = []
        for axis in (ABS_TILT_X, ABS_TILT_Y):
            if not (info := self._axis_infos.get(axis)):
                return None, None
            zero_tilt_value = 0 if info.min < 0 else (info.min + info.max) / 2
            # A driver that reports no resolution has a range of about ±64 degrees.
            units_per_radian = info.resolution or (info.max - info.min) / math.radians(127)
            tilts_radians.append((self._axis_values[axis] - zero_tilt_value) / units_per_radian)
        return convert_tilt_to_angles(*tilts_radians)


KEYBOARDS = DeviceKind(
    "keyboard",
    "keyboards",
    permission="keyboard",
    matches=lambda keys, _axes: keys >= _TYPING_KEYS,
    create_reader=lambda emit, source, _keys: KeyboardReader(emit, source),
)
MICE = DeviceKind(
    "mouse or touchpad",
    "mice and touchpads",
    permission="mouse",
    # REL_X and REL_Y equal ABS_X and ABS_Y, so this matches absolute axes too.
    matches=lambda keys, axes: BTN_LEFT in keys and BTN_TOOL_PEN not in keys and axes >= {REL_X, REL_Y},
    create_reader=MouseReader,
)


def is_tablet(device: InputDevice) -> bool:
    """Returns whether `device` has a pen. Position and pressure axes are not enough: touchpads have them."""
    has_position = {ABS_X, ABS_Y} <= device.get_supported_codes(EV_ABS)
    return has_position and BTN_TOOL_PEN in device.get_supported_codes(EV_KEY)
