"""The real daemon under a full disk, `kill -9`, clock jumps and a failing receiver, in random order."""

import json
import random
from itertools import count, pairwise

import pytest

from harness import build_patched_program, wait_until
from receivers import WebReceiver, create_server_certificate, write_config_file

# Shifts the wall clock by the number of days in a file, which is read at every call.
SHIFT_WALL_CLOCK = """
import pathlib, time
real_time = time.time
time.time = lambda: real_time() + 86_400 * int(pathlib.Path({!r}).read_text() or 0)
"""


class FaultInjector:
    """Runs a daemon, injects faults, and tracks the audit events that its webhook must receive."""

    def __init__(self, stillme, run_on_disk, home, receiver, clock_offset_file):
        self._stillme, self._run_on_disk, self._filler_path = stillme, run_on_disk, home / "filler"
        self._receiver, self._clock_offset_file = receiver, clock_offset_file
        self._program = build_patched_program(SHIFT_WALL_CLOCK.format(str(clock_offset_file)))
        self.expected_reasons, self._profile_numbers = [], count(1)
        self.is_disk_full = self.is_receiver_failing = False
        self._unsaved_reasons = []
        clock_offset_file.touch()
        self.start_daemon()

    def start_daemon(self):
        self.daemon = self._stillme.start("run", program=self._program)
        self.daemon.expect_line("keystroke is ")

    def run_command(self, *arguments):
        return self._run_on_disk(*self._program, *arguments)

    def get_received_events(self):
        """Returns the delivered events in order, without the duplicates that retries cause."""
        events = [json.loads(body) for *_, body in list(self._receiver.accepted_requests)]
        return list({event["id"]: event for event in events}.values())

    def get_received_reasons(self):
        return [event["reason"] for event in self.get_received_events() if event.get("audit") == "refused"]

    def trigger_event(self):
        """Runs a refused command: its event carries a unique number, and nothing else is stored."""
        self.run_command("profiles", "forget", "keystroke", number := next(self._profile_numbers))
        reason = f"refused while armed: forgetting keystroke profile {number}"
        self.expected_reasons.append(reason)
        self._unsaved_reasons = [*self._unsaved_reasons, reason] if self.is_disk_full else []

    def toggle_disk_full(self):
        self.is_disk_full = not self.is_disk_full
        if self.is_disk_full:
            result = self._run_on_disk("dd", "if=/dev/zero", "bs=4k", f"of={self._filler_path}")
            assert "No space" in result.stderr
        else:
            self._run_on_disk("rm", self._filler_path)

    def toggle_receiver_failure(self):
        self.is_receiver_failing = not self.is_receiver_failing
        self._receiver.response = (503 if self.is_receiver_failing else 202, b"", {})

    def toggle_clock_offset(self):
        self._clock_offset_file.write_text("" if self._clock_offset_file.read_text() else "40")

    def kill_and_restart_daemon(self):
        # Events that are neither on disk nor delivered are lost with the process, so deliver them first.
        if self._unsaved_reasons and self.is_receiver_failing:
            self.toggle_receiver_failure()
        wait_until(lambda: set(self._unsaved_reasons) <= set(self.get_received_reasons()))
        self.daemon.process.kill()
        self.daemon.wait()
        if self.is_disk_full:
            # Closing the killed daemon's files may have freed space.
            append_options = ("oflag=append", "conv=notrunc")
            self._run_on_disk("dd", "if=/dev/zero", "bs=4k", *append_options, f"of={self._filler_path}")
        self.start_daemon()


@pytest.fixture
def injector(stillme, enrolled, x_server, tmp_path, request):
    with WebReceiver(tls := create_server_certificate(tmp_path)) as receiver:
        write_config_file(
            enrolled, {"type": "webhook", "url": receiver.url, "secret": {"env": "HOME"}, "ca_file": tls[0]}
        )
        stillme("sensors", "enable", "keystroke", "--yes")
        stillme("arm")
        run_on_disk = request.getfixturevalue("small_disk")
        yield FaultInjector(stillme, run_on_disk, enrolled, receiver, tmp_path / "clock-offset-days")


def recover_and_assert_delivery(injector):
    """Ends the disk and receiver faults, then asserts that every event was delivered in order."""
    if injector.is_disk_full:
        injector.toggle_disk_full()
    if injector.is_receiver_failing:
        injector.toggle_receiver_failure()
    injector.trigger_event()
    wait_until(lambda: injector.expected_reasons[-1] in injector.get_received_reasons())
    assert injector.get_received_reasons() == injector.expected_reasons
    for field in ("serial", "seq"):
        numbers = [event[field] for event in injector.get_received_events() if event[field]]
        assert all(earlier < later for earlier, later in pairwise(numbers))
    assert "enrolling" in injector.run_command("history").stdout


@pytest.mark.parametrize("seed", [0, 1])
def test_every_event_arrives_in_order_with_no_serial_reused(injector, seed):
    faults = [
        injector.toggle_disk_full,
        injector.toggle_receiver_failure,
        injector.toggle_clock_offset,
        injector.kill_and_restart_daemon,
    ] * 4
    random.Random(seed).shuffle(faults)
    for inject_fault in faults:
        inject_fault()
        injector.trigger_event()
    recover_and_assert_delivery(injector)


def test_starting_on_a_full_disk_preserves_the_undelivered_events(injector):
    injector.toggle_receiver_failure()
    for _ in range(3):
        injector.trigger_event()
    assert injector.daemon.stop() == 0
    injector.toggle_disk_full()
    injector.start_daemon()
    injector.trigger_event()
    recover_and_assert_delivery(injector)
    serials = [event["serial"] for event in injector.get_received_events()]
    assert serials == list(range(1, len(serials) + 1))
    assert injector.expected_reasons[3] in injector.run_command("history").stdout
