from stillme.daemon.engine.presence import DepartureDetector
from stillme.daemon.events.event import Event


def detect_departures(score_times, *, last_input_time=0, llr=3, modality="gait"):
    """Returns those of `score_times`, in seconds, at which a score event triggers a departure."""
    detector = DepartureDetector()
    detector.record_presence(last_input_time)
    return [
        t
        for t in score_times
        if detector.detect_departure(Event(1, 0, "score", t, "trusted", 1, modality, llr))
    ]


def test_two_owner_gait_windows_at_an_idle_computer_trigger_at_most_one_departure_per_minute():
    assert detect_departures(range(20, 100, 4)) == [24, 88]


def test_sparse_scores_recent_input_impostors_and_other_modalities_trigger_no_departure():
    assert detect_departures([20, 40]) == []
    assert detect_departures([20, 24], last_input_time=18) == []
    assert detect_departures([20, 24], llr=-3) == []
    assert detect_departures([20, 24], modality="voice") == []
