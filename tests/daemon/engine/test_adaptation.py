import numpy as np

from stillme.daemon.engine.adaptation import AdaptationBuffer, AdaptationCandidate
from stillme.models.scoring.embedding import Embedding


def push_pieces(buffer, indices, *, llr=4.0, piece_seconds=5.0, is_confirmed=False):
    """Pushes one piece for each index, and returns the released indices. Five pieces make a window."""
    pieces = (
        AdaptationCandidate(Embedding(np.array([index]), 0.2), None, llr, is_confirmed) for index in indices
    )
    windows = [buffer.push(piece, piece_seconds * piece.embedding.vector[0]) for piece in pieces]
    return [int(piece.embedding.vector[0]) for window in windows for piece in window]


def test_a_window_needs_eight_trusted_pieces_before_it_and_five_after():
    assert push_pieces(AdaptationBuffer(), range(17)) == []
    assert push_pieces(AdaptationBuffer(), range(18)) == [8, 9, 10, 11, 12]


def test_clear_drops_pending_pieces_and_resets_the_trusted_count():
    buffer = AdaptationBuffer()
    push_pieces(buffer, range(17))
    buffer.clear()
    assert push_pieces(buffer, range(100, 118)) == [108, 109, 110, 111, 112]


def test_low_llr_pieces_are_released_only_after_an_unlock():
    assert push_pieces(AdaptationBuffer(), range(50), llr=1) == []
    assert push_pieces(AdaptationBuffer(), range(10), llr=1, is_confirmed=True) == [0, 1, 2, 3, 4]


def test_at_most_one_window_is_released_every_fifteen_seconds():
    assert len(push_pieces(AdaptationBuffer(), range(300), piece_seconds=0.1)) == 10
