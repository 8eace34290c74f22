"""Reading the Aalto and BB-MAS keystroke data sets, from their original files and from Parquet."""

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from harness import read_samples
from stillme.collectors.readers.datasets import read_labeled_data
from stillme.collectors.readers.parquet import read_parquet_table
from stillme.models.core.errors import StillmeError
from stillme.models.core.samples import Key
from stillme.models.keystroke import MODALITY
from stillme.models.keystroke.layout import GAP, HOLD, KEY

BBMAS_CSV = 'EID,key,direction,time\n0,LSHIFT,0,1000\n1,"""",0,1100\n2,",",1,1250\n'
BBMAS_KEYS = [Key(1, "ShiftLeft", True), Key(1.1, "Quote", True), Key(1.25, "Comma", False)]


@pytest.mark.parametrize(
    "text",
    [
        BBMAS_CSV,
        "My typing\n\n" + BBMAS_CSV.upper().replace("\n1", "\n,,,\n1"),
        'time;Key;direction;\n1000;lshift;0;\n1100,0;"""";0;\n1250;,;1;\n',
        BBMAS_CSV.replace(",1000", ",1970-01-01 00:00:01.000").replace(",1100", ",1970-01-01T00:00:01.1Z"),
    ],
)
def test_bbmas_csv_variants_give_the_same_events(tmp_path, text):
    (tmp_path / "User1.csv").write_text(text)
    assert read_samples(tmp_path / "User1.csv") == BBMAS_KEYS


@pytest.mark.parametrize(
    ("row", "expected_error"),
    [
        ("3,a,0,1.49219E+12", "spreadsheet"),
        ("3,a,0,900", "time runs backwards"),
        ("3,a,2,1300", "direction must be"),
        ("3,a,NaN,1300", "direction must be 0"),
        ("3,a", "2 columns where the header has 4"),
    ],
)
def test_invalid_row_error_has_line_number_and_cause(tmp_path, row, expected_error):
    (tmp_path / "User1.csv").write_text(BBMAS_CSV + row)
    with pytest.raises(StillmeError, match=rf"User1\.csv:5: .*{expected_error}"):
        read_samples(tmp_path / "User1.csv")


def test_aalto_rows_are_sorted_and_quotes_are_literal(tmp_path):
    rows = ["PRESS_TIME\tRELEASE_TIME\tLETTER\tKEYCODE", '1100\t1200\t"\t222', "1000\t1300\tSHIFT\t16"]
    (tmp_path / "9_keystrokes.txt").write_text("\n".join(rows))
    expected = [
        Key(1, "Shift", True),
        Key(1.1, "Quote", True),
        Key(1.2, "Quote", False),
        Key(1.3, "Shift", False),
    ]
    assert read_samples(tmp_path / "9_keystrokes.txt") == expected


@pytest.mark.parametrize(
    ("dataset_name", "subject_id", "file_name"),
    [("aalto", "5", "5_keystrokes.txt"), ("aalto", "7", "7_keystrokes.txt"), ("bbmas", "2", "User2.csv")],
)
def test_original_files_match_the_parquet_tables(data, dataset_name, subject_id, file_name):
    table_sessions = read_parquet_table(data / "keystroke" / f"{dataset_name}.parquet", "keystroke")[
        subject_id
    ]
    table_features, original_features = (
        np.concatenate([window.data for window in MODALITY.segment_streams(streams)])[:500]
        for streams in (table_sessions, [read_samples(data / "originals" / dataset_name / file_name)])
    )
    np.testing.assert_array_equal(table_features[:, [KEY, HOLD]], original_features[:, [KEY, HOLD]])
    # The tables do not keep the pauses between sentences.
    assert np.mean(table_features[:, GAP] == original_features[:, GAP]) > 0.96


def test_original_file_names_give_the_same_subject_ids_as_the_tables(data):
    (aalto,) = read_labeled_data(data / "originals" / "aalto", "keystroke", bytes).datasets
    assert list(aalto.subjects) == ["5", "7"]


@pytest.mark.parametrize(
    ("column_overrides", "expected_error"),
    [
        ({"hold_ms": [float("nan")]}, "row 1: hold_ms is empty or NaN"),
        ({"press_ms": ["soon"]}, "must hold numbers"),
    ],
)
def test_invalid_parquet_column_is_rejected(tmp_path, column_overrides, expected_error):
    columns = {"user": [1], "session": [0], "key": ["KeyA"], "press_ms": [0], "hold_ms": [90]}
    pyarrow.parquet.write_table(pyarrow.table(columns | column_overrides), tmp_path / "t.parquet")
    with pytest.raises(StillmeError, match=expected_error):
        read_parquet_table(tmp_path / "t.parquet", "keystroke")
