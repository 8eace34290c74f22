"""Follows docs/new-modality.md in a copy of the source, with simulated subjects."""

import json
import os
import random
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
GUIDE = (ROOT / "docs/new-modality.md").read_text()

pytestmark = pytest.mark.slow


def simulate_knocks(seed, gap_seconds, force, count=400):
    rng, t = random.Random(seed), 0
    for _ in range(count):
        t += gap_seconds * rng.lognormvariate(0, 0.1)
        yield round(t, 3), round(force * rng.lognormvariate(0, 0.1), 3)


def write_knocks(path, knocks):
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = [{"stillme": 1}, *({"t": t, "type": "knock", "force": force} for t, force in knocks)]
    path.write_text("\n".join(map(json.dumps, lines)))


def apply_guide_edits(source_directory):
    for name, language, text in re.findall(r"(?ms)^`([\w/.]+)`:\n\n```(\w+)\n(.*?)^```", GUIDE):
        assert not name.startswith("daemon")
        path = source_directory / name
        if language == "diff":
            old_text, new_text = ("\n".join(re.findall(f"(?m)^{sign}(.*)", text)) for sign in ("-", r"\+"))
            # The lookbehind keeps `MODALITIES = (` from matching inside a longer name.
            pattern = re.compile(rf"(?<!\w){re.escape(old_text)}")
            parts = pattern.split(path.read_text())
            assert len(parts) == 2, f"{name}: expected one match of {old_text!r}, found {len(parts) - 1}"
            text = new_text.join(parts)
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)


def test_the_guide_adds_a_modality_without_changing_the_daemon_package(stillme, tmp_path, monkeypatch):
    source_directory = tmp_path / "stillme"
    for package in ("config", "models", "collectors", "daemon"):
        shutil.copytree(ROOT / package, source_directory / package)
    apply_guide_edits(source_directory)
    rng = random.Random(0)
    for subject_id in range(40):
        write_knocks(
            source_directory / f"people/{subject_id}.jsonl",
            simulate_knocks(subject_id, rng.uniform(0.2, 0.8), rng.uniform(0.2, 1)),
        )
    for seed, (name, *parameters) in enumerate(
        [("owner", 0.3, 0.4), ("later", 0.3, 0.4), ("stranger", 0.6, 0.8)]
    ):
        write_knocks(source_directory / f"{name}.jsonl", simulate_knocks(100 + seed, *parameters))
    lines = "\n".join(f"{t} {force}" for t, force in simulate_knocks(0, 0.3, 0.4))
    (tmp_path / "knock-sensor").write_text(f"#!/bin/sh\necho '{lines}'\n")
    (tmp_path / "knock-sensor").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.chdir(source_directory)

    for command in re.findall(r"(?m)^stillme (.*)", GUIDE):
        subprocess.run([sys.executable, "-P", "-m", "stillme.daemon", *shlex.split(command)], check=True)
    stillme.start("run").expect_line("knock is up")
    assert stillme.start("watch", "--json").expect_event(kind="score", modality="knock")
