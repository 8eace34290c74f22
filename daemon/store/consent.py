"""Stores the owner's consent for each sensor, and caches the managed policy that restricts the sensors."""

from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ...config.changes import describe_destinations
from ...config.files import write_atomically
from ...config.managed import ManagedPolicy, read_managed_policy
from ...config.paths import Home
from ...config.settings import Settings
from ...config.state_file import FORMAT_VERSION, StateFile
from ...models.core import registry
from ...models.core.errors import StillmeError

_CACHED_POLICY_FILE = "managed-policy.yaml"


class ConsentRecord(msgspec.Struct, frozen=True):
    """The owner's latest decision on one sensor, with the consent text that applied."""

    enabled: bool
    time: datetime
    text: str


class _StoredConsent(msgspec.Struct):
    version: int = FORMAT_VERSION
    sensors: dict[str, ConsentRecord] = {}


CONSENT_FILE = StateFile("consent.json", _StoredConsent)


def load_managed_policy(home: Home) -> ManagedPolicy:
    """Returns the managed policy, or the cached one with `error` set if the policy file is unusable."""
    try:
        return read_managed_policy()
    except (StillmeError, OSError) as error:
        return replace(read_cached_policy(home), error=str(error))


def read_cached_policy(home: Home) -> ManagedPolicy:
    """Returns the last valid managed policy, or an empty one if none is cached."""
    with suppress(StillmeError, OSError):
        return ManagedPolicy.from_text(
            (home.private_directory / _CACHED_POLICY_FILE).read_bytes(),
            home.private_directory / _CACHED_POLICY_FILE,
        )
    return ManagedPolicy()


def write_cached_policy(home: Home, managed_policy: ManagedPolicy) -> None:
    if managed_policy.text is None:
        (home.private_directory / _CACHED_POLICY_FILE).unlink(missing_ok=True)
    else:
        write_atomically(
            home.create_directory(home.private_directory) / _CACHED_POLICY_FILE, managed_policy.text
        )


def _get_withdrawal_marker(home: Home, sensor_name: str) -> Path:
    """Returns the path of the empty file that records a withdrawal while a full disk blocks CONSENT_FILE."""
    return home.private_directory / f"{CONSENT_FILE.name}.withdrawn-{sensor_name}"


def read_consent_records(home: Home) -> dict[str, ConsentRecord]:
    sensors = CONSENT_FILE.read(home).sensors
    for sensor_name, record in sensors.items():
        with suppress(FileNotFoundError):
            withdrawn_at = int(_get_withdrawal_marker(home, sensor_name).stat().st_mtime)
            sensors[sensor_name] = ConsentRecord(
                False, datetime.fromtimestamp(withdrawn_at, UTC), record.text
            )
    return sensors


def read_enabled_sensors(home: Home) -> tuple[str, ...]:
    """Returns the sensors that have consent and that the managed policy allows."""
    records, policy = read_consent_records(home), load_managed_policy(home).policy
    return tuple(
        sensor_name
        for sensor_name in registry.MODALITIES
        if sensor_name in records and records[sensor_name].enabled and policy.allows_sensor(sensor_name)
    )


def format_consent_text(sensor_name: str, settings: Settings) -> str:
    text, destinations = registry.get_modality(sensor_name).consent, describe_destinations(settings)
    events_description = "Events, which say when the computer is used and whether it seems to be by you,"
    return f"{text} {events_description} go to {destinations}." if destinations else text


def record_consent(home: Home, sensor_name: str, settings: Settings, *, is_enabled: bool) -> None:
    text = format_consent_text(sensor_name, settings)
    sensors = read_consent_records(home) | {
        sensor_name: ConsentRecord(is_enabled, datetime.now(UTC).replace(microsecond=0), text)
    }
    try:
        CONSENT_FILE.write(home, _StoredConsent(sensors=sensors))
    except OSError:
        if is_enabled:
            raise
        _get_withdrawal_marker(home, sensor_name).touch(0o600)
    else:
        for sensor in sensors:
            _get_withdrawal_marker(home, sensor).unlink(missing_ok=True)
