"""The columns and key indices of a raw keystroke window.

A raw window is [keystrokes, 3], in press order. Its columns are KEY (an index into KEY_CODES), GAP (seconds
since the previous press) and HOLD (seconds from press to release).
"""

from string import ascii_uppercase, digits

KEY, GAP, HOLD = range(3)

MIN_VALID_HOLD_SECONDS = 0.012
"""No finger is faster. Shorter holds come from dual-role keys, which send press and release together."""

# Stored bundles depend on these indices, so only append. Unlisted keys map to index 0.
KEY_CODES = (
    "Unidentified",
    *(f"Key{letter}" for letter in ascii_uppercase),
    *(f"Digit{digit}" for digit in digits),
    *(f"Numpad{digit}" for digit in digits),
    *(f"{key}{side}" for key in ("Shift", "Control", "Alt", "Meta") for side in ("", "Left", "Right")),
    *(f"Arrow{direction}" for direction in ("Left", "Right", "Up", "Down")),
    *("Space", "Backspace", "Delete", "Enter", "Tab", "CapsLock", "Escape", "Home", "End"),
    *("PageUp", "PageDown", "Period", "Comma", "Quote", "Semicolon", "Slash", "Minus", "Equal"),
    *("Backslash", "Backquote", "BracketLeft", "BracketRight", "IntlBackslash"),
    *(f"Numpad{key}" for key in ("Decimal", "Add", "Subtract", "Multiply", "Divide", "Enter")),
)
_INDEX_BY_CODE = {code.lower(): index for index, code in enumerate(KEY_CODES)}
_PROSE_NON_LETTER_CODES = ("Space", "Backspace", "Delete", "Period", "Comma", "Quote")


def get_key_index(code: str) -> int:
    """Returns the index of `code` in KEY_CODES, ignoring case, or 0 if it is not listed."""
    return _INDEX_BY_CODE.get(code.lower(), 0)


def is_prose_key(code: str) -> bool:
    return code.startswith(("Key", "Shift")) or code in _PROSE_NON_LETTER_CODES
