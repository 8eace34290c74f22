from scenes import enroll_signature
from stillme.collectors.simulated.subjects import Writer
from stillme.daemon.control.commands import EnableSensor
from stillme.daemon.store.signatures import SignatureStore
from stillme.models.core import registry


def test_a_window_ends_at_its_idle_timeout_and_not_at_the_next_tick(simulated):
    SignatureStore(simulated.home).save_signature(enroll_signature(Writer(1).write_cursive(60)))
    simulated.start()
    simulated.send(EnableSensor("pen"))
    simulated.play(Writer(1).write_cursive(3))
    simulated.advance(registry.get_modality("pen").idle_timeout_seconds - 0.01)
    trust_before = simulated.get_status().trust
    simulated.advance(0.02)
    assert simulated.get_status().trust > trust_before
