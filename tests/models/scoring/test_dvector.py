import numpy as np

from stillme.models.scoring.dvector import VARIANCE_PRIOR_WINDOWS, SimilarityScorer, pool_embeddings
from stillme.models.scoring.embedding import Embedding


def test_cosine_l2_and_z_score_match_their_definitions():
    rng = np.random.default_rng(0)
    enrollment, probe, population_variance = rng.normal(size=(5, 8)), rng.normal(size=8), rng.random(8)
    signature = pool_embeddings([[Embedding(vector, 1) for vector in enrollment]])
    mean = enrollment.mean(axis=0)
    variance = (5 * enrollment.var(axis=0) + VARIANCE_PRIOR_WINDOWS * population_variance) / (
        5 + VARIANCE_PRIOR_WINDOWS
    )
    expected = [
        mean @ probe / np.linalg.norm(mean) / np.linalg.norm(probe),
        -np.linalg.norm(mean - probe),
        -np.sqrt(np.mean((probe - mean) ** 2 / variance)),
    ]
    scorer = SimilarityScorer(signature, population_variance)
    np.testing.assert_allclose(np.ravel(scorer(probe[None])), expected)
