import asyncio
import json
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from phone import build_sensor_logger_messages, build_sensor_spot_messages
from stillme.collectors import clock
from stillme.collectors.phone.receiver import Receiver
from stillme.collectors.simulated.subjects import Walker

WALK_SAMPLES = Walker(0, steps_per_second=2).walk_steps(12)


class ReceiverHarness:
    """Sends messages to a Receiver, and acts as its sink."""

    def __init__(self, *messages):
        self.samples, self.dropped_count, self.health = [], 0, None
        self.receiver, self.now = Receiver(self), 100.0
        self.send_messages(*messages)

    def send_messages(self, *messages, topic="phones/a", is_retained=False):
        async def receive_messages():
            for message in messages:
                await self.receiver.receive_message(topic, message, is_retained=is_retained, now=self.now)

        asyncio.run(receive_messages())
        return self

    def advance_time(self, seconds=3):
        self.now += seconds
        asyncio.run(self.receiver.update_health(self.now))
        return self

    def emit(self, sample):
        self.samples.append(sample)

    def drop(self):
        self.dropped_count += 1

    def report(self, *health, is_idle=False):
        self.health = health


def convert_to_array(samples):
    return np.array([[sample.t - samples[0].t, *sample.accel, *sample.gyro] for sample in samples])


def build_native_records(samples):
    return [{"t": sample.t, "accel": sample.accel, "gyro": sample.gyro} for sample in samples]


@pytest.mark.parametrize(
    "messages",
    [
        build_sensor_logger_messages(WALK_SAMPLES),
        build_sensor_logger_messages(
            WALK_SAMPLES, batch_size=600, sensors=("totalacceleration", "gyroscope")
        ),
        build_sensor_logger_messages(
            WALK_SAMPLES,
            batch_size=100,
            sensors=("accelerometer", "totalacceleration", "gravity", "gyroscope"),
        ),
        build_sensor_spot_messages(WALK_SAMPLES),
        [json.dumps(sample).encode() for sample in build_native_records(WALK_SAMPLES)],
        [json.dumps(build_native_records(WALK_SAMPLES)).encode()],
    ],
    ids=["gravity separate", "gravity included", "both", "SensorSpot", "native", "native, batched"],
)
def test_every_message_format_produces_the_same_samples(messages):
    harness = ReceiverHarness(*messages).advance_time()
    np.testing.assert_allclose(convert_to_array(harness.samples), convert_to_array(WALK_SAMPLES), atol=1e-5)
    assert (harness.dropped_count, harness.health) == (0, ("up", "receiving from phones/a"))


def test_other_tasks_run_while_a_large_message_is_scored(monkeypatch):
    harness = ReceiverHarness()
    # Each sample takes 1 ms on this clock.
    monkeypatch.setattr(clock, "now", lambda: len(harness.samples) / 1000)

    async def record_sample_counts():
        message = json.dumps(build_native_records(WALK_SAMPLES)).encode()
        task = asyncio.create_task(
            harness.receiver.receive_message("phones/a", message, is_retained=False, now=0)
        )
        sample_counts = [0]
        while not task.done():
            await asyncio.sleep(0)
            sample_counts.append(len(harness.samples))
        return sample_counts

    sample_counts = asyncio.run(record_sample_counts())
    assert sample_counts[-1] == len(WALK_SAMPLES)
    assert max(np.diff(sample_counts)) <= 3


def test_a_contiguous_stream_is_emitted_without_delay():
    assert len(ReceiverHarness(*build_sensor_logger_messages(WALK_SAMPLES)).samples) == len(WALK_SAMPLES)


def test_the_gyroscope_is_interpolated_at_the_accelerometer_timestamps():
    ramp_samples = [replace(sample, gyro=(sample.t + 0.004, 0, 0)) for sample in WALK_SAMPLES]
    harness = ReceiverHarness(
        *build_sensor_spot_messages(ramp_samples, gyro_delay_seconds=0.004)
    ).advance_time()
    np.testing.assert_allclose(
        [sample.gyro[0] for sample in harness.samples], [sample.t for sample in WALK_SAMPLES[1:]], atol=1e-6
    )


@given(st.randoms(use_true_random=False))
def test_reordered_and_duplicated_batches_produce_the_same_samples(rng):
    messages = list(enumerate(build_sensor_logger_messages(WALK_SAMPLES)))
    reordered = sorted(messages + rng.sample(messages, 10), key=lambda entry: entry[0] + rng.uniform(0, 8))
    harness = ReceiverHarness(*(message for _, message in reordered)).advance_time()
    np.testing.assert_allclose(convert_to_array(harness.samples), convert_to_array(WALK_SAMPLES), atol=1e-5)


def test_a_retransmitted_session_is_ignored_even_after_another_session():
    long_recording = build_sensor_logger_messages(Walker(0).walk_steps(150), batch_size=100)
    harness = (
        ReceiverHarness(*long_recording)
        .advance_time()
        .send_messages(*build_sensor_logger_messages(WALK_SAMPLES, session_id="s-2"))
        .advance_time()
    )
    sample_count = len(harness.samples)
    assert len(harness.send_messages(*long_recording).advance_time().samples) == sample_count


def test_a_retained_message_is_dropped():
    harness = (
        ReceiverHarness()
        .send_messages(*build_sensor_logger_messages(WALK_SAMPLES, batch_size=600), is_retained=True)
        .advance_time()
    )
    assert (harness.samples, harness.dropped_count, harness.health) == (
        [],
        1,
        ("waiting", "connected, no data"),
    )


def test_a_gap_in_one_sensor_is_preserved_in_the_samples():
    messages = build_sensor_spot_messages(WALK_SAMPLES)
    harness = ReceiverHarness(*messages[:400], *messages[400:600:2], *messages[600:]).advance_time()
    assert len(harness.samples) == len(WALK_SAMPLES) - 100
    assert sum(current.t - previous.t > 0.2 for previous, current in pairwise(harness.samples)) == 1


@pytest.mark.parametrize("jump_seconds", [-5000, 10**9])
def test_a_phone_clock_restart_or_jump_loses_no_sample(jump_seconds):
    before_jump, after_jump = (
        [replace(sample, t=sample.t + start) for sample in WALK_SAMPLES]
        for start in (6000, 6000 + jump_seconds)
    )
    harness = ReceiverHarness(
        *build_sensor_spot_messages(before_jump), *build_sensor_spot_messages(after_jump)
    ).advance_time()
    assert len(harness.samples) == 2 * len(WALK_SAMPLES)
    assert all(0 < current.t - previous.t < 5 for previous, current in pairwise(harness.samples))


def test_a_second_phone_is_ignored_while_the_first_is_sending():
    harness = ReceiverHarness()
    for message_a, message_b in zip(
        build_sensor_logger_messages(WALK_SAMPLES),
        build_sensor_logger_messages(Walker(1, steps_per_second=2).walk_steps(12)),
        strict=True,
    ):
        harness.send_messages(message_a).send_messages(message_b, topic="phones/b")
    np.testing.assert_allclose(
        convert_to_array(harness.advance_time().samples), convert_to_array(WALK_SAMPLES), atol=1e-5
    )


def test_per_sensor_topics_count_as_one_phone():
    harness = ReceiverHarness()
    for message in build_sensor_spot_messages(WALK_SAMPLES):
        harness.send_messages(message, topic=f"phones/a/{json.loads(message)['type'].split('.')[-1]}")
    assert len(harness.samples) == len(WALK_SAMPLES)


@pytest.mark.parametrize(
    ("messages", "expected_hint"),
    [
        (
            build_sensor_logger_messages(WALK_SAMPLES, sensors=("accelerometer", "gravity")),
            "switch Gyroscope on",
        ),
        (
            build_sensor_logger_messages(WALK_SAMPLES, sensors=("accelerometer", "gyroscope")),
            "switch Gravity on",
        ),
        (build_sensor_logger_messages(WALK_SAMPLES, sensors=("gyroscope",)), "switch Accelerometer on"),
        (build_sensor_spot_messages(WALK_SAMPLES[::20]), "set the sampling rate"),
    ],
)
def test_wrong_app_settings_are_reported_in_the_health_detail(messages, expected_hint):
    health, detail = ReceiverHarness(*messages).advance_time().health
    assert health == "partial"
    assert expected_hint in detail


def test_health_is_waiting_after_a_phone_stops_sending():
    assert ReceiverHarness(*build_sensor_logger_messages(WALK_SAMPLES)).advance_time(60).health == (
        "waiting",
        "connected, no data",
    )


def test_malformed_messages_are_counted_and_other_sensors_are_ignored():
    oversized_payload = json.dumps(build_native_records(WALK_SAMPLES) * 40).encode()
    malformed_payloads = [
        b"",
        b"test",
        b"\xff",
        b"{}",
        b'{"x":' + b"[" * 100_000,
        b'{"t": 1, "accel": [NaN, 0, 0]}',
        oversized_payload,
    ]
    harness = ReceiverHarness(
        *malformed_payloads,
        b'{"type": "android.gps", "latitude": 1}',
        *build_sensor_logger_messages(WALK_SAMPLES),
    ).advance_time()
    assert (harness.dropped_count, len(harness.samples)) == (len(malformed_payloads), len(WALK_SAMPLES))


JSON_STRATEGY = st.recursive(
    st.none() | st.floats() | st.integers() | st.sampled_from(["gyroscope", "android.sensor.gyroscope", ""]),
    lambda children: (
        st.lists(children, max_size=4)
        | st.dictionaries(
            st.sampled_from(["payload", "name", "time", "values", "type", "timestamp", "t", "accel"]),
            children,
        )
    ),
)


@given(st.lists(JSON_STRATEGY, max_size=5))
def test_arbitrary_json_does_not_affect_later_valid_messages(documents):
    harness = ReceiverHarness(*(json.dumps(document).encode() for document in documents)).advance_time()
    assert len(
        harness.send_messages(*build_sensor_logger_messages(WALK_SAMPLES)).advance_time().samples
    ) == len(WALK_SAMPLES)


def test_samples_in_a_wrong_unit_are_dropped_and_the_unit_is_named():
    samples = Walker(0).walk_steps(40)
    records = [
        record | {"gyro": [57.3 * value for value in record["gyro"]]}
        for record in build_native_records(samples)
    ]
    harness = ReceiverHarness(json.dumps(records).encode()).advance_time()
    assert harness.health[0] == "partial"
    assert "`gyro` seems to be in degrees" in harness.health[1]
    assert harness.samples[-1].t - harness.samples[0].t < 2.1
