"""Reading motion recordings: exports of Sensor Logger and phyphox, and the HAPT and BB-MAS files."""

import csv
import json
import re
import shutil
import zipfile

import numpy as np
import pytest
import xlwt

from harness import read_samples
from stillme.collectors.readers.datasets import read_labeled_data
from stillme.collectors.readers.parquet import read_parquet_table
from stillme.collectors.simulated.subjects import Walker
from stillme.models.core.errors import StillmeError
from stillme.models.gait import MODALITY

WALK_SAMPLES = Walker(0).walk_steps(12)
EXPECTED_STEP_COUNTS = {
    "sensorlogger-ios-1": 114,
    "phyphox-ios-1": 105,
    "phyphox-ios-2": 111,
}


def stack_samples(samples):
    """Returns shape (sample_count, 7): seconds, acceleration in m/s^2 and rotation rate in rad/s."""
    return np.array([[sample.t, *sample.accel, *sample.gyro] for sample in samples])


def count_steps(samples):
    return 6 * len(list(MODALITY.segment_streams([samples])))


def write_table(path, header, values, separator=",", decimal="."):
    path.parent.mkdir(exist_ok=True)
    lines = [separator.join(f"{value:.9E}".replace(".", decimal) for value in row) for row in values]
    path.write_text("\n".join([separator.join(header), *lines]))


def write_phyphox_export(directory, **csv_options):
    for name, unit, columns in (
        ("Accelerometer", "m/s^2", [0, 1, 2, 3]),
        ("Gyroscope", "rad/s", [0, 4, 5, 6]),
    ):
        header = ['"Time (s)"', *(f'"{name} {axis} ({unit})"' for axis in "xyz")]
        write_table(directory / f"{name}.csv", header, stack_samples(WALK_SAMPLES)[:, columns], **csv_options)
    return directory


@pytest.mark.parametrize(
    ("separator", "decimal"), [(",", "."), (";", "."), (";", ","), ("\t", "."), ("\t", ",")]
)
def test_phyphox_csv_dialects_and_zip_give_the_same_samples(tmp_path, separator, decimal):
    directory = write_phyphox_export(tmp_path / "export", separator=separator, decimal=decimal)
    np.testing.assert_allclose(stack_samples(read_samples(directory)), stack_samples(WALK_SAMPLES))
    zip_path = shutil.make_archive(tmp_path / "packed", "zip", tmp_path, "export")
    assert read_samples(zip_path) == read_samples(directory)


@pytest.mark.parametrize(("platform", "sign"), [("ios,false", -1), ("ios,true", 1), ("android,false", 1)])
def test_sensor_logger_csv_adds_gravity_and_uses_the_android_sign_convention(tmp_path, platform, sign):
    t, accel, gyro = np.hsplit(stack_samples(WALK_SAMPLES), [1, 4])
    gravity = np.tile([0, 9.8, 0], (len(t), 1))
    for name, values in (
        ("Accelerometer", sign * (accel - gravity)),
        ("Gravity", sign * gravity),
        ("Gyroscope", gyro),
    ):
        write_table(
            tmp_path / f"{name}.csv",
            ["time", "seconds_elapsed", "z", "y", "x"],
            np.hstack([t * 1e9, t, values[:, ::-1]]),
        )
    (tmp_path / "Metadata.csv").write_text(f"platform,standardisation\n{platform}")
    np.testing.assert_allclose(stack_samples(read_samples(tmp_path)), stack_samples(WALK_SAMPLES), atol=1e-6)


def test_phyphox_excel_export_matches_csv_export(tmp_path):
    workbook = xlwt.Workbook()
    for file in write_phyphox_export(tmp_path / "export").iterdir():
        sheet = workbook.add_sheet(file.stem)
        for row, cells in enumerate(csv.reader(file.read_text().splitlines())):
            for column, cell in enumerate(cells):
                sheet.write(row, column, float(cell) if row else cell)
    workbook.save(tmp_path / "walk.xls")
    assert read_samples(tmp_path / "walk.xls") == read_samples(tmp_path / "export")


def test_sensor_logger_json_uses_the_android_sign_convention(tmp_path):
    sensors = {
        "TotalAcceleration": -stack_samples(WALK_SAMPLES)[:, 1:4],
        "Gyroscope": stack_samples(WALK_SAMPLES)[:, 4:],
    }
    entries = [
        {"sensor": name, "seconds_elapsed": str(sample.t), **dict(zip("xyz", map(str, xyz), strict=True))}
        for name, values in sensors.items()
        for sample, xyz in zip(WALK_SAMPLES, values, strict=True)
    ]
    other_entries = [
        {"sensor": "Location", "speed": "1"},
        {"sensor": "Metadata", "platform": "ios", "standardisation": "false"},
    ]
    (tmp_path / "walk.json").write_text(json.dumps(entries + other_entries, indent=1), encoding="utf-8-sig")
    np.testing.assert_allclose(
        stack_samples(read_samples(tmp_path / "walk.json")), stack_samples(WALK_SAMPLES)
    )


@pytest.mark.parametrize("offset_seconds", [6, 300])
def test_times_rounded_to_three_significant_digits_are_rejected(tmp_path, offset_seconds):
    for file in write_phyphox_export(tmp_path / "export").iterdir():
        header, *lines = (line.split(",", 1) for line in file.read_text().splitlines())
        file.write_text(
            "\n".join(
                [
                    ",".join(header),
                    *(f"{float(t) + offset_seconds:.2E},{other_cells}" for t, other_cells in lines),
                ]
            )
        )
    with pytest.raises(StillmeError, match=r"\.csv:\d+: the times are rounded"):
        read_samples(tmp_path / "export")


def test_missing_or_empty_sensor_file_is_reported(tmp_path, caplog):
    (write_phyphox_export(tmp_path / "export") / "Gyroscope.csv").write_text("")
    with pytest.raises(StillmeError, match="record with Gyroscope switched on"):
        read_samples(tmp_path / "export")
    assert "Gyroscope.csv' is empty" in caplog.text
    with pytest.raises(StillmeError, match="pass the whole directory"):
        read_samples(tmp_path / "export" / "Accelerometer.csv")


def test_zip_bomb_and_truncated_zip_are_rejected(tmp_path):
    with zipfile.ZipFile(tmp_path / "bomb.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("Accelerometer.csv", "0" * 10**7)
    with pytest.raises(StillmeError, match="unpacks to over"):
        read_samples(tmp_path / "bomb.zip")
    (tmp_path / "cut.zip").write_bytes((tmp_path / "bomb.zip").read_bytes()[:500])
    with pytest.raises(StillmeError, match=r"cut\.zip: the zip file cannot be read"):
        read_samples(tmp_path / "cut.zip")


@pytest.mark.parametrize(("name", "expected"), EXPECTED_STEP_COUNTS.items())
def test_real_exports_give_the_expected_step_count(data, name, expected):
    assert 0.8 * expected <= count_steps(read_samples(data / "phone-exports" / name)) <= 1.06 * expected


def test_real_handheld_export_is_read_but_fails_enrollment(data, stillme):
    export = data / "phone-exports" / "sensorlogger-android-2"
    result = stillme("enroll", "--from", export)
    assert result.status == 2
    match = re.search(r"found 0 steps.*left out (\d+), since .* in a pocket", result.err)
    assert 80 <= int(match[1]) <= 106


def test_real_export_in_units_of_g_is_scaled_but_has_no_steady_gait(data):
    samples = read_samples(data / "phone-exports" / "sensorlogger-ios-2")
    assert 9 < np.median(np.linalg.norm(stack_samples(samples)[:, 1:4], axis=1)) < 11.5
    assert count_steps(samples) == 0


def test_real_export_corrupted_by_a_spreadsheet_is_rejected(data):
    with pytest.raises(StillmeError, match=r"Accelerometer\.csv:2: .*spreadsheet"):
        read_samples(data / "phone-exports" / "phyphox-android-2-corrupt")


def test_original_hapt_walking_spans_match_the_parquet_table(data):
    (dataset,) = read_labeled_data(data / "originals" / "hapt", "gait", bytes).datasets
    (session,) = dataset.select_activity("walk").subjects["1"]
    table_spans = [
        span
        for span in read_parquet_table(data / "gait" / "hapt.parquet", "gait")["1"][0].spans
        if span.activity == "walk"
    ]
    for actual, expected in zip(session.spans, table_spans, strict=True):
        np.testing.assert_allclose(
            stack_samples(actual.read())[:, 1:], stack_samples(expected.read())[:, 1:], atol=0.011
        )


def test_original_bbmas_files_are_read_as_a_pair(data):
    samples = read_samples(data / "originals" / "bbmas" / "60_PocketPhone_Accelerometer_(Samsung_S6).csv")
    assert 5900 < len(samples) < 6100
    assert count_steps(samples) > 60
