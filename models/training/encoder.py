"""Trains an encoder network, and exports a network as an ONNX graph."""

import logging
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from onnxscript import ir
from torch import nn
from torch.optim.lr_scheduler import LambdaLR
from torch.overrides import TorchFunctionMode

from ..core.arrays import Floats, Ints
from ..core.progress import track_progress
from ..scoring.model import INPUT_NAME
from .recipe import EncoderRecipe, WindowsBySubject


def train_encoder(
    recipe: EncoderRecipe,
    windows: WindowsBySubject,
    dataset_names: Sequence[str],
    *,
    steps: int,
    seed: int,
    device: str,
) -> nn.Module:
    """Trains an encoder on `windows`. `dataset_names` gives the data set of each subject in `windows`."""
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    network = recipe.network(windows).to(device)
    loss_module = recipe.loss(len(windows)).to(device)
    sample_batch = recipe.sampler(windows)
    probabilities = _compute_sampling_probabilities(recipe, dataset_names)
    optimizers = _create_optimizers([*network.parameters(), *loss_module.parameters()], recipe)
    schedulers = [
        LambdaLR(optimizer, partial(_compute_learning_rate_factor, step_count=steps))
        for optimizer in optimizers
    ]
    uses_bfloat16 = _has_native_bfloat16(device)
    for _ in track_progress(range(steps), "training"):
        subject_indices = _sample_subjects(probabilities, recipe.subjects_per_batch, rng)
        batch = torch.from_numpy(sample_batch(subject_indices, rng)).to(device)
        with torch.autocast(device, torch.bfloat16, enabled=uses_bfloat16):
            vectors = network(batch.flatten(0, 1))
        loss = loss_module(
            vectors.float().unflatten(0, batch.shape[:2]), torch.from_numpy(subject_indices).to(device)
        )
        loss.backward()
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            with nullcontext() if uses_bfloat16 else _Float32Mode():
                optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
    return network.cpu().eval()


def export_onnx(network: nn.Module, example_window: Floats) -> bytes:
    """Exports `network` as an ONNX graph whose input is one raw window of any length."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        program = torch.onnx.export(
            network,
            (torch.from_numpy(example_window)[None],),
            input_names=[INPUT_NAME],
            dynamic_shapes=({1: torch.export.Dim.DYNAMIC},),
            verbose=False,
        )
    assert program is not None
    # The exporter's metadata contains stack traces, with file paths of the training machine.
    ir.passes.common.ClearMetadataAndDocStringPass()(program.model)
    return bytes(program.model_proto.SerializeToString())


class _Float32Mode(TorchFunctionMode):
    """Replaces bfloat16 with float32 in the keyword arguments of torch functions.

    Muon always computes in bfloat16. Where that is emulated, it takes longer than the rest of a step.
    """

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        float32_kwargs = {
            name: torch.float32 if value is torch.bfloat16 else value
            for name, value in (kwargs or {}).items()
        }
        return func(*args, **float32_kwargs)


def _create_optimizers(
    parameters: Sequence[nn.Parameter], recipe: EncoderRecipe
) -> list[torch.optim.Optimizer]:
    """Creates Muon for the large matrices, on which it converges faster, and AdamW for the rest."""
    matrices = [parameter for parameter in parameters if parameter.ndim == 2 and min(parameter.shape) >= 64]
    remaining = [parameter for parameter in parameters if not any(parameter is matrix for matrix in matrices)]
    learning_rate, weight_decay = recipe.learning_rate, recipe.weight_decay
    return [
        torch.optim.Muon(matrices, learning_rate, weight_decay=weight_decay, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(remaining, learning_rate, weight_decay=weight_decay / 4),
    ]


def _compute_learning_rate_factor(step: int, step_count: int) -> float:
    """Returns the factor at `step` for a linear warm-up over 5% of the steps, then linear decay to zero."""
    return min(20 * (step + 1) / step_count, 1 - step / step_count)


def _compute_sampling_probabilities(recipe: EncoderRecipe, dataset_names: Sequence[str]) -> Floats:
    """Returns probabilities [subject] that divide each data set's weight equally among its subjects."""
    weights = np.array(
        [recipe.dataset_weights.get(name, 1.0) / dataset_names.count(name) for name in dataset_names]
    )
    return np.asarray(weights / weights.sum())


def _sample_subjects(probabilities: Floats, count: int, rng: np.random.Generator) -> Ints:
    """Returns up to `count` distinct subject indices."""
    return rng.choice(len(probabilities), min(count, len(probabilities)), replace=False, p=probabilities)


def _has_native_bfloat16(device: str) -> bool:
    if device == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
