"""Loads the running daemon's signatures, and batches the saving of their changes to limit disk writes."""

from collections.abc import Sequence
from typing import NamedTuple

from ...models.core import registry
from ...models.core.errors import StillmeError
from ...models.core.modality import Modality
from ..engine.signature import Signature
from .installation import Installation


class LoadedSignatures(NamedTuple):
    enrolled: list[Signature]
    unfinished: list[Signature]
    """Signatures still to be learned, because the modality has none or its model is outdated."""
    inactive_modalities: list[Modality]
    """Modalities with a stored signature that was not requested or is unreadable."""


class LiveSignatures:
    def __init__(self, installation: Installation) -> None:
        self.installation, self._store = installation, installation.signature_store
        self.errors: dict[str, str] = {}
        """The read errors of the latest `load_signatures` call, by modality name."""
        self._enrolled: list[Signature] = []
        self._unsaved: dict[str, Signature] = {}
        self._saved_profile_counts: dict[str, int] = {}
        """The number of profiles in each stored signature, by modality name."""

    def load_signatures(self, modality_names: Sequence[str]) -> LoadedSignatures:
        """Reads the signatures of `modality_names`, and discards unsaved changes."""
        self._unsaved.clear()
        self.errors = {}
        loaded = LoadedSignatures([], [], [])
        for name in modality_names:
            try:
                self._load_modality(name, loaded)
            except (StillmeError, OSError) as error:
                self.errors[name] = str(error)
        self._enrolled = list(loaded.enrolled)
        self._saved_profile_counts = {
            signature.modality.name: len(signature.profiles) for signature in loaded.enrolled
        }
        inactive_names = (
            name
            for name in registry.MODALITIES
            if name not in self._saved_profile_counts and self._store.is_enrolled(name)
        )
        loaded.inactive_modalities.extend(map(registry.get_modality, inactive_names))
        return loaded

    def _load_modality(self, name: str, loaded: LoadedSignatures) -> None:
        enrolled = self._store.load_enrolled((name,))
        loaded.enrolled.extend(enrolled)
        if enrolled:
            self._store.mark_enrolled(name)
        # A prompted modality could record bystanders, so it is learned only by `stillme enroll`.
        if registry.get_modality(name).prompts:
            return
        configured_bundle = self.installation.read_bundle(name)
        if not enrolled or enrolled[0].model.bundle != configured_bundle:
            try:
                unfinished = self._store.load_unfinished(name)
            except StillmeError, OSError:
                unfinished = None
                self.errors[name] = f"the {name}.learning file is unreadable, so learning starts again"
            can_resume = unfinished and unfinished.model.bundle == configured_bundle
            loaded.unfinished.append(
                unfinished if unfinished and can_resume else self.installation.create_empty_signature(name)
            )

    def record_change(self, signature: Signature) -> None:
        """Saves the changed `signature`: at the next `flush` if it only adapted, otherwise immediately."""
        name = signature.modality.name
        if any(signature is enrolled for enrolled in self._enrolled):
            self._unsaved[name] = signature
            if len(signature.profiles) != self._saved_profile_counts.get(name):
                self.flush()
        elif signature.progress < 1:
            self._store.save_unfinished(signature)
        else:
            self._enrolled = [
                signature,
                *(enrolled for enrolled in self._enrolled if enrolled.modality.name != name),
            ]
            self._unsaved[name] = signature
            self.flush()

    def flush(self) -> None:
        for name, signature in list(self._unsaved.items()):
            self._store.save_signature(signature)
            self._saved_profile_counts[name] = len(signature.profiles)
            del self._unsaved[name]
