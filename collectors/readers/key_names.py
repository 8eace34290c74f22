"""Converts the key names and key codes in key logs to W3C codes, and parses `--columns`."""

from collections import Counter
from collections.abc import Callable, Sequence
from string import ascii_uppercase
from typing import Literal

import msgspec

from ...models.core.errors import StillmeError
from ..input.keycodes import LINUX

type KeyEncoding = Literal["names", "browser", "linux"]
type TimeUnit = Literal["s", "ms", "us", "ns"]

UNKNOWN_KEY = "Unidentified"
# Shorter tables are exempt from the statistical checks on keys and times.
MIN_ROWS_TO_CHECK = 20

BROWSER_KEYCODES = {
    **{ord(letter): f"Key{letter}" for letter in ascii_uppercase},
    **{48 + digit: f"Digit{digit}" for digit in range(10)},
    **{96 + digit: f"Numpad{digit}" for digit in range(10)},
    8: "Backspace",
    9: "Tab",
    13: "Enter",
    16: "Shift",
    17: "Control",
    18: "Alt",
    20: "CapsLock",
    27: "Escape",
    32: "Space",
    33: "PageUp",
    34: "PageDown",
    35: "End",
    36: "Home",
    37: "ArrowLeft",
    38: "ArrowUp",
    39: "ArrowRight",
    40: "ArrowDown",
    46: "Delete",
    91: "MetaLeft",
    92: "MetaRight",
    106: "NumpadMultiply",
    107: "NumpadAdd",
    109: "NumpadSubtract",
    110: "NumpadDecimal",
    111: "NumpadDivide",
    59: "Semicolon",
    61: "Equal",
    173: "Minus",
    186: "Semicolon",
    187: "Equal",
    188: "Comma",
    189: "Minus",
    190: "Period",
    191: "Slash",
    192: "Backquote",
    219: "BracketLeft",
    220: "Backslash",
    221: "BracketRight",
    222: "Quote",
    226: "IntlBackslash",
}
_US_LAYOUT_CHARACTERS = {
    **{f"Key{letter}": letter for letter in ascii_uppercase},
    **{f"Digit{digit}": f"{digit}{shifted}" for digit, shifted in enumerate(")!@#$%^&*(")},
    "Minus": "-_",
    "Equal": "=+",
    "BracketLeft": "[{",
    "BracketRight": "]}",
    "Backslash": "\\|",
    "Semicolon": ";:",
    "Quote": "'\"",
    "Comma": ",<",
    "Period": ".>",
    "Slash": "/?",
    "Backquote": "`~",
}
_CODES_BY_NAME = {
    **{code.upper(): code for code in (*LINUX.values(), *BROWSER_KEYCODES.values())},
    **{character: code for code, characters in _US_LAYOUT_CHARACTERS.items() for character in characters},
    **{f"NUM{digit}": f"Numpad{digit}" for digit in range(10)},
    **{name.upper(): f"Arrow{name}" for name in ("Left", "Right", "Up", "Down")},
    **{name.upper(): f"Numpad{name}" for name in ("Decimal", "Add", "Subtract", "Multiply", "Divide")},
    **{
        f"{side[0]}{name}": f"{key}{side}"
        for side in ("Left", "Right")
        for name, key in (
            ("SHIFT", "Shift"),
            ("CTRL", "Control"),
            ("ALT", "Alt"),
            ("MENU", "Alt"),
            ("WIN", "Meta"),
        )
    },
    "RETURN": "Enter",
    " ": "Space",
    "SPACEBAR": "Space",
    "BACK": "Backspace",
    "CTRL": "Control",
    "CAPITAL": "CapsLock",
    "ESC": "Escape",
    "DEL": "Delete",
}


class ColumnOptions(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The value of `--columns`: lowercase column names, the time unit and the key encoding.

    A field that is None is detected from the table.
    """

    key: str | None = None
    press: str | None = None
    hold: str | None = None
    release: str | None = None
    time: str | None = None
    direction: str | None = None
    user: str | None = None
    session: str | None = None
    unit: TimeUnit | None = None
    keys: KeyEncoding | None = None


DEFAULT_COLUMN_OPTIONS = ColumnOptions()


def parse_column_options(text: str | None) -> ColumnOptions:
    """Parses a value of `--columns`, such as `key=Taste,press=Start,unit=s`."""
    pairs = (part.lower().partition("=") for part in (text or "").split(",") if part.strip())
    try:
        return msgspec.convert({name.strip(): value.strip() or 0 for name, _, value in pairs}, ColumnOptions)
    except msgspec.ValidationError as error:
        raise StillmeError(
            f"--columns: {error}. Expected NAME=VALUE pairs for "
            f"{', '.join(ColumnOptions.__struct_fields__)}; "
            "unit is s, ms, us or ns, and keys is names, browser or linux"
        ) from None


def _decode_key_name(cell: str) -> str:
    return _CODES_BY_NAME.get(cell.strip().upper() or cell[:1], UNKNOWN_KEY)


def _create_keycode_decoder(codes_by_number: dict[int, str]) -> Callable[[str], str]:
    codes_by_text = {str(number): code for number, code in codes_by_number.items()}
    return lambda cell: codes_by_text.get(cell.strip().removesuffix(".0"), UNKNOWN_KEY)


_DECODERS = {
    "names": _decode_key_name,
    "browser": _create_keycode_decoder(BROWSER_KEYCODES),
    "linux": _create_keycode_decoder(LINUX),
}


def select_key_decoder(
    first_cells: Sequence[str], encoding: KeyEncoding | None, origin: object
) -> Callable[[str], str]:
    """Returns a function that converts a cell of the key column to a W3C code.

    If `encoding` is None, it is detected from `first_cells`.
    """
    numeric_count = sum(
        len(cell.strip()) > 1 and cell.strip().removesuffix(".0").isdecimal() for cell in first_cells
    )
    if encoding is None and numeric_count > len(first_cells) / 2:
        # In prose, the most common keys decode to Space and letters only with browser or Windows key codes.
        common_codes = [_DECODERS["browser"](cell) for cell, _ in Counter(first_cells).most_common(8)]
        if "Space" not in common_codes or sum(code.startswith("Key") for code in common_codes) < 4:
            raise StillmeError(
                f"{origin}: the keys are numeric; specify --columns keys=browser or keys=linux"
            )
        encoding = "browser"
    decode_key = _DECODERS[encoding or "names"]
    unknown_cells = [cell for cell in first_cells if decode_key(cell) == UNKNOWN_KEY]
    if len(first_cells) >= MIN_ROWS_TO_CHECK and len(unknown_cells) > len(first_cells) / 2:
        raise StillmeError(
            f"{origin}: most keys, such as {unknown_cells[0][:40]!r}, are unknown. Expected W3C codes, "
            "characters of the US layout, or numbers with --columns keys=browser or keys=linux"
        )
    return decode_key
