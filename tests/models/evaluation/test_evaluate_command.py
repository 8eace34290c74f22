"""`stillme evaluate` with the shipped models, on a few simulated subjects."""

from itertools import product

import pytest

from harness import write_recording
from stillme.collectors.simulated.subjects import MouseUser, Speaker, Typist, Walker, Writer


@pytest.fixture
def data_directory(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def run_evaluation(stillme, data_directory):
    """A function that evaluates a modality on the data set "office", and returns the rows by table."""

    def run(modality):
        result = stillme("evaluate", modality, "--data", data_directory, "--sets", "office", "--json")
        tables = {}
        for row in result.json:
            tables.setdefault(row["table"], []).append(row)
        return tables

    return run


@pytest.fixture
def write_subject(data_directory):
    """A function that writes a subject's recordings, given by relative path, to the data set "office"."""

    def write(modality, subject_id, recordings):
        for name, samples in recordings.items():
            write_recording(
                data_directory / modality / "office" / f"s{subject_id}" / f"{name}.jsonl", samples
            )

    return write


def select_columns(rows, *keys):
    return [tuple(row[key] for key in keys) for row in rows]


def assert_subjects_are_separated(rows, subject_count):
    assert rows
    for row in rows:
        assert row["people"] == subject_count
        assert row["eer_interval"][0] <= row["eer"] <= row["eer_interval"][1]
        assert row["eer"] < 10
        assert row["minimum_cllr"] <= row["cllr"] < 0.7


def create_mouse_users():
    return [MouseUser(0, stroke_ms=350, hold_ms=70), MouseUser(2, stroke_ms=900, hold_ms=160)]


def test_mouse_evaluation_separates_subjects_at_each_polling_rate(run_evaluation, write_subject):
    for subject_id, user in enumerate(create_mouse_users()):
        write_subject("mouse", subject_id, {session: user.point_and_click(60) for session in range(2)})
    rows = run_evaluation("mouse")["Error rates"]
    protocols = ["same desk", "same desk, polled every 100 ms", "same desk, only the test polled so"]
    assert select_columns(rows, "protocol", "test") == list(product(protocols, ["10 s", "30 s"]))
    assert_subjects_are_separated(rows, subject_count=2)
    assert len({row["cllr"] for row in rows if row["test"] == "10 s"}) == len(protocols)


def test_mouse_evaluation_reports_errors_when_the_probe_sessions_are_swapped(run_evaluation, write_subject):
    users = create_mouse_users()
    for subject_id, (owner, impostor) in enumerate([users, users[::-1]]):
        write_subject("mouse", subject_id, {0: owner.point_and_click(60), 1: impostor.point_and_click(60)})
    rows = run_evaluation("mouse")["Error rates"]
    assert min(row["eer"] for row in rows) > 90
    assert min(row["cllr"] for row in rows) > 1


def test_gait_evaluation_separates_subjects_within_and_across_sessions(run_evaluation, write_subject):
    for subject_id in range(3):
        walker = Walker(subject_id)
        write_subject("gait", subject_id, {session: walker.walk_steps(80) for session in range(2)})
    tables = run_evaluation("gait")
    assert set(select_columns(tables["Error rates"], "protocol", "test")) == set(
        product(["paper", "ordered", "across sessions, unlabelled"], [1, 5])
    )
    assert_subjects_are_separated(tables["Error rates"], subject_count=3)
    assert [row["enrol"] for row in tables["Enrolment size"]] == [1, 2, 3, 5, 7, 10]
    assert [row["test"] for row in tables["Test size"]] == [1, 2, 3, 5, 7, 10]


def test_voice_evaluation_separates_subjects_and_covers_each_channel(run_evaluation, write_subject):
    for subject_id, pitch_hz in enumerate((110, 210)):
        speaker = Speaker(subject_id, pitch_hz=pitch_hz)
        utterances = {
            f"{session}/{index}": speaker.speak_sentences(3) for session, index in product(range(2), range(2))
        }
        write_subject("voice", subject_id, utterances)
    tables = run_evaluation("voice")
    assert [row["test"] for row in tables["Error rates"]] == ["utterance", "session"]
    assert_subjects_are_separated(tables["Error rates"], subject_count=2)
    assert {"cosine", "GMM", "verifier"} <= {row["score"] for row in tables["Each score alone"]}
    assert select_columns(tables["EM against MAP"], "score", "eer") == [("MAP", 0), ("EM", 0)]
    conditions = {row["protocol"] for row in tables["Other equipment"]}
    assert {
        "as recorded",
        "noise, in both",
        "8 kHz, in the test only",
        "MP3, at enrolment only",
    } <= conditions
    assert select_columns(tables["Gave no window"], "name", "value") == [("utterances", 0)]


def test_pen_evaluation_separates_subjects_and_counts_unscored_lines(run_evaluation, write_subject):
    for subject_id, loops_per_second in enumerate((3.4, 4.4, 5.4)):
        writer = Writer(subject_id, loops_per_second=loops_per_second)
        lines = [writer.write_cursive(6) for _ in range(11)]
        too_short_line = writer.write_cursive(1)[:5]
        write_subject(
            "pen", subject_id, {f"0/{index}": line for index, line in enumerate([*lines, too_short_line])}
        )
    tables = run_evaluation("pen")
    assert select_columns(tables["Error rates"], "enrol", "test") == [
        ("6 lines", "1 line"),
        ("6 lines", "5 lines"),
    ]
    assert_subjects_are_separated(tables["Error rates"], subject_count=3)
    assert [row["score"] for row in tables["Number of components"]] == [
        f"MAP, {component_count}" for component_count in (16, 32, 64, 128)
    ]
    assert select_columns(tables["Gave no window"], "value") == [(round(100 / 12, 2),)]


def test_fusion_separates_subjects_that_neither_modality_separates_alone(run_evaluation, write_subject):
    # Each of the 4 subjects shares their typing with one subject, and their gait with another.
    typists = [Typist(0, gap_ms=140, hold_ms=70), Typist(1, gap_ms=280, hold_ms=130)]
    walkers = [Walker(0, steps_per_second=1.6), Walker(1, steps_per_second=2.1)]
    for subject_id, (typist, walker) in enumerate(product(typists, walkers)):
        write_subject("keystroke", subject_id, {0: typist.type_keys(1250)})
        write_subject("gait", subject_id, {0: walker.walk_steps(120)})
    # A subject who has only one of the modalities is omitted.
    write_subject("keystroke", 4, {0: Typist(2).type_keys(1250)})
    tables = run_evaluation("fusion")
    assert select_columns(tables["Error rates"], "protocol", "people") == [("paper", 4), ("ordered", 4)]
    assert select_columns(tables["Each alone"], "protocol", "score") == list(
        product(["paper", "ordered"], ["keystroke", "gait"])
    )
    assert max(row["eer"] for row in tables["Error rates"]) < 5
    assert min(row["eer"] for row in tables["Each alone"]) > 15
