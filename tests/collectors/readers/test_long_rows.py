"""Every table reader rejects long rows and cells before it has buffered many of them."""

import gzip
import tracemalloc
import zipfile

import pyarrow
import pyarrow.parquet
import pytest

from harness import EXECUTABLE, read_samples, run_process
from stillme.collectors.readers import key_logs
from stillme.collectors.readers.datasets import read_labeled_data
from stillme.collectors.readers.parquet import read_parquet_table
from stillme.models.core.errors import StillmeError

# A header, and a row in which %b is padding.
TABLE_TEMPLATES = {
    "keystrokes": (b"key,press,hold\n", b"a%b,1000,80\n"),
    "key events": (b"key,time,direction,session\n", b"a,1000,down,1%b\n"),
    "aalto": (b"KEYCODE\tPRESS_TIME\tRELEASE_TIME\n", b"65%b\t1000\t900\n"),
    "mouse": (b"client timestamp,button,state,x,y\n", b"0,Left%b,Move,4,5\n"),
    "pen": (b"300\n", b"1 1%b 0 1\n"),
}

pytestmark = pytest.mark.slow


def write_gzipped_table(path, name, padding_bytes, row_count):
    header, row = TABLE_TEMPLATES[name]
    path.write_bytes(gzip.compress(header) + gzip.compress(row % (b" " * padding_bytes)) * row_count)
    return path


def test_rows_of_15_mib_are_rejected_under_a_memory_limit(enrolled, tmp_path):
    path = write_gzipped_table(tmp_path / "keys.csv.gz", "keystrokes", 15 * 2**20, 300)
    result = run_process("prlimit", f"--data={400 * 2**20}", EXECUTABLE, "replay", path)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "keys.csv.gz:2: the line is longer than the limit" in result.stderr


@pytest.mark.parametrize("name", TABLE_TEMPLATES)
@pytest.mark.parametrize(("padding_bytes", "row_count"), [(15 * 2**20, 30), (2**20 - 100, 200)])
def test_long_rows_use_bounded_memory(tmp_path, name, padding_bytes, row_count):
    path = write_gzipped_table(tmp_path / "table", name, padding_bytes, row_count)
    tracemalloc.start()
    try:
        with pytest.raises(StillmeError):
            read_samples(path)
        assert tracemalloc.get_traced_memory()[1] < 64 * 2**20
    finally:
        tracemalloc.stop()


def test_a_long_cell_is_accepted_in_an_unused_column(tmp_path):
    (tmp_path / "keys").write_text(f"key,press,hold,essay\na,1000,80,{'x' * 500_000}\n")
    assert len(read_samples(tmp_path / "keys")) == 2


@pytest.mark.parametrize("length", [1001, 2**20])
def test_exports_and_data_sets_have_the_same_limits(tmp_path, length):
    cell = "0" * length
    with zipfile.ZipFile(tmp_path / "export.zip", "w") as archive:
        archive.writestr("Accelerometer.csv", f"seconds_elapsed,x,y,z\n{cell},0,0,9.8\n")
    (tmp_path / "users.csv").write_text(f"user,key,press,hold\n{cell},a,1000,80\n")
    (tmp_path / "index.csv").write_text(f"speaker,session,path\n{cell},1,a.wav\n")
    for read_file in (
        lambda: read_samples(tmp_path / "export.zip"),
        lambda: read_labeled_data(tmp_path / "users.csv", "keystroke", bytes),
        lambda: read_labeled_data(tmp_path, "voice", bytes),
    ):
        with pytest.raises(StillmeError, match=r":2: .* longer than the limit"):
            read_file()


def test_the_number_of_sessions_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(key_logs, "MAX_SESSIONS", 2)
    (tmp_path / "keys").write_text("key,time,direction,session\na,1,down,1\na,2,down,2\na,3,down,3\n")
    with pytest.raises(StillmeError, match=":4: over the limit of 2 sessions"):
        read_samples(tmp_path / "keys")


def write_parquet(path, column_name, cell, row_count, **options):
    columns = {"user": "u", "session": 1, "key": "KeyA", "press_ms": 0, "hold_ms": 80, column_name: cell}
    indices = pyarrow.array([0] * row_count, pyarrow.int32())
    arrays = {name: pyarrow.DictionaryArray.from_arrays(indices, [value]) for name, value in columns.items()}
    pyarrow.parquet.write_table(
        pyarrow.table(arrays), path, compression="zstd", store_schema=False, **options
    )
    return path


@pytest.mark.parametrize("column_name", ["user", "key", "press_ms"])
@pytest.mark.parametrize(
    ("length", "row_count", "use_dictionary"), [(2**20, 4, False), (1001, 4, False), (50_000, 2000, True)]
)
def test_a_long_parquet_cell_is_rejected(tmp_path, column_name, length, row_count, use_dictionary):
    path = write_parquet(tmp_path / "t", column_name, "0" * length, row_count, use_dictionary=use_dictionary)
    with pytest.raises(StillmeError, match=f"column {column_name} .* longer than the limit"):
        read_parquet_table(path, "keystroke")


def test_an_unused_parquet_column_is_not_read(tmp_path):
    path = write_parquet(tmp_path / "t", "essay", "x" * 2**22, 4)
    assert list(read_parquet_table(path, "keystroke")) == ["u"]
