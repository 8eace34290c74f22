"""Data sets of recordings labeled by subject, for training and evaluation."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from .samples import Sample, concatenate_streams

GENUINE, FORGERY, ENROLLMENT = "genuine", "forgery", "enrolment"

type SampleReader = Callable[[], Iterable[Sample]]
type SampleTransform = Callable[[Iterable[Sample]], Iterable[Sample]]


@dataclass(frozen=True)
class LabeledSpan:
    """A labeled, continuous part of a session."""

    activity: str
    read: SampleReader


@dataclass(frozen=True)
class Session:
    """One recording of one subject. It is read again on each iteration."""

    read: SampleReader
    spans: Sequence[LabeledSpan] = ()
    is_continuous: bool = True
    """False if the session is a concatenation of selected spans."""

    @classmethod
    def from_spans(cls, spans: Sequence[LabeledSpan]) -> Session:
        """Creates a session whose sample stream concatenates all of `spans` except forgeries."""
        return cls(
            lambda: concatenate_streams(span.read() for span in spans if span.activity != FORGERY),
            spans,
            is_continuous=False,
        )

    def __iter__(self) -> Iterator[Sample]:
        return iter(self.read())

    def get_items(self) -> Sequence[LabeledSpan]:
        """Returns the session's utterances or lines. An unlabeled recording is one genuine item."""
        return self.spans or [LabeledSpan(GENUINE, self.read)]

    def has_label(self, activity: str) -> bool:
        return any(span.activity == activity for span in self.spans)

    def transform_samples(self, transform: SampleTransform) -> Session:
        """Returns a copy that applies `transform` whenever the session or one of its spans is read."""

        def wrap_reader(read: SampleReader) -> SampleReader:
            return lambda: transform(read())

        spans = [LabeledSpan(span.activity, wrap_reader(span.read)) for span in self.spans]
        return Session(wrap_reader(self.read), spans, self.is_continuous)


@dataclass(frozen=True)
class Dataset:
    """A named set of subjects and their recorded sessions."""

    name: str
    subjects: Mapping[str, Sequence[Session]]
    """Sessions by subject ID, oldest first."""

    @property
    def has_spans(self) -> bool:
        return any(session.spans for sessions in self.subjects.values() for session in sessions)

    def select_subjects(self, subject_ids: Collection[str]) -> Dataset:
        subjects = {
            subject_id: sessions
            for subject_id, sessions in self.subjects.items()
            if subject_id in subject_ids
        }
        return replace(self, subjects=subjects)

    def exclude_subjects(self, subject_ids: Collection[str]) -> Dataset:
        return self.select_subjects(self.subjects.keys() - set(subject_ids))

    def select_sessions(self, session_slice: slice) -> Dataset:
        subjects = {subject_id: sessions[session_slice] for subject_id, sessions in self.subjects.items()}
        return replace(self, subjects=subjects)

    def select_activity(self, activity: str) -> Dataset:
        """Returns a copy in which each session has only its spans that are labeled `activity`."""
        subjects = {
            subject_id: [
                Session.from_spans([span for span in session.spans if span.activity == activity])
                for session in sessions
            ]
            for subject_id, sessions in self.subjects.items()
        }
        return replace(self, subjects=subjects)

    def transform_samples(self, transform: SampleTransform) -> Dataset:
        """Returns a copy that applies `transform` to the samples of every session."""
        subjects = {
            subject_id: [session.transform_samples(transform) for session in sessions]
            for subject_id, sessions in self.subjects.items()
        }
        return replace(self, subjects=subjects)
