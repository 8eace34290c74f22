"""After any crash, failed lock or damaged file: if the status says protecting, a takeover requests a lock."""

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from simulated_daemon import SimulatedDaemon
from stillme.collectors.simulated.subjects import Typist
from stillme.config.paths import Home
from stillme.daemon.control import commands
from stillme.models.core.errors import StillmeError

COMMANDS = [
    commands.Arm(),
    commands.Disarm(),
    commands.Pause(60),
    commands.Resume(),
    commands.AdmitGuest(60),
    commands.DisableSensor("keystroke"),
    commands.EnableSensor("keystroke"),
]
CORRUPTIONS = {
    "delete": Path.unlink,
    "empty": lambda path: path.write_bytes(b""),
    "truncate": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
}
CRASH_POINTS = st.sampled_from([None, None, None, *range(8)])

pytestmark = pytest.mark.slow


class DaemonMachine(RuleBasedStateMachine):
    def __init__(self, template_home, protected_takeovers):
        super().__init__()
        self.protected_takeovers = protected_takeovers
        self.owner, self.intruder = Typist(11, gap_ms=160, hold_ms=80), Typist(12, gap_ms=260, hold_ms=125)
        self.directory = Path(tempfile.mkdtemp())
        self.home, self.crash_image = Home.from_directory(self.directory / "home"), self.directory / "crash"
        shutil.copytree(template_home, self.home.data_directory)
        self.file_changes_until_crash, self.expects_armed = None, True
        self.daemon = SimulatedDaemon(self.home)
        for name in ("replace", "unlink", "touch"):
            self.daemon.patch.setattr(Path, name, self.add_crash_point(getattr(Path, name)))
        self.daemon.start()

    def teardown(self):
        self.daemon.close()
        shutil.rmtree(self.directory)

    def add_crash_point(self, change_file):
        """Wraps `change_file` to copy the store at the crash point, as `kill -9` would leave it."""

        def change_and_count(*arguments, **options):
            result = change_file(*arguments, **options)
            if self.file_changes_until_crash is not None:
                self.file_changes_until_crash -= 1
                if self.file_changes_until_crash < 0:
                    self.file_changes_until_crash = None
                    shutil.copytree(
                        self.home.data_directory, self.crash_image, ignore=shutil.ignore_patterns("*.sock")
                    )
            return result

        return change_and_count

    def run_step(self, action, crash_point):
        self.file_changes_until_crash = crash_point
        action()
        self.file_changes_until_crash = None
        if self.crash_image.exists():
            self.daemon.stop()
            shutil.rmtree(self.home.data_directory)
            self.crash_image.rename(self.home.data_directory)
            self.daemon.start()

    @rule(command=st.sampled_from(COMMANDS), crash_point=CRASH_POINTS)
    def send_command(self, command, crash_point):
        def send():
            with suppress(StillmeError):
                self.daemon.send(command)
                self.expects_armed &= command != commands.Disarm()

        self.run_step(send, crash_point)

    @rule(crash_point=CRASH_POINTS)
    def take_over(self, crash_point):
        def type_as_intruder():
            is_protecting, session = self.daemon.get_status().protecting, self.daemon.session
            request_count = session.lock_request_count
            self.daemon.play(self.intruder.type_keys(250))
            assert session.lock_request_count > request_count or not is_protecting
            self.protected_takeovers.append(is_protecting)

        self.run_step(type_as_intruder, crash_point)

    @rule()
    def type_as_owner(self):
        self.daemon.play(self.owner.type_keys(100))

    @rule(behavior=st.sampled_from(["works", "raises", "is ignored"]))
    def change_lock_behavior(self, behavior):
        self.daemon.session.lock_behavior = behavior

    @rule(crash_point=CRASH_POINTS)
    def unlock(self, crash_point):
        self.run_step(lambda: self.daemon.set_locked(False), crash_point)

    @rule(seconds=st.sampled_from([25, 130, 4000]))
    def advance_time(self, seconds):
        self.daemon.advance(seconds)

    @rule(is_reboot=st.booleans())
    def restart(self, is_reboot):
        self.daemon.stop()
        self.daemon.session.is_locked &= not is_reboot
        self.daemon.start()

    @rule(index=st.integers(0, 99), corruption=st.sampled_from(sorted(CORRUPTIONS)))
    def damage_file(self, index, corruption):
        self.daemon.stop()
        doubt = self.daemon.get_status().doubt
        paths = sorted(path for path in self.home.data_directory.rglob("*") if path.is_file())
        CORRUPTIONS[corruption](paths[index % len(paths)])
        self.daemon.start()
        assert self.daemon.get_status().doubt == doubt

    @invariant()
    def check_that_only_disarm_disarms(self):
        assert not self.daemon.task.done()
        assert self.daemon.get_status().armed or not self.expects_armed


def test_a_takeover_requests_a_lock_whenever_the_status_says_protecting(stillme, enrolled):
    stillme("sensors", "enable", "keystroke", "--yes")
    stillme("arm")
    protected_takeovers = []
    run_state_machine_as_test(
        lambda: DaemonMachine(enrolled, protected_takeovers),
        settings=settings(max_examples=40, stateful_step_count=20),
    )
    assert sum(protected_takeovers) >= 10
