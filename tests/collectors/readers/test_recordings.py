"""The native recording format, format detection, and directories of recordings."""

import gzip
import io
import os
import tracemalloc
from contextlib import suppress
from itertools import pairwise

import numpy as np
import pytest
import soundfile
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from harness import read_samples, write_recording
from stillme.collectors.readers.recording import read_recording
from stillme.models.core.errors import StillmeError
from stillme.models.core.samples import Audio, Imu, Key, Pen, Pointer, Screen

HEADER_LINE = '{"stillme": 1}\n'
PRESS_LINE = '{"t": 1, "type": "key", "code": "KeyH", "down": true}\n'
ENCRYPTION_KEY = bytes(range(32))
SAMPLES_OF_EVERY_TYPE = [
    Key(0.0, "KeyH", True),
    Imu(1.2, (0.1, 9.7, 1.2), (0.0, 0.1, 0.0)),
    Pen(2.5, 315, 802, True, pressure=0.43),
    Audio(3.0, 16000, b"\x01\x02"),
    Pointer(9.0),
    Screen(60.0, True),
]


@pytest.mark.parametrize(
    ("name", "key"), [("plain.jsonl", None), ("compressed.jsonl.gz", None), ("encrypted", ENCRYPTION_KEY)]
)
def test_recording_round_trips_and_has_owner_only_permissions(tmp_path, name, key):
    path = write_recording(tmp_path / name, SAMPLES_OF_EVERY_TYPE, key)
    assert read_samples(path, key) == SAMPLES_OF_EVERY_TYPE
    assert (b"KeyH" in path.read_bytes()) == (name == "plain.jsonl")
    assert path.stat().st_mode & 0o077 == 0


def test_crlf_byte_order_mark_and_blank_lines_are_ignored(tmp_path):
    (tmp_path / "r").write_bytes(
        f"\n{HEADER_LINE}\n  \n{PRESS_LINE.strip()}".replace("\n", "\r\n").encode("utf-8-sig")
    )
    assert read_samples(tmp_path / "r") == [Key(1, "KeyH", True)]


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ("", "r: the file is empty"),
        (HEADER_LINE, "r: the recording holds no samples"),
        (PRESS_LINE, "r:1: a recording must start with"),
        ('{"stillme": 2}\n' + PRESS_LINE, "r:1: recording version 2 is unknown"),
        ("hello", "r:1: not a recording"),
        (HEADER_LINE + PRESS_LINE + PRESS_LINE[:30], "r:3: .*truncated"),
        (HEADER_LINE + PRESS_LINE + "\n" + PRESS_LINE.replace("1", "0.5"), "r:4: time runs backwards"),
        (HEADER_LINE + PRESS_LINE.replace("1", "NaN"), "r:2: NaN and infinity"),
        (HEADER_LINE + PRESS_LINE.replace("1", "1e999"), "r:2: .*out of range"),
        (HEADER_LINE + PRESS_LINE.replace('"key"', '"nose"'), "r:2: .*nose"),
        (HEADER_LINE + PRESS_LINE.replace(', "down": true', ""), "r:2: .*missing.*down"),
        (HEADER_LINE + PRESS_LINE.replace("KeyH", "h"), "r:2: `code` must be a W3C"),
        # The stack size determines which of the two errors is raised first.
        pytest.param(
            HEADER_LINE + '{"x": ' + "[" * 100_000, "r:2: (nested too deeply|.*truncated)", id="deep"
        ),
        pytest.param(HEADER_LINE + "x" * 17 * 2**20, "r:2: the line is longer", id="long"),
        pytest.param(HEADER_LINE + "\n" * 200_000, "r:100002: .* blank lines", id="blank"),
    ],
)
def test_invalid_recording_is_rejected_with_line_number_and_cause(tmp_path, text, expected_error):
    (tmp_path / "r").write_text(text)
    with pytest.raises(StillmeError, match=expected_error):
        read_samples(tmp_path / "r")


def test_a_truncated_gzip_file_is_rejected(tmp_path):
    (tmp_path / "r").write_bytes(gzip.compress((HEADER_LINE + PRESS_LINE * 9).encode())[:-9])
    with pytest.raises(StillmeError, match=r"r:\d+: the compressed data are truncated"):
        read_samples(tmp_path / "r")


def test_encrypted_recording_rejects_a_wrong_key(tmp_path):
    with pytest.raises(StillmeError, match="r: wrong key"):
        read_samples(write_recording(tmp_path / "r", SAMPLES_OF_EVERY_TYPE, ENCRYPTION_KEY), os.urandom(32))


def test_any_change_to_an_encrypted_recording_is_detected(tmp_path, caplog):
    path = write_recording(tmp_path / "r", SAMPLES_OF_EVERY_TYPE, ENCRYPTION_KEY)
    original = path.read_bytes()
    flipped = [
        original[:offset] + bytes([original[offset] ^ 1]) + original[offset + 1 :]
        for offset in range(len(original))
    ]
    without_end_marker = original[:-20]
    for damaged in {*flipped, *(original[:offset] for offset in range(len(original))), original + b"\0"} - {
        without_end_marker
    }:
        path.write_bytes(damaged)
        with pytest.raises(StillmeError):
            read_samples(path, ENCRYPTION_KEY)
    caplog.clear()
    path.write_bytes(without_end_marker)
    assert read_samples(path, ENCRYPTION_KEY) == SAMPLES_OF_EVERY_TYPE
    assert "has no end marker" in caplog.text


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from([HEADER_LINE, "EID,key,direction,time\n", "KEYCODE\tPRESS_TIME\tRELEASE_TIME\n"]),
    st.binary(),
)
def test_random_bytes_raise_only_stillme_error(tmp_path, header, garbage):
    (tmp_path / "r").write_bytes(header.encode() + garbage)
    with suppress(StillmeError):
        assert read_samples(tmp_path / "r")


def test_directory_files_are_concatenated_in_natural_order_with_increasing_times(tmp_path):
    for number, code in ((10, "KeyB"), (2, "KeyA")):
        write_recording(tmp_path / "all" / f"day{number}.jsonl", [Key(5, code, True), Key(5.1, code, False)])
    (tmp_path / "all" / "README.txt").write_text("notes")
    keys = read_samples(tmp_path / "all")
    assert [key.code for key in keys] == ["KeyA", "KeyA", "KeyB", "KeyB"]
    assert all(before.t < after.t for before, after in pairwise(keys))


def test_no_recording_in_a_directory_is_skipped_without_a_warning(tmp_path, caplog):
    for name, code in (("license-plates", "KeyA"), ("readme-first", "KeyB"), ("older/one", "KeyC")):
        write_recording(tmp_path / name, [Key(5, code, True)])
    (tmp_path / "LICENSE").write_text("All rights reserved.")
    assert [key.code for key in read_samples(tmp_path)] == ["KeyA", "KeyB"]
    assert "older' is a subdirectory" in caplog.text


@pytest.mark.parametrize(
    ("first_bytes", "expected_error"),
    [
        (b"\0\0\0\x20ftypM4A ", "MP4 or M4A"),
        (HEADER_LINE.encode("utf-16"), "text in UTF-16"),
        (b"PAR1\x15", "a Parquet table"),
        (b"%PDF-1.7", "a PDF"),
        (b"RIFF\0\0\0\0AVI ", "binary data"),
        (b'[{"name": 1}]', "not a complete Sensor Logger export"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "not a readable Excel workbook"),
    ],
)
def test_unsupported_file_error_names_the_format(tmp_path, first_bytes, expected_error):
    (tmp_path / "r").write_bytes(first_bytes)
    with pytest.raises(StillmeError, match=expected_error):
        read_samples(tmp_path / "r")


def test_blockwise_mp3_decoding_matches_whole_file_decoding(tmp_path):
    waveform = np.random.default_rng(0).normal(0, 0.1, 48_000) * np.sin(np.arange(48_000) / 900) ** 2
    soundfile.write(tmp_path / "memo", waveform, 16_000, format="MP3")
    decoded = np.frombuffer(b"".join(block.pcm for block in read_samples(tmp_path / "memo")), "<i2")
    np.testing.assert_allclose(decoded / 32768, soundfile.read(tmp_path / "memo")[0], atol=1e-4)


def test_recording_is_streamed_with_bounded_memory(tmp_path):
    (tmp_path / "r").write_text(HEADER_LINE + PRESS_LINE * 50_000)
    tracemalloc.start()
    assert sum(1 for _ in read_recording(tmp_path / "r", bytes)) == 50_000
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes - 2 * io.DEFAULT_BUFFER_SIZE < (tmp_path / "r").stat().st_size / 10


def test_letter_case_spaces_and_quoted_numbers_are_normalized(tmp_path):
    (tmp_path / "r").write_text(
        '{"Stillme": "1"}\n{"T": "1.5", "Type": " KEY", "code": "KeyH ", "Down": "TRUE"}\n'
    )
    assert read_samples(tmp_path / "r") == [Key(1.5, "KeyH", True)]
