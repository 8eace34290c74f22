"""Runs each fuzz target on mutated seeds, and keeps regression tests for what fuzzing found."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from fuzzing import TARGETS
from harness import read_samples
from stillme.models.core.errors import StillmeError
from stillme.models.scoring.bundle import read_bundle
from stillme.models.scoring.model import Model

NUMBER_PATTERN = re.compile(rb"-?\d+(\.\d+)?")
EXTREME_NUMBERS = [
    b"0",
    b"-1",
    b"1e-320",
    b"1e11",
    b"-1e11",
    b"1e38",
    b"1e308",
    b"9" * 30,
    b"nan",
    b"inf",
    b"null",
]


@st.composite
def mutate_seeds(draw, seeds):
    data = draw(st.sampled_from(seeds))
    for _ in range(draw(st.integers(0, 3))):
        offset = draw(st.integers(0, len(data)))
        if draw(st.booleans()) and (match := NUMBER_PATTERN.search(data, offset)):
            data = data[: match.start()] + draw(st.sampled_from(EXTREME_NUMBERS)) + data[match.end() :]
        else:
            data = data[:offset] + draw(st.binary(max_size=4)) + data[offset + draw(st.integers(0, 4)) :]
    return data


@pytest.mark.parametrize(
    ("data", "expected_error"),
    [
        (b"\x1f3\n1 1 1 1\n2 2 2 1\n", "truncated"),
        (b"2\n1 1 0 1\n1e308 2 200 1\n", "out of range"),
        (b"2\n1 1 0 1 1e13 0 0\n", "tenths of a degree"),
        (b'<a><WhiteboardCaptureSession/><Stroke><Point x="1e308" y="0" time="0"/></Stroke></a>', "numbers"),
    ],
)
def test_malformed_pen_files_are_rejected(tmp_path, data, expected_error):
    (tmp_path / "r").write_bytes(data)
    with pytest.raises(StillmeError, match=expected_error):
        read_samples(tmp_path / "r")


@pytest.mark.parametrize(
    "invalid_fields",
    [
        {"weights": [float("nan")] * 15},
        {"weights": [1.0]},
        {"window_count_range": (0, 0)},
        {"population_variance": [1.0] * 64},
        {"cohort": b"odd"},
    ],
)
def test_bundle_with_invalid_verifier_parameters_is_rejected(invalid_fields):
    bundle = read_bundle("keystroke")
    with pytest.raises(StillmeError, match="damaged"):
        Model(replace(bundle, verifier=replace(bundle.verifier, **invalid_fields)))


@pytest.mark.parametrize("target_name", TARGETS)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_mutated_input_raises_only_stillme_error_and_gives_no_nan(target_name):
    target, create_seeds = TARGETS[target_name]
    given(mutate_seeds(create_seeds()))(lambda data: target(data))()
