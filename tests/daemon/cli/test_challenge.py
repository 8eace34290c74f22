import json
import time

import pytest

from harness import write_recording
from stillme.collectors.simulated.subjects import Speaker, Writer
from stillme.config.paths import Home
from stillme.daemon.store.state import AttemptLimiter
from stillme.models.core.errors import StillmeError
from stillme.models.core.registry import FUSION_RULES
from stillme.models.spoken_handwriting.challenge import generate_prompt


@pytest.fixture
def writer():
    return Writer(1, loops_per_second=4.8)


@pytest.fixture
def speaker():
    return Speaker(1, pitch_hz=115)


@pytest.fixture
def run_challenge(stillme, tmp_path, writer, speaker):
    """Enrolls pen and voice. Returns a function that gives the exit status and the verdict or error."""
    enrollment = write_recording(
        tmp_path / "enrollment",
        sorted(writer.write_cursive(60) + speaker.speak_sentences(40), key=lambda sample: sample.t),
    )
    assert len(stillme("enroll", "--from", enrollment, "--json").json) == 2

    def run_challenge(samples, *options):
        (tmp_path / "attempt").unlink(missing_ok=True)
        path = write_recording(tmp_path / "attempt", sorted(samples, key=lambda sample: sample.t))
        result = stillme("challenge", "--from", path, "--json", *options)
        return result.status, json.loads(result.out) if result.out else result.err

    return run_challenge


def test_owner_passes_under_every_fusion_rule(run_challenge, writer, speaker):
    for rule in FUSION_RULES:
        status, verdict = run_challenge(
            writer.write_cursive(16) + speaker.speak_sentences(16), "--rule", rule
        )
        assert (status, verdict["result"]) == (0, "pass")
        assert min(verdict["pen_llr"], verdict["voice_llr"]) > 0


def test_owner_voice_with_impostor_handwriting_fails(run_challenge, speaker):
    status, verdict = run_challenge(
        Writer(2, loops_per_second=3.4).write_cursive(16) + speaker.speak_sentences(16)
    )
    assert (status, verdict["result"]) == (1, "fail")


def test_short_or_unsynchronized_input_is_inconclusive_without_scores(run_challenge, writer, speaker):
    samples_by_reason = {
        "seconds of speech": writer.write_cursive(16),
        "seconds of writing": writer.write_cursive(14) + speaker.speak_sentences(16),
        "not spoken while": writer.write_cursive(16) + speaker.speak_sentences(16, start=17),
    }
    for reason, samples in samples_by_reason.items():
        status, verdict = run_challenge(samples)
        assert (status, verdict["result"], verdict["llr"]) == (1, "inconclusive", None)
        assert reason in verdict["reason"]


def test_five_failures_rate_limit_the_owner_too(run_challenge, writer, speaker):
    impostor_samples = Writer(2, loops_per_second=3.4).write_cursive(16) + Speaker(
        2, pitch_hz=200
    ).speak_sentences(16)
    assert [run_challenge(impostor_samples)[0] for _ in range(5)] == [1] * 5
    status, message = run_challenge(writer.write_cursive(16) + speaker.speak_sentences(16))
    assert status == 2
    assert "try again in" in message


def test_retry_delay_doubles_and_resets_after_a_pass(home):
    limiter, now = AttemptLimiter(Home.from_directory(home)), time.time()
    for _ in range(6):
        limiter.record_result(now, has_passed=False)
    with pytest.raises(StillmeError, match="try again in 15 s"), limiter.acquire_attempt(now + 45):
        pass
    with limiter.acquire_attempt(now + 61):
        limiter.record_result(now + 61, has_passed=True)
    with (
        limiter.acquire_attempt(now + 61),
        pytest.raises(StillmeError, match="under way"),
        limiter.acquire_attempt(now),
    ):
        pass


def test_missing_signature_error_names_the_enroll_command(stillme):
    assert "stillme enroll pen" in stillme("challenge").error


def test_generated_prompts_vary():
    assert len({generate_prompt() for _ in range(20)}) > 15
