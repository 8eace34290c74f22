"""Serializes a signature, including its model, as one MessagePack document."""

from pathlib import Path

import msgspec
import numpy as np

from ...models.core import registry
from ...models.core.errors import StillmeError
from ...models.scoring.bundle import decode_bundle
from ...models.scoring.embedding import Embedding
from ...models.scoring.model import Model
from ..engine.signature import Profile, Signature

_FORMAT_VERSION = 2


class _Header(msgspec.Struct):
    version: int


class _StoredEmbedding(msgspec.Struct):
    """A serialized Embedding. `vector` and `statistics` are little-endian 32-bit floats."""

    window_count: float = msgspec.field(name="amount")
    valid_fraction: float = msgspec.field(name="usable")
    vector: bytes
    statistics: bytes
    source: str | None = None


class _StoredProfile(msgspec.Struct):
    enrolled_embeddings: list[_StoredEmbedding] = msgspec.field(name="enrolled")
    recent_embeddings: list[_StoredEmbedding] = msgspec.field(name="adapted")
    long_term_embeddings: list[_StoredEmbedding] = msgspec.field(name="widened", default_factory=list)
    number: int = 1
    adaptation_count: int = msgspec.field(name="followed", default=0)


class _StoredSignature(_Header):
    bundle: bytes
    profiles: list[_StoredProfile] = []
    progress: float | None = None


def encode_signature(signature: Signature) -> bytes:
    def pack_embeddings(embeddings: tuple[Embedding, ...]) -> list[_StoredEmbedding]:
        return list(map(_pack_embedding, embeddings))

    profiles = [
        _StoredProfile(
            pack_embeddings(profile.enrolled_embeddings),
            pack_embeddings(profile.recent_embeddings),
            pack_embeddings(profile.long_term_embeddings),
            profile.number,
            profile.adaptation_count,
        )
        for profile in signature.profiles
    ]
    return msgspec.msgpack.encode(
        _StoredSignature(_FORMAT_VERSION, signature.model.bundle.encode(), profiles, signature.progress)
    )


def decode_signature(modality_name: str, data: bytes, origin: Path, *, is_finished: bool = True) -> Signature:
    """Decodes a signature of any released format version. `origin` is only used in error messages."""
    version = check_version(data, origin)
    if modality_name not in registry.MODALITIES:
        raise StillmeError(f"{origin}: the modality {modality_name} is unknown; upgrade stillme")
    stored = msgspec.msgpack.decode(data, type=_StoredSignature)
    if version == 1:
        # Version 1 has a single profile, whose fields are at the top level of the document.
        stored.profiles = [msgspec.msgpack.decode(data, type=_StoredProfile)]
    if is_finished and not (
        stored.profiles and all(profile.enrolled_embeddings for profile in stored.profiles)
    ):
        raise StillmeError(f"{origin}: damaged: the signature has no enrollment data")
    model = Model(decode_bundle(stored.bundle, origin))

    def unpack_embeddings(embeddings: list[_StoredEmbedding]) -> tuple[Embedding, ...]:
        return tuple(_unpack_embedding(embedding, model) for embedding in embeddings)

    profiles = (
        Profile(
            profile.number,
            unpack_embeddings(profile.enrolled_embeddings),
            unpack_embeddings(profile.long_term_embeddings),
            unpack_embeddings(profile.recent_embeddings),
            profile.adaptation_count,
        )
        for profile in stored.profiles
    )
    signature = Signature(registry.get_modality(modality_name), model, tuple(profiles), 1.0)
    if not is_finished:
        estimated_progress = round(signature.window_count / signature.modality.windows_to_learn, 3)
        signature.progress = min(estimated_progress if stored.progress is None else stored.progress, 0.999)
    return signature


def check_version(data: bytes, origin: Path) -> int:
    """Returns the format version of an encoded signature. Raises StillmeError if it is unsupported."""
    version = msgspec.msgpack.decode(data, type=_Header).version
    if not 1 <= version <= _FORMAT_VERSION:
        raise StillmeError(f"{origin}: signature format {version} is unknown; upgrade stillme")
    return version


def _pack_embedding(embedding: Embedding) -> _StoredEmbedding:
    vector, statistics = (
        b"" if array is None else array.astype("<f4").tobytes()
        for array in (embedding.vector, embedding.statistics)
    )
    return _StoredEmbedding(
        embedding.window_count, embedding.valid_fraction, vector, statistics, embedding.source
    )


def _unpack_embedding(stored: _StoredEmbedding, model: Model) -> Embedding:
    """Restores an Embedding. With a mixture, its statistics have shape (2, components, features)."""
    mixture = model.verifier.mixture
    statistics = (
        np.frombuffer(stored.statistics, "<f4").reshape(2, *mixture.ubm.means.shape) if mixture else None
    )
    return Embedding(
        np.frombuffer(stored.vector, "<f4"),
        stored.window_count,
        stored.valid_fraction,
        statistics=statistics,
        source=stored.source,
    )
