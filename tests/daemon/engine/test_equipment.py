"""Equipment must neither earn trust nor accuse the owner."""

import pytest
from msgspec.structs import replace

from harness import write_recording
from scenes import PipelineHarness, enroll_signature
from stillme.collectors.simulated.subjects import Walker
from stillme.models.core.samples import Key


@pytest.fixture
def find_case_file(data):
    return lambda case, name: next((data.parent / "cases" / case).glob(f"{name}.*"))


def test_an_input_method_does_not_make_its_owner_suspect(stillme, find_case_file):
    assert stillme("enroll", "--from", find_case_file("telex", "enrol")).status == 0
    assert stillme("replay", find_case_file("telex", "owner"), "--expect", "trusted").status == 0


def test_pen_pressure_of_only_0_or_1_does_not_make_a_stranger_match(stillme, find_case_file):
    enrollment, probe = (find_case_file("binary-pressure", name) for name in ("enrol", "stranger"))
    rows = stillme("compare", "--enroll", enrollment, "--probe", probe, "--json").json
    assert rows
    assert max(row["llr"] for row in rows) < 0


@pytest.mark.parametrize(
    ("change", "expected_error"),
    [
        (
            lambda imu: replace(imu, gyro=tuple(57.3 * value for value in imu.gyro)),
            "`gyro` seems to be in degrees",
        ),
        (
            lambda imu: replace(imu, accel=tuple(value / 9.81 for value in imu.accel)),
            "`accel` seems to be in g",
        ),
    ],
)
def test_a_recording_in_a_wrong_unit_is_refused_by_name(stillme, tmp_path, change, expected_error):
    samples = Walker(1).walk_steps(120)
    wrong_path = write_recording(tmp_path / "wrong", map(change, samples))
    assert expected_error in stillme("enroll", "--from", wrong_path).error
    assert stillme("enroll", "--from", write_recording(tmp_path / "right", samples)).status == 0
    assert expected_error in stillme("replay", wrong_path).error


def test_injected_corrections_between_real_keys_change_no_score(owner):
    signature, keys = enroll_signature(owner.type_keys(1500)), owner.type_keys(400)
    corrections = [
        Key(key.t + delay, "Backspace", is_press, injected=True)
        for key in keys[::5]
        for delay, is_press in ((1e-4, True), (2e-4, False))
    ]
    plain, corrected = PipelineHarness(signature), PipelineHarness(signature)
    plain.play(keys)
    corrected.play(sorted(keys + corrections, key=lambda key: key.t))
    assert plain.state == "trusted"
    assert corrected.events == plain.events
