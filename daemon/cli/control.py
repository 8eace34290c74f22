"""Commands that pause, arm and confirm, and the sending of any command that may need the owner's password."""

import os
import shlex
import shutil
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import msgspec

from ...config.paths import Home
from ...models.core.errors import NotRunningError, StillmeError
from ..control.client import get_status, send_command, send_request
from ..control.commands import (
    Action,
    AdmitGuest,
    Answer,
    Arm,
    CheckAuthorization,
    Confirm,
    Disarm,
    GetReadiness,
    Pause,
    Recover,
    Resume,
)
from ..control.endpoint import Endpoint
from ..events.describe import escape_unprintable
from ..events.readiness import ProfileSummary, Readiness
from .console import is_interactive, print_result
from .options import Subparsers, add_command, parse_duration

_CONFIRMED_MESSAGE = "Confirmed. For two minutes you may change anything."
_SUDO_FAILURE_STATUS = 1


def send_with_confirmation(home: Home, command: Action) -> Any:
    """Sends `command` and returns its result. On a terminal, first asks for the password if it is needed."""
    _confirm_if_needed(home, command)
    return send_command(home, command)


def require_authorization(home: Home, command: Action) -> None:
    """Raises now, before any slow work or prompt, if `send_with_confirmation` would be refused later."""
    _confirm_if_needed(home, command)
    send_command(home, CheckAuthorization(command, raise_if_denied=True))


def add_commands(commands: Subparsers) -> None:
    pause = add_command(commands, "pause", _pause_capture, "stop capturing, and release the devices")
    pause.add_argument(
        "duration", nargs="?", type=parse_duration, help="such as 90s, 15m or 1h30m; default: until resumed"
    )
    add_command(commands, "resume", _resume_capture, "end a pause, or guest mode")
    guest = add_command(commands, "guest", _admit_guest, "lend the computer, with no alarm and no learning")
    guest.add_argument("duration", type=parse_duration, help="such as 30m; at most 8h")
    add_command(commands, "readiness", _print_readiness, "report whether it is safe to arm, and why")
    add_command(commands, "arm", _arm_locking, "lock the screen at a takeover")
    add_command(commands, "disarm", _disarm_locking, "only observe")
    add_command(commands, "confirm", _confirm_owner, "have the system check your password")
    add_command(commands, "recover", _recover_access, "confirm through sudo, if `confirm` cannot work")
    answer = add_command(
        commands, "answer", _answer_lock_question, "say whether it was you that was locked out"
    )
    answer.add_argument("reply", type=str.lower, choices=("yes", "no"))


def _pause_capture(arguments: Namespace) -> None:
    send_with_confirmation(Home.from_environment(), Pause(arguments.duration))
    period = f"for {arguments.duration:g} s" if arguments.duration else "until `stillme resume`"
    print_result(arguments, {"paused": True, "seconds": arguments.duration}, f"Capture is paused {period}.")


def _resume_capture(arguments: Namespace) -> None:
    send_with_confirmation(Home.from_environment(), Resume())
    print_result(arguments, {"paused": False}, "Capture is no longer paused.")


def _admit_guest(arguments: Namespace) -> None:
    send_with_confirmation(Home.from_environment(), AdmitGuest(arguments.duration))
    line = f"Guest mode is on for {arguments.duration:g} s, or until a screen lock or `stillme resume`."
    print_result(arguments, {"guest": True, "seconds": arguments.duration}, line)


def _print_readiness(arguments: Namespace) -> None:
    readiness = _get_readiness(Home.from_environment())
    overruled_note = f"; you said that {readiness.overruled} of them were you" if readiness.overruled else ""
    print_result(
        arguments,
        readiness,
        readiness.advice,
        *_format_unmet_requirements(readiness),
        "",
        "In the last two weeks:",
        f"  days observed      {readiness.days}, with {readiness.hours:g} hours of use",
        f"  use verified       {readiness.verified:.0%}",
        f"  would have locked  {readiness.alarms} times{overruled_note}",
        f"  screen lock        {readiness.lock}",
        "Enrolled profiles:" if readiness.profiles else "No keyboard or mouse is enrolled yet.",
        *(f"  {format_profile(profile)}" for profile in readiness.profiles),
    )


def _get_readiness(home: Home) -> Readiness:
    return msgspec.convert(msgspec.to_builtins(send_command(home, GetReadiness())), Readiness)


def _format_unmet_requirements(readiness: Readiness) -> Iterator[str]:
    for requirement in readiness.missing:
        remedy = f" Run `stillme {requirement.command}`." if requirement.command else ""
        yield f"  - {requirement.text}{remedy}"


def format_profile(profile: ProfileSummary) -> str:
    devices = ", ".join(profile.sources) or "any device"
    return f"{profile.modality:<10} {profile.profile}  {devices}; from {profile.amount:,} {profile.unit}"


def _arm_locking(arguments: Namespace) -> None:
    send_with_confirmation(home := Home.from_environment(), Arm())
    unprotected_reason: str | None = "the daemon is not running"
    with suppress(NotRunningError):
        unprotected_reason = get_status(home).unprotected
    lines = [
        f"Armed, but not protecting yet: {unprotected_reason}."
        if unprotected_reason
        else "Armed: a takeover will lock the screen.",
        "From now on, stopping verification or changing the owner needs your password (`stillme confirm`).",
    ]
    # Arming has succeeded, so an unreadable signature must not make the command fail.
    with suppress(StillmeError):
        if requirements := list(_format_unmet_requirements(_get_readiness(home))):
            lines += ["Not ready yet, so stillme may lock you out, or fail to lock:", *requirements]
    print_result(arguments, {"armed": True}, *lines)


def _disarm_locking(arguments: Namespace) -> None:
    send_with_confirmation(Home.from_environment(), Disarm())
    print_result(arguments, {"armed": False}, "Disarmed: stillme only observes.")


def _answer_lock_question(arguments: Namespace) -> None:
    send_with_confirmation(Home.from_environment(), Answer(arguments.reply))
    messages = {
        "yes": "Continue as usual; stillme adds that input to your signature.",
        "no": "Nothing is added to your signature.",
    }
    print_result(arguments, {"answer": arguments.reply}, messages[arguments.reply])


def _confirm_owner(arguments: Namespace) -> None:
    _request_confirmation(Home.from_environment())
    print_result(arguments, {"confirmed": True}, _CONFIRMED_MESSAGE)


def _confirm_if_needed(home: Home, command: Action) -> None:
    if is_interactive() and not send_command(home, CheckAuthorization(command)):
        print(escape_unprintable(f"{command.description.capitalize()} needs your password."), file=sys.stderr)
        try:
            _request_confirmation(home)
        except StillmeError as error:
            print(f"stillme: {escape_unprintable(str(error))}", file=sys.stderr)


def _request_confirmation(home: Home) -> None:
    print("If the screen locks, unlock it to confirm.", file=sys.stderr)
    with _run_polkit_tty_agent():
        send_command(home, Confirm())


@contextmanager
def _run_polkit_tty_agent() -> Iterator[None]:
    """Lets polkit prompt on this terminal.

    It does not pass --fallback, because polkit ignores fallback agents outside a logind session.
    """
    program = shutil.which("pkttyagent")
    if not (program and is_interactive()):
        yield
        return
    import subprocess

    read_fd, notify_fd = os.pipe()
    options = ["--process", str(os.getpid()), "--notify-fd", str(notify_fd)]
    with subprocess.Popen([program, *options], pass_fds=[notify_fd], stderr=subprocess.DEVNULL) as agent:
        os.close(notify_fd)
        try:
            # The agent closes `notify_fd` once it has registered.
            os.read(read_fd, 1)
            yield
        finally:
            os.close(read_fd)
            agent.terminate()


def _recover_access(arguments: Namespace) -> int:
    if sys.platform == "win32":
        send_command(Home.from_environment(), Recover())
        return 0
    if os.geteuid() != 0:
        return _recover_through_sudo(Home.from_environment(), as_json=arguments.json)
    import pwd

    user = pwd.getpwuid(int(os.environ.get("SUDO_UID", 0)))
    if user.pw_uid:
        os.environ["HOME"] = user.pw_dir
    home = Home.from_environment()
    if not home.private_directory.is_dir():
        raise StillmeError(
            f"{home.data_directory} holds no store; run `stillme recover` as its user, without sudo"
        )
    try:
        send_request(Endpoint(home), Recover())
    except NotRunningError:
        store_metadata = home.private_directory.stat()
        with _drop_privileges(store_metadata.st_uid, store_metadata.st_gid):
            send_command(home, Recover(), as_root=True)
    print_result(arguments, {"confirmed": True}, _CONFIRMED_MESSAGE)
    return 0


def _recover_through_sudo(home: Home, *, as_json: bool) -> int:
    """Runs this command again as root, whose PATH and environment find neither stillme nor `home`."""
    import subprocess

    from ..installer.homes import build_home_environment

    assignments = [f"{name}={value}" for name, value in build_home_environment(home).items()]
    # -B: root-owned bytecode would keep the user from upgrading or removing the installation.
    root_command = ["env", *assignments, sys.executable, "-B", "-P", "-m", "stillme.daemon", "recover"]
    root_command += ["--json"] if as_json else []
    # -k: cached credentials do not prove who is at the keyboard now.
    sudo_command = ["sudo", "-k", *root_command]
    if not shutil.which("sudo"):
        message = f"sudo is not installed; as root, run: {shlex.join(root_command)}"
    elif not is_interactive():
        message = f"recovering needs root; on a terminal, run: {shlex.join(sudo_command)}"
    elif (exit_status := subprocess.run(sudo_command).returncode) != _SUDO_FAILURE_STATUS:
        return exit_status
    else:
        message = (
            "sudo failed. If stillme's sudo recipe refused it, stop the daemon with "
            "`systemctl --user stop stillme`, and run `stillme recover` again"
        )
    # The controller refuses this, and audits the attempt.
    with suppress(StillmeError):
        send_command(home, Recover())
    raise StillmeError(message)


@contextmanager
def _drop_privileges(user_id: int, group_id: int) -> Iterator[None]:
    """Switches the effective IDs, so that root neither creates files nor follows symlinks in the store."""
    original_groups, original_group_id = os.getgroups(), os.getegid()
    if user_id:
        os.setgroups([group_id])
        os.setegid(group_id)
        os.seteuid(user_id)
    try:
        yield
    finally:
        if user_id:
            os.seteuid(0)
            os.setegid(original_group_id)
            os.setgroups(original_groups)
