"""Builds the MQTT messages of phone apps, and publishes them to a broker."""

import json
import time
from contextlib import contextmanager

import paho.mqtt.client as mqtt

from harness import wait_until

EPOCH_NS = 1_790_000_000 * 10**9
GRAVITY = (0.0, 6.93, 6.93)


def build_sensor_logger_messages(
    samples, *, batch_size=20, session_id="s-1", sensors=("accelerometer", "gravity", "gyroscope"), sign=1
):
    """Like the real app, it sends gravity as a separate sensor and adds a location to each message."""

    def build_entries(sample):
        values = {
            "accelerometer": [
                sign * (total - gravity) for total, gravity in zip(sample.accel, GRAVITY, strict=True)
            ],
            "gravity": [sign * gravity for gravity in GRAVITY],
            "totalacceleration": sample.accel,
            "gyroscope": sample.gyro,
        }
        time_ns = EPOCH_NS + round(sample.t * 1e9)
        return [
            {"name": name, "time": time_ns, "values": dict(zip("xyz", values[name], strict=True))}
            for name in sensors
        ]

    location = {"name": "location", "time": EPOCH_NS, "values": {"latitude": 12.3456, "longitude": 65.4321}}
    payloads = (
        [
            location,
            *(entry for sample in samples[start : start + batch_size] for entry in build_entries(sample)),
        ]
        for start in range(0, len(samples), batch_size)
    )
    return [
        json.dumps(
            {"messageId": message_id, "sessionId": session_id, "deviceId": "d-1", "payload": payload}
        ).encode()
        for message_id, payload in enumerate(payloads)
    ]


def build_sensor_spot_messages(samples, gyro_delay_seconds=0.0):
    return [
        json.dumps({"type": f"android.sensor.{name}", "values": values, "timestamp": round(t * 1e9)}).encode()
        for sample in samples
        for name, values, t in (
            ("accelerometer", sample.accel, sample.t),
            ("gyroscope", sample.gyro, sample.t + gyro_delay_seconds),
        )
    ]


@contextmanager
def connect_mqtt_client(settings):
    """`settings` is the output of `stillme pair --json`. A rejected login raises ConnectionRefusedError."""
    client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, protocol=mqtt.MQTTv5, reconnect_on_failure=False)
    if settings.get("username"):
        client.username_pw_set(settings["username"], settings["password"])
    if settings.get("tls"):
        client.tls_set(settings["certificate"])
    reason_codes = []
    client.on_connect = lambda _client, _data, _flags, reason, _properties: reason_codes.append(reason)
    client.connect("127.0.0.1", settings["port"])
    client.loop_start()
    try:
        if wait_until(lambda: reason_codes)[0].is_failure:
            raise ConnectionRefusedError(str(reason_codes[0]))
        yield client
    finally:
        client.disconnect()
        client.loop_stop()


def publish_messages(settings, messages, *, topic=None, retain=False, interval_seconds=0.0):
    with connect_mqtt_client(settings) as client:
        for message in messages:
            client.publish(topic or settings["topic"], message, qos=1, retain=retain).wait_for_publish(10)
            time.sleep(interval_seconds)
