"""Polls the session state on macOS and Windows."""

import asyncio
import ctypes
import sys
from collections.abc import Callable, Mapping
from typing import NoReturn

from ...models.core.errors import StillmeError
from .state import SessionState, StateCallback

POLL_SECONDS = 0.5
_WTS_CURRENT_SESSION, _WTS_SESSION_INFO_EX = -1, 25
_WTS_ACTIVE, _WTS_SESSIONSTATE_LOCK = 0, 0


class PolledSession:
    """The `Session` implementation for macOS and Windows."""

    async def follow(self, on_state: StateCallback, on_unlock_signal: Callable[[bool], object]) -> NoReturn:
        while True:
            state = _read_state()
            on_state(is_locked=state.is_locked, is_active=state.is_active)
            await asyncio.sleep(POLL_SECONDS)

    async def lock(self) -> None:
        if sys.platform == "win32":
            ctypes.windll.user32.LockWorkStation()
        if sys.platform == "darwin":
            ctypes.CDLL("/System/Library/PrivateFrameworks/login.framework/login").SACLockScreenImmediate()


def parse_macos_state(properties: Mapping[str, object]) -> SessionState:
    """Parses the result of CGSessionCopyCurrentDictionary."""
    return SessionState(
        is_locked=bool(properties.get("CGSSessionScreenIsLocked")),
        is_active=bool(properties.get("kCGSSessionOnConsoleKey")),
    )


def parse_windows_state(session_info: bytes) -> SessionState:
    """Parses a WTSINFOEXW: the level, padding, session ID, connection state and flags, of 4 bytes each."""
    connection_state, flags = (
        int.from_bytes(session_info[offset : offset + 4], "little") for offset in (12, 16)
    )
    return SessionState(is_locked=flags == _WTS_SESSIONSTATE_LOCK, is_active=connection_state == _WTS_ACTIVE)


def _read_state() -> SessionState:
    if sys.platform == "win32":
        wtsapi, buffer, byte_count = ctypes.windll.wtsapi32, ctypes.c_void_p(), ctypes.c_ulong()
        if wtsapi.WTSQuerySessionInformationW(
            None, _WTS_CURRENT_SESSION, _WTS_SESSION_INFO_EX, ctypes.byref(buffer), ctypes.byref(byte_count)
        ):
            session_info = ctypes.string_at(buffer, byte_count.value)
            wtsapi.WTSFreeMemory(buffer)
            return parse_windows_state(session_info)
    if sys.platform == "darwin":
        import Quartz

        if properties := Quartz.CGSessionCopyCurrentDictionary():
            return parse_macos_state(properties)
    raise StillmeError("cannot follow the screen lock: stillme is not running in a desktop session")
