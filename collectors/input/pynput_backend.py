"""Captures timestamped key and mouse events through pynput's listeners, on Windows and macOS.

pynput's public callbacks provide neither a timestamp nor the physical key, so this module hooks each
system's listener where the raw event is still available.
"""

import queue
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from . import keycodes
from .event_encoder import BATCH_SECONDS, InputEventEncoder

type _PendingEvent = Callable[[], None]
"""A call that passes one event to the encoder. It must run in the thread that owns the encoder."""

MAX_QUEUED_EVENTS = 4096
LISTENER_CHECK_SECONDS = 5.0

_WINDOWS_EXTENDED_FLAG, _WINDOWS_KEY_INJECTED_FLAGS, _WINDOWS_RELEASE_FLAG = 0x01, 0x12, 0x80
_WINDOWS_MOUSE_MOVE, _WINDOWS_MOUSE_WHEEL = 0x200, 0x20A
_WINDOWS_WHEEL_DELTA, _WINDOWS_MOUSE_INJECTED_FLAGS = 120, 0x03
_WINDOWS_BUTTON_PRESSES = {0x201: "left", 0x204: "right", 0x207: "middle", 0x20B: "other"}
_MACOS_KEY_DOWN, _MACOS_KEY_UP, _MACOS_FLAGS_CHANGED = 10, 11, 12
_MACOS_MOUSE_MOVES, _MACOS_MOUSE_WHEEL = (5, 6, 7, 27), 22
_MACOS_BUTTON_PRESSES = {1: "left", 3: "right", 25: "other"}
_MACOS_TAP_DISABLED = (0xFFFFFFFE, 0xFFFFFFFF)
_MACOS_MODIFIER_BITS = {
    "ControlLeft": 0x1,
    "ShiftLeft": 0x2,
    "ShiftRight": 0x4,
    "MetaLeft": 0x8,
    "MetaRight": 0x10,
    "AltLeft": 0x20,
    "AltRight": 0x40,
    "ControlRight": 0x2000,
}
_APPLE_SILICON_NANOSECONDS_PER_TICK = 125 / 3


def capture_events(encoder: InputEventEncoder) -> Iterator[None]:
    """Passes events to `encoder`. Yields once capture has started, and then after each batch."""
    pending_events: queue.Queue[_PendingEvent] = queue.Queue(MAX_QUEUED_EVENTS)

    def enqueue_event(event: _PendingEvent) -> None:
        # The system's callback must never block; Windows removes a hook that does.
        with suppress(queue.Full):
            pending_events.put_nowait(event)

    listeners = _create_listeners(encoder, enqueue_event)
    for listener in listeners:
        listener.start()
        listener.wait()
    # Not pynput's `running`, which stays true after the listener's thread has died.
    while all(
        listener.is_alive() and (sys.platform != "darwin" or listener.IS_TRUSTED) for listener in listeners
    ):
        yield
        time.sleep(BATCH_SECONDS)
        with suppress(queue.Empty):
            pending_events.get(timeout=LISTENER_CHECK_SECONDS)()
            while True:
                pending_events.get_nowait()()


def encode_windows_key(encoder: InputEventEncoder, time_ms: int, scan_code: int, flags: int) -> None:
    code = keycodes.WINDOWS.get(
        scan_code | (keycodes.WINDOWS_EXTENDED if flags & _WINDOWS_EXTENDED_FLAG else 0)
    )
    encoder.add_key(
        time_ms / 1000, code, not flags & _WINDOWS_RELEASE_FLAG, bool(flags & _WINDOWS_KEY_INJECTED_FLAGS)
    )


def encode_windows_mouse(
    encoder: InputEventEncoder,
    message: int,
    time_ms: int,
    position: tuple[int, int],
    mouse_data: int,
    flags: int,
) -> None:
    t, is_injected = time_ms / 1000, bool(flags & _WINDOWS_MOUSE_INJECTED_FLAGS)
    if message == _WINDOWS_MOUSE_MOVE:
        encoder.add_position(t, *position, is_injected)
    elif message == _WINDOWS_MOUSE_WHEEL:
        wheel_delta = int.from_bytes((mouse_data >> 16).to_bytes(2), signed=True)
        encoder.add_scroll(t, wheel_delta / _WINDOWS_WHEEL_DELTA, is_injected)
    else:
        _encode_button(encoder, t, _WINDOWS_BUTTON_PRESSES, message, is_injected)


def encode_macos_key(
    encoder: InputEventEncoder, event_type: int, timestamp: int, keycode: int, flags: int, is_injected: bool
) -> None:
    t, code = _convert_macos_timestamp(event_type, timestamp), keycodes.MACOS.get(keycode)
    if event_type in (_MACOS_KEY_DOWN, _MACOS_KEY_UP):
        encoder.add_key(t, code, event_type == _MACOS_KEY_DOWN, is_injected)
    elif event_type == _MACOS_FLAGS_CHANGED and code in _MACOS_MODIFIER_BITS:
        encoder.add_key(t, code, bool(flags & _MACOS_MODIFIER_BITS[code]), is_injected)


def encode_macos_mouse(
    encoder: InputEventEncoder,
    event_type: int,
    timestamp: int,
    position: tuple[float, float],
    notches: int,
    is_injected: bool,
) -> None:
    t = _convert_macos_timestamp(event_type, timestamp)
    if event_type in _MACOS_MOUSE_MOVES:
        encoder.add_position(t, round(position[0]), round(position[1]), is_injected)
    elif event_type == _MACOS_MOUSE_WHEEL:
        encoder.add_scroll(t, notches, is_injected)
    else:
        _encode_button(encoder, t, _MACOS_BUTTON_PRESSES, event_type, is_injected)


def _encode_button(
    encoder: InputEventEncoder, t: float, button_presses: dict[int, str], event_type: int, is_injected: bool
) -> None:
    # On both systems, the event type of a release is that of the press plus one.
    if button_name := button_presses.get(event_type) or button_presses.get(event_type - 1):
        encoder.add_button(t, button_name, event_type in button_presses, is_injected)


def _convert_macos_timestamp(event_type: int, timestamp: int) -> float:
    """Returns `timestamp` in seconds. Raises OSError if `event_type` reports a disabled event tap."""
    if event_type in _MACOS_TAP_DISABLED:
        raise OSError("macOS disabled the event tap")
    # The unit is documented as nanoseconds, but is reported to be timer ticks on Apple silicon.
    candidates = (timestamp / 1e9, timestamp * _APPLE_SILICON_NANOSECONDS_PER_TICK / 1e9)
    return min(candidates, key=lambda seconds: abs(seconds - time.monotonic()))


def _create_listeners(
    encoder: InputEventEncoder, enqueue_event: Callable[[_PendingEvent], None]
) -> list[Any]:
    from pynput import keyboard, mouse

    key_listener: Any
    mouse_listener: Any
    if sys.platform == "win32":
        key_listener = keyboard.Listener(
            win32_event_filter=lambda _message, event: enqueue_event(
                partial(encode_windows_key, encoder, event.time, event.scanCode, event.flags)
            )
        )
        mouse_listener = mouse.Listener(
            win32_event_filter=lambda message, event: enqueue_event(
                partial(
                    encode_windows_mouse,
                    encoder,
                    message,
                    event.time,
                    (event.pt.x, event.pt.y),
                    event.mouseData,
                    event.flags,
                )
            )
        )
    else:
        import Quartz

        get_timestamp, get_field = Quartz.CGEventGetTimestamp, Quartz.CGEventGetIntegerValueField

        def on_key(
            _proxy: object, event_type: int, event: object, _context: object, is_injected: bool
        ) -> None:
            keycode, flags = get_field(event, Quartz.kCGKeyboardEventKeycode), Quartz.CGEventGetFlags(event)
            enqueue_event(
                partial(
                    encode_macos_key, encoder, event_type, get_timestamp(event), keycode, flags, is_injected
                )
            )

        def on_mouse(
            _proxy: object, event_type: int, event: object, _context: object, is_injected: bool
        ) -> None:
            position = tuple(Quartz.CGEventGetLocation(event))
            notches = get_field(event, Quartz.kCGScrollWheelEventDeltaAxis1)
            enqueue_event(
                partial(
                    encode_macos_mouse,
                    encoder,
                    event_type,
                    get_timestamp(event),
                    position,
                    notches,
                    is_injected,
                )
            )

        key_listener, mouse_listener = keyboard.Listener(), mouse.Listener()
        key_listener._handle_message, mouse_listener._handle_message = on_key, on_mouse
    return [key_listener, mouse_listener] if encoder.captures_keys else [mouse_listener]
