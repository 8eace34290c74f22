"""Compares stillme's GMM backend with scikit-learn and bob.learn.em, on one thread and the same frames.

bob needs older libraries, so it runs under its own Python, given as the argument:

    python -m venv /tmp/bob
    /tmp/bob/bin/pip install bob.learn.em==3.3.1 'numpy<2' 'scikit-learn<1.6' 'pandas<2.3'
    python -m benchmarks.gmm /tmp/bob/bin/python
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from stillme.models.scoring.gmm import (
    ClientModels,
    Mixture,
    compute_sufficient_statistics,
    map_adapt_means,
    train_gmm,
)

from .common import print_measurement
from .gmm_peers import RELEVANCE_FACTOR, measure_min_seconds, time_scikit_learn

COMPONENT_COUNT, FEATURE_COUNT = 256, 60
PROBE_FRAME_COUNT, ENROLLMENT_FRAME_COUNT = 300, 3000


def simulate_data() -> dict[str, np.ndarray]:
    """Returns a UBM's parameters, and one subject's enrollment and probe frames as [frame, feature].

    The clusters overlap so that a frame has about as many significant components as in speech.
    """
    rng = np.random.default_rng(0)
    centers = rng.normal(0, 0.62, (COMPONENT_COUNT, FEATURE_COUNT))

    def sample_frames(frame_count: int, shift: float | np.ndarray = 0) -> np.ndarray:
        return centers[rng.integers(COMPONENT_COUNT, size=frame_count)] + rng.normal(
            shift, 1, (frame_count, FEATURE_COUNT)
        )

    ubm, subject_shift = (
        train_gmm([sample_frames(100_000)], COMPONENT_COUNT),
        rng.normal(0, 0.2, FEATURE_COUNT),
    )
    arrays = {"weights": ubm.weights, "means": ubm.means, "variances": ubm.variances}
    return arrays | {
        "enrollment": sample_frames(ENROLLMENT_FRAME_COUNT, subject_shift),
        "probe": sample_frames(PROBE_FRAME_COUNT, subject_shift),
    }


def time_stillme(arrays: dict[str, np.ndarray]) -> dict[str, float]:
    ubm = Mixture(arrays["weights"], arrays["means"], arrays["variances"])

    def enroll_subject() -> ClientModels:
        return ClientModels(
            ubm,
            map_adapt_means(
                ubm,
                [compute_sufficient_statistics(ubm, ubm.align_frames(arrays["enrollment"]))],
                RELEVANCE_FACTOR,
            ),
        )

    def score_probe() -> float:
        return (
            float(subject_model.compute_log_ratios(ubm.align_frames(arrays["probe"]))[0]) / PROBE_FRAME_COUNT
        )

    subject_model = enroll_subject()
    print_measurement(
        "components kept for each frame",
        len(ubm.align_frames(arrays["probe"]).frame_indices) / PROBE_FRAME_COUNT,
        "",
    )
    return {
        "score": measure_min_seconds(score_probe),
        "enroll": measure_min_seconds(enroll_subject),
        "ratio": score_probe(),
    }


def time_bob(python_executable: str, arrays: dict[str, np.ndarray]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as directory:
        np.savez(f"{directory}/arrays.npz", **arrays)
        command = [
            python_executable,
            "-W",
            "ignore",
            str(Path(__file__).with_name("gmm_peers.py")),
            f"{directory}/arrays.npz",
        ]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        return dict(
            json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)
        )


if __name__ == "__main__":
    with threadpool_limits(1):
        arrays = simulate_data()
        results = {"stillme": time_stillme(arrays), "scikit-learn": time_scikit_learn(arrays, float)}
        results["scikit-learn, 32-bit"] = time_scikit_learn(arrays, np.float32)
        if sys.argv[1:]:
            results["bob.learn.em"] = time_bob(sys.argv[1], arrays)
    for task, frame_count in (("score", PROBE_FRAME_COUNT), ("enroll", ENROLLMENT_FRAME_COUNT)):
        for name, result in results.items():
            time_ratio = result[task] / results["stillme"][task]
            print_measurement(
                f"{task} {frame_count} frames: {name}",
                1000 * result[task],
                f"ms ({time_ratio:.1f} x stillme)",
            )
    for name, result in results.items():
        print_measurement(f"log-likelihood ratio for 1,000 frames: {name}", 1000 * result["ratio"], "")
