"""Live enrollment, through the installed command."""

import signal

import pytest

from harness import wait_until
from scenes import replace_keys, retime_keys
from stillme.daemon.store.installation import Installation


def load_signature():
    (signature,) = Installation.from_directory().signature_store.load_enrolled()
    return signature


def start_partial_enrollment(stillme, keyboard, keys):
    """Starts `stillme enroll`, types `keys`, and waits until the enrollment is a third complete."""
    enrollment = stillme.start("enroll")
    enrollment.expect_line("keystroke is up")
    wait_until(lambda: stillme.get_status()["activity"])
    keyboard.type(keys)
    wait_until(lambda: stillme.get_status()["activity"]["progress"] >= 0.33)
    return enrollment


@pytest.fixture
def confirmed_owner(stillme, keyboard, desktop, enrolled):
    stillme("sensors", "enable", "keystroke", "--yes")
    desktop.give_password()
    assert stillme("confirm").status == 0


@pytest.mark.parametrize("has_daemon", [True, False])
@pytest.mark.parametrize("interruption", ["SIGHUP", "SIGTERM", "consent", "SIGINT"])
def test_only_sigint_saves_a_partial_enrollment(
    stillme, keyboard, confirmed_owner, owner, has_daemon, interruption
):
    if has_daemon:
        stillme.start_daemon()
    enrollment = start_partial_enrollment(stillme, keyboard, owner.type_keys(520))
    if interruption == "consent":
        stillme("sensors", "disable", "keystroke")
    else:
        enrollment.process.send_signal(getattr(signal, interruption))
    assert enrollment.wait() == (0 if interruption == "SIGINT" else 2)
    assert (load_signature().window_count == 12) == (interruption != "SIGINT")
    assert stillme("status").status == (0 if has_daemon else 2)


def test_doubt_cancels_an_unconfirmed_enrollment(stillme, keyboard, enrolled, intruder):
    stillme.start_daemon()
    enrollment = stillme.start("enroll")
    enrollment.expect_line("keystroke is up")
    keyboard.type(intruder.type_keys(130))
    enrollment.expect_line("came into doubt")
    assert (enrollment.wait(), load_signature().window_count) == (2, 12)


def test_a_confirmed_owner_can_reenroll_during_doubt(
    stillme, keyboard, desktop, lock_listener, enrolled, owner, intruder
):
    stillme("arm")
    stillme.start_daemon()
    keyboard.type(retime_keys(owner.type_keys(250), hold=lambda *_: 3))
    wait_until(lambda: stillme.get_status()["doubt"])
    assert "stillme confirm" in stillme("enroll").error

    desktop.give_password()
    assert stillme("confirm").status == 0
    enrollment = start_partial_enrollment(stillme, keyboard, intruder.type_keys(520))
    status = stillme.get_status()
    assert (status["doubt"], status["protecting"]) == (None, False)
    assert status["unprotected"] == "keystroke is being enrolled"
    enrollment.process.send_signal(signal.SIGINT)
    enrollment.expect_line("Enrolled keystroke")
    assert stillme.get_status()["protecting"]


def test_enrolling_without_a_daemon_replaces_a_corrupt_signature(stillme, keyboard, enrolled, owner):
    stillme("sensors", "enable", "keystroke", "--yes")
    (enrolled / "signatures/keystroke.signature").write_bytes(b"damaged")
    enrollment = start_partial_enrollment(stillme, keyboard, owner.type_keys(520))
    enrollment.process.send_signal(signal.SIGINT)
    assert (enrollment.wait(), round(load_signature().window_count)) == (0, 4)


def test_withdrawing_consent_ends_a_recording(stillme, keyboard, tmp_path):
    stillme("sensors", "enable", "keystroke", "--yes")
    recorder = stillme.start("record", tmp_path / "r")
    recorder.expect_line("keystroke is up")
    stillme("sensors", "disable", "keystroke")
    assert recorder.wait() == 0


def test_active_and_passive_enrollment_report_why_they_are_stalled(stillme, keyboard, owner):
    daemon, enrollment = stillme.start_daemon(), stillme.start("enroll")
    enrollment.expect_line("keystroke is up")
    keyboard.type(replace_keys(owner.type_keys(600), ["ArrowDown", "ArrowRight", "ArrowUp"]))
    enrollment.expect_line("No progress, because recent input is not prose")
    daemon.expect_line("no progress, because recent input is not prose")
    assert "0%; no progress, because recent input is not prose" in stillme("status").out
    keyboard.type(owner.type_keys(130))
    wait_until(lambda: stillme.get_sensor_status("keystroke")["stalled"] is None)
