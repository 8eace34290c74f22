"""Loads a bundle into a model that embeds and scores windows."""

import os
from collections.abc import Sequence
from functools import cached_property
from hashlib import sha256
from itertools import compress

# The official ONNX Runtime builds send telemetry over the network unless this is set before the import.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime

from ..core.arrays import Floats
from ..core.errors import StillmeError
from ..core.windows import Window
from .bundle import Bundle, validate_verifier_parameters
from .dvector import compute_median_distance, find_outliers
from .embedding import Embedding, sum_window_counts
from .verifier import Verifier

INPUT_NAME = "window"
DAMAGED_MODEL_MESSAGE = "the model is damaged; reinstall or retrain it"


class OnnxGraph:
    """An ONNX graph that takes one raw window and runs on one CPU thread."""

    def __init__(self, graph: bytes) -> None:
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        options.log_severity_level = 4
        try:
            self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's exceptions have no narrower common base class.
            raise StillmeError(DAMAGED_MODEL_MESSAGE) from error

    def get_output_widths(self) -> list[object]:
        """Returns the last dimension of each output: an integer, or a name if the dimension is dynamic."""
        return [(output.shape or [None])[-1] for output in self._session.get_outputs()]

    def __call__(self, window: Floats) -> list[Floats]:
        """Runs the graph on `window`, which has no batch dimension, and returns all outputs."""
        try:
            outputs: list[Floats] = self._session.run(None, {INPUT_NAME: window[None]})
        except Exception:  # noqa: BLE001 - not chained, because its message may contain the window's samples
            raise StillmeError(DAMAGED_MODEL_MESSAGE) from None
        return outputs


class Model:
    """A loaded bundle: the graph that embeds windows, and the verifier that scores the embeddings."""

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        self._graph = OnnxGraph(bundle.graph)
        try:
            validate_verifier_parameters(bundle.verifier, self._graph.get_output_widths())
            self.verifier = Verifier(bundle.verifier, uses_spread=bundle.stillme_bundle > 1)
        except ValueError as error:
            raise StillmeError(f"{DAMAGED_MODEL_MESSAGE} ({error})") from None

    @cached_property
    def version(self) -> str:
        """The first 12 hexadecimal digits of the SHA-256 of the encoded bundle."""
        return sha256(self.bundle.encode()).hexdigest()[:12]

    def embed(self, window: Window) -> Embedding:
        """Runs the graph on `window`, and returns its embedding.

        The graph's outputs are, in this order and each only if the model has it: the vector
        [1, dimension], the valid fraction [1], the GMM frames [frame, feature] and their mask [frame].
        """
        outputs, alignment = self._graph(window.data), None
        if self.verifier.mixture:
            *outputs, frames, frame_mask = outputs
            alignment = self.verifier.mixture.ubm.align_frames(
                frames[frame_mask > 0] if frame_mask.any() else frames
            )
        vector = outputs[0][0] if outputs else np.zeros(0, np.float32)
        if not np.isfinite(vector).all():
            raise StillmeError(DAMAGED_MODEL_MESSAGE)
        valid_fraction = outputs[1].item() if outputs[1:] else 1.0
        return Embedding(vector, window.window_count, valid_fraction, alignment, source=window.source)

    def merge_embeddings(self, embeddings: Sequence[Embedding]) -> Embedding:
        """Merges `embeddings` into one, in the form that a signature stores: statistics, but no frames."""
        window_count, weights = sum_window_counts(embeddings), [embedding.weight for embedding in embeddings]
        vectors = np.array([embedding.vector for embedding in embeddings])
        mean = np.average(vectors, axis=0, weights=weights)
        # Averaging shrinks the norm, whereas embedding the concatenated windows would not, so restore it.
        mean_norm = np.average(np.linalg.norm(vectors, axis=1), weights=weights)
        vector = (mean * mean_norm / (np.linalg.norm(mean) or 1)).astype(np.float32)
        statistics = self.verifier.mixture.sum_statistics(embeddings) if self.verifier.mixture else None
        return Embedding(
            vector,
            window_count,
            sum(weights) / window_count,
            statistics=statistics,
            source=embeddings[-1].source,
        )

    def compute_style_distance(
        self, references: Sequence[Embedding], embeddings: Sequence[Embedding]
    ) -> float:
        """Returns the median squared distance of `embeddings` from the mean of `references`.

        The unit is the within-subject variance. Returns 0 if the model has no encoder.
        """
        variance = sum(self.bundle.verifier.population_variance)
        return compute_median_distance(references, embeddings, variance) if variance else 0

    def remove_outliers(self, embeddings: Sequence[Embedding]) -> list[Embedding]:
        """Returns `embeddings`, which must be in time order, without those that seem to be a guest's.

        Returns all of them if the model has no encoder.
        """
        variance = sum(self.bundle.verifier.population_variance)
        if not variance:
            return list(embeddings)
        return list(compress(embeddings, ~find_outliers(embeddings, variance)))
