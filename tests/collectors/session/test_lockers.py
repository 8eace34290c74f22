import math
import os
import shutil
import subprocess
import time
from select import select

import pytest

from stillme.collectors.session.lockers import LockerScanner
from stillme.collectors.session.state import Locker


def test_a_locker_on_another_desktop_is_ignored_even_while_it_starts_or_exits(tmp_path):
    (tmp_path / "slock").symlink_to(shutil.which("sleep"))
    other_desktop_environment = os.environ | {"XDG_RUNTIME_DIR": str(tmp_path / "elsewhere")}
    script = f"for _ in $(seq 100); do {tmp_path}/slock 0.001; done"
    scanner, scan_results = LockerScanner(), set()
    with subprocess.Popen(["sh", "-c", script], env=other_desktop_environment) as shell_process:
        while shell_process.poll() is None:
            scan_results.add(scanner.find_running_locker(time.monotonic()))
    assert scan_results == {None}


def test_a_heuristically_matched_locker_stays_detected_across_exec(tmp_path):
    (tmp_path / "my-own-locker").symlink_to(shutil.which("sh"))
    scanner = LockerScanner()
    scanner.find_running_locker(time.monotonic())
    scanner.expect_locker()
    script = f"echo; read _; exec {'env ' * 100} sh -c 'echo; read _'"
    command = [tmp_path / "my-own-locker", "-c", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as wrapper:
        wrapper.stdout.readline()
        scan_results = {scanner.find_running_locker(time.monotonic())}
        scanner.stop_expecting_locker()
        wrapper.stdin.write(b"\n")
        while not select([wrapper.stdout], [], [], 0)[0]:
            scan_results.add(scanner.find_running_locker(time.monotonic()))
    assert scan_results == {Locker("my-own-locker", None)}


@pytest.mark.parametrize(
    ("name", "arguments", "configuration", "grace_seconds"),
    [
        ("hyprlock", ["-g", "30"], "", 30),
        ("hyprlock", ["--grace=7"], "", 7),
        ("hyprlock", [], "general {\n  grace = 20 # seconds\n}", 20),
        ("hyprlock", [], "general:grace = $delay", math.inf),
        ("hyprlock", [], "# grace = 20", 0),
        ("gtklock", ["-g", "Adwaita"], "grace = 20", 0),
        ("a-very-long-custom-name", ["--grace", "3"], "", 3),
    ],
)
def test_the_grace_period_is_read_from_arguments_and_configuration(
    tmp_path, name, arguments, configuration, grace_seconds
):
    (tmp_path / name).symlink_to(shutil.which("sh"))
    (tmp_path / "xdg/hypr").mkdir(parents=True)
    (tmp_path / "xdg/hypr/hyprlock.conf").write_text(configuration)
    scanner = LockerScanner()
    scanner.custom_name = "a-very-long-custom-name"
    (tmp_path / "script").write_text("echo; read _")
    command = [tmp_path / name, tmp_path / "script", *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        assert scanner.find_running_locker(time.monotonic()) == Locker(name[:15], grace_seconds)
