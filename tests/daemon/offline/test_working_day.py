from stillme.collectors.simulated.subjects import MouseUser, Typist
from stillme.daemon.offline.takeover.working_day import OWNER_TASK_WEIGHTS, compose_working_day
from stillme.models.core.samples import Key, Mouse


def test_a_composed_day_uses_each_sample_at_most_once_and_is_in_time_order():
    keys, mouse_samples = Typist(1).type_keys(1500), MouseUser(1).point_and_click(3000)
    day = list(compose_working_day(keys, mouse_samples, OWNER_TASK_WEIGHTS, seed=1))
    assert [sample.t for sample in day] == sorted(sample.t for sample in day)
    assert [sample.code for sample in day if type(sample) is Key and sample.down] == [
        key.code for key in keys if key.down
    ]
    assert 0 < sum(type(sample) is Mouse for sample in day) < len(mouse_samples)
