"""Scores recordings against each other, with no stored signature."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Literal

from ...models.core import registry
from ...models.core.errors import StillmeError
from ...models.scoring.embedding import Embedding
from ..engine.enrollment import enroll_from_recordings
from ..engine.signature import Signature
from ..store.installation import Installation, PathArgument


@dataclass(frozen=True)
class Comparison:
    """The score of one probe window, or pool of windows, against one enrollment recording."""

    signature: str
    """The path of the enrollment recording."""
    probe: str
    """The path of the probe recording."""
    modality: str
    window: int
    """The index of the window, or of the pool, in the probe."""
    llr: float


def compare_recordings(
    installation: Installation,
    enrollment_paths: Sequence[PathArgument],
    probe_paths: Sequence[PathArgument],
    pool_size: int | Literal["all"] = 1,
) -> Iterator[Comparison]:
    """Enrolls one subject from each of `enrollment_paths`, and scores every probe against each subject.

    Each score covers `pool_size` consecutive windows of a probe, or the whole probe for "all".
    """
    load_model = cache(installation.load_model)
    # By modality name, then by enrollment path.
    embeddings: dict[str, dict[str, list[Embedding]]] = {}
    for path in enrollment_paths:
        enrollers = enroll_from_recordings(
            [installation.read_recording(path)],
            lambda name: Signature(registry.get_modality(name), load_model(name)),
        )
        if not any(enroller.embeddings for enroller in enrollers):
            reasons = "".join(
                f" ({enroller.stall_reason})" for enroller in enrollers if enroller.stall_reason
            )
            raise StillmeError(f"{os.fspath(path)}: no usable window to enroll from{reasons}")
        for enroller in (enroller for enroller in enrollers if enroller.embeddings):
            embeddings.setdefault(enroller.signature.modality.name, {})[os.fspath(path)] = enroller.embeddings
    references = {
        name: load_model(name).verifier.prepare_signatures(list(embeddings_by_path.values()))
        for name, embeddings_by_path in embeddings.items()
    }
    for probe_path, name in product(probe_paths, embeddings):
        windows = registry.get_modality(name).segment_streams([installation.read_recording(probe_path)])
        for index, pool in enumerate(_pool_embeddings(map(load_model(name).embed, windows), pool_size)):
            llrs = load_model(name).verifier.compute_llrs(references[name], [pool])[:, 0].tolist()
            for path, llr in zip(embeddings[name], llrs, strict=True):
                yield Comparison(path, os.fspath(probe_path), name, index, round(llr, 3))


def _pool_embeddings(
    embeddings: Iterable[Embedding], size: int | Literal["all"]
) -> Iterator[list[Embedding]]:
    """Yields lists of `size` consecutive embeddings, dropping an incomplete last one, or one list of all."""
    pool: list[Embedding] = []
    for embedding in embeddings:
        pool.append(embedding)
        if len(pool) == size:
            yield pool
            pool = []
    if pool and size == "all":
        yield pool
