import numpy as np
import pytest
from msgspec.structs import replace

from motions import create_smooth_path, sample_pointer_path
from scenes import concatenate_samples, create_blank_signature
from stillme.collectors.simulated.subjects import MouseUser
from stillme.models.core.samples import Mouse
from stillme.models.mouse import MODALITY
from stillme.models.mouse.segmenter import DX, HELD, STEP_SECONDS, MouseSegmenter


def segment_samples(samples, create_segmenter=MODALITY.rolling):
    return list(MODALITY.segment_streams([samples], create_segmenter))


def test_long_gaps_are_shortened_and_click_duration_is_preserved():
    clicks = [
        Mouse(5 * index + 0.087 * is_release, button="left", down=not is_release)
        for index in range(30)
        for is_release in (0, 1)
    ]
    window = segment_samples(clicks, MODALITY.disjoint)[0]
    assert (window.t, len(window.data)) == (pytest.approx(125.087), 500)
    assert window.data[:20, HELD].sum() * STEP_SECONDS == pytest.approx(0.087)


def test_next_click_ends_a_press_whose_release_is_missing():
    samples = [Mouse(-0.2, button="right", down=True), *MouseUser(1).point_and_click(11)]
    assert segment_samples(samples)[0].data[100:, HELD].mean() < 0.2


def test_polling_rate_changes_a_window_by_under_5_percent():
    slow_dx, fast_dx = (
        segment_samples(sample_pointer_path(create_smooth_path(1, 900, 900), 11, rate_hz))[0].data[20:, DX]
        for rate_hz in (125, 1000)
    )
    assert np.abs(slow_dx - fast_dx).mean() < 0.05 * np.abs(fast_dx).mean()


def test_embedding_is_invariant_to_pointer_gain():
    model, samples = create_blank_signature("mouse").model, MouseUser(1).point_and_click(11)
    scaled_samples = [
        sample if sample.button else replace(sample, dx=7 * sample.dx, dy=7 * sample.dy) for sample in samples
    ]
    original_vector, scaled_vector = (
        model.embed(segment_samples(stream)[0]).vector for stream in (samples, scaled_samples)
    )
    assert original_vector @ scaled_vector > 0.9999


def test_idle_gap_ends_a_window_and_short_bursts_accumulate():
    user = MouseUser(1)
    long_bursts = concatenate_samples(user.point_and_click(6), user.point_and_click(6), gap_seconds=20)
    assert [0.6 < window.window_count < 0.8 for window in segment_samples(long_bursts)] == [True] * 2
    short_bursts = concatenate_samples(*(user.point_and_click(2) for _ in range(4)), gap_seconds=20)
    assert len(segment_samples(short_bursts)) == 2


def test_scrolling_produces_no_window():
    assert segment_samples([Mouse(index / 10, scroll=-1) for index in range(1000)]) == []


def test_buffer_size_is_bounded_at_high_sample_rates():
    segmenter = MouseSegmenter()
    for index in range(20_000):
        segmenter.push(Mouse(index / 1e6, 1, 1))
    assert len(segmenter._cumulative_rows) < 20
