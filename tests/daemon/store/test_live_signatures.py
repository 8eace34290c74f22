"""Persistence of the signature changes that a running pipeline makes."""

import pytest

from scenes import PipelineHarness, list_recent_embeddings
from stillme.daemon.store.installation import Installation
from stillme.daemon.store.live_signatures import LiveSignatures
from stillme.models.scoring.bundle import read_bundle

MODALITY_NAMES = ("keystroke",)


def load_stored_signature():
    return Installation.from_directory().signature_store.load_enrolled(MODALITY_NAMES)[0]


def run_pipeline(live_signatures, samples):
    harness = PipelineHarness()
    harness.pipeline.set_signatures(*live_signatures.load_signatures(MODALITY_NAMES))
    harness.play(samples)
    for signature in harness.updated_signatures:
        live_signatures.record_change(signature)


@pytest.fixture
def live_signatures(enrolled, owner):
    live_signatures = LiveSignatures(Installation.from_directory())
    run_pipeline(live_signatures, owner.type_keys(1000))
    return live_signatures


def test_adaptation_is_stored_and_can_be_rolled_back(stillme, live_signatures):
    live_signatures.flush()
    assert list_recent_embeddings(load_stored_signature())
    assert stillme("rollback", "--json").json[0]["amount"] >= 250
    assert (list_recent_embeddings(load_stored_signature()), load_stored_signature().window_count) == ([], 12)


def test_migration_to_a_new_model_resumes_after_a_restart(enrolled, owner):
    (enrolled / "other.bundle").write_bytes(read_bundle("keystroke", architecture="paper").encode())
    (enrolled / "config.yaml").write_text("models:\n  keystroke: other.bundle")
    run_pipeline(LiveSignatures(Installation.from_directory()), owner.type_keys(1400))
    assert load_stored_signature().model.bundle.card.architecture == "default"
    run_pipeline(LiveSignatures(Installation.from_directory()), owner.type_keys(1400))
    assert load_stored_signature().model.bundle.card.architecture == "paper"
    assert [path.name for path in (enrolled / "signatures").iterdir()] == ["keystroke.signature"]
