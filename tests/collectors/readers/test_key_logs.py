"""Key logs give the same keystrokes in every supported notation, and ambiguous ones are rejected."""

import csv

import pyarrow.csv
import pyarrow.parquet
import pytest

from harness import read_samples, write_recording
from scenes import list_keystrokes
from stillme.collectors.input.keycodes import LINUX
from stillme.collectors.readers.datasets import read_labeled_data
from stillme.collectors.readers.key_logs import create_key_events
from stillme.collectors.readers.key_names import parse_column_options
from stillme.collectors.readers.recording import read_recording
from stillme.collectors.simulated.subjects import Typist
from stillme.models.core.errors import StillmeError

KEYSTROKES = [
    (code, round(press), round(release))
    for code, press, release in list_keystrokes(Typist(1, gap_ms=160, hold_ms=80).type_keys(700))
    if code == "Space" or code.startswith("Key")
]
EVENTS = create_key_events(KEYSTROKES)
LINUX_KEYCODES = {code: number for number, code in LINUX.items()}


def get_character(code):
    return " " if code == "Space" else code[-1].lower()


def get_browser_keycode(code):
    return ord(get_character(code).upper())


def write_csv(path, header, rows, **csv_options):
    with path.open("w", newline="") as file:
        csv.writer(file, **csv_options).writerows([header.split(","), *rows])
    return path


def create_rows(encode_key=str, encode_time=int):
    """Returns KEYSTROKES as (key, press, hold) rows."""
    return [
        (encode_key(code), encode_time(press), encode_time(release) - encode_time(press))
        for code, press, release in KEYSTROKES
    ]


def assert_keystrokes_match(keys):
    actual = list_keystrokes(keys)
    assert [
        (code, round(press - actual[0][1]), round(release - press)) for code, press, release in actual
    ] == [(code, press - KEYSTROKES[0][1], release - press) for code, press, release in KEYSTROKES]


@pytest.mark.parametrize(
    ("header", "rows", "columns"),
    [
        ("key,press_ms,hold_ms", create_rows(), ""),
        ("Key,Press Time,Hold Time", create_rows(get_character), ""),
        (
            "key,press,hold",
            create_rows(get_browser_keycode, lambda ms: 1_700_000_000_000_000 + ms * 1000),
            "",
        ),
        (
            "key,press (s),release (s)",
            [(code, down / 1000, f"{up / 1000:.6E}") for code, down, up in KEYSTROKES],
            "",
        ),
        (
            "code,timestamp,event",
            [(event.code, event.t, "keydown" if event.down else "keyup") for event in EVENTS],
            "",
        ),
        (
            "Taste,Start,Dauer",
            create_rows(LINUX_KEYCODES.get),
            "key=Taste, press=start,hold=Dauer,keys=linux",
        ),
        (
            "key,press_ms,hold_ms",
            [(code, down / 1e3, (up - down) / 1e3) for code, down, up in KEYSTROKES],
            "unit=s",
        ),
    ],
    ids=["codes", "characters", "keycodes in microseconds", "seconds", "events", "named", "misnamed"],
)
def test_every_notation_gives_the_same_keystrokes(tmp_path, header, rows, columns):
    assert_keystrokes_match(
        read_recording(write_csv(tmp_path / "log", header, rows), bytes, parse_column_options(columns))
    )


@pytest.mark.parametrize(
    ("header", "rows", "expected_error"),
    [
        ("key,press,hold", create_rows(LINUX_KEYCODES.get), "the keys are numeric; specify"),
        ("key,press,hold", create_rows(lambda code: f"k_{code}"), "most keys, such as 'k_.*are unknown"),
        (
            "key,press_ms,hold_ms",
            [(code, press / 1e3, hold / 1e3) for code, press, hold in create_rows()],
            "press_ms.*unit=s",
        ),
        (
            "key,press_ms,hold_ms",
            [(code, press, hold / 1e3) for code, press, hold in create_rows()],
            "hold_ms gives a median hold time of 0.0",
        ),
        (
            "user,key,press,hold",
            [(index // 300, *row) for index, row in enumerate(create_rows())],
            "multiple users",
        ),
        ("Taste,Start,Dauer", create_rows(), "--columns"),
    ],
)
def test_ambiguous_key_log_is_rejected_with_cause(tmp_path, header, rows, expected_error):
    with pytest.raises(StillmeError, match=expected_error):
        read_samples(write_csv(tmp_path / "log", header, rows))


@pytest.mark.parametrize("resolution_ms", [100, 1000, 10**7])
@pytest.mark.parametrize("layout", ["BB-MAS", "Aalto"])
def test_rounded_times_are_rejected(tmp_path, resolution_ms, layout):
    def round_timestamp(milliseconds):
        return (1_492_193_381_538 + round(milliseconds)) // resolution_ms * resolution_ms

    if layout == "Aalto":
        header, rows = (
            "KEYCODE,PRESS_TIME,RELEASE_TIME",
            [(get_browser_keycode(key), *map(round_timestamp, times)) for key, *times in KEYSTROKES],
        )
    else:
        header, rows = (
            "key,direction,time",
            [(event.code, int(not event.down), round_timestamp(1000 * event.t)) for event in EVENTS],
        )
    with pytest.raises(StillmeError, match="rounded to a tenth of a second or more"):
        read_samples(write_csv(tmp_path / "log", header, rows))


def test_invalid_aalto_rows_are_skipped_up_to_a_limit(tmp_path, caplog):
    header, rows = (
        "PRESS_TIME,RELEASE_TIME,LETTER,KEYCODE",
        [(*times, "x", get_browser_keycode(key)) for key, *times in KEYSTROKES],
    )
    invalid_rows = [(1, 2, ""), ("", 65), (1, 2, "a", "")]
    assert_keystrokes_match(
        read_samples(write_csv(tmp_path / "few", header, rows[:9] + invalid_rows + rows[9:], delimiter="\t"))
    )
    assert f"skipped 3 of {len(rows) + 3} rows" in caplog.text
    assert "few:11: 3 columns" in caplog.text
    with pytest.raises(StillmeError, match=r"many:2: .* 60 of \d+ rows are invalid"):
        read_samples(write_csv(tmp_path / "many", header, invalid_rows * 20 + rows, delimiter="\t"))


@pytest.mark.parametrize("file_format", ["csv", "parquet"])
@pytest.mark.parametrize(
    ("encode_key", "unit"), [(get_character, ""), (get_browser_keycode, ""), (str, "unit=s")]
)
def test_multi_user_table_is_read_as_a_dataset(tmp_path, file_format, encode_key, unit):
    session_rows = [
        (code, press / 1000, hold / 1000) if unit else (code, press, hold)
        for code, press, hold in create_rows(encode_key)
    ]
    rows = [
        (user, session, *row)
        for user in "ab"
        for session in (10, 2)
        for row in session_rows[: 9000 // session**2]
    ]
    path = write_csv(tmp_path / "team.csv", "user,session,key,press_ms,hold_ms", rows)
    if file_format == "parquet":
        pyarrow.parquet.write_table(pyarrow.csv.read_csv(path), path := tmp_path / "team.parquet")
    (dataset,) = read_labeled_data(path, "keystroke", bytes, columns=parse_column_options(unit)).datasets
    assert {user: len(sessions) for user, sessions in dataset.subjects.items()} == {"a": 2, "b": 2}
    assert_keystrokes_match(dataset.subjects["b"][0])
    if unit:
        with pytest.raises(StillmeError, match="--columns unit=s"):
            read_labeled_data(path, "keystroke", bytes)


def test_commands_accept_the_columns_option(stillme, tmp_path):
    log_path, native_path = (
        write_csv(tmp_path / "log", "k,a,b", create_rows()),
        write_recording(tmp_path / "native", EVENTS),
    )
    columns = ("--columns", "key=k,press=a,hold=b")
    assert stillme("enroll", "--from", log_path, *columns).status == 0
    assert stillme("replay", log_path, *columns, "--expect", "trusted").status == 0
    rows = stillme(
        "compare",
        "--enroll",
        native_path,
        "--probe",
        log_path,
        native_path,
        "--pool",
        "all",
        *columns,
        "--json",
    ).json
    assert rows[0]["llr"] == rows[1]["llr"]
    assert "unknown field `tast`" in stillme("replay", log_path, "--columns", "tast=k").error
