import pytest
from msgspec.structs import replace

from motions import simulate_games, simulate_jigglers
from scenes import concatenate_samples
from stillme.collectors.readers.parquet import read_parquet_table
from stillme.collectors.simulated.subjects import MouseUser
from stillme.models.mouse import MODALITY
from stillme.models.mouse.channels import simulate_slow_polling


def list_flaws(samples):
    """Returns the flaw, or None, of each window in `samples`."""
    return list(map(MODALITY.create_quality_checker(), MODALITY.segment_streams([samples], MODALITY.rolling)))


@pytest.mark.parametrize("name", simulate_jigglers() | simulate_games())
def test_jigglers_and_games_are_rejected(name):
    flaws = list_flaws((simulate_jigglers() | simulate_games())[name])
    assert len(flaws) >= 3
    assert None not in flaws
    assert name in simulate_jigglers() or "machine" not in flaws


def test_injected_samples_are_flagged_machine():
    samples = [replace(sample, injected=True) for sample in MouseUser(1).point_and_click(25)]
    assert set(list_flaws(samples)) == {"machine"}


def test_replay_with_different_offset_and_gain_is_flagged_repeat():
    original_samples = MouseUser(1).point_and_click(41)
    replayed_samples = [
        replace(sample, dx=2 * sample.dx, dy=2 * sample.dy) if sample.button is None else sample
        for sample in original_samples[77:]
    ]
    flaws = list_flaws(concatenate_samples(original_samples, replayed_samples, gap_seconds=0.207))
    assert flaws[:4] == [None] * 4
    assert set(flaws[4:]) == {"repeat"}


def test_short_loop_is_flagged_repeat_from_the_first_window():
    assert set(list_flaws(concatenate_samples(*[MouseUser(1).point_and_click(2)] * 12))) == {"repeat"}


def test_over_98_percent_of_recorded_windows_are_accepted(data):
    subjects = list(read_parquet_table(data / "mouse" / "sapimouse.parquet", "mouse").values())[:30]
    for transform in (iter, simulate_slow_polling):
        flaws = [flaw for sessions in subjects for flaw in list_flaws(transform(sessions[0]))]
        assert flaws.count(None) > 0.98 * len(flaws)
