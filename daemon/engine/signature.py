"""An owner's signature in one modality: a few profiles, one for each device or distinct style."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import attrgetter

import numpy as np

from ...models.core.errors import StillmeError
from ...models.core.modality import Modality
from ...models.scoring.embedding import Embedding, sum_window_counts
from ...models.scoring.model import Model
from ..events.readiness import ProfileSummary

MAX_PROFILES = 6
MAX_ENROLLED_WINDOWS = 200
# The latest windows also form a reference of their own.
SHORT_TERM_WINDOWS = 4
# In nats. A second reference gives an impostor a second chance, and a small one is easier to match by luck.
SHORT_TERM_PENALTY = 0.5
# New windows nearer than this to a profile join it; others start a new profile.
MAX_SAME_STYLE_DISTANCE = 3.0


@dataclass(frozen=True)
class Profile:
    """The owner's embeddings on one device or in one style."""

    number: int
    enrolled_embeddings: tuple[Embedding, ...]
    long_term_embeddings: tuple[Embedding, ...] = ()
    """Kept permanently from the first days of use, so that the profile covers more than one session."""
    recent_embeddings: tuple[Embedding, ...] = ()
    """The latest trusted windows."""
    adaptation_count: int = 0
    """The total number of windows that it has adapted to."""

    @property
    def fixed_embeddings(self) -> tuple[Embedding, ...]:
        """The reference that a window must match before the profile adapts to it."""
        return self.enrolled_embeddings + self.long_term_embeddings

    @property
    def sources(self) -> set[str]:
        return {embedding.source for embedding in self.fixed_embeddings if embedding.source}


@dataclass
class Signature:
    """Embeddings of the owner's windows, with the model that computed them and alone can score them."""

    modality: Modality
    model: Model
    profiles: tuple[Profile, ...] = ()
    progress: float = 0.0
    """From 0 to 1. Below 1, the signature is being learned and cannot be scored against."""

    @property
    def window_count(self) -> float:
        """The number of enrolled windows."""
        return sum_window_counts(
            [window for profile in self.profiles for window in profile.enrolled_embeddings]
        )

    def list_profiles(self) -> list[ProfileSummary]:
        return [
            ProfileSummary(
                self.modality.name,
                profile.number,
                sorted(profile.sources),
                self.modality.count_units(sum_window_counts(profile.fixed_embeddings)),
                self.modality.unit,
            )
            for profile in self.profiles
        ]

    def set_profile(self, profile: Profile) -> None:
        """Stores a profile, replacing any with the same number."""
        retained = (stored for stored in self.profiles if stored.number != profile.number)
        self.profiles = tuple(sorted((*retained, profile), key=attrgetter("number")))

    def add_profile(self, windows: Sequence[Embedding]) -> None:
        if len(self.profiles) >= MAX_PROFILES:
            raise StillmeError(
                f"there are {MAX_PROFILES} {self.modality.name} profiles already; "
                "delete one with `stillme profiles forget`"
            )
        last_number = max((profile.number for profile in self.profiles), default=0)
        self.set_profile(Profile(last_number + 1, tuple(windows)))

    def get_profiles_for_source(self, source: str | None) -> list[Profile]:
        """Returns the profiles that a device's windows may join: the device's, or else those without one."""
        matching = [profile for profile in self.profiles if source is None or source in profile.sources]
        return matching or [profile for profile in self.profiles if not profile.sources]

    def enroll(self, windows: Sequence[Embedding]) -> None:
        """Adds the owner's windows to the nearest profile, or to a new one if none is near."""
        profiles = self.get_profiles_for_source(windows[-1].source)
        distances = [
            self.model.compute_style_distance(profile.fixed_embeddings, windows) for profile in profiles
        ]
        if min(distances, default=math.inf) > MAX_SAME_STYLE_DISTANCE:
            self.add_profile(windows)
            return
        nearest = profiles[distances.index(min(distances))]
        capacity = max(MAX_ENROLLED_WINDOWS - len(nearest.enrolled_embeddings), 0)
        self.set_profile(
            replace(nearest, enrolled_embeddings=(*nearest.enrolled_embeddings, *windows[:capacity]))
        )


class ReferenceComparator:
    """Scores probes against a signature. A probe's LLR is that of its best-matching profile."""

    def __init__(self, signature: Signature, *, includes_recent: bool = True) -> None:
        references, penalties = [], []
        for profile in signature.profiles:
            recent = profile.recent_embeddings if includes_recent else ()
            references.append(profile.fixed_embeddings + recent)
            penalties.append(0.0)
            if recent:
                references.append(recent[-SHORT_TERM_WINDOWS:])
                penalties.append(SHORT_TERM_PENALTY)
        self._verifier = signature.model.verifier
        self._references = self._verifier.prepare_signatures(references)
        # Each further profile gives an impostor a further chance, which the LLR must account for.
        self._penalties = np.array(penalties) + math.log(len(signature.profiles))

    def compute_llr(self, probe: Sequence[Embedding]) -> float:
        return float((self._verifier.compute_llrs(self._references, [probe])[:, 0] - self._penalties).max())
