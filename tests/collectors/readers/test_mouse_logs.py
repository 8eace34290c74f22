"""Reading pointer position logs in the SapiMouse and Balabit formats."""

import pytest

from harness import read_samples
from stillme.models.core.errors import StillmeError
from stillme.models.core.samples import Mouse

ROWS = [
    (0, "NoButton", "Move", 100, 200),
    (16, "NoButton", "Move", 103, 199),
    (32, "Left", "Pressed", 104, 199),
    (48, "NoButton", "Drag", 104, 205),
    (125, "Left", "Released", 104, 205),
    (250, "Scroll", "Down", 0, 0),
    (266, "NoButton", "Move", 65535, 65535),
    (282, "NoButton", "Move", 700, 10),
    (298, "NoButton", "Move", 702, 10),
]
EXPECTED_SAMPLES = [
    Mouse(0.016, 3, -1),
    Mouse(0.032, 1, 0),
    Mouse(0.032, button="left", down=True),
    Mouse(0.048, 0, 6),
    Mouse(0.125, button="left", down=False),
    Mouse(0.25, scroll=-1),
    Mouse(0.298, 2, 0),
]
SAPIMOUSE_CSV = "client timestamp,button,state,x,y\n" + "".join(
    ",".join(map(str, row)) + "\n" for row in ROWS
)
BALABIT_CSV = "record timestamp,client timestamp,button,state,x,y\n" + "".join(
    ",".join(map(str, (t / 900, t / 1000, *other_cells))) + "\n" for t, *other_cells in ROWS
)


def parse_mouse_log(tmp_path, text):
    (tmp_path / "session").write_text(text)
    return read_samples(tmp_path / "session")


@pytest.mark.parametrize(
    "text",
    [
        SAPIMOUSE_CSV,
        BALABIT_CSV,
        BALABIT_CSV.replace(",", ";").replace(".", ","),
        f"My session\n\n{SAPIMOUSE_CSV.upper()}\n,,,,\n",
    ],
)
def test_positions_are_read_as_movement_in_seconds_or_milliseconds(tmp_path, text):
    assert parse_mouse_log(tmp_path, text) == EXPECTED_SAMPLES


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        (SAPIMOUSE_CSV.replace("Drag", "Hover"), ":5: state must be"),
        (SAPIMOUSE_CSV.replace("103", "many"), ":3: x is not a number"),
        (SAPIMOUSE_CSV.replace("700", "1.700"), ":9: x and y must have no thousands separator"),
        (SAPIMOUSE_CSV.replace("282", "9282"), ":10: time runs backwards"),
        (
            SAPIMOUSE_CSV.replace(",NoButton", "000,NoButton")
            .replace(",Left", "000,Left")
            .replace(",Scr", "000,Scr"),
            "seconds or milli",
        ),
        (
            '{"stillme": 1}\n{"t": 1, "type": "mouse", "x": 3, "y": 4}',
            ":2: a mouse sample needs `dx` and `dy`",
        ),
        (
            '{"stillme": 1}\n{"t": 1, "type": "mouse", "button": "left"}',
            ":2: `button` and `down` must come together",
        ),
    ],
)
def test_invalid_input_is_rejected_with_line_number_and_cause(tmp_path, text, expected_error):
    with pytest.raises(StillmeError, match=expected_error):
        parse_mouse_log(tmp_path, text)
