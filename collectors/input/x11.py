"""Reads key and pointer events, with the server's timestamps, from X11's RECORD extension."""

import socket
import struct
import time
from collections.abc import Iterator

from Xlib import X
from Xlib.display import Display
from Xlib.ext import record

from . import keycodes
from .event_encoder import BATCH_SECONDS, InputEventEncoder

_KEYCODE_OFFSET, _SEND_EVENT_FLAG, _RECORD_ENABLE_CONTEXT = 8, 0x80, 5
_BUTTON_NAMES = {1: "left", 2: "middle", 3: "right"}
_NOTCHES_BY_BUTTON = {4: 1, 5: -1, 6: 0, 7: 0}
# A reply's header has the same size as each event in the reply.
_EVENT_STRUCT = struct.Struct("=BBxxI12xhh8x")
_EMPTY_RECORD_RANGE = dict.fromkeys(
    ("core_requests", "core_replies", "delivered_events", "errors"), (0, 0)
) | {
    "ext_requests": (0, 0, 0, 0),
    "ext_replies": (0, 0, 0, 0),
    "client_started": False,
    "client_died": False,
}


def capture_events(encoder: InputEventEncoder) -> Iterator[None]:
    """Passes events to `encoder`. Yields once capture has started, and then after each batch."""
    display = Display()
    first_event_type = X.KeyPress if encoder.captures_keys else X.ButtonPress
    record_range = _EMPTY_RECORD_RANGE | {"device_events": (first_event_type, X.MotionNotify)}
    context = display.record_create_context(0, [record.AllClients], [record_range])
    display.sync()
    # Read the socket directly from here on: python-xlib takes 100 times as long to parse an event.
    connection: socket.socket = display.display.socket
    opcode = display.display.get_extension_major(record.extname)
    connection.setblocking(True)
    connection.sendall(struct.pack("=BBHI", opcode, _RECORD_ENABLE_CONTEXT, 2, context))
    while data := connection.recv(2**16):
        if missing_byte_count := -len(data) % _EVENT_STRUCT.size:
            data += connection.recv(missing_byte_count, socket.MSG_WAITALL)
        has_motion = _encode_events(data, encoder)
        yield
        if has_motion:
            time.sleep(BATCH_SECONDS)


def _encode_events(data: bytes, encoder: InputEventEncoder) -> bool:
    """Passes the events in `data` to `encoder`, and returns whether any was a pointer motion."""
    has_motion = False
    for flagged_type, detail, time_ms, x, y in _EVENT_STRUCT.iter_unpack(data):
        event_type, is_injected = flagged_type & ~_SEND_EVENT_FLAG, flagged_type >= _SEND_EVENT_FLAG
        t = time_ms / 1000
        if event_type == X.MotionNotify:
            has_motion = True
            encoder.add_position(t, x, y, is_injected)
        elif event_type in (X.KeyPress, X.KeyRelease):
            encoder.add_key(
                t, keycodes.LINUX.get(detail - _KEYCODE_OFFSET), event_type == X.KeyPress, is_injected
            )
        elif event_type == X.ButtonPress and detail in _NOTCHES_BY_BUTTON:
            encoder.add_scroll(t, _NOTCHES_BY_BUTTON[detail], is_injected)
        elif event_type in (X.ButtonPress, X.ButtonRelease) and detail not in _NOTCHES_BY_BUTTON:
            encoder.add_button(
                t, _BUTTON_NAMES.get(detail, "other"), event_type == X.ButtonPress, is_injected
            )
        elif not event_type:
            raise OSError("the X server rejected the RECORD request")
    return has_motion
