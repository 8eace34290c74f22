"""Commands that create, test and edit signatures: `enroll`, `challenge`, `profiles` and `rollback`."""

import signal
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING

import msgspec

from ...config.paths import Home
from ...models.core import registry
from ...models.core.errors import StillmeError
from ..control.client import get_status, is_running, send_command
from ..control.commands import (
    CancelActivity,
    Enroll,
    FinishActivity,
    ForgetProfile,
    Rollback,
    StartChallenge,
    StoreSignatures,
)
from ..events.describe import escape_unprintable
from ..events.status import Activity, Status
from .console import print_result
from .control import format_profile, require_authorization, send_with_confirmation
from .options import RECORDING_LIST_OPTIONS, Subparsers, add_columns_option, add_command, parse_positive_int
from .settings import require_consent, require_usable_sensors

if TYPE_CHECKING:
    from ..service.sensors import CollectorFactory
    from ..store.installation import Installation

_POLL_SECONDS = 0.1


def add_commands(commands: Subparsers) -> None:
    _add_enroll_parser(commands)
    _add_challenge_parser(commands)
    _add_profiles_parser(commands)
    _add_rollback_parser(commands)


def _add_enroll_parser(commands: Subparsers) -> None:
    parser = add_command(
        commands, "enroll", _enroll_owner, "create the owner's signatures, live or from recordings"
    )
    parser.add_argument(
        "modality", nargs="?", type=str.lower, choices=registry.MODALITIES, help="only this one"
    )
    parser.add_argument("--from", dest="recordings", help="recordings of the owner", **RECORDING_LIST_OPTIONS)
    add_columns_option(parser)
    parser.add_argument(
        "--add", action="store_true", help="add a device or style; keep the existing profiles"
    )


def _enroll_owner(arguments: Namespace) -> None:
    from ..control.file_commands import enroll_from_files
    from ..control.local_host import open_installation
    from ..engine.enrollment import MIN_VALID_FRACTION

    installation = open_installation(home := Home.from_environment(), arguments.columns)
    require_authorization(home, StoreSignatures())
    if arguments.recordings:
        send = partial(send_with_confirmation, home)
        signatures = enroll_from_files(
            installation, arguments.recordings, arguments.modality, send, adds=arguments.add
        )
        window_counts = {signature.modality.name: signature.window_count for signature in signatures}
    else:
        name = arguments.modality or require_usable_sensors(installation.settings, home)[0]
        window_counts = {
            name: _enroll_live(installation, arguments.create_collector, name, adds_profile=arguments.add)
        }
    for name, window_count in window_counts.items():
        modality = registry.get_modality(name)
        unit_count = modality.count_units(window_count)
        recommended_count = modality.count_units(modality.windows_to_learn)
        is_short = unit_count < MIN_VALID_FRACTION * recommended_count
        advice = f" ({recommended_count:,} or more work better)" if is_short else ""
        print_result(
            arguments,
            {"modality": name, "windows": window_count, "amount": unit_count, "unit": modality.unit},
            f"Enrolled {name} from {unit_count:,} {modality.unit}{advice}.",
        )


def _enroll_live(
    installation: Installation, create_collector: CollectorFactory | None, name: str, *, adds_profile: bool
) -> float:
    """Enrolls the modality `name` from its sensor, and returns the number of windows enrolled."""
    from ...collectors import registry as collector_registry

    home, modality = installation.home, registry.get_modality(name)
    if not is_running(home):
        (create_collector or collector_registry.create_collector)(name, installation.settings, home).check()
    require_consent(home, name)
    instruction = (
        "Read each sentence aloud, where nobody else talks" if modality.prompts else "Continue as usual"
    )
    target = f"{modality.count_units(modality.windows_to_learn):,} {modality.unit}"
    print(f"{instruction}, while stillme learns from {target}. Ctrl-C stops early.", file=sys.stderr)
    replaces_signature = installation.signature_store.is_enrolled(name) and not adds_profile
    return _run_activity(
        home, create_collector, Enroll(name, adds_profile), (name,), replaces_signature=replaces_signature
    ).windows


def _add_challenge_parser(commands: Subparsers) -> None:
    parser = add_command(
        commands, "challenge", _run_challenge, "write a text while saying it, to prove who you are"
    )
    parser.add_argument("--from", dest="recording", metavar="REC", help="verify a recording of pen and audio")
    parser.add_argument(
        "--rule",
        choices=registry.FUSION_RULES,
        default=registry.FUSION_RULES[0],
        help="how the scores are fused",
    )


def _run_challenge(arguments: Namespace) -> int:
    from ...models.spoken_handwriting.challenge import Verdict, read_fusion
    from ..control.local_host import read_effective_settings
    from ..engine.challenge import CHALLENGE_MODALITIES, ChallengeAttempt
    from ..store.installation import Installation
    from ..store.state import AttemptLimiter

    installation = Installation(home := Home.from_environment(), read_effective_settings(home))
    rule = read_fusion(installation.get_custom_model_path(registry.CHALLENGE)).rules[arguments.rule]
    # Created for a live challenge too, so that a missing signature is reported before any consent prompt.
    attempt = ChallengeAttempt(installation.signature_store.load_enrolled(CHALLENGE_MODALITIES), rule)
    if arguments.recording:
        with (limiter := AttemptLimiter(home)).acquire_attempt(time.time()):
            for sample in installation.read_recording(arguments.recording):
                attempt.push(sample)
            verdict = attempt.compute_verdict()
            limiter.record_result(time.time(), has_passed=verdict.result == "pass")
    else:
        for sensor in CHALLENGE_MODALITIES:
            require_consent(home, sensor)
        print("Write this on the tablet, saying each word as you write it:", file=sys.stderr)
        activity = _run_activity(
            home,
            arguments.create_collector,
            StartChallenge(arguments.rule),
            CHALLENGE_MODALITIES,
            replaces_signature=False,
        )
        verdict = msgspec.convert(activity, Verdict, from_attributes=True)
    lines = [f"{verdict.result}: {verdict.reason}"]
    if verdict.llr is not None:
        lines.append(f"LLR {verdict.llr:+.1f}: pen {verdict.pen_llr:+.1f}, voice {verdict.voice_llr:+.1f}")
    print_result(arguments, {"modality": registry.CHALLENGE, **asdict(verdict)}, *lines)
    return int(verdict.result != "pass")


def _run_activity(
    home: Home,
    create_collector: CollectorFactory | None,
    command: Enroll | StartChallenge,
    sensors: tuple[str, ...],
    *,
    replaces_signature: bool,
) -> Activity:
    """Starts a live enrollment or challenge, shows its progress, and returns its final state.

    SIGINT finishes it early, and so does SIGTERM unless `replaces_signature`. Other signals cancel it.
    """
    from ..service.process import ensure_daemon

    with ensure_daemon(home, create_collector):
        activity_number = send_with_confirmation(home, command)
        with (
            _trap_signals() as received_signals,
            _open_progress_display(sensors, has_bar=isinstance(command, Enroll)) as update_display,
        ):
            while (status := get_status(home)).activity and status.activity.number == activity_number:
                if status.activity.result == "stopped":
                    raise StillmeError(status.activity.reason)
                if status.activity.result:
                    return status.activity
                if received_signals:
                    should_finish = received_signals[0] == signal.SIGINT or (
                        received_signals[0] == signal.SIGTERM and not replaces_signature
                    )
                    send_command(home, FinishActivity() if should_finish else CancelActivity())
                else:
                    update_display(status, status.activity)
                    time.sleep(_POLL_SECONDS)
    raise StillmeError("another enrollment or challenge has replaced this one")


@contextmanager
def _trap_signals() -> Iterator[list[int]]:
    """Yields a list that collects the signals which would otherwise terminate this process."""
    received_signals: list[int] = []
    signal_numbers = [signal.SIGINT, signal.SIGTERM, *([signal.SIGHUP] if sys.platform != "win32" else [])]
    previous_handlers = {
        number: signal.signal(number, lambda received, _frame: received_signals.append(received))
        for number in signal_numbers
    }
    try:
        yield received_signals
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


@contextmanager
def _open_progress_display(
    sensors: tuple[str, ...], *, has_bar: bool
) -> Iterator[Callable[[Status, Activity], None]]:
    """Yields a function that shows an activity's prompt, progress and sensor health on standard error."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    progress = Progress(console=console, disable=not (has_bar and console.is_terminal))
    last_text_by_topic: dict[str, str] = {}

    def print_if_changed(topic: str, text: str) -> None:
        if last_text_by_topic.get(topic) != text:
            last_text_by_topic[topic] = text
            if text:
                console.print(text)

    def update_display(status: Status, activity: Activity) -> None:
        # Writing to a closed terminal fails, and its SIGHUP then ends the activity.
        with suppress(OSError):
            if activity.text:
                print_if_changed("text", f"\n    {activity.text}\n")
            print_if_changed("stalled", activity.reason and f"No progress, because {activity.reason}.")
            for name in sensors:
                if (sensor := status.sensors[name]).health != "starting":
                    print_if_changed(name, escape_unprintable(f"{name} is {sensor.health}: {sensor.detail}"))
            progress.update(task_id, completed=activity.progress)

    task_id = progress.add_task("learning", total=1)
    progress.start()
    try:
        yield update_display
    finally:
        with suppress(OSError):
            progress.stop()


def _add_profiles_parser(commands: Subparsers) -> None:
    parser = add_command(commands, "profiles", _list_profiles, "list the owner's enrolled devices and styles")
    actions = parser.add_subparsers(metavar="ACTION")
    add_command(actions, "list", _list_profiles, "list profiles")
    forget = add_command(actions, "forget", _forget_profile, "delete one profile")
    forget.add_argument("modality", type=str.lower, choices=registry.MODALITIES)
    forget.add_argument("number", type=parse_positive_int)


def _list_profiles(arguments: Namespace) -> None:
    from ..store.signatures import SignatureStore

    signatures = SignatureStore(Home.from_environment()).load_enrolled(registry.MODALITIES)
    if not signatures:
        print("nothing is enrolled yet", file=sys.stderr)
    for signature in signatures:
        for profile in signature.list_profiles():
            print_result(arguments, profile, format_profile(profile))


def _forget_profile(arguments: Namespace) -> None:
    send_with_confirmation(Home.from_environment(), ForgetProfile(arguments.modality, arguments.number))
    result = {"modality": arguments.modality, "forgot": arguments.number}
    print_result(arguments, result, f"Deleted {arguments.modality} profile {arguments.number}.")


def _add_rollback_parser(commands: Subparsers) -> None:
    parser = add_command(
        commands, "rollback", _roll_back_signatures, "forget what was learned since enrollment"
    )
    parser.add_argument(
        "modality", nargs="?", type=str.lower, choices=registry.MODALITIES, help="only this one"
    )
    parser.add_argument(
        "--enrollment", action="store_true", help="restore the signature that the latest enrollment replaced"
    )


def _roll_back_signatures(arguments: Namespace) -> None:
    template = (
        "Restored the previous {modality} signature, enrolled from {amount:,} {unit}."
        if arguments.enrollment
        else "Removed {amount:,} adapted {unit} from the {modality} signature."
    )
    command = Rollback(arguments.modality, arguments.enrollment)
    for result in send_with_confirmation(Home.from_environment(), command):
        print_result(arguments, result, template.format_map(result))
