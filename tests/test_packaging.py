"""Builds and installs the package outside the checkout."""

import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
UV = (sys.executable, "-m", "uv")

pytestmark = pytest.mark.slow


def check_output(*arguments, **options):
    return subprocess.run(
        list(map(str, arguments)), check=True, capture_output=True, text=True, **options
    ).stdout


@pytest.fixture(scope="module")
def source_repository(tmp_path_factory):
    """A temporary git repository with every non-ignored file, including uncommitted changes."""
    repository = tmp_path_factory.mktemp("source")
    for name in check_output(
        "git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT
    ).splitlines():
        if (ROOT / name).is_file():
            (repository / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, repository / name)
    git_options = ("-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    for command in (("init",), ("add", "."), (*git_options, "commit", "-m", "copy")):
        check_output("git", *command, cwd=repository)
    return repository


def test_a_git_url_installs_with_its_weights_and_without_torch_or_a_compiler(source_repository, tmp_path):
    check_output(*UV, "venv", "--python", sys.executable, tmp_path / "venv")
    python_options, wheel_options = (
        ("--python", tmp_path / "venv"),
        ("--only-binary", ":all:", "--no-binary", "stillme"),
    )
    check_output(
        *UV, "pip", "install", *python_options, *wheel_options, f"stillme @ git+{source_repository.as_uri()}"
    )
    installed = check_output(*UV, "pip", "list", *python_options)
    assert "onnxruntime" in installed
    assert "torch" not in installed
    assert "untrusted" in check_output(tmp_path / "venv/bin/stillme", "demo", cwd=tmp_path)
    with pytest.raises(subprocess.CalledProcessError) as failure:
        check_output(tmp_path / "venv/bin/stillme", "train", "keystroke", cwd=tmp_path)
    assert "pip install '.[train]'" in failure.value.stderr


def test_the_wheel_contains_every_source_file_and_only_the_stillme_package(source_repository, tmp_path):
    check_output(*UV, "build", "--python", sys.executable, "--out-dir", tmp_path, source_repository)
    target = tmp_path / "installed"
    check_output(*UV, "pip", "install", "--no-deps", "--target", target, *tmp_path.glob("*.whl"))
    assert {path.name.split("-")[0] for path in target.glob("[!.]*")} == {"bin", "stillme"}
    installed = {
        path.relative_to(target / "stillme") for path in (target / "stillme").rglob("*") if path.is_file()
    }
    directories = ("config", "models", "collectors", "daemon", "systemd")
    assert installed >= set(
        map(Path, check_output("git", "ls-files", *directories, cwd=source_repository).splitlines())
    )


def test_the_lock_file_satisfies_every_dependency():
    locked_versions = dict(re.findall(r"(?m)^([\w.-]+)==(\S+)", (ROOT / "requirements.lock").read_text()))
    for requirement in map(
        Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    ):
        assert locked_versions[requirement.name.lower()] in requirement.specifier
