"""The exported graphs, the shipped bundles, and loading them."""

import json
import os
import subprocess
import sys
from functools import cache
from importlib.resources import files

import numpy as np
import pyarrow.parquet
import pytest

from stillme.collectors.readers.datasets import read_labeled_data
from stillme.collectors.simulated.subjects import MouseUser, Speaker, Typist, Walker, Writer
from stillme.models.core import registry
from stillme.models.core.errors import StillmeError
from stillme.models.scoring.bundle import read_bundle
from stillme.models.scoring.model import OnnxGraph

SIMULATORS = {
    "keystroke": lambda seed: Typist(seed).type_keys(500),
    "mouse": lambda seed: MouseUser(seed).point_and_click(45),
    "gait": lambda seed: Walker(seed).walk_steps(40),
    "voice": lambda seed: Speaker(seed).speak_sentences(12),
    "pen": lambda seed: Writer(seed).write_cursive(30),
}
SHIPPED_MODELS = [
    (modality, architecture)
    for modality in registry.MODALITIES
    for architecture in registry.ARCHITECTURES
    if (modality, architecture) != ("mouse", "paper")
]
# Every other data set in a model card must have an entry in test-users.json.
DATASETS_WITHOUT_TEST_SUBJECTS = {
    "gait/ipol",
    "gait/sisfall",
    "voice/librispeech-singles",
    "voice/speechocean762",
}
# These data sets come from one corpus, so a test subject of one could appear in the other.
DATASETS_WITH_SHARED_IDS = {"voice/librispeech-singles": "voice/librispeech"}


def train_small_network(modality, architecture, seed=0):
    """Trains for 6 steps on 4 simulated subjects. Returns the network and each subject's raw windows."""
    # A module-level import would cost every pytest worker several seconds at collection.
    import torch

    from stillme.models.training.encoder import train_encoder
    from stillme.models.training.recipe import load_recipe
    from stillme.models.training.trainer import InferenceNetwork

    segment_streams = registry.get_modality(modality).segment_streams
    raw_windows = [
        [window.data for window in segment_streams([SIMULATORS[modality](subject)])] for subject in range(4)
    ]
    recipe = load_recipe(modality, architecture)
    features = [
        [recipe.front_end()(torch.from_numpy(window)[None])[0].numpy() for window in subject_windows]
        for subject_windows in raw_windows
    ]
    encoder = recipe.encoder and train_encoder(
        recipe.encoder, features, ["simulated"] * 4, steps=6, seed=seed, device="cpu"
    )
    return InferenceNetwork(recipe, encoder), raw_windows


@cache
def read_subject_ids(data_directory, modality, dataset_name):
    # Reading only the ID column of a table is much faster than loading the data set.
    if (table_path := data_directory / modality / f"{dataset_name}.parquet").exists():
        return set(map(str, pyarrow.parquet.read_table(table_path, columns=["user"])["user"].unique()))
    (dataset,) = read_labeled_data(data_directory, modality, bytes, [dataset_name]).datasets
    return set(dataset.subjects)


@pytest.mark.parametrize(("modality", "architecture"), SHIPPED_MODELS)
@pytest.mark.slow
def test_the_exported_graph_matches_torch_at_any_window_length(modality, architecture):
    import torch

    from stillme.models.training.encoder import export_onnx

    network, windows = train_small_network(modality, architecture)
    graph = OnnxGraph(export_onnx(network, windows[0][0]))
    half_window, double_window = windows[2][0][: len(windows[2][0]) // 2], np.concatenate(windows[3][:2])
    for window in (windows[1][0], half_window, double_window):
        with torch.no_grad():
            expected_outputs = network(torch.from_numpy(window)[None])
        for actual, expected in zip(graph(window), expected_outputs, strict=True):
            assert expected.any()
            tolerance = 2e-4 if len(actual) == 1 else 5e-3
            np.testing.assert_allclose(actual, expected.numpy(), atol=tolerance, rtol=1e-3)
    # The trainer finds `valid_mask` by name, so renaming it would silently drop an output.
    shipped_graph = OnnxGraph(read_bundle(modality, architecture=architecture).graph)
    assert len(graph.get_output_widths()) == len(shipped_graph.get_output_widths())


@pytest.mark.slow
def test_the_seed_determines_the_trained_weights():
    from torch.nn.utils import parameters_to_vector

    weights, same_seed_weights, different_seed_weights = (
        parameters_to_vector(train_small_network("keystroke", "default", seed)[0].parameters())
        for seed in (1, 1, 2)
    )
    assert weights.equal(same_seed_weights)
    assert not weights.equal(different_seed_weights)


@pytest.mark.parametrize(("modality", "architecture"), SHIPPED_MODELS)
def test_no_shipped_model_was_trained_or_calibrated_on_a_test_subject(data, modality, architecture):
    test_ids_by_dataset = {
        key: set(map(str, subject_ids))
        for key, subject_ids in json.loads((data / "test-users.json").read_text()).items()
    }
    splits = read_bundle(modality, architecture=architecture).card.sources
    assert splits
    for dataset_name, split in splits.items():
        key, used_ids = f"{modality}/{dataset_name}", {*split.training, *split.validation}
        test_ids = test_ids_by_dataset.get(key, set())
        assert bool(test_ids) == (key not in DATASETS_WITHOUT_TEST_SUBJECTS), key
        assert set(split.test) == test_ids, key
        # Equality also shows that the card uses the data set's own IDs, so the comparison is meaningful.
        assert used_ids, key
        assert used_ids == read_subject_ids(data, modality, dataset_name) - test_ids, key
        if key in DATASETS_WITH_SHARED_IDS:
            assert used_ids.isdisjoint(test_ids_by_dataset[DATASETS_WITH_SHARED_IDS[key]]), key


@pytest.mark.parametrize(("modality", "architecture"), SHIPPED_MODELS)
def test_shipped_bundles_contain_no_source_paths(modality, architecture):
    bundle_path = files("stillme.models.weights") / f"{modality}-{architecture}.bundle"
    assert b'.py"' not in bundle_path.read_bytes()


def test_a_truncated_bundle_is_rejected(tmp_path):
    path = tmp_path / "model.bundle"
    path.write_bytes(read_bundle("keystroke").encode()[:5000])
    with pytest.raises(StillmeError, match=r"model\.bundle: not a stillme model bundle"):
        read_bundle("keystroke", path)


def test_telemetry_is_disabled_before_onnx_runtime_is_imported():
    # The hook exits before the import runs, so a failure of this test sends nothing either.
    script = """
import os, sys

def exit_on_onnx_runtime_import(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        print(os.environ.get("ORT_DISABLE_TELEMETRY"))
        sys.exit()

sys.addaudithook(exit_on_onnx_runtime_import)
import stillme.models.scoring.model
"""
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    process = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True
    )
    assert process.stdout == "1\n"
