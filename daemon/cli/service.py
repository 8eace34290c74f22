"""Commands that start the daemon or its page: `run`, `service`, `demo` and `dashboard`."""

import gc
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from ...config.paths import Home
from ...models.core.errors import StillmeError
from ..control import client
from ..control.commands import GetDashboardUrl, Install, Uninstall
from ..control.endpoint import Endpoint
from ..events.describe import format_event_line
from .console import print_result
from .control import send_with_confirmation
from .options import Subparsers, add_command
from .settings import require_usable_sensors, write_default_settings

if TYPE_CHECKING:
    from ..installer.service_manager import ServiceManager

_DEMO_EVENT_DELAY_SECONDS = 0.1
# The demo's text output has only every nth progress event.
_DEMO_PROGRESS_STRIDE = 4


def add_commands(commands: Subparsers) -> None:
    _add_run_parser(commands)
    _add_service_parser(commands)
    _add_demo_and_dashboard_parsers(commands)


def _add_run_parser(commands: Subparsers) -> None:
    parser = add_command(
        commands,
        "run",
        _run_foreground,
        "learn the owner, then keep verifying, in the foreground",
        has_json=False,
    )
    parser.add_argument(
        "--with-desktop", action="store_true", help="on Linux, wait for a desktop and exit at its logout"
    )


def _run_foreground(arguments: Namespace) -> None:
    from ..service.process import run_daemon, run_daemon_with_desktop

    # The modules live as long as the daemon, so garbage collections need not scan them.
    gc.freeze()
    home = Home.from_environment()
    if arguments.with_desktop and sys.platform == "linux":
        run_daemon_with_desktop(home, arguments.create_collector, partial(_prepare_daemon, home))
    else:
        _prepare_daemon(home)
        run_daemon(home, arguments.create_collector)


def _prepare_daemon(home: Home) -> None:
    import logging

    from ..control.local_host import read_effective_settings

    settings = read_effective_settings(home)
    logging.getLogger("stillme").setLevel(settings.log_level.upper())
    require_usable_sensors(settings, home)
    with suppress(OSError):
        write_default_settings(home)


def _add_service_parser(commands: Subparsers) -> None:
    parser = commands.add_parser("service", help="start with the desktop")
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    add_command(actions, "install", _run_install, "start stillme now, and at every login")
    add_command(actions, "uninstall", _run_uninstall, "stop it, and remove the service")
    add_command(actions, "status", _print_service_status, "show the status from the service manager")


def _run_install(arguments: Namespace) -> None:
    manager = install_service(Home.from_environment())
    line = f"stillme is starting, and will start at every desktop login ({manager.file})."
    print_result(arguments, {"installed": True, "file": str(manager.file)}, line)


def install_service(home: Home) -> ServiceManager:
    """Installs and starts the service for `home`. A home that it replaces has to authorize that."""
    from ..control.local_host import read_effective_settings
    from ..installer.homes import is_same_home
    from ..installer.service_manager import create_service_manager

    # A service has no terminal to ask for consent on.
    require_usable_sensors(read_effective_settings(home), home)
    installed_homes = _find_installed_homes(home)
    # Keep the installed spelling of the path, or a symlink could repoint the service later.
    home = next((installed for installed in installed_homes if is_same_home(installed, home)), home)
    for installed_home in installed_homes:
        if installed_home != home:
            _authorize_removal(installed_home)
    manager = create_service_manager(home)
    # A running daemon of another version rejects the command, and this installation replaces that daemon.
    with suppress(StillmeError):
        send_with_confirmation(home, Install())
    manager.install()
    return manager


def _run_uninstall(arguments: Namespace) -> None:
    from ..installer.service_manager import create_service_manager

    home = Home.from_environment()
    for installed_home in _find_installed_homes(home) or [home]:
        _authorize_removal(installed_home)
    create_service_manager(home).uninstall()
    line = "The service is removed. Signatures and history are still stored; `stillme forget` deletes them."
    print_result(arguments, {"installed": False}, line)


def _print_service_status(arguments: Namespace) -> None:
    from ..installer.service_manager import create_service_manager

    manager = create_service_manager(Home.from_environment())
    is_installed = manager.file.exists()
    status = manager.query_status() if is_installed else ""
    lines = [f"installed: {manager.file}", *status.splitlines()] if is_installed else ["not installed"]
    print_result(arguments, {"installed": is_installed, "file": str(manager.file), "manager": status}, *lines)


def _find_installed_homes(home: Home) -> list[Home]:
    """Returns the homes of the installed service, except those whose store is deleted and so is not armed."""
    from ..installer.service_manager import create_service_manager

    return [
        installed_home
        for installed_home in dict.fromkeys(create_service_manager(home).find_homes())
        if installed_home.private_directory.exists()
    ]


def _authorize_removal(installed_home: Home) -> None:
    try:
        send_with_confirmation(installed_home, Uninstall())
    except StillmeError as error:
        if installed_home == Home.from_environment():
            raise
        raise StillmeError(
            f"the installed service runs another home, {installed_home.data_directory}, where {error}"
        ) from None


def _add_demo_and_dashboard_parsers(commands: Subparsers) -> None:
    demo = add_command(
        commands, "demo", _run_demo, "watch a simulated owner being enrolled and an intruder caught"
    )
    demo.add_argument("--dashboard", action="store_true", help="show it in the browser")
    for parser in (demo, add_command(commands, "dashboard", _open_dashboard, "open the local page")):
        parser.add_argument("--print-url", action="store_true", help="print the page's secret URL instead")


def _run_demo(arguments: Namespace) -> None:
    from ..offline.replay import generate_demo_events

    if arguments.dashboard:
        _serve_demo_dashboard(arguments)
        return
    delay_seconds = _DEMO_EVENT_DELAY_SECONDS if sys.stdout.isatty() and not arguments.json else 0
    caption_stream = sys.stderr if arguments.json else sys.stdout
    print("Simulated people, real models. No device is opened and nothing is stored.", file=caption_stream)
    for step in generate_demo_events():
        if isinstance(step, str):
            print(f"\n{step}", file=caption_stream)
        elif arguments.json or step.progress in (None, 1) or step.seq % _DEMO_PROGRESS_STRIDE == 0:
            print_result(arguments, step, f"{step.t:7.0f} s  {format_event_line(step)}")
            time.sleep(delay_seconds)


def _serve_demo_dashboard(arguments: Namespace) -> None:
    import asyncio

    from ..dashboard.backend import DemoBackend
    from ..dashboard.server import DashboardServer
    from ..offline.replay import generate_demo_events
    from ..service.process import run_until_stopped

    print("Preparing the simulated people. Ctrl-C stops.", file=sys.stderr)
    server = DashboardServer(DemoBackend(generate_demo_events()))

    async def serve_and_open_page() -> None:
        await asyncio.gather(
            server.serve(), asyncio.to_thread(_open_or_print_url, arguments, server.create_url)
        )

    run_until_stopped(serve_and_open_page())


def _open_dashboard(arguments: Namespace) -> None:
    from ..store.consent import read_enabled_sensors

    home = Home.from_environment()

    def request_url(*, once: bool) -> str:
        return str(client.send_request(Endpoint(home), GetDashboardUrl(once)))

    if client.is_running(home) or read_enabled_sensors(home):
        _open_or_print_url(arguments, request_url)
        return
    from ..service.process import run_daemon

    # `stillme run` does not start with no sensor, and the page is where consent can be given.
    print("No sensor is on yet, so stillme runs here until Ctrl-C. Turn one on in the page.", file=sys.stderr)
    run_daemon(home, arguments.create_collector, lambda: _open_or_print_url(arguments, request_url))


def _open_or_print_url(arguments: Namespace, get_url: Callable[..., str]) -> None:
    """Opens the single-use URL, `get_url(once=True)`, in a browser, or else prints the reusable URL."""
    from ..dashboard.browser import open_in_browser

    if arguments.print_url or arguments.json or not open_in_browser(get_url(once=True)):
        url = get_url(once=False)
        print_result(arguments, {"url": url}, url)
    else:
        print("Opened in your browser. If it shows nothing, add --print-url.", file=sys.stderr)
