"""Access to one user's settings, store and models, for scoring and enrollment."""

from collections.abc import Iterator
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from ...config.loading import load_settings
from ...config.paths import Home
from ...config.settings import Settings
from ...models.core import registry
from ...models.core.errors import StillmeError
from ...models.core.samples import Sample
from ...models.scoring.bundle import Bundle, read_bundle
from ...models.scoring.model import Model
from ..engine.signature import Signature
from .keys import load_key
from .signatures import SignatureStore

type PathArgument = str | PathLike[str]


@dataclass(frozen=True)
class Installation:
    home: Home
    settings: Settings
    columns: str | None = None
    """The unparsed value of `--columns`, which `read_recording` applies."""

    @classmethod
    def from_directory(
        cls, directory: PathArgument | None = None, columns: str | None = None
    ) -> Installation:
        """Loads the settings file of the home in `directory`, or of the user's default home if None."""
        home = Home.from_environment() if directory is None else Home.from_directory(Path(directory))
        return cls(home, load_settings(home.settings_file), columns)

    @property
    def signature_store(self) -> SignatureStore:
        return SignatureStore(self.home)

    def load_key(self) -> bytes:
        return load_key(self.home)

    def read_recording(self, recording: PathArgument) -> Iterator[Sample]:
        # Imported lazily, so that the daemon does not load the readers.
        from ...collectors.readers.key_names import parse_column_options
        from ...collectors.readers.recording import read_recording

        try:
            yield from read_recording(Path(recording), self.load_key, parse_column_options(self.columns))
        except OSError as error:
            raise StillmeError(f"{error.filename or recording}: {error.strerror}") from None

    def get_custom_model_path(self, modality_name: str) -> Path | None:
        """Returns the bundle path from the settings, or None to use the shipped bundle."""
        configured_path = getattr(self.settings.models, modality_name)
        return self.home.resolve_path(configured_path) if configured_path else None

    def read_bundle(self, modality_name: str) -> Bundle:
        """Reads the bundle that new signatures of this modality use."""
        return read_bundle(modality_name, self.get_custom_model_path(modality_name))

    def load_model(self, modality_name: str) -> Model:
        return Model(self.read_bundle(modality_name))

    def create_empty_signature(
        self, modality_name: str, *, should_use_stored_model: bool = False
    ) -> Signature:
        """Creates a signature with no profiles.

        With `should_use_stored_model`, it has the model of the stored signature, if there is one, so that
        its profiles can be added to that signature.
        """
        load_enrolled_signatures = (
            self.signature_store.load_enrolled((modality_name,)) if should_use_stored_model else []
        )
        return Signature(
            registry.get_modality(modality_name),
            load_enrolled_signatures[0].model if load_enrolled_signatures else self.load_model(modality_name),
        )
