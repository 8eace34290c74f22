"""Builds the disk that a guest installs from: the Debian package, and wheels of this version and 0.2.0."""

import shutil
import subprocess
import sys
from pathlib import Path

from images import create_disk_image, get_or_build_cached
from stillme.collectors.readers.native import open_native_writer
from stillme.collectors.simulated.subjects import Typist

ROOT = Path(__file__).parents[2]
RELEASE_0_2_0_COMMIT = "17b79f5"


def create_owner():
    return Typist(11, gap_ms=130, hold_ms=75)


def create_intruder():
    return Typist(12, gap_ms=260, hold_ms=125)


def _run_pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments], check=True)


def _build_0_2_0_wheels(directory):
    archive = subprocess.run(
        ["git", "-C", ROOT, "archive", RELEASE_0_2_0_COMMIT], check=True, capture_output=True
    ).stdout
    (source := directory / "source").mkdir()
    subprocess.run(["tar", "-xC", source], input=archive, check=True)
    _run_pip("wheel", "--wheel-dir", directory, source)
    shutil.rmtree(source)


def _download_locked_wheels(directory):
    _run_pip(
        "download",
        "--only-binary",
        ":all:",
        "--no-deps",
        "--dest",
        directory,
        "-r",
        ROOT / "requirements.lock",
    )


def build_payload_disk(directory):
    """Builds the disk image in `directory`, and returns its path."""
    payload_directory = directory / "payload"
    shutil.copytree(
        get_or_build_cached("wheels-old", (RELEASE_0_2_0_COMMIT, sys.version), _build_0_2_0_wheels),
        payload_directory / "old",
    )
    shutil.copytree(
        get_or_build_cached("wheels-new", (ROOT / "requirements.lock").read_text(), _download_locked_wheels),
        payload_directory / "new",
    )
    (package,) = ROOT.glob("dist/stillme_*.deb")
    shutil.copy(package, payload_directory / "stillme.deb")
    # The guests lack the Python version that pipx needs, so they use the package's interpreter.
    subprocess.run(["dpkg-deb", "--extract", package, directory / "unpacked"], check=True)
    shutil.copytree(
        directory / "unpacked/opt/stillme",
        payload_directory / "python",
        ignore=lambda _, names: {"site-packages"} & {*names},
    )
    _run_pip(
        "install", "--target", next(payload_directory.glob("python/lib/python3.*")) / "site-packages", "pipx"
    )
    _run_pip("download", "--dest", payload_directory / "old", "pip")
    shutil.copytree(ROOT, directory / "source", ignore=shutil.ignore_patterns(".*", "dist", "build", "tests"))
    _run_pip("wheel", "--no-deps", "--wheel-dir", payload_directory / "new", directory / "source")
    with open_native_writer(payload_directory / "owner.jsonl", None) as write_sample:
        for key in create_owner().type_keys(1500):
            write_sample(key)
    subprocess.run(["chmod", "-R", "a+rX", payload_directory], check=True)
    create_disk_image(payload_directory, directory / "payload.img", "1G", "payload")
    return directory / "payload.img"
