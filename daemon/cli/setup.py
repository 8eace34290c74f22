"""Commands that prepare and diagnose an installation: `setup`, `doctor` and `allow`."""

import os
import shlex
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import asdict, dataclass
from functools import partial
from typing import TYPE_CHECKING

from ...config.paths import Home
from ...models.core import registry
from ...models.core.errors import NotRunningError, StillmeError
from ..control import client
from ..control.commands import CheckAuthorization, Export, TryLock
from ..events.status import SensorStatus, Status
from .console import print_paragraph, print_result, prompt_yes_no
from .monitoring import format_output_status
from .options import Subparsers, add_command
from .service import install_service
from .settings import request_consent

if TYPE_CHECKING:
    from ...collectors.supervisor import Supervisor
    from ..store.installation import Installation

_STARTUP_TIMEOUT_SECONDS = 90
_STARTUP_POLL_SECONDS = 0.3
_SENSOR_TIMEOUT_SECONDS = 12
_DEVICE_BY_SENSOR = dict(zip(registry.PRIMARY_MODALITIES, ("keyboard", "mouse"), strict=True))
# GDM and LightDM end these lock screens with logind's Unlock signal.
_LOGIND_UNLOCK_LOCKERS = ("gnome-shell", "light-locker")
_WELCOME_MESSAGE = (
    "stillme learns how you type and use the mouse, and notices when someone else takes over. What it "
    "learns stays on this computer, and it locks nothing until it is armed."
)
_NEXT_STEPS_MESSAGE = (
    "Use the computer as usual, and let nobody else use it while stillme learns: 1,500 keystrokes and ten "
    "minutes with the mouse. `stillme dashboard` shows the progress."
)


@dataclass(frozen=True)
class _Diagnostic:
    """The result of one check. Its fields are the keys that `doctor --json` prints."""

    check: str
    ok: bool
    detail: str


def add_commands(commands: Subparsers) -> None:
    setup = add_command(
        commands, "setup", _run_setup, "set up consent, permissions and the service, step by step"
    )
    setup.add_argument("--yes", action="store_true", help="agree to everything, consent included")
    doctor = add_command(commands, "doctor", _run_doctor, "check everything, and say how to fix what fails")
    doctor.add_argument(
        "--lock", action="store_true", help="only lock the screen, to prove that locking works"
    )
    allow = add_command(
        commands, "allow", _change_permissions, "give stillme a permission that requires root, through sudo"
    )
    allow.add_argument(
        "names",
        nargs="+",
        type=str.lower,
        choices=("keyboard", "mouse", "tablet", "confirm", "unlock", "phone"),
    )
    allow.add_argument("--undo", action="store_true", help="revoke the permission")


def _run_setup(arguments: Namespace) -> int:
    from ..store.consent import load_managed_policy, read_enabled_sensors
    from ..store.keys import is_key_in_file, load_or_create_key

    home = Home.from_environment()
    print_paragraph(_WELCOME_MESSAGE)
    for sensor in filter(load_managed_policy(home).policy.allows_sensor, registry.PRIMARY_MODALITIES):
        if sensor not in read_enabled_sensors(home):
            print(file=sys.stderr)
            request_consent(home, sensor, assume_yes=arguments.yes)
    if not (sensors := read_enabled_sensors(home)):
        print_paragraph("No sensor is enabled, so nothing was set up.")
        return 1
    _offer_permissions(home, sensors, assume_yes=arguments.yes)
    # Load the key now, so that a keyring prompt or failure appears while the user is at the terminal.
    load_or_create_key(home)
    if home.can_use_keyring and is_key_in_file(home):
        _try_move_key_to_keyring(home)
    if not (arguments.yes or prompt_yes_no("\nStart stillme now, and at every login?", "setup --yes")):
        print_paragraph("Start it yourself with `stillme run`.")
        return 0
    install_service(home)
    status = _wait_for_startup(home, sensors)
    diagnostics = _diagnose_running_daemon(status, sensors)
    _print_diagnostics(arguments, [*diagnostics, _diagnose_lock(status.lock_problem, status.lock_answered)])
    is_working = all(diagnostic.ok for diagnostic in diagnostics)
    print_paragraph(
        f"\n{_NEXT_STEPS_MESSAGE}"
        if is_working
        else "\nFix the failed checks, and run `stillme setup` again."
    )
    return int(not is_working)


def _offer_permissions(home: Home, sensors: tuple[str, ...], *, assume_yes: bool) -> None:
    from ..installer.permissions import create_permission

    for name, reason in _find_recommended_permissions(sensors).items():
        if not (permission := create_permission(name, home)).is_granted:
            print_paragraph(f"\n{reason} {permission.description}")
            if assume_yes or prompt_yes_no("Allow that, through sudo?", "setup --yes"):
                permission.set_granted(True)


def _find_recommended_permissions(sensors: tuple[str, ...]) -> dict[str, str]:
    """Maps the name of each permission that `sensors` and this desktop need to the reason for it."""
    if sys.platform != "linux":
        return {}
    from ...collectors.input.collector import is_wayland_session
    from ...collectors.session.lock_listeners import LockListener

    reasons = {
        device: f"On Wayland, stillme has to read the {device} directly, which requires a udev rule."
        for sensor, device in _DEVICE_BY_SENSOR.items()
        if sensor in sensors and is_wayland_session()
    }
    reasons["confirm"] = "A polkit action lets the system check your password for stillme."
    (listener := LockListener()).rescan(time.monotonic())
    if listener.name in _LOGIND_UNLOCK_LOCKERS:
        reasons["unlock"] = (
            "On this desktop any program can end the lock screen, so an unlock confirms you only if a "
            "D-Bus policy restricts that to root."
        )
    return reasons


def _try_move_key_to_keyring(home: Home) -> None:
    from ..store.keys import move_key_to_keyring

    try:
        # The caller's environment selects the keyring, so this needs the same authorization as an export.
        if not client.send_command(home, CheckAuthorization(Export())):
            raise StillmeError("moving it to the system keyring needs `stillme confirm` first")
        move_key_to_keyring(home)
    except StillmeError as error:
        print_paragraph(
            f"\nThe key stays in a file beside the signatures: {error}. `stillme setup` tries again."
        )
    else:
        print_paragraph("\nThe key is now in the system keyring. Older backups still hold it in a file.")


def _wait_for_startup(home: Home, sensors: tuple[str, ...]) -> Status:
    """Returns the daemon's status once it is paused or none of `sensors` is still starting."""
    deadline = time.monotonic() + _STARTUP_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with suppress(NotRunningError):
            status = client.get_status(home)
            if status.state == "paused" or all(status.sensors[name].health != "starting" for name in sensors):
                return status
        time.sleep(_STARTUP_POLL_SECONDS)
    raise StillmeError(
        f"stillme has not started within {_STARTUP_TIMEOUT_SECONDS} s; "
        "run `stillme service status` and `stillme doctor` for the cause"
    )


def _change_permissions(arguments: Namespace) -> None:
    if sys.platform != "linux":
        raise StillmeError("these permissions apply only to Linux")
    from ..installer.permissions import create_permission

    for name in arguments.names:
        permission = create_permission(name, Home.from_environment())
        permission.set_granted(not arguments.undo)
        device_note = " Devices close at your logout." if permission.file.suffix == ".rules" else ""
        line = (
            f"Undone: {permission.file}.{device_note}"
            if arguments.undo
            else f"Wrote {permission.file}. {permission.description}"
        )
        print_result(
            arguments, {"name": name, "allowed": not arguments.undo, "file": str(permission.file)}, line
        )


def _run_doctor(arguments: Namespace) -> int:
    home = Home.from_environment()
    diagnostics = (
        [_run_check("screen lock", partial(_lock_screen, home))] if arguments.lock else _run_all_checks(home)
    )
    return int(not _print_diagnostics(arguments, diagnostics))


def _print_diagnostics(arguments: Namespace, diagnostics: Iterable[_Diagnostic]) -> bool:
    """Prints each diagnostic as it is produced, and returns whether all passed."""
    has_passed = True
    for diagnostic in diagnostics:
        line = f"{'ok' if diagnostic.ok else 'FAIL':<5} {diagnostic.check:<12} {diagnostic.detail}"
        print_result(arguments, asdict(diagnostic), line)
        has_passed &= diagnostic.ok
    return has_passed


def _run_check(name: str, check: Callable[[], str]) -> _Diagnostic:
    """Calls `check`, which returns the detail of a success and raises on failure."""
    try:
        return _Diagnostic(name, True, check())
    except (StillmeError, OSError) as error:
        return _Diagnostic(name, False, str(error))


def _run_all_checks(home: Home) -> Iterator[_Diagnostic]:
    """Yields the diagnostics. If no daemon runs, the enabled sensors are briefly started."""
    from ..service.process import run_until_stopped
    from ..store.consent import load_managed_policy, read_enabled_sensors
    from ..store.installation import Installation
    from ..store.keys import describe_key

    settings_diagnostic = _run_check(
        "settings", lambda: str(Installation.from_directory().home.settings_file)
    )
    yield settings_diagnostic
    if (managed := load_managed_policy(home)).digest or managed.error:
        yield _Diagnostic("policy", not managed.error, managed.error or str(managed.digest))
    yield _run_check("permissions", partial(_check_directory_permissions, home))
    key_diagnostic = _run_check("key", partial(describe_key, home))
    yield _diagnose_key_location(home, key_diagnostic)
    yield _run_check("history", partial(_check_history, home))
    status = None
    try:
        status = client.get_status(home)
        yield _Diagnostic("daemon", True, f"running, {status.state}")
    except NotRunningError:
        yield _diagnose_stopped_daemon(home)
    except StillmeError as error:
        yield _Diagnostic("daemon", False, str(error))
    if not settings_diagnostic.ok:
        return
    installation = Installation.from_directory()
    for name, output in status.outputs.items() if status else ():
        yield _Diagnostic("output", output.health != "down", format_output_status(name, output))
    yield _run_check("models", partial(_check_models, installation, include_signatures=key_diagnostic.ok))
    sensors = read_enabled_sensors(home)
    if not sensors:
        yield _Diagnostic("sensors", False, "none is enabled; run `stillme setup`")
        yield _run_check("display", partial(_check_display, installation))
    if status:
        yield from _diagnose_running_daemon(status, sensors)
        yield _diagnose_lock(status.lock_problem, status.lock_answered)
    else:
        diagnostics: list[_Diagnostic] = []
        run_until_stopped(_probe_devices(installation, sensors, diagnostics))
        yield from diagnostics


def _lock_screen(home: Home) -> str:
    client.send_command(home, TryLock())
    return "the screen locked on request"


def _check_directory_permissions(home: Home) -> str:
    for directory in home.subdirectories:
        if os.name == "posix" and directory.exists() and directory.stat().st_mode & 0o077:
            raise StillmeError(
                f"other users can access {directory}; run: chmod 700 {shlex.quote(str(directory))}"
            )
    if home.data_directory.exists() and not os.access(home.data_directory, os.W_OK):
        raise StillmeError(
            f"{home.data_directory} is not writable; check that you own it and that its disk is writable"
        )
    return f"{home.data_directory} is private"


def _check_history(home: Home) -> str:
    from ..store.history import History

    with closing(History(home)) as history:
        try:
            return f"{sum(1 for _ in history.read_events()):,} events"
        except StillmeError as error:
            raise StillmeError(f"{error}; stop stillme and move that file away") from None


def _check_models(installation: Installation, *, include_signatures: bool) -> str:
    for modality in registry.MODALITIES:
        installation.load_model(modality)
    if not include_signatures:
        return "all load"
    modalities = [signature.modality.name for signature in installation.signature_store.load_enrolled()]
    return f"all load; signatures: {', '.join(modalities) or 'none yet'}"


def _check_display(installation: Installation) -> str:
    from ...collectors.registry import create_collector

    create_collector("keystroke", installation.settings, installation.home).check()
    return "available"


def _diagnose_key_location(home: Home, key_diagnostic: _Diagnostic) -> _Diagnostic:
    """Turns `key_diagnostic` into a failure if a usable key is in a file but could be in the keyring."""
    from ..store.keys import is_key_in_file

    if key_diagnostic.ok and home.can_use_keyring and is_key_in_file(home):
        remedy = (
            "start a system keyring, such as GNOME Keyring or KWallet, and `stillme setup` moves it there"
        )
        return _Diagnostic("key", False, f"{key_diagnostic.detail}; {remedy}")
    return key_diagnostic


def _diagnose_stopped_daemon(home: Home) -> _Diagnostic:
    from ..installer.service_manager import create_service_manager

    with suppress(StillmeError):
        if (manager := create_service_manager(home)).file.exists():
            service_status = ", ".join(manager.query_status().split("\n"))
            return _Diagnostic(
                "daemon", False, f"not running, although its service is installed ({service_status})"
            )
    return _Diagnostic("daemon", True, "not running; `stillme service install` or `stillme run` starts it")


def _diagnose_running_daemon(status: Status, sensors: Iterable[str]) -> list[_Diagnostic]:
    """Diagnoses `sensors` from the daemon's status, since this terminal may have access to other devices."""
    diagnostics = [_diagnose_sensor(name, status.sensors[name]) for name in sensors]
    if status.armed:
        detail = status.unprotected or "a takeover would lock the screen"
        diagnostics.append(_Diagnostic("protecting", status.protecting, detail))
    return diagnostics


def _diagnose_sensor(name: str, sensor: SensorStatus | Supervisor) -> _Diagnostic:
    return _Diagnostic(name, sensor.health == "up" or sensor.is_idle, sensor.detail or "did not start")


def _diagnose_lock(lock_problem: str | None, has_locked: bool = False) -> _Diagnostic:
    success_detail = (
        "the screen has locked on request"
        if has_locked
        else "a locker is listening; `stillme doctor --lock` tests it"
    )
    return _Diagnostic("screen lock", not lock_problem, lock_problem or success_detail)


async def _probe_devices(
    installation: Installation, sensors: tuple[str, ...], diagnostics: list[_Diagnostic]
) -> None:
    """Runs each of `sensors` until its first health report, and appends the results to `diagnostics`."""
    import asyncio

    from ...collectors.registry import create_collector
    from ...collectors.session.monitor import SessionMonitor
    from ...collectors.supervisor import Supervisor

    async def probe_sensor(name: str) -> _Diagnostic:
        health_reported = asyncio.Event()
        collector = create_collector(name, installation.settings, installation.home)
        supervisor = Supervisor(name, collector, lambda _sample: None, lambda _sensor: health_reported.set())
        task = asyncio.create_task(supervisor.run())
        with suppress(TimeoutError):
            await asyncio.wait_for(health_reported.wait(), _SENSOR_TIMEOUT_SECONDS)
        task.cancel()
        return _diagnose_sensor(name, supervisor)

    monitor = SessionMonitor(installation.settings.screen_lock)
    async with monitor.monitor_session():
        diagnostics += await asyncio.gather(*map(probe_sensor, sensors))
        diagnostics.append(_diagnose_lock(monitor.lock_problem))
