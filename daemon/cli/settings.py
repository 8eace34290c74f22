"""Commands for sensor consent, the settings file and phones: `sensors`, `config`, `pair` and `unpair`."""

import json
import math
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import suppress
from ipaddress import IPv4Address
from typing import TYPE_CHECKING, Any

import msgspec

from ...config.paths import Home
from ...config.values import get_mqtt_port
from ...models.core import registry
from ...models.core.errors import StillmeError
from ..control.commands import AcceptSettings, DisableSensor, EnableSensor, Pair, Unpair
from ..events.describe import escape_unprintable
from ..events.status import BROKEN_POLICY_MESSAGE
from .console import is_interactive, print_paragraph, print_result, prompt_yes_no
from .control import require_authorization, send_with_confirmation
from .options import Subparsers, add_command, add_mqtt_transport_options

if TYPE_CHECKING:
    from ...config.settings import Settings
    from ..store.installation import Installation

# `pair` reports success after this many one-second intervals with a sufficient sample rate.
_REQUIRED_VALID_INTERVALS = 5


def add_commands(commands: Subparsers) -> None:
    _add_sensors_parser(commands)
    _add_config_parser(commands)
    _add_pairing_parsers(commands)


def _add_sensors_parser(commands: Subparsers) -> None:
    parser = add_command(commands, "sensors", _list_sensors, "list sensors, and give or withdraw consent")
    actions = parser.add_subparsers(metavar="ACTION")
    add_command(actions, "list", _list_sensors, "list sensors")
    enable = add_command(actions, "enable", _enable_sensor, "consent to a sensor")
    enable.add_argument("--yes", action="store_true", help="agree without a prompt")
    for action in (enable, add_command(actions, "disable", _disable_sensor, "withdraw consent")):
        action.add_argument("name", type=str.lower, choices=registry.MODALITIES)


def _list_sensors(arguments: Namespace) -> None:
    from ..store.consent import read_enabled_sensors

    enabled_sensors = read_enabled_sensors(Home.from_environment())
    for sensor in registry.MODALITIES:
        _print_sensor(arguments, sensor, is_enabled=sensor in enabled_sensors)


def _enable_sensor(arguments: Namespace) -> int:
    has_consent = request_consent(Home.from_environment(), arguments.name, assume_yes=arguments.yes)
    _print_sensor(arguments, arguments.name, is_enabled=has_consent)
    return 0 if has_consent else 1


def _disable_sensor(arguments: Namespace) -> None:
    send_with_confirmation(Home.from_environment(), DisableSensor(arguments.name))
    _print_sensor(arguments, arguments.name, is_enabled=False)


def _print_sensor(arguments: Namespace, sensor: str, *, is_enabled: bool) -> None:
    line = f"{sensor:<10} {'on' if is_enabled else 'off'}"
    print_result(arguments, {"sensor": sensor, "enabled": is_enabled}, line)


def request_consent(home: Home, sensor: str, *, assume_yes: bool = False) -> bool:
    """Asks for consent to `sensor`, stores either answer, and returns whether consent was given."""
    require_authorization(home, EnableSensor(sensor))
    has_consent = _prompt_for_consent(home, sensor, assume_yes=assume_yes)
    send_with_confirmation(home, EnableSensor(sensor) if has_consent else DisableSensor(sensor))
    return has_consent


def require_consent(home: Home, sensor: str, *, assume_yes: bool = False) -> None:
    """Asks for consent to `sensor` unless it is enabled. A refusal raises StillmeError and is not stored."""
    from ..store.consent import read_enabled_sensors

    if sensor not in read_enabled_sensors(home):
        require_authorization(home, EnableSensor(sensor))
        if not _prompt_for_consent(home, sensor, assume_yes=assume_yes):
            raise StillmeError(f"this command needs the {sensor} sensor, which stays off")
        send_with_confirmation(home, EnableSensor(sensor))


def require_usable_sensors(settings: Settings, home: Home) -> tuple[str, ...]:
    """Returns the enabled sensors, or raises StillmeError if none of them works on this system.

    On first use, asks for consent to the keystroke and mouse sensors.
    """
    from ...collectors.registry import create_collector
    from ..store.consent import load_managed_policy, read_consent_records, read_enabled_sensors

    if not read_consent_records(home) and (
        offered_sensors := list(
            filter(load_managed_policy(home).policy.allows_sensor, registry.PRIMARY_MODALITIES)
        )
    ):
        create_collector(offered_sensors[0], settings, home).check()
        request_consent(home, offered_sensors[0])
        # The first answer is kept even if a later prompt gets no answer or is not authorized.
        with suppress(StillmeError):
            for sensor in offered_sensors[1:]:
                request_consent(home, sensor)
    enabled_sensors = read_enabled_sensors(home)
    last_error = StillmeError(
        "no sensor is enabled; turn one on with `stillme sensors enable keystroke`, or in `stillme dashboard`"
    )
    for sensor in enabled_sensors:
        try:
            create_collector(sensor, settings, home).check()
        except StillmeError as error:
            last_error = error
        else:
            return enabled_sensors
    raise last_error


def _prompt_for_consent(home: Home, sensor: str, *, assume_yes: bool) -> bool:
    from ..control.local_host import read_effective_settings
    from ..store.consent import format_consent_text

    print_paragraph(format_consent_text(sensor, read_effective_settings(home)))
    return assume_yes or prompt_yes_no(f"Turn the {sensor} sensor on?", f"sensors enable {sensor} --yes")


def _add_config_parser(commands: Subparsers) -> None:
    parser = commands.add_parser("config", help="check, show or accept the settings")
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    add_command(actions, "check", _validate_settings, "validate the settings file")
    add_command(actions, "show", _print_settings, "print the effective settings")
    accept = add_command(actions, "accept", _accept_edits, "show the pending edits, and apply them")
    accept.add_argument("--yes", action="store_true", help="do not ask first")
    add_command(
        actions,
        "init",
        _initialize_settings,
        "write the commented default file, if there is none",
        has_json=False,
    )


def _validate_settings(arguments: Namespace) -> None:
    from ...config.managed import read_managed_policy
    from ...models.spoken_handwriting.challenge import read_fusion
    from ..store.installation import Installation

    installation = Installation.from_directory()
    read_managed_policy()
    for modality in registry.MODALITIES:
        if installation.get_custom_model_path(modality):
            installation.load_model(modality)
    read_fusion(installation.get_custom_model_path(registry.CHALLENGE))
    path = installation.home.settings_file
    summary = "is valid" if path.exists() else "does not exist, so the defaults apply"
    print_result(arguments, {"file": str(path), "exists": path.exists(), "valid": True}, f"{path} {summary}")


def _print_settings(arguments: Namespace) -> None:
    from ...config.changes import describe_changes
    from ...config.managed import POLICY_PATH
    from ...config.settings import Settings
    from ..control.local_host import read_effective_settings
    from ..store.consent import load_managed_policy

    home = Home.from_environment()
    settings, managed = read_effective_settings(home), load_managed_policy(home)
    values = msgspec.to_builtins(settings)
    changed_names = {change.partition(":")[0] for change in describe_changes(Settings(), settings)}
    managed_names = managed.policy.get_overridden_names()
    origins = {
        name: "managed policy"
        if name in managed_names
        else "settings file"
        if name in changed_names
        else "default"
        for name in _list_setting_names(values)
    }
    policy, comments = None, []
    if managed.digest:
        policy = {"digest": managed.digest, "armed": managed.policy.armed, "sensors": managed.policy.sensors}
        comments.append(f"# The managed policy, {POLICY_PATH}: {json.dumps(policy)}")
    if managed.error:
        comments.append(f"# {BROKEN_POLICY_MESSAGE.capitalize().format(escape_unprintable(managed.error))}")
    result = values | {"origins": origins, "policy": policy, "policy_problem": managed.error}
    print_result(arguments, result, *comments, *_format_settings_yaml(values, origins))


def _list_setting_names(values: Mapping[str, object]) -> Iterator[str]:
    """Yields `section.key` for each setting in a section, and the bare name of each top-level setting."""
    for section, content in values.items():
        yield from (f"{section}.{key}" for key in content) if isinstance(content, dict) else [section]


def _format_settings_yaml(values: Mapping[str, object], origins: Mapping[str, str]) -> Iterator[str]:
    """Yields lines of YAML, with each setting's origin as a comment."""
    for section, content in values.items():
        if isinstance(content, dict):
            yield f"{section}:"
            for key, value in content.items():
                yield from (f"  {line}" for line in _format_setting(key, value, origins[f"{section}.{key}"]))
        else:
            yield from _format_setting(section, content, origins[section])


def _format_setting(key: str, value: object, origin: str) -> list[str]:
    import yaml

    text = yaml.safe_dump({key: value}, sort_keys=False, allow_unicode=True, width=math.inf)
    first_line, *remaining_lines = text.splitlines()
    return [f"{first_line}  # {origin}", *remaining_lines]


def _accept_edits(arguments: Namespace) -> None:
    from difflib import unified_diff

    from ...config.loading import dump_settings
    from ...config.settings import compute_digest
    from ..control.local_host import read_settings_gate

    gate = read_settings_gate(home := Home.from_environment())
    if gate.error_message:
        raise StillmeError(gate.error_message)
    if not gate.pending_edits:
        print_result(arguments, {"accepted": []}, "No settings edit is pending.")
        return
    # The summaries in `pending_edits` omit hook arguments and output addresses, which the owner has to see.
    old_lines, new_lines = (dump_settings(settings).splitlines() for settings in (gate.accepted, gate.edited))
    diff = unified_diff(old_lines, new_lines, "in force", str(home.settings_file), lineterm="")
    stream = sys.stderr if arguments.json else sys.stdout
    print(*map(escape_unprintable, diff), sep="\n", file=stream, flush=True)
    should_prompt = is_interactive() and not arguments.yes
    if should_prompt and not prompt_yes_no("Apply these edits?", "config accept --yes"):
        raise StillmeError(f"nothing was changed; to discard the edits, undo them in {home.settings_file}")
    send_with_confirmation(home, AcceptSettings(compute_digest(gate.edited)))
    print_result(
        arguments, {"accepted": gate.pending_edits}, *(f"Applied {edit}" for edit in gate.pending_edits)
    )


def _initialize_settings(_arguments: Namespace) -> None:
    home = Home.from_environment()
    write_default_settings(home)
    print(escape_unprintable(str(home.settings_file)))


def write_default_settings(home: Home) -> None:
    """Writes the commented default settings file, unless a settings file exists."""
    from ...config.files import write_atomically
    from ...config.loading import read_default_settings_text

    if not home.settings_file.exists():
        home.settings_file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(home.settings_file, read_default_settings_text().encode())


def _add_pairing_parsers(commands: Subparsers) -> None:
    pair = add_command(commands, "pair", _pair_phone, "let a phone send motion data, and open a port for it")
    unpair = add_command(commands, "unpair", _unpair_phone, "revoke a phone's access")
    for parser in (pair, unpair):
        parser.add_argument("name", nargs="?", type=str.lower, default="phone", help="default: phone")
    pair.add_argument(
        "--bind", type=IPv4Address, default="0.0.0.0", metavar="ADDRESS", help="default: all interfaces"
    )
    add_mqtt_transport_options(pair)
    pair.add_argument("--yes", action="store_true", help="consent to the gait sensor without a prompt")
    pair.add_argument("--no-wait", action="store_true", help="do not wait for samples to arrive")


def _pair_phone(arguments: Namespace) -> None:
    from ...collectors.phone.invitation import validate_invitation
    from ...collectors.phone.pairing import Listener
    from ..control.local_host import open_installation

    installation, use_tls = open_installation(Home.from_environment()), not arguments.plain_tcp
    command = Pair(arguments.name, str(arguments.bind), get_mqtt_port(arguments.port, tls=use_tls), use_tls)
    require_authorization(home := installation.home, command)
    validate_invitation(
        installation.settings, home, command.phone, Listener(command.address, command.port, use_tls)
    )
    require_consent(home, "gait", assume_yes=arguments.yes)
    _print_invitation(arguments, send_with_confirmation(home, command))
    if not arguments.no_wait:
        _wait_for_phone_samples(arguments, installation)


def _unpair_phone(arguments: Namespace) -> None:
    from ...collectors.phone.broker import PrivateBroker
    from ...collectors.phone.pairing import read_paired_phones

    send_with_confirmation(home := Home.from_environment(), Unpair(arguments.name))
    PrivateBroker(home).wait_for_phone_list(read_paired_phones(home))
    print_result(arguments, {"unpaired": arguments.name}, f"{arguments.name} can no longer connect.")


def _print_invitation(arguments: Namespace, invitation: dict[str, Any]) -> None:
    import segno

    fields = {
        name: value for name, value in invitation.items() if name not in ("other_hosts", "url", "advice")
    }
    fields["tls"] = "on" if invitation["tls"] else "OFF: anyone on the network can read the password"
    fields["host"] = " or ".join([invitation["host"], *invitation["other_hosts"]])
    print_result(
        arguments,
        invitation,
        "Enter these MQTT settings in the phone's app. The password is shown only now.",
        *(f"  {name:<12} {value}" for name, value in fields.items() if value is not None),
        *invitation["advice"],
        "Scan this to copy the settings to the phone:",
    )
    if not arguments.json:
        segno.make_qr(invitation["url"]).terminal(compact=True)
        sys.stdout.flush()


def _wait_for_phone_samples(arguments: Namespace, installation: Installation) -> None:
    """Prints the sample rate each second, until _REQUIRED_VALID_INTERVALS of them reach MIN_RATE_HZ."""
    from ...collectors.phone.receiver import MIN_RATE_HZ
    from ...models.core.samples import Imu, Sample
    from ..service.process import run_until_stopped
    from .capture import capture

    print("Waiting for samples. Ctrl-C stops waiting; the phone stays paired.", file=sys.stderr)
    timestamps: list[float] = []
    valid_interval_count = 0

    def count_sample(sample: Sample) -> bool:
        nonlocal valid_interval_count
        if not isinstance(sample, Imu):
            return False
        if timestamps and sample.t - timestamps[0] >= 1:
            rate_hz = round(len(timestamps) / (sample.t - timestamps[0]))
            print_result(arguments, {"rate_hz": rate_hz}, f"Samples are arriving: {rate_hz} a second")
            valid_interval_count += rate_hz >= MIN_RATE_HZ
            timestamps.clear()
        timestamps.append(sample.t)
        return valid_interval_count == _REQUIRED_VALID_INTERVALS

    run_until_stopped(capture(installation, ["gait"], count_sample))
    if valid_interval_count == _REQUIRED_VALID_INTERVALS:
        print("The phone works. While `stillme run` is running, it learns your gait.", file=sys.stderr)
