"""Creates the owner's signatures from recordings."""

import logging
import os
from collections.abc import Sequence
from functools import partial

from ...models.core import registry
from ...models.core.errors import StillmeError
from ..engine.enrollment import enroll_from_recordings
from ..engine.signature import Signature
from ..store.installation import Installation, PathArgument

log = logging.getLogger(__name__)


def create_signatures(
    installation: Installation,
    recordings: Sequence[PathArgument],
    modality_name: str | None = None,
    *,
    use_stored_model: bool = False,
) -> list[Signature]:
    """Returns a signature for every modality with enough data in `recordings`. Stores nothing.

    `modality_name` restricts enrollment to one modality. With `use_stored_model`, each signature uses the
    model of the stored signature, so that the two can be merged. Raises StillmeError if no modality
    has enough data.
    """
    modality_names = [modality_name] if modality_name else registry.MODALITIES
    create_empty = partial(installation.create_empty_signature, should_use_stored_model=use_stored_model)
    enrollers = enroll_from_recordings(
        map(installation.read_recording, recordings), create_empty, modality_names
    )
    for enroller in enrollers:
        modality = enroller.signature.modality
        if discarded_count := modality.count_units(enroller.complete()):
            log.warning("discarded %d %s that appear to be from another user", discarded_count, modality.unit)
    if signatures := [enroller.signature for enroller in enrollers if not enroller.failure_reason]:
        return signatures
    paths = ", ".join(os.fspath(recording) for recording in recordings)
    reasons = "; ".join(filter(None, (enroller.failure_reason for enroller in enrollers)))
    raise StillmeError(f"{paths}: not enough data to enroll ({reasons or 'no usable window'})")
