"""Reads the labeled data sets that `train` and `evaluate` take: directories of recordings, and tables."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path

import msgspec

from ...models.core.dataset import FORGERY, GENUINE, Dataset, LabeledSpan, Session
from ...models.core.errors import StillmeError
from ...models.core.samples import Sample
from .key_logs import (
    MAX_KEYSTROKE_ROWS,
    REQUIRED_COLUMNS_HINT,
    KeyLogEntry,
    create_session_events,
    detect_key_log_layout,
    read_entries,
)
from .key_names import DEFAULT_COLUMN_OPTIONS, ColumnOptions
from .motion_logs import is_companion_file, read_labeled_spans
from .pen_logs import parse_svc2004_session
from .phone_exports import is_export_directory
from .recording import (
    KeyLoader,
    get_natural_sort_key,
    list_entries,
    list_recordings,
    read_recording,
    reject_unsupported_format,
)
from .text import MAX_LINES_BEFORE_HEADER, read_columns, read_table_lines

type _RecordingReader = Callable[[Path], Iterator[Sample]]

_TEST_USERS_FILE = "test-users.json"
_INDEX_FILE = "index.csv"
_NOISE_DIRECTORY = "noise"
# Captures the subject number in the file names of the public data sets.
_SUBJECT_NUMBER_PATTERN = re.compile(
    r"(?:acc_exp\d+_)?user0*(\d+)|u(\d+)s\d+|(\d+)_(?:keystrokes|desktop_keyboard|pocketphone_.*)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class LabeledData:
    """The data sets of one modality, with their test subjects and noise recordings."""

    datasets: list[Dataset]
    test_subjects: dict[str, list[str]] | None
    """Subject IDs by data set name, or None if there is no test-users.json."""
    noise_paths: list[Path]
    """Audio recordings without speech."""


def read_labeled_data(
    path: Path,
    modality: str,
    load_key: KeyLoader,
    dataset_names: Collection[str] = (),
    columns: ColumnOptions = DEFAULT_COLUMN_OPTIONS,
) -> LabeledData:
    """Reads the data sets in `dataset_names`, or all of them if it is empty.

    `path` is either one data set, or a collection: a directory with data sets under `MODALITY/`.
    """
    path = path.resolve(strict=True)
    entries = list_entries(path / modality) if (path / modality).is_dir() else [path]
    dataset_paths = {entry.stem: entry for entry in entries if entry.name != _NOISE_DIRECTORY}
    if unknown_names := set(dataset_names) - dataset_paths.keys():
        raise StillmeError(
            f"{path}: no data set named {', '.join(sorted(unknown_names))}; "
            f"expected one of: {', '.join(dataset_paths)}"
        )
    datasets = [
        Dataset(
            name,
            _read_dataset_directory(dataset_path, partial(read_recording, load_key=load_key, columns=columns))
            if dataset_path.is_dir()
            else _read_dataset_table(dataset_path, modality, columns),
        )
        for name, dataset_path in dataset_paths.items()
        if not dataset_names or name in dataset_names
    ]
    # Search the parents too, so that one data set of a collection keeps the collection's test subjects.
    candidates = (directory / _TEST_USERS_FILE for directory in (path, *path.parents[:2]))
    noise_paths = [
        file for entry in entries if entry.name == _NOISE_DIRECTORY for file in list_entries(entry)
    ]
    test_users_path = next(filter(Path.is_file, candidates), None)
    return LabeledData(
        datasets, _read_test_subjects(test_users_path, modality) if test_users_path else None, noise_paths
    )


def _read_dataset_table(path: Path, modality: str, columns: ColumnOptions) -> dict[str, list[Session]]:
    with path.open("rb") as file:
        first_bytes = file.read(512)
    if modality == "keystroke" and not first_bytes.startswith(b"PAR1"):
        reject_unsupported_format(path, first_bytes)
        return _read_key_log_table(path, columns)
    from .parquet import read_parquet_table

    return read_parquet_table(path, modality, columns)


def _read_key_log_table(path: Path, columns: ColumnOptions) -> dict[str, list[Session]]:
    """Returns the sessions of each subject, in natural order of the session names."""
    lines = read_table_lines(path)
    first_lines = list(islice(lines, MAX_LINES_BEFORE_HEADER + 1))
    layout = detect_key_log_layout(first_lines, columns)
    if not layout or "user" not in layout.roles:
        raise StillmeError(f"{path}: in addition to a column named user, {REQUIRED_COLUMNS_HINT}")
    subjects: dict[str, dict[str, list[KeyLogEntry]]] = defaultdict(lambda: defaultdict(list))
    for row_index, entry in enumerate(read_entries(chain(first_lines, lines), layout, path)):
        if row_index == MAX_KEYSTROKE_ROWS:
            raise StillmeError(
                f"{path}: over the limit of {MAX_KEYSTROKE_ROWS:,} rows; convert it to Parquet"
            )
        if not entry.user:
            raise StillmeError(f"{path}: row {row_index + 1} below the header has no user")
        subjects[entry.user][entry.session].append(entry)
    if not subjects:
        raise StillmeError(f"{path}: the table is empty")
    return {
        subject: [
            Session(partial(create_session_events, entries_by_session[session_name], path))
            for session_name in sorted(entries_by_session, key=get_natural_sort_key)
        ]
        for subject, entries_by_session in sorted(subjects.items())
    }


def _read_dataset_directory(directory: Path, read_samples: _RecordingReader) -> dict[str, list[Session]]:
    if (directory / _INDEX_FILE).exists():
        return _read_index_file(directory / _INDEX_FILE, read_samples)
    subjects: dict[str, list[Session]] = {}
    svc2004_spans: dict[str, dict[int, list[LabeledSpan]]] = {}
    for entry in list_entries(directory):
        if entry.name == _TEST_USERS_FILE or is_companion_file(entry):
            continue
        for recording in list_recordings(entry) if entry.is_dir() else [entry]:
            reader = partial(read_samples, recording)
            if (session_number := parse_svc2004_session(recording)) is not None:
                span = LabeledSpan(GENUINE if session_number else FORGERY, reader)
                svc2004_spans.setdefault(_parse_subject_id(entry), {}).setdefault(session_number, []).append(
                    span
                )
            else:
                subjects.setdefault(_parse_subject_id(entry), []).append(
                    Session(reader, _list_spans(recording, read_samples))
                )
    if not subjects and not svc2004_spans:
        raise StillmeError(
            f"{directory}: no subjects found; expected a directory of recordings for each subject"
        )
    return subjects | _create_sessions(svc2004_spans)


def _list_spans(recording: Path, read_samples: _RecordingReader) -> list[LabeledSpan]:
    """Returns a session's labeled spans. In a directory, each file is one utterance or line of writing."""
    if recording.is_dir() and not is_export_directory(recording):
        return [LabeledSpan(GENUINE, partial(read_samples, path)) for path in list_recordings(recording)]
    return read_labeled_spans(recording)


def _read_index_file(path: Path, read_samples: _RecordingReader) -> dict[str, list[Session]]:
    spans: dict[str, dict[int, list[LabeledSpan]]] = {}
    for row in read_columns(
        read_table_lines(path), ("speaker", "session", "path"), path, "speaker, session and path"
    ):
        span = LabeledSpan(GENUINE, partial(read_samples, path.parent / row.cells[2].strip()))
        spans.setdefault(row.cells[0].strip(), {}).setdefault(int(row.parse_number(1, "session")), []).append(
            span
        )
    return _create_sessions(spans)


def _create_sessions(spans: Mapping[str, Mapping[int, list[LabeledSpan]]]) -> dict[str, list[Session]]:
    """Converts `spans`, keyed by subject and session number, to each subject's ordered sessions."""
    return {
        subject: [Session.from_spans(spans_by_session[number]) for number in sorted(spans_by_session)]
        for subject, spans_by_session in spans.items()
    }


def _parse_subject_id(path: Path) -> str:
    name = path.name if path.is_dir() else path.stem
    match = _SUBJECT_NUMBER_PATTERN.fullmatch(name)
    return "".join(match.groups("")) if match else name


def _read_test_subjects(path: Path, modality: str) -> dict[str, list[str]]:
    try:
        document = msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=dict[str, list[int | str]])
    except ValueError as error:
        raise StillmeError(f"{path}: {error}") from None
    prefix = f"{modality}/"
    return {
        name.removeprefix(prefix): list(map(str, subject_ids))
        for name, subject_ids in document.items()
        if name.startswith(prefix)
    }
