import os
import shutil
import subprocess
from functools import cache, lru_cache
from pathlib import Path

import pytest
from hypothesis import settings

from desktop_bus import DesktopBus
from harness import BackgroundProcess, CliRunner, run_process, write_recording
from played_keyboard import FakeInputCapture
from simulated_daemon import SimulatedDaemon
from sound_server import SoundServer
from stillme.collectors.simulated.subjects import Typist
from stillme.config.paths import Home
from stillme.daemon import api
from stillme.daemon.cli import arguments
from stillme.models.scoring import model
from x_server import XServer

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")
# Thousands of commands run in this process, and most take less time than building a parser or ONNX graph.
model.OnnxGraph = lru_cache(16)(model.OnnxGraph)
arguments.build_parser = cache(arguments.build_parser)

# These start servers, browsers or daemons, or read the public data sets.
SLOW_FIXTURES = {"data", "desktop", "keyboard", "small_disk", "sound_server", "x_server"}
SLOW_DIRECTORIES = {"dashboard", "fleet", "outputs", "sensors"}


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name in SLOW_DIRECTORIES or not SLOW_FIXTURES.isdisjoint(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """A temporary STILLME_HOME. Also isolates the test from the real display, D-Bus and sound server."""
    directory = tmp_path / "home"
    monkeypatch.setenv("STILLME_HOME", str(directory))
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "XDG_SESSION_TYPE", "XDG_CURRENT_DESKTOP", "SUDO_UID"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PULSE_SERVER", f"unix:{directory}/none")
    for bus in ("SYSTEM", "SESSION"):
        monkeypatch.setenv(f"DBUS_{bus}_BUS_ADDRESS", f"unix:path={directory}/none")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "xdg"))
    # This also distinguishes the test's screen lockers from those of parallel tests and of the developer.
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    return directory


@pytest.fixture
def desktop(monkeypatch):
    bus = DesktopBus()
    for name in ("SYSTEM", "SESSION"):
        monkeypatch.setenv(f"DBUS_{name}_BUS_ADDRESS", bus.address)
    yield bus
    bus.close()


@pytest.fixture
def lock_listener(tmp_path):
    """A process with the name of a program that handles logind's lock requests."""
    (tmp_path / "xss-lock").symlink_to(shutil.which("cat"))
    with subprocess.Popen([tmp_path / "xss-lock"], stdin=subprocess.PIPE) as process:
        yield process


@pytest.fixture
def sound_server(monkeypatch):
    server = SoundServer()
    monkeypatch.setenv("PULSE_SERVER", server.address)
    yield server
    server.close()


@pytest.fixture(scope="session")
def data():
    directory = os.environ.get("STILLME_DATA")
    if not directory or not Path(directory).is_dir():
        pytest.skip("needs the public data sets: point STILLME_DATA at them (docs/training.md)")
    return Path(directory).resolve()


@pytest.fixture
def stillme(capsys):
    cli_runner = CliRunner(capsys)
    yield cli_runner
    cli_runner.stop_all()


@pytest.fixture
def x_server(monkeypatch):
    server = XServer()
    monkeypatch.setenv("DISPLAY", server.display)
    yield server
    server.stop()


@pytest.fixture
def keyboard(stillme, tmp_path, monkeypatch):
    """Replaces the keyboard and mouse sensors of every daemon that the `stillme` fixture starts."""
    capture = FakeInputCapture(tmp_path / "typed.jsonl")
    stillme.program, stillme.create_collector = capture.program, capture.create_collector
    monkeypatch.setenv("DISPLAY", ":played")
    return capture


@pytest.fixture
def simulated(home):
    daemon = SimulatedDaemon(Home.from_directory(home))
    yield daemon
    daemon.close()


@pytest.fixture
def owner():
    return Typist(11, gap_ms=160, hold_ms=80)


@pytest.fixture
def intruder():
    return Typist(12, gap_ms=260, hold_ms=125)


@pytest.fixture
def enrolled(home, tmp_path, owner):
    api.enroll(write_recording(tmp_path / "enrollment.jsonl", owner.type_keys(1500)), home=home)
    return home


@pytest.fixture
def small_disk(stillme, enrolled, tmp_path):
    """Moves the home to an 8 MB tmpfs in a mount namespace, which `stillme.start` enters from now on.

    Yields a function that runs any command in that namespace.
    """
    if run_process("unshare", "-rm", "true").returncode:
        pytest.skip("needs unprivileged user and mount namespaces (`unshare -rm` failed)")
    stillme("sensors", "enable", "keystroke", "--yes")
    home_copy = shutil.copytree(enrolled, tmp_path / "copy")
    script = 'mount -t tmpfs -o size=8m none "$1" && cp -a "$2/." "$1" && echo mounted && exec sleep 600'
    namespace_holder = BackgroundProcess(
        ["unshare", "-rm", "sh", "-c", script, "sh", enrolled, home_copy], ""
    )
    namespace_holder.expect_line("mounted")
    stillme.command_prefix = [
        "nsenter",
        "-t",
        namespace_holder.process.pid,
        "-U",
        "-m",
        "--preserve-credentials",
    ]
    yield lambda *command: run_process(*stillme.command_prefix, *command)
    namespace_holder.stop()
