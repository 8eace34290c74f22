"""Compares each shipped ONNX graph with the same network in eager torch, on one thread and one window."""

import timeit
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from stillme.models.core import registry
from stillme.models.core.arrays import Floats
from stillme.models.scoring.bundle import read_bundle
from stillme.models.scoring.model import OnnxGraph
from stillme.models.training.recipe import load_recipe
from stillme.models.training.trainer import InferenceNetwork

from .common import print_measurement
from .subjects import create_generators


def measure_interleaved(*workloads: Callable[[], object]) -> list[float]:
    """Returns each workload's median seconds. Runs are interleaved, so that load spikes affect all alike."""
    rounds = [[timeit.timeit(workload, number=10) / 10 for workload in workloads] for _ in range(40)]
    return list(np.median(rounds, axis=0))


def measure_encoder(name: str, window: Floats) -> None:
    """Prints the inference time of modality `name` for `window`, whose first axis is time."""
    recipe = load_recipe(name, "default")
    assert recipe.encoder is not None
    # A bundle holds no torch weights, and their values do not change the time.
    network, graph = InferenceNetwork(recipe, recipe.encoder.network([])), OnnxGraph(read_bundle(name).graph)
    with torch.inference_mode():
        onnx_seconds, torch_seconds = measure_interleaved(
            partial(graph, window), partial(network, torch.from_numpy(window)[None])
        )
    print_measurement(
        f"encoder, {name}, {len(window):,} rows",
        1000 * onnx_seconds,
        f"ms ({torch_seconds / onnx_seconds:.1f} x eager torch)",
    )


def main() -> None:
    torch.set_num_threads(1)
    for name, generator in create_generators(0).items():
        modality = registry.get_modality(name)
        window = next(modality.segment_streams([generator.generate(generator.probe_size)]))
        # Utterances and bursts of writing vary in length, so they are also timed at one standard window.
        if window.window_count > 1:
            measure_encoder(name, window.data[: round(len(window.data) / window.window_count)])
        measure_encoder(name, window.data)


if __name__ == "__main__":
    main()
