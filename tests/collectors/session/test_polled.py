"""Parsing of the session state that macOS and Windows report."""

import ctypes

import pytest

from stillme.collectors.session.polled import parse_macos_state, parse_windows_state

# From wtsapi32.h. The types have Windows' widths, which ctypes.wintypes lacks on other platforms.
DWORD, LONG, WCHAR, LARGE_INTEGER = ctypes.c_uint32, ctypes.c_int32, ctypes.c_uint16, ctypes.c_int64
WINSTATIONNAME_LENGTH, USERNAME_LENGTH, DOMAIN_LENGTH = 32, 20, 17
WTS_ACTIVE, WTS_DISCONNECTED = 0, 4
WTS_SESSIONSTATE_LOCK, WTS_SESSIONSTATE_UNLOCK = 0, 1


class WtsInfoExLevel1(ctypes.Structure):
    """WTSINFOEX_LEVEL1_W."""

    _fields_ = (
        ("SessionId", DWORD),
        ("SessionState", ctypes.c_int),
        ("SessionFlags", LONG),
        ("WinStationName", WCHAR * (WINSTATIONNAME_LENGTH + 1)),
        ("UserName", WCHAR * (USERNAME_LENGTH + 1)),
        ("DomainName", WCHAR * (DOMAIN_LENGTH + 1)),
        ("LogonTime", LARGE_INTEGER),
        ("ConnectTime", LARGE_INTEGER),
        ("DisconnectTime", LARGE_INTEGER),
        ("LastInputTime", LARGE_INTEGER),
        ("CurrentTime", LARGE_INTEGER),
        ("IncomingBytes", DWORD),
        ("OutgoingBytes", DWORD),
        ("IncomingFrames", DWORD),
        ("OutgoingFrames", DWORD),
        ("IncomingCompressedBytes", DWORD),
        ("OutgoingCompressedBytes", DWORD),
    )


class WtsInfoEx(ctypes.Structure):
    """WTSINFOEXW. In the header, `Data` is a union with this one member."""

    _fields_ = (("Level", DWORD), ("Data", WtsInfoExLevel1))


@pytest.mark.parametrize("is_active", [False, True])
@pytest.mark.parametrize("is_locked", [False, True])
def test_windows_state_is_parsed_from_the_documented_struct_layout(is_locked, is_active):
    session = WtsInfoExLevel1(
        SessionId=7,
        SessionState=WTS_ACTIVE if is_active else WTS_DISCONNECTED,
        SessionFlags=WTS_SESSIONSTATE_LOCK if is_locked else WTS_SESSIONSTATE_UNLOCK,
        WinStationName=tuple(map(ord, "Console")),
    )
    state = parse_windows_state(bytes(WtsInfoEx(Level=1, Data=session)))
    assert (state.is_locked, state.is_active) == (is_locked, is_active)


def test_macos_state_is_parsed_from_the_session_dictionary():
    assert parse_macos_state({"kCGSSessionOnConsoleKey": True}).pause_reason is None
    assert parse_macos_state({"kCGSSessionOnConsoleKey": True, "CGSSessionScreenIsLocked": 1}).is_locked
