"""Adapts a signature to its owner, from windows that trusted evidence precedes and follows."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from ...models.scoring.embedding import Embedding, sum_window_counts
from .signature import MAX_PROFILES, Profile, Signature

# For typing, a piece is 25 keystrokes.
TRUSTED_PIECES_BEFORE, TRUSTED_PIECES_AFTER = 8, 5
MIN_MEAN_LLR = 2.0
MIN_RELEASE_INTERVAL_SECONDS = 15.0

MAX_RECENT_WINDOWS, MAX_LONG_TERM_WINDOWS = 24, 36
# One in this many expired recent windows becomes long-term, so that those span days and not one session.
LONG_TERM_SAMPLING_INTERVAL = 8
WINDOWS_UNDONE_BY_AN_ALARM = 8
# Unless the owner has just been confirmed, the fixed embeddings alone must give a window this LLR.
# So a signature cannot drift, in small steps, from its owner to an impostor.
MIN_ADAPTATION_LLR = 1.0
# A migration waits for rarely used profiles until the target has this multiple of a full signature.
MAX_MIGRATION_SIZE_RATIO = 10


class AdaptationCandidate(NamedTuple):
    """A piece of trusted evidence."""

    embedding: Embedding
    migration_embedding: Embedding | None
    """The embedding by the model that is to replace the signature's."""
    llr: float
    is_confirmed: bool
    """Whether it came just after a password check."""


class AdaptationBuffer:
    """Delays evidence, and releases a window of it only if trust has lasted before and after it."""

    def __init__(self) -> None:
        self._pending: deque[AdaptationCandidate] = deque()
        self._approved: list[AdaptationCandidate] = []
        self._trusted_piece_count = 0
        self._next_release_time = float("-inf")

    def clear(self) -> None:
        """Drops all candidates. Once trust has ended, they may be an intruder's."""
        self._pending.clear()
        self._approved.clear()
        self._trusted_piece_count = 0

    def push(self, candidate: AdaptationCandidate, t: float) -> Sequence[AdaptationCandidate]:
        """Returns one window's worth of older candidates that are safe to adapt to, or none."""
        if self._pending and self._pending[-1].embedding.source != candidate.embedding.source:
            # Another device may mean another person, and no window may mix two.
            self.clear()
        self._trusted_piece_count += 1
        if candidate.is_confirmed or self._trusted_piece_count > TRUSTED_PIECES_BEFORE:
            self._pending.append(candidate)
        if len(self._pending) > TRUSTED_PIECES_AFTER:
            self._approved.append(self._pending.popleft())
        if sum_window_counts([piece.embedding for piece in self._approved]) < 1:
            return ()
        window, self._approved = self._approved, []
        mean_llrs = (fmean(piece.llr for piece in pieces) for pieces in (window, self._pending))
        if t < self._next_release_time or not (min(mean_llrs) >= MIN_MEAN_LLR or window[0].is_confirmed):
            return ()
        self._next_release_time = t + MIN_RELEASE_INTERVAL_SECONDS
        return window


class _Snapshot(NamedTuple):
    signature: Signature
    profiles: tuple[Profile, ...]
    progress: float


class SignatureAdapter:
    def __init__(self, signature: Signature, migration_target: Signature | None) -> None:
        """`migration_target` is an unfinished signature for a newer model, learned from the same windows."""
        self.signature, self.migration_target = signature, migration_target
        self._undo_log: deque[list[_Snapshot]] = deque(maxlen=WINDOWS_UNDONE_BY_AN_ALARM)

    def adapt_signature(self, window: Sequence[AdaptationCandidate]) -> Signature | None:
        """Adapts to one window's pieces. Returns the signature to store, or None if nothing changed."""
        pieces, is_confirmed = [piece.embedding for piece in window], window[0].is_confirmed
        signature, target = self.signature, self.migration_target
        merged = signature.model.merge_embeddings(pieces)
        snapshots = [
            _Snapshot(saved, saved.profiles, saved.progress) for saved in (signature, target) if saved
        ]
        if profiles := signature.get_profiles_for_source(merged.source):
            verifier = signature.model.verifier
            references = verifier.prepare_signatures([profile.fixed_embeddings for profile in profiles])
            llrs = verifier.compute_llrs(references, [pieces])[:, 0]
            if llrs.max() < MIN_ADAPTATION_LLR and not is_confirmed:
                return None
            profile = _add_recent_window(profiles[int(llrs.argmax())], merged, is_confirmed=is_confirmed)
            signature.set_profile(profile)
        elif is_confirmed and len(signature.profiles) < MAX_PROFILES:
            signature.add_profile([merged])
            profile = signature.profiles[-1]
        else:
            return None
        self._undo_log.append(snapshots)
        return self._advance_migration(target, profile.number, window) if target else signature

    def undo_recent_windows(self) -> list[Signature]:
        """Returns the signatures that it reverts. An impostor's windows may have preceded the alarm."""
        snapshots = self._undo_log[0] if self._undo_log else []
        self._undo_log.clear()
        for signature, profiles, progress in snapshots:
            signature.profiles, signature.progress = profiles, progress
        return [snapshot.signature for snapshot in snapshots]

    def _advance_migration(
        self, target: Signature, profile_number: int, window: Sequence[AdaptationCandidate]
    ) -> Signature:
        embeddings = {profile.number: profile.enrolled_embeddings for profile in target.profiles}
        pieces = [piece.migration_embedding for piece in window if piece.migration_embedding]
        embeddings[profile_number] = (
            *embeddings.get(profile_number, ()),
            target.model.merge_embeddings(pieces),
        )
        target.set_profile(Profile(profile_number, embeddings[profile_number]))

        size_ratio = target.window_count / target.modality.windows_to_learn
        has_all_profiles = all(
            sum_window_counts(embeddings.get(profile.number, ())) >= target.modality.fewest_windows_to_enrol
            for profile in self.signature.profiles
        )
        if size_ratio >= (1 if has_all_profiles else MAX_MIGRATION_SIZE_RATIO):
            self.signature, self.migration_target, target.progress = target, None, 1.0
            self._undo_log.clear()
        else:
            target.progress = min(round(size_ratio, 3), 0.99)
        return target


def _add_recent_window(profile: Profile, window: Embedding, *, is_confirmed: bool) -> Profile:
    recent, adaptation_count = (*profile.recent_embeddings, window), profile.adaptation_count + 1
    expired = recent[:-MAX_RECENT_WINDOWS] if adaptation_count % LONG_TERM_SAMPLING_INTERVAL == 0 else ()
    long_term = (*profile.long_term_embeddings, *((window,) if is_confirmed else expired))
    return replace(
        profile,
        recent_embeddings=recent[-MAX_RECENT_WINDOWS:],
        long_term_embeddings=long_term[:MAX_LONG_TERM_WINDOWS],
        adaptation_count=adaptation_count,
    )
