"""The model bundle: one self-contained MessagePack file that holds a trained model."""

from collections.abc import Sequence
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import Path

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import ArrayLike

from ..core.errors import StillmeError
from .verifier import VerifierParameters

FORMAT_VERSION = 2
MAX_BUNDLE_BYTES = 256 * 2**20
# Far outside the range of any trained model, yet their products cannot overflow 32-bit floats.
MAX_MAGNITUDE, MIN_POSITIVE_VALUE = 1e6, 1e-15


class DatasetSplit(Struct, frozen=True):
    """One data set's credit and terms of use, and the IDs of its training, validation and test subjects.

    The IDs are those that the data set itself uses.
    """

    credit: str
    terms: str
    training: list[str]
    validation: list[str]
    test: list[str]


class ModelCard(Struct, frozen=True):
    """A model's metadata: its modality, how and on which data it was trained, and its validation EERs."""

    modality: str
    architecture: str
    command: str
    seed: int
    sources: dict[str, DatasetSplit]
    validation_eer: dict[str, float]
    """The equal error rate in percent under the ordered protocol, by data set name."""


class Bundle(Struct, frozen=True):
    """A trained model as stored: its format version, card, ONNX graph and verifier parameters."""

    stillme_bundle: int
    card: ModelCard
    graph: bytes
    verifier: VerifierParameters

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)


class _Header(Struct):
    stillme_bundle: int


def decode_bundle(data: bytes, origin: object) -> Bundle:
    """Decodes a bundle. `origin` identifies it in error messages."""
    try:
        version = msgspec.msgpack.decode(data, type=_Header).stillme_bundle
        if not 1 <= version <= FORMAT_VERSION:
            raise StillmeError(
                f"{origin}: model format {version} is unknown, expected 1 to {FORMAT_VERSION}; "
                "upgrade stillme"
            )
        bundle = msgspec.msgpack.decode(data, type=Bundle)
        if not bundle.verifier.weights or not (
            bundle.verifier.population_variance or bundle.verifier.mixture
        ):
            raise ValueError("the bundle has no calibrated verifier")
        return bundle
    except (ValueError, RecursionError) as error:
        raise StillmeError(f"{origin}: not a stillme model bundle, or a damaged one") from error


def read_bundle_file(path: Path | Traversable) -> Bundle:
    with path.open("rb") as file:
        return decode_bundle(file.read(MAX_BUNDLE_BYTES), path)


def read_bundle(modality: str, path: Path | None = None, architecture: str = "default") -> Bundle:
    """Reads the bundle at `path`, or the shipped bundle for `architecture` if `path` is None."""
    bundle_path = path or files("stillme.models.weights") / f"{modality}-{architecture}.bundle"
    if not path and architecture != "default" and not bundle_path.is_file():
        raise StillmeError(f"there is no {architecture} architecture for {modality}")
    bundle = read_bundle_file(bundle_path)
    if bundle.card.modality != modality:
        raise StillmeError(f"{bundle_path}: expected a {modality} model, got a {bundle.card.modality} model")
    return bundle


def validate_verifier_parameters(parameters: VerifierParameters, output_widths: Sequence[object]) -> None:
    """Raises ValueError if a parameter is out of range, or does not match the graph's `output_widths`."""
    variance, mixture = parameters.population_variance, parameters.mixture
    _validate_range(
        "calibration weights",
        [*parameters.weights, *(parameters.text_dependent_calibration or ()), parameters.llr_scale or 0],
        -MAX_MAGNITUDE,
    )
    _validate_range(
        "population variances and window counts",
        [*variance, *parameters.window_count_range],
        MIN_POSITIVE_VALUE,
    )
    _validate_range("cohort vectors", np.frombuffer(parameters.cohort, "<f2"), -MAX_MAGNITUDE)
    if variance and output_widths[:1] != [len(variance)]:
        raise ValueError(f"the graph does not output a vector of the verifier's size, {len(variance)}")
    if not mixture:
        return
    if not mixture.ubms:
        raise ValueError("the GMM parameters contain no universal background model")
    _validate_range("GMM cohort means", np.frombuffer(mixture.cohort, "<f2"), -MAX_MAGNITUDE)
    for ubm in mixture.ubms:
        means, variances = (np.frombuffer(data, "<f4") for data in (ubm.means, ubm.variances))
        _validate_range("GMM means", means, -MAX_MAGNITUDE)
        _validate_range(
            "GMM variances, weights and relevance factor",
            np.concatenate([variances, ubm.weights, [mixture.relevance]]),
            MIN_POSITIVE_VALUE,
        )
        if (
            not ubm.weights
            or len(variances) != len(means)
            or output_widths[-2:-1] != [len(means) / len(ubm.weights)]
        ):
            raise ValueError(
                f"a GMM with {len(ubm.weights)} components, {len(means)} means and {len(variances)} "
                "variances does not match the graph's frame size"
            )


def _validate_range(name: str, values: ArrayLike, minimum: float) -> None:
    array = np.asarray(values)
    if array.size and not minimum <= float(array.min()) <= float(array.max()) <= MAX_MAGNITUDE:
        raise ValueError(
            f"{name} must be in [{minimum:g}, {MAX_MAGNITUDE:g}], got {array.min():g} to {array.max():g}"
        )
