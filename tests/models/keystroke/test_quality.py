"""The keystroke quality checker, on simulated typing."""

import random
from string import ascii_uppercase

import pytest

from scenes import list_keystrokes, replace_keys, retime_keys
from stillme.collectors.readers.key_logs import create_key_events
from stillme.daemon.offline.takeover.harness import simulate_dual_role_keyboard
from stillme.models.keystroke import MODALITY
from stillme.models.keystroke.channels import HOME_ROW_CODES, SPACE_CODES

QWERTY_KEYS = "QWERTYUIOPASDFGHJKLZXCVBNM"
# The letter that each layout assigns to each of QWERTY_KEYS. A dot marks a key without a letter.
LAYOUTS = {"Dvorak": "...PYFGCRLAOEUIDHTN.QJKXBM", "Colemak": "QWFPGJLUY.ARSTDHNEIZXCVBKM"}
LAYOUTS["shuffled"] = "".join(random.Random(0).sample(ascii_uppercase, 26))


def list_flaws(keys):
    """Returns the flaw, or None, of each piece in `keys`."""
    check_quality = MODALITY.create_quality_checker()
    windows = MODALITY.segment_streams([keys], MODALITY.rolling)
    return [check_quality(window) for window in windows if window.role == "piece"]


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_prose_is_accepted_on_any_layout(owner, layout):
    code_mapping = {f"Key{letter}": f"Key{key}" for letter, key in zip(layout, QWERTY_KEYS, strict=True)}
    keystrokes = list_keystrokes(owner.type_keys(2500))
    keys = create_key_events(
        (code_mapping.get(code, "Semicolon" if code != "Space" else code), *times)
        for code, *times in keystrokes
    )
    assert list_flaws(keys).count(None) >= 97


@pytest.mark.parametrize("letters", ["ASDFJKL", "HJKUIOY", "SDFGERT"])
def test_key_mashing_is_flagged_unusable(letters):
    rng, keystrokes, press_ms = random.Random(0), [], 0
    while len(keystrokes) < 500:
        start_index = rng.randrange(len(letters))
        for letter in (letters * 2)[start_index : start_index + rng.randint(2, 4)]:
            press_ms += rng.uniform(10, 50)
            keystrokes.append((f"Key{letter}", press_ms, press_ms + rng.uniform(70, 120)))
        press_ms += rng.uniform(120, 200)
    assert set(list_flaws(create_key_events(keystrokes))) == {"unusable"}


@pytest.mark.parametrize(
    "dual_role_codes",
    [SPACE_CODES, HOME_ROW_CODES, SPACE_CODES + HOME_ROW_CODES, ("KeyE", "KeyT", "KeyO", "KeyN", "Space")],
)
def test_dual_role_keys_are_not_flagged_machine(owner, dual_role_codes):
    flaws = list_flaws(simulate_dual_role_keyboard(owner.type_keys(2500), dual_role_codes))
    assert "machine" not in flaws
    assert flaws.count(None) >= 97


def test_immediate_releases_are_flagged_machine_and_numpad_input_unusable(owner):
    assert set(list_flaws(retime_keys(owner.type_keys(250), hold=lambda *_: 1))) == {"machine"}
    numpad_keys = replace_keys(owner.type_keys(250), ["Numpad1", "Numpad7", "NumpadEnter"])
    assert set(list_flaws(numpad_keys)) == {"unusable"}
