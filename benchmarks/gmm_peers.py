"""The scikit-learn and bob.learn.em implementations for the GMM benchmark.

Run as a script, it times bob.learn.em in a separate environment, so it must not import stillme.
"""

import copy
import json
import sys
import timeit
from collections.abc import Callable

import numpy as np

RELEVANCE_FACTOR = 16


def measure_min_seconds(workload: Callable[[], object]) -> float:
    return min(timeit.repeat(workload, number=3, repeat=25)) / 3


def time_scikit_learn(arrays: dict[str, np.ndarray], dtype: type) -> dict[str, float]:
    """Times scikit-learn. It has no MAP adaptation, so that is implemented here from its posteriors."""
    from sklearn.mixture import GaussianMixture

    arrays = {name: array.astype(dtype) for name, array in arrays.items()}
    ubm = GaussianMixture(len(arrays["weights"]), covariance_type="diag")
    ubm.weights_, ubm.means_ = arrays["weights"], arrays["means"]
    ubm.precisions_cholesky_ = arrays["variances"] ** -0.5
    enrollment, probe = arrays["enrollment"], arrays["probe"]

    def enroll_subject() -> GaussianMixture:
        responsibilities, adapted_model = ubm.predict_proba(enrollment), copy.copy(ubm)
        adapted_model.means_ = (responsibilities.T @ enrollment + RELEVANCE_FACTOR * ubm.means_) / (
            responsibilities.sum(axis=0)[:, None] + RELEVANCE_FACTOR
        )
        return adapted_model

    def score_probe() -> float:
        return float(subject_model.score(probe) - ubm.score(probe))

    subject_model = enroll_subject()
    return {
        "score": measure_min_seconds(score_probe),
        "enroll": measure_min_seconds(enroll_subject),
        "ratio": score_probe(),
    }


def time_bob(arrays: dict[str, np.ndarray]) -> dict[str, float]:
    from bob.learn.em import GMMMachine

    component_count = len(arrays["weights"])
    ubm = GMMMachine(component_count, weights=arrays["weights"].astype(float))
    ubm.means, ubm.variances = arrays["means"].astype(float), arrays["variances"].astype(float)

    def enroll_subject() -> GMMMachine:
        machine = GMMMachine(
            component_count,
            trainer="map",
            ubm=ubm,
            max_fitting_steps=1,
            map_relevance_factor=RELEVANCE_FACTOR,
        )
        return machine.fit(arrays["enrollment"])

    def score_probe() -> float:
        return float(
            (subject_model.log_likelihood(arrays["probe"]) - ubm.log_likelihood(arrays["probe"])).mean()
        )

    subject_model = enroll_subject()
    return {
        "score": measure_min_seconds(score_probe),
        "enroll": measure_min_seconds(enroll_subject),
        "ratio": score_probe(),
    }


if __name__ == "__main__":
    print(json.dumps(time_bob(dict(np.load(sys.argv[1])))))
