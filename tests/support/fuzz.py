"""Runs one target of fuzzing.py under atheris. Further arguments go to libFuzzer."""

import logging
import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["stillme"]):
    from fuzzing import TARGETS

(target, create_seeds), corpus_directory = TARGETS[sys.argv.pop(1)], Path(sys.argv[1])
corpus_directory.mkdir(exist_ok=True)
for index, seed in enumerate(create_seeds()):
    (corpus_directory / f"seed-{index}").write_bytes(seed)
logging.disable()
atheris.Setup(sys.argv, target)
atheris.Fuzz()
