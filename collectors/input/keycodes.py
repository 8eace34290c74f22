"""Maps the physical key codes of Linux, Windows and macOS to W3C KeyboardEvent.code names."""


def _enumerate_keys(first_code: int, names: str) -> dict[int, str]:
    """Assigns codes from `first_code` to `names`. "A" means KeyA, "1" means Digit1, and "?" skips a code."""
    full_names = (
        f"{'Digit' if name.isdigit() else 'Key'}{name}" if len(name) == 1 else name for name in names.split()
    )
    return {code: name for code, name in enumerate(full_names, first_code) if name != "Key?"}


# PC scan code set 1, on which the Linux and Windows codes are both based.
_SCAN_CODE_SET_1 = _enumerate_keys(
    1,
    "Escape 1 2 3 4 5 6 7 8 9 0 Minus Equal Backspace Tab Q W E R T Y U I O P BracketLeft BracketRight "
    "Enter ControlLeft A S D F G H J K L Semicolon Quote Backquote ShiftLeft Backslash Z X C V B N M Comma "
    "Period Slash ShiftRight NumpadMultiply AltLeft Space CapsLock F1 F2 F3 F4 F5 F6 F7 F8 F9 F10 NumLock "
    "ScrollLock Numpad7 Numpad8 Numpad9 NumpadSubtract Numpad4 Numpad5 Numpad6 NumpadAdd Numpad1 Numpad2 "
    "Numpad3 Numpad0 NumpadDecimal ? ? IntlBackslash F11 F12",
)

LINUX = (
    _SCAN_CODE_SET_1
    | _enumerate_keys(
        96, "NumpadEnter ControlRight NumpadDivide PrintScreen AltRight ? Home ArrowUp PageUp ArrowLeft"
    )
    | _enumerate_keys(106, "ArrowRight End ArrowDown PageDown Insert Delete")
    | _enumerate_keys(125, "MetaLeft MetaRight ContextMenu")
)

WINDOWS_EXTENDED = 0xE000
WINDOWS = (
    _SCAN_CODE_SET_1
    | _enumerate_keys(0xE01C, "NumpadEnter ControlRight")
    | _enumerate_keys(0xE035, "NumpadDivide ShiftRight PrintScreen AltRight")
    | _enumerate_keys(
        0xE045,
        "NumLock ? Home ArrowUp PageUp ? ArrowLeft ? ArrowRight ? End ArrowDown PageDown Insert Delete",
    )
    | _enumerate_keys(0xE05B, "MetaLeft MetaRight ContextMenu")
)

MACOS = (
    _enumerate_keys(
        0,
        "A S D F H G Z X C V IntlBackslash B Q W E R Y T 1 2 3 4 6 5 Equal 9 7 Minus 8 0 BracketRight O U "
        "BracketLeft I P Enter L J Quote K Semicolon Backslash Comma Slash N M Period Tab Space Backquote "
        "Backspace ? Escape MetaRight MetaLeft ShiftLeft CapsLock AltLeft ControlLeft ShiftRight AltRight "
        "ControlRight",
    )
    | _enumerate_keys(
        0x41,
        "NumpadDecimal ? NumpadMultiply ? NumpadAdd ? NumLock ? ? ? NumpadDivide NumpadEnter",
    )
    | _enumerate_keys(0x4E, "NumpadSubtract")
    | _enumerate_keys(
        0x52, "Numpad0 Numpad1 Numpad2 Numpad3 Numpad4 Numpad5 Numpad6 Numpad7 ? Numpad8 Numpad9"
    )
    | _enumerate_keys(0x73, "Home PageUp Delete F4 End F2 PageDown F1 ArrowLeft ArrowRight ArrowDown ArrowUp")
)
