import numpy as np
import pytest
from sklearn.mixture import GaussianMixture

from stillme.models.scoring.gmm import (
    ClientModels,
    FrameBlock,
    Mixture,
    compute_sufficient_statistics,
    map_adapt_means,
    run_em_iteration,
    train_gmm,
    train_gmm_by_splitting,
)

RNG = np.random.default_rng(0)
MEANS = RNG.normal(0, 1.5, (16, 6))
UBM = Mixture(RNG.dirichlet(np.full(16, 9)), MEANS, RNG.uniform(0.5, 2, (16, 6)))


def generate_frames(seed, frame_count=400):
    """Returns [frame_count, 6] frames around the UBM's means, with an offset that depends on `seed`."""
    rng = np.random.default_rng(seed)
    return MEANS[rng.integers(16, size=frame_count)] + rng.normal(rng.normal(0, 0.4, 6), 1, (frame_count, 6))


def create_sklearn_gmm(means=UBM.means, columns=slice(None)):
    """Returns the UBM as a scikit-learn model, with `means` and only the features in `columns`."""
    model = GaussianMixture(16, covariance_type="diag")
    model.weights_, model.means_ = UBM.weights.astype(float), means[:, columns].astype(float)
    model.precisions_cholesky_ = UBM.variances[:, columns].astype(float) ** -0.5
    return model


def compute_expected_map_means(frames, relevance):
    responsibilities = create_sklearn_gmm().predict_proba(frames)
    counts = responsibilities.sum(axis=0)[:, None]
    return (responsibilities.T @ frames + relevance * UBM.means) / (counts + relevance)


def test_log_likelihoods_and_responsibilities_match_scikit_learn():
    frames = generate_frames(1)
    responsibilities, log_likelihoods = UBM.compute_posteriors(FrameBlock.from_frames(frames))
    np.testing.assert_allclose(log_likelihoods, create_sklearn_gmm().score_samples(frames), rtol=1e-5)
    np.testing.assert_allclose(responsibilities.T, create_sklearn_gmm().predict_proba(frames), atol=1e-5)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_an_em_iteration_over_several_blocks_matches_scikit_learn():
    frames, weights = generate_frames(1, 5000), UBM.weights.astype(float)
    initial_parameters = {
        "weights_init": weights / weights.sum(),
        "means_init": UBM.means,
        "precisions_init": UBM.precisions,
    }
    expected = GaussianMixture(16, covariance_type="diag", max_iter=1, reg_covar=0, **initial_parameters)
    expected.fit(frames)
    actual = run_em_iteration(UBM, [frames[:3000], frames[3000:]], np.array(0))
    np.testing.assert_allclose(actual.weights, expected.weights_, atol=2e-4)
    np.testing.assert_allclose(actual.means, expected.means_, atol=2e-4)
    np.testing.assert_allclose(actual.variances, expected.covariances_, atol=2e-4)


def test_each_split_doubles_the_component_count_and_increases_the_likelihood():
    frames = generate_frames(1, 3000)
    mixtures, block = list(train_gmm_by_splitting([frames], 16)), FrameBlock.from_frames(frames)
    log_likelihoods = [mixture.compute_posteriors(block)[1].mean() for mixture in mixtures]
    assert [len(mixture.weights) for mixture in mixtures] == [1, 2, 4, 8, 16]
    assert log_likelihoods == sorted(set(log_likelihoods))


@pytest.mark.parametrize("client_count", [1, 6])
@pytest.mark.parametrize(("prune_nats", "tolerance"), [(80, 1e-4), (6, 0.01)])
def test_log_ratios_of_map_adapted_clients_match_scikit_learn(client_count, prune_nats, tolerance):
    enrollments, probe = [generate_frames(seed) for seed in range(client_count)], generate_frames(0)[:150]
    statistics = [
        compute_sufficient_statistics(UBM, UBM.align_frames(frames, prune_nats)) for frames in enrollments
    ]
    clients = ClientModels(UBM, map_adapt_means(UBM, statistics, relevance=16))
    expected = [
        create_sklearn_gmm(compute_expected_map_means(frames, 16)).score(probe)
        - create_sklearn_gmm().score(probe)
        for frames in enrollments
    ]
    log_ratios = clients.compute_log_ratios(UBM.align_frames(probe, prune_nats)) / len(probe)
    np.testing.assert_allclose(log_ratios, expected, atol=tolerance)
    assert log_ratios[0] > 0


def test_missing_features_are_marginalized_out():
    probe, columns = generate_frames(2), slice(4)
    statistics = compute_sufficient_statistics(UBM, UBM.align_frames(generate_frames(1)))
    mean_shifts = map_adapt_means(UBM, [statistics], relevance=16)
    client_score = create_sklearn_gmm(UBM.means + mean_shifts[:, 0], columns).score(probe[:, columns])
    ubm_score = create_sklearn_gmm(columns=columns).score(probe[:, columns])
    probe[:, 4:] = np.nan
    log_ratios = ClientModels(UBM, mean_shifts).compute_log_ratios(UBM.align_frames(probe, 80))
    assert log_ratios[0] / len(probe) == pytest.approx(client_score - ubm_score, abs=1e-4)
    assert np.isfinite(train_gmm([probe, generate_frames(1)], 4).means).all()
