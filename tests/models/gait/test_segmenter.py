import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from harness import read_samples, write_recording
from motions import (
    create_imu_samples,
    simulate_cycling,
    simulate_driving,
    simulate_handheld_walking,
    simulate_jumping,
    simulate_running,
)
from stillme.collectors.readers.parquet import read_parquet_table
from stillme.collectors.simulated.subjects import Walker
from stillme.models.core.samples import concatenate_streams
from stillme.models.gait import MODALITY
from stillme.models.scoring.bundle import read_bundle
from stillme.models.scoring.model import Model


def segment_samples(samples):
    return list(MODALITY.segment_streams([samples]))


@pytest.mark.parametrize("rate_hz", [20, 50, 100, 400])
@pytest.mark.parametrize("steps_per_second", [1.25, 1.8, 2.3])
def test_window_spans_six_steps_at_any_sample_rate_and_cadence(rate_hz, steps_per_second):
    windows = segment_samples(Walker(3, steps_per_second=steps_per_second).walk_steps(62, rate_hz=rate_hz))
    assert len(windows) == 10
    mean_seconds = np.mean([len(window.data) for window in windows]) / 50
    assert mean_seconds == pytest.approx(6 / steps_per_second, rel=0.03)


def test_five_steps_produce_no_window():
    assert segment_samples(Walker(3).walk_steps(5)) == []


def test_no_window_spans_a_gap():
    walker = Walker(3, steps_per_second=2)
    samples = [sample for start in range(0, 30, 3) for sample in walker.walk_steps(5, start)]
    assert segment_samples(samples) == []


@pytest.mark.parametrize("architecture", ["default", "paper"])
@pytest.mark.parametrize("accel_sign", [1, -1])
def test_embedding_is_invariant_to_orientation_and_acceleration_sign(architecture, accel_sign):
    model, samples = Model(read_bundle("gait", architecture=architecture)), Walker(3).walk_steps(20)
    rotation = Rotation.from_rotvec([0.4, -2.0, 1.1])
    rotated_samples = create_imu_samples(
        accel_sign * rotation.apply([sample.accel for sample in samples]),
        rotation.apply([sample.gyro for sample in samples]),
    )
    original_vectors, rotated_vectors = (
        [model.embed(window).vector for window in segment_samples(stream)]
        for stream in (samples, rotated_samples)
    )
    assert len(original_vectors) == 3
    np.testing.assert_allclose(rotated_vectors, original_vectors, atol=5e-3)


@pytest.mark.parametrize("frequency_hz", [0.9, 1.3, 2, 2.5, 3, 4, 6])
@pytest.mark.parametrize("amplitude", [0, 3, 15])
@pytest.mark.parametrize("direction", [(0, 0, 1), (1, 0, 0.3)])
def test_stationary_or_shaken_phone_produces_no_window(frequency_hz, amplitude, direction):
    rng = np.random.default_rng(0)
    phase = 2 * np.pi * frequency_hz * np.cumsum(rng.normal(1, 0.3, 3000))[:, None] / 100
    oscillation = amplitude * (np.sin(phase) + 0.2 * np.sin(2 * phase))
    accel = oscillation * direction + [0, 0, 9.81] + rng.normal(0, 0.1, (3000, 3))
    gyro = 0.2 * amplitude * np.cos(phase) * [0.2, 1, 0] + rng.normal(0, 0.02, (3000, 3))
    assert segment_samples(create_imu_samples(accel, gyro)) == []


def test_aperiodic_motion_produces_no_window():
    noise = np.random.default_rng(0).normal(size=(6020, 6))
    motion = sum(noise[offset : offset + 6000] for offset in range(12))
    assert segment_samples(create_imu_samples(motion[:, :3] + [0, 0, 9.81], motion[:, 3:] / 3)) == []


def test_recorded_sitting_standing_and_lying_produce_at_most_five_windows(data):
    subjects = read_parquet_table(data / "gait" / "hapt.parquet", "gait")
    stationary_spans = [
        span
        for sessions in subjects.values()
        for session in sessions
        for span in session.spans
        if span.activity in ("sit", "stand", "lie")
    ]
    assert len(stationary_spans) > 100
    assert sum(len(segment_samples(span.read())) for span in stationary_spans) <= 5


@pytest.mark.parametrize(
    "simulate_activity",
    [simulate_cycling, simulate_running, simulate_jumping, simulate_driving, simulate_handheld_walking],
)
def test_other_periodic_motion_produces_no_window(simulate_activity):
    assert [len(segment_samples(simulate_activity(seed, 30))) for seed in range(100, 112)] == [0] * 12


def test_recorded_jumping_produces_no_window(data):
    assert segment_samples(read_samples(data.parent / "cases" / "jumping" / "jump")) == []


def test_only_sustained_walking_produces_windows_after_running():
    def segment_walk_after_run(step_count):
        return segment_samples(
            concatenate_streams([simulate_running(1, 20), Walker(3).walk_steps(step_count)], 0.01)
        )

    assert segment_walk_after_run(14) == []
    assert len(segment_walk_after_run(62)) >= 5


def test_running_is_not_scored_and_leaves_the_state_trusted(stillme, tmp_path, owner):
    enrollment_samples = concatenate_streams([Walker(3).walk_steps(90), owner.type_keys(1500)])
    stillme("enroll", "--from", write_recording(tmp_path / "enrollment", enrollment_samples))
    probe_samples = concatenate_streams([owner.type_keys(300), simulate_running(1, 40)], 1)
    events = stillme("replay", write_recording(tmp_path / "probe", probe_samples), "--json").json
    assert [event["state"] for event in events if event["kind"] == "state"] == ["trusted"]
    assert {event.get("modality") for event in events if event["kind"] == "score"} == {"keystroke"}
