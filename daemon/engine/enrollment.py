"""Builds a new signature from samples: passively, from recordings, or in a live enrollment."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from ...models.core import registry
from ...models.core.errors import StillmeError
from ...models.core.samples import Key, Mouse, Pen, Pointer, Sample
from ...models.core.windows import PerDeviceSegmenter, QualityChecker, QualityFilteredSegmenter, Window
from ...models.scoring.embedding import Embedding, sum_window_counts
from .signature import MAX_PROFILES, Profile, Signature
from .trust.belief import FULL_ABSENCE_SECONDS

# A recording of the minimum length still enrolls if this fraction of it is valid.
MIN_VALID_FRACTION = 0.75
# A recording or a device needs this fraction of a full signature to become a separate profile.
MIN_PROFILE_FRACTION = 1 / 4
# Guests' windows are buffered with the owner's until they can be told apart, up to this many signatures.
MAX_BUFFERED_SIGNATURES = 5
STALLED_AFTER_WINDOWS = 0.8
EXEMPTION_IDLE_TIMEOUT_SECONDS = 60.0
# An unattended microphone must not enroll whoever speaks next.
PROMPT_TIMEOUT_SECONDS = 120.0


class Enroller:
    """Collects the windows that pass the quality check. The owner is whoever produced most of them."""

    def __init__(self, signature: Signature, check_quality: QualityChecker | None = None) -> None:
        """`signature` is empty, or holds what was collected before a restart."""
        self.signature, self._modality = signature, signature.modality
        self._segmenter = QualityFilteredSegmenter(
            PerDeviceSegmenter(self._modality.rolling),
            check_quality or self._modality.create_quality_checker(),
        )
        self.embeddings = [window for profile in signature.profiles for window in profile.enrolled_embeddings]
        self._recording_start_indices = [0]
        self._rejected_count_at_last_window = 0.0

    @property
    def stall_reason(self) -> str | None:
        """Why recent input is being rejected, or None if it is not."""
        flaw = self._segmenter.last_flaw
        if flaw and self._rejected_count - self._rejected_count_at_last_window > STALLED_AFTER_WINDOWS:
            return f"recent input {self._modality.flaw_descriptions[flaw]}"
        return None

    @property
    def failure_reason(self) -> str | None:
        """Why too little was collected to enroll, or None if it is enough."""
        modality, window_count = self._modality, self.signature.window_count
        min_count, count_units = modality.fewest_windows_to_enrol, modality.count_units
        total_count = window_count + self._rejected_count
        if window_count >= min_count * MIN_VALID_FRACTION and total_count >= min_count - 1e-6:
            return None
        causes = "".join(
            f"; left out {count_units(count):,}, since that input {modality.flaw_descriptions[flaw]}"
            for flaw, count in self._segmenter.rejected_window_counts.items()
        )
        return f"found {count_units(window_count)} {modality.unit}, need {count_units(min_count)}{causes}"

    def push(self, sample: Sample) -> bool:
        """Returns whether the sample completed a valid window."""
        return self._add_windows(self._segmenter.push(sample))

    def interrupt(self) -> bool:
        return self._add_windows(self._segmenter.interrupt())

    def flush(self) -> bool:
        """Adds the unfinished window too."""
        return self._add_windows(self._segmenter.interrupt() + self._segmenter.remainder())

    def end_recording(self) -> None:
        """Marks that the next samples belong to another recording, which may be of another style."""
        self.interrupt()
        self._recording_start_indices.append(len(self.embeddings))

    def update_progress(self) -> float:
        """Updates the progress, and completes the signature if it can. Returns the outliers' window count."""
        required_count = self._modality.windows_to_learn
        while sum_window_counts(self.embeddings) > MAX_BUFFERED_SIGNATURES * required_count:
            del self.embeddings[0]
        inlier_count = sum_window_counts(self.signature.model.remove_outliers(self.embeddings))
        if inlier_count >= required_count:
            return self.complete()
        # Nothing is dropped yet: a guest who came first would make the owner the outlier.
        self.signature.profiles = (Profile(1, tuple(self.embeddings)),)
        self.signature.progress = int(1000 * inlier_count / required_count + 1e-6) / 1000
        return 0

    def complete(self) -> float:
        """Completes the signature from what was collected. Returns the outliers' window count."""
        self.signature.profiles, self.signature.progress = (), 1.0
        for group in self._group_embeddings():
            self.signature.enroll(self.signature.model.remove_outliers(group))
        return sum_window_counts(self.embeddings) - self.signature.window_count

    @property
    def _rejected_count(self) -> float:
        return sum(self._segmenter.rejected_window_counts.values())

    def _group_embeddings(self) -> list[list[Embedding]]:
        """Groups by recording and device. Groups too small for a profile join the largest."""
        if len(self._recording_start_indices) == 1:
            # Passively collected windows are not known to be all the owner's, so they form one profile.
            return [self.embeddings] if self.embeddings else []
        groups: dict[tuple[int, str | None], list[Embedding]] = defaultdict(list)
        for index, window in enumerate(self.embeddings):
            groups[bisect(self._recording_start_indices, index), window.source].append(window)
        ranked, modality = sorted(groups.values(), key=sum_window_counts, reverse=True), self._modality
        min_count = max(MIN_PROFILE_FRACTION * modality.windows_to_learn, modality.fewest_windows_to_enrol)
        retained = [group for group in ranked[:MAX_PROFILES] if sum_window_counts(group) >= min_count]
        retained = retained or ranked[:1]
        for small_group in ranked[len(retained) :]:
            retained[0] += small_group
        return retained

    def _add_windows(self, windows: Sequence[Window]) -> bool:
        if not windows:
            return False
        model = self.signature.model
        self.embeddings += [model.merge_embeddings([model.embed(window)]) for window in windows]
        self._rejected_count_at_last_window = self._rejected_count
        return True


def enroll_from_recordings(
    recordings: Iterable[Iterable[Sample]],
    create_signature: Callable[[str], Signature],
    names: Iterable[str] = registry.MODALITIES,
) -> list[Enroller]:
    """Returns an enroller, not yet completed, for each of `names` that the recordings have samples of."""
    unseen_names = {registry.get_modality(name).sample_type: name for name in names}
    enrollers: dict[type[Sample], Enroller] = {}
    for recording in recordings:
        for enroller in enrollers.values():
            enroller.end_recording()
        for sample in recording:
            sample_type = type(sample)
            if sample_type in unseen_names:
                enrollers[sample_type] = Enroller(create_signature(unseen_names.pop(sample_type)))
            if sample_type in enrollers:
                enrollers[sample_type].push(sample)
    for enroller in enrollers.values():
        enroller.flush()
        enroller.end_recording()
    return list(enrollers.values())


class EnrollmentSession:
    """Learns a signature from live samples, to replace the stored one or to add to it."""

    def __init__(self, signature: Signature, now: float, *, is_confirmed: bool, adds: bool = False) -> None:
        """`signature` is empty."""
        self.enroller, self.signature, self.adds = Enroller(signature), signature, adds
        self._last_input_time = self._last_presence_time = now
        self.is_exempt = is_confirmed
        """Whether this modality raises no alarm meanwhile. Once false, it stays false."""

    def push(self, sample: Sample, now: float) -> bool:
        """Takes a sample of any type. Returns whether the signature is complete."""
        modality = self.signature.modality
        if isinstance(sample, Key | Mouse | Pen | Pointer):
            self._last_presence_time = now
        if type(sample) is modality.sample_type:
            if has_new_window := self.enroller.push(sample):
                self.enroller.update_progress()
            # A microphone or a phone sends samples whether or not anyone is there.
            if has_new_window or modality.direct:
                self._last_input_time = now
        return self.signature.progress == 1

    def update_exemption(self, now: float, *, is_screen_locked: bool) -> None:
        """Ends the exemption once the confirmed owner may have left."""
        # Gait and voice are enrolled without touching the computer.
        is_absent = self.signature.modality.direct and now - self._last_presence_time >= FULL_ABSENCE_SECONDS
        is_idle = now - self._last_input_time >= EXEMPTION_IDLE_TIMEOUT_SECONDS
        self.is_exempt &= not (is_absent or is_idle or is_screen_locked)

    def is_abandoned(self, now: float) -> bool:
        return bool(self.signature.modality.prompts) and now - self._last_input_time > PROMPT_TIMEOUT_SECONDS

    def finish(self) -> Signature:
        self.enroller.flush()
        self.enroller.complete()
        if reason := self.enroller.failure_reason:
            raise StillmeError(f"stopped too early, so nothing was changed ({reason})")
        return self.signature
