import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from stillme.collectors.simulated.subjects import Typist
from stillme.models.core.samples import Key, KeyRepeatFilter
from stillme.models.keystroke import MODALITY
from stillme.models.keystroke.layout import get_key_index
from stillme.models.keystroke.segmenter import KeystrokeSegmenter


def segment_keys(keys, role="summary"):
    return [window for window in MODALITY.segment_streams([keys], MODALITY.rolling) if window.role == role]


def apply_repeat_filter(*events):
    """Returns whether a KeyRepeatFilter accepts each (t, code, down) event."""
    repeat_filter = KeyRepeatFilter()
    return [repeat_filter.accepts(Key(*event)) for event in events]


def test_summaries_start_at_250_events_and_pieces_are_emitted_every_50(owner):
    keys = owner.type_keys(200)
    summaries = segment_keys(keys)
    assert [summary.t for summary in summaries] == [keys[count - 1].t for count in (250, 300, 350, 400)]
    assert [piece.t for piece in segment_keys(keys, "piece")] == [key.t for key in keys[49::50]]
    assert sum(len(piece.data) for piece in segment_keys(keys, "piece")) == 200


def test_idle_gap_ends_a_piece_and_short_bursts_accumulate(owner):
    def compute_piece_sizes(*burst_sizes):
        keys = [
            key for index, size in enumerate(burst_sizes) for key in owner.type_keys(size, start=100 * index)
        ]
        return [round(125 * piece.window_count) for piece in segment_keys(keys, "piece")]

    assert compute_piece_sizes(40, 25) == [25, 15, 25]
    assert compute_piece_sizes(30, 25) == [25, 25]
    assert compute_piece_sizes(4, 4, 4, 4, 4, 4) == [12, 12]


def test_rows_contain_key_gap_and_hold_in_press_order():
    segmenter = KeystrokeSegmenter()
    for start_seconds in range(5):
        for offset_seconds, code, is_down in [
            (0, "ShiftLeft", True),
            (0.1, "KeyA", True),
            (0.15, "KeyA", False),
            (0.3, "ShiftLeft", False),
        ]:
            segmenter.push(Key(start_seconds + offset_seconds, code, is_down))
    expected = [[get_key_index("ShiftLeft"), 0.9, 0.3], [get_key_index("keya"), 0.1, 0.05]]
    np.testing.assert_allclose(segmenter.remainder()[0].data[2:4], expected, rtol=1e-6)


def test_disjoint_windows_and_remainder_contain_each_keystroke_once(owner):
    segmenter = MODALITY.disjoint()
    windows = [*MODALITY.segment_streams([owner.type_keys(400)], lambda: segmenter), *segmenter.remainder()]
    assert sum(len(window.data) for window in windows) == 400
    assert [window.window_count for window in windows] == [1, 1, 1, 0.2]


@given(st.integers(0, 2 * 10**12))
def test_windows_are_invariant_to_the_clock_origin(start_ms):
    keys = Typist(0).type_keys(125)
    shifted_keys = [replace(key, t=key.t + start_ms / 1000) for key in keys]
    np.testing.assert_array_equal(segment_keys(keys)[0].data, segment_keys(shifted_keys)[0].data)


def test_auto_repeat_events_are_dropped():
    repeats = [(0.66 + 0.04 * index, "KeyA", True) for index in range(500)]
    is_accepted = apply_repeat_filter((0, "KeyA", True), *repeats, (20.7, "KeyA", False))
    assert is_accepted == [True, *[False] * 500, True]


def test_press_after_a_missing_release_is_accepted():
    assert all(
        apply_repeat_filter((0, "KeyA", True), (0.1, "KeyB", True), (0.2, "KeyA", True), (0.3, "KeyA", False))
    )
    assert all(apply_repeat_filter((0, "KeyA", True), (3, "KeyA", True), (3.1, "KeyA", False)))


def test_unmatched_and_expired_releases_are_dropped():
    is_accepted = apply_repeat_filter((0, "Enter", False), (1, "KeyA", True), (60, "KeyA", False))
    assert is_accepted == [False, True, False]


def test_presses_without_releases_produce_no_window():
    presses = [Key(index / 10, "KeyA" if index % 2 else "KeyB", True) for index in range(600)]
    assert segment_keys(presses) == []


def test_repr_of_samples_and_windows_omits_their_data(owner):
    keys = owner.type_keys(125)
    assert repr(keys[0]) == "<Key>"
    assert "array" not in repr(segment_keys(keys))
