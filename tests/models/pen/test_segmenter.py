import numpy as np
import pytest
from msgspec.structs import replace

from harness import read_samples
from stillme.collectors.readers.parquet import read_parquet_table
from stillme.collectors.simulated.subjects import Writer
from stillme.models.core.errors import StillmeError
from stillme.models.core.samples import Pen, concatenate_streams
from stillme.models.pen import MODALITY
from stillme.models.scoring.bundle import read_bundle
from stillme.models.scoring.model import Model


def segment_samples(samples):
    return list(MODALITY.segment_streams([samples]))


def create_straight_stroke(start_time, seconds, start_point, end_point, rng):
    """Returns pen-down samples at 100 Hz along a line with jitter, followed by a pen-up sample."""
    sample_count = round(100 * seconds)
    path = np.linspace(start_point, end_point, sample_count) + rng.normal(0, 0.7, (sample_count, 2))
    return [
        *(Pen(start_time + index / 100, x, y, True) for index, (x, y) in enumerate(path.tolist())),
        Pen(start_time + seconds, *end_point, False),
    ]


def test_window_ends_at_a_pause_or_at_the_maximum_duration():
    writer = Writer(0)
    windows = segment_samples(writer.write_cursive(3) + writer.write_cursive(17, start=10))
    assert [round(5 * window.window_count) for window in windows] == [3, 12, 5]


@pytest.mark.parametrize(
    ("seconds", "max_offset"), [(0.08, 0), (0.5, 0), (3, 0), (0.6, 900), (1.5, 900)], ids=str
)
def test_taps_presses_and_drags_produce_no_window(seconds, max_offset):
    rng, samples = np.random.default_rng(0), []
    for index in range(20):
        start_point = rng.uniform(0, 2000, 2)
        end_point = start_point + rng.uniform(-max_offset, max_offset, 2)
        samples += create_straight_stroke(index * (seconds + 0.4), seconds, start_point, end_point, rng)
    assert segment_samples(samples) == []


def test_llr_is_finite_when_the_pen_is_temporarily_stationary():
    model, samples = Model(read_bundle("pen")), Writer(0).write_cursive(5)
    samples[200:240] = [Pen(sample.t, samples[200].x, samples[200].y, True) for sample in samples[200:240]]
    embeddings = list(map(model.embed, segment_samples(samples)))
    signatures = model.verifier.prepare_signatures([embeddings])
    assert np.isfinite(model.verifier.compute_llrs(signatures, [embeddings])).all()


def test_hovering_produces_no_window():
    assert segment_samples([replace(sample, down=False) for sample in Writer(0).write_cursive(5)]) == []


@pytest.mark.parametrize("architecture", ["default", "paper"])
def test_llr_is_robust_to_scale_sample_rate_and_missing_columns(architecture):
    model, owner = Model(read_bundle("pen", architecture=architecture)), Writer(1, loops_per_second=4.8)

    def embed_samples(samples):
        return list(map(model.embed, segment_samples(samples)))

    signatures = model.verifier.prepare_signatures([embed_samples(owner.write_cursive(60))])
    owner_samples = owner.write_cursive(10)
    impostor_samples = Writer(2, loops_per_second=3.4).write_cursive(10)

    def compute_llr(samples):
        return model.verifier.compute_llrs(signatures, [embed_samples(samples)]).item()

    scaled_samples = [replace(sample, x=sample.x / 1000 + 5, y=sample.y / 1000) for sample in owner_samples]
    assert compute_llr(scaled_samples) == pytest.approx(compute_llr(owner_samples), abs=0.05)
    for transform in (
        lambda samples: samples[::2],
        lambda samples: [Pen(sample.t, sample.x, sample.y, sample.down) for sample in samples],
    ):
        assert compute_llr(transform(owner_samples)) > compute_llr(transform(impostor_samples)) + 1


@pytest.mark.parametrize(
    ("file_name", "table_name", "subject", "session_index", "span_index"),
    [
        ("svc2004/U1S1.TXT", "svc2004_task2", "1", 1, 0),
        ("emothaw/v00023s00001_hw00003.svc", "emothaw", "1023", 0, 0),
    ],
)
def test_original_files_and_parquet_tables_produce_equal_windows(
    data, file_name, table_name, subject, session_index, span_index
):
    subjects = read_parquet_table(data / "pen" / f"{table_name}.parquet", "pen")
    expected_windows = segment_samples(subjects[subject][session_index].spans[span_index].read())
    actual_windows = segment_samples(read_samples(data / "originals" / file_name))
    for actual, expected in zip(actual_windows, expected_windows, strict=True):
        np.testing.assert_allclose(actual.data, expected.data, atol=1e-3)


def test_iam_files_are_read_as_strokes_without_pressure(data):
    samples = read_samples(data / "originals" / "iam_ondb" / "n08-040z-01.xml")
    assert (samples[0].x, samples[0].y, samples[0].pressure, samples[5].down) == (962, 1295, None, False)
    assert segment_samples(samples)


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [
        ("3\n1 1 10 0\n2 2 20 1\n", "truncated: it has 2 of its 3 points"),
        ("2\n1 1 10 0\n2 2 5 1\n", "r:3: time runs backwards"),
        ("<WhiteboardCaptureSession><Stroke>", "no element found: line 1"),
        ('<!DOCTYPE a [<!ENTITY b "c">]><WhiteboardCaptureSession/>', "EntitiesForbidden"),
        (
            '<WhiteboardCaptureSession><Stroke><Point x="1"/></Stroke></WhiteboardCaptureSession>',
            "stroke 1: a point needs",
        ),
    ],
)
def test_malformed_pen_files_are_rejected(tmp_path, content, expected_error):
    (tmp_path / "r").write_text(content)
    with pytest.raises(StillmeError, match=expected_error):
        read_samples(tmp_path / "r")


def test_single_characters_produce_windows_only_when_accumulated(data):
    subjects = read_parquet_table(data / "pen" / "digilets.parquet", "pen")
    characters = [span for sessions in list(subjects.values())[:3] for span in sessions[0].spans]
    assert sum(len(segment_samples(character.read())) for character in characters) < len(characters) / 50
    samples = concatenate_streams((character.read() for character in characters[:40]), 3)
    assert len(segment_samples(samples)) >= 8
