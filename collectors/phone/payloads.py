"""Parses phones' MQTT payloads, in the Sensor Logger, SensorSpot and native formats."""

from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta, Raw, Struct

from ...models.core.samples import Seconds
from ..motion import MAX_READING_MAGNITUDE, Reading, Sensor

MAX_MESSAGE_BYTES = 2**20

type _AxisValue = Annotated[float, Meta(ge=-MAX_READING_MAGNITUDE, le=MAX_READING_MAGNITUDE)]
type _Nanoseconds = Annotated[float, Meta(ge=0, le=1e20)]

_SENSOR_LOGGER_SENSORS: dict[str, Sensor] = {
    "totalacceleration": "total",
    "accelerometer": "linear",
    "gravity": "gravity",
    "gyroscope": "gyro",
}
_SENSOR_SPOT_SENSORS: dict[str, Sensor] = {
    "android.sensor.accelerometer": "total",
    "android.sensor.linear_acceleration": "linear",
    "android.sensor.gravity": "gravity",
    "android.sensor.gyroscope": "gyro",
}


class Batch(NamedTuple):
    """The readings in one message, and the ID of the app's recording session, or "" if it has none."""

    session_id: str
    readings: list[Reading]


class _Axes(Struct):
    x: _AxisValue
    y: _AxisValue
    z: _AxisValue


class _SensorLoggerEntry(Struct):
    name: str = ""
    time: _Nanoseconds | None = None
    # Decoded only for motion sensors, so that a location is never parsed.
    values: Raw = Raw()


class _NativeSample(Struct):
    t: Seconds
    accel: tuple[_AxisValue, _AxisValue, _AxisValue]
    gyro: tuple[_AxisValue, _AxisValue, _AxisValue] | None = None


class _AppMessage(Struct, rename="camel"):
    """The fields of Sensor Logger's messages (the first two) and of SensorSpot's."""

    payload: list[_SensorLoggerEntry] | None = None
    session_id: str = ""
    type: str = ""
    timestamp: _Nanoseconds | None = None
    values: Raw = Raw()


_MESSAGE_DECODER: msgspec.json.Decoder[_AppMessage | list[_NativeSample]] = msgspec.json.Decoder(
    _AppMessage | list[_NativeSample]
)
_NATIVE_SAMPLE_DECODER, _AXES_DECODER = msgspec.json.Decoder(_NativeSample), msgspec.json.Decoder(_Axes)
_VALUE_LIST_DECODER = msgspec.json.Decoder(list[_AxisValue])


def parse_payload(payload: bytes) -> Batch | None:
    """Returns the motion readings in `payload`, or None if it is malformed. Other sensors are ignored."""
    if len(payload) > MAX_MESSAGE_BYTES:
        return None
    try:
        message = _MESSAGE_DECODER.decode(payload)
        if isinstance(message, list):
            return _convert_native_samples(message)
        if message.payload is not None:
            return _parse_sensor_logger(message.payload, message.session_id)
        if message.type not in ("", "imu"):
            return _parse_sensor_spot(message)
        return _convert_native_samples([_NATIVE_SAMPLE_DECODER.decode(payload)])
    except ValueError, RecursionError:
        return None


def _parse_sensor_logger(entries: list[_SensorLoggerEntry], session_id: str) -> Batch:
    readings = []
    for entry in entries:
        if sensor := _SENSOR_LOGGER_SENSORS.get(entry.name):
            axes = _AXES_DECODER.decode(entry.values)
            readings.append(Reading(_convert_to_seconds(entry.time), sensor, (axes.x, axes.y, axes.z)))
    return Batch(session_id[:100], readings)


def _parse_sensor_spot(message: _AppMessage) -> Batch:
    if sensor := _SENSOR_SPOT_SENSORS.get(message.type):
        x, y, z, *_ = _VALUE_LIST_DECODER.decode(message.values)
        return Batch("", [Reading(_convert_to_seconds(message.timestamp), sensor, (x, y, z))])
    return Batch("", [])


def _convert_native_samples(samples: list[_NativeSample]) -> Batch:
    readings = [Reading(sample.t, "total", sample.accel) for sample in samples]
    return Batch("", readings + [Reading(sample.t, "gyro", sample.gyro) for sample in samples if sample.gyro])


def _convert_to_seconds(nanoseconds: float | None) -> float:
    if nanoseconds is None:
        raise ValueError("a reading has no timestamp")
    return nanoseconds / 1e9
