from scenes import PipelineHarness, enroll_signature


def test_an_alarm_lists_its_negative_pieces_and_only_the_last_positive_one(owner, intruder):
    harness = PipelineHarness(enroll_signature(owner.type_keys(1500)))
    harness.play(owner.type_keys(500))
    keystroke_count = harness.play(intruder.type_keys(300), delay_seconds=60)
    trusted_event, *_, alarm = harness.state_events
    assert (trusted_event.evidence, alarm.state) == (None, "untrusted")
    last_positive, *negative_pieces = alarm.evidence
    assert last_positive.llr > 0
    assert all(piece.llr < 0 for piece in negative_pieces)
    assert len(negative_pieces) == round(keystroke_count / 25)
    assert (negative_pieces[0].idle, negative_pieces[-1].ago) == (60, 0)
