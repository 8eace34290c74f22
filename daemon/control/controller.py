"""Executes every command: authorizes it, changes the stored state, and yields the effects and the audit."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from ...collectors.clock import SYSTEM_CLOCK, Clock
from ...config.changes import describe_destinations
from ...config.paths import Home
from ...models.core.errors import RefusedError, StillmeError
from ..engine.lock_state import MAX_GUEST_SECONDS, AuthorizationLevel, LockEffect, LockStateMachine, Notice
from ..events.status import BROKEN_POLICY_MESSAGE
from ..store.consent import (
    load_managed_policy,
    read_cached_policy,
    read_consent_records,
    read_enabled_sensors,
    record_consent,
    write_cached_policy,
)
from ..store.state import read_lock_state, repair_store, write_lock_state
from . import commands
from .authorization import SettingsGate, find_managed_restriction, get_policy_row, is_allowed
from .effects import (
    ApplySettings,
    CancelEnrollment,
    ClearUnobservedLock,
    Notify,
    RecordAudit,
    RefreshCapture,
    ReloadSignatures,
    ReportStoreFailure,
    SaveSignatures,
    Steps,
    TrustOwner,
)

_LEVEL_DESCRIPTIONS = {
    "armed": "armed",
    "unarmed": "unconfirmed",
    "guest": "a guest may have the computer",
    "confirmed": "confirmed",
}


class Caller(NamedTuple):
    """The process that sent a command, as far as the system identifies it."""

    pid: int | None = None
    is_root: bool = False


UNKNOWN_CALLER = Caller()

type HostCommandHandler = Callable[[commands.Command, Caller], Steps[object]]
"""Executes an authorized command that needs the desktop session or live samples."""


class Controller:
    """A home has one at a time: the daemon's, or else that of the command that holds the control lock."""

    def __init__(self, home: Home, *, is_daemon: bool, clock: Clock = SYSTEM_CLOCK) -> None:
        self.home, self._is_daemon, self._clock = home, is_daemon, clock
        self.repaired_files = repair_store(home)
        """A description of each damaged file that was found, for the host to report."""
        self._stored_state = read_lock_state(home)
        self.lock_machine, self.settings = LockStateMachine(self._stored_state), SettingsGate(home)
        self.enabled_sensors, self._announced_policy = read_enabled_sensors(home), read_cached_policy(home)

    def execute_command(
        self, command: commands.AnyCommand, caller: Caller, execute_on_host: HostCommandHandler
    ) -> Steps[object]:
        self.correct_deadlines()
        if isinstance(command, commands.CheckAuthorization):
            return (yield from self._authorize(command.command, raise_if_denied=command.raise_if_denied))
        yield from self._authorize(command, raise_if_denied=True)
        if command.audit:
            # An edit that was saved just before `arm` must not be left pending.
            yield from self.review_settings()
        result = yield from self._dispatch_command(command, caller, execute_on_host)
        if command.audit:
            yield RecordAudit(command.audit, command.description)
        return result

    def correct_deadlines(self) -> None:
        self.lock_machine.correct_deadlines(self._clock.wall_time(), self._clock.now())

    def commit_transition(self, effects: Iterable[LockEffect] = ()) -> Steps:
        """Follows a change of the lock state that no command made. A storage error is only reported."""
        try:
            yield from self._commit(effects)
        except (StillmeError, OSError) as error:
            yield ReportStoreFailure(error)

    def save_lock_state(self) -> None:
        if self.lock_machine.state != self._stored_state:
            self.lock_machine.set_clock_reference(self._clock.wall_time(), self._clock.now())
            write_lock_state(self.home, state := self.lock_machine.state)
            self._stored_state = state

    def confirm_owner(self, reason: str) -> Steps:
        """Follows a password check by the system."""
        # An edit from before the confirmation must not pass as the owner's.
        yield from self.review_settings()
        effects = yield from self._trust_owner(reason)
        yield RecordAudit("confirmed", reason)
        yield from self.commit_transition(effects)

    def finish_password_check(self, started_at: float, outcome: str | StillmeError) -> Steps:
        """Completes `Confirm`. `outcome` says how the password was checked, or is the error to raise."""
        if isinstance(outcome, StillmeError):
            yield RecordAudit("confirmation-failed", str(outcome), ok=False)
            prompt_seconds = max(self._clock.wall_time() - started_at, 0)
            yield from self.commit_transition(self.lock_machine.record_failed_confirmation(prompt_seconds))
            raise outcome
        # The daemon has already confirmed an unlock that it saw.
        if (self.lock_machine.state.confirmed_at or 0) < started_at:
            yield from self.confirm_owner(outcome)
        self.save_lock_state()

    def review_settings(self, accepted_digest: str | None = None) -> Steps:
        """Reads the settings file and the managed policy, and applies what is authorized."""
        gate, previous_error = self.settings, self.settings.error_message
        gate.managed = load_managed_policy(self.home)
        applied_edits, refused_edits = gate.review(self._authorization_level, accepted_digest)
        if gate.error_message and gate.error_message != previous_error:
            reason = f"the old settings stay in force: {gate.error_message}"
            yield RecordAudit("settings-rejected", reason, ok=False)
        if refused_edits:
            yield self._create_refusal(f"changing the settings ({'; '.join(refused_edits)})")
            yield Notify("An edit of the settings is not in force. Review it with `stillme config accept`.")
        audit = RecordAudit("settings-changed", f"the settings changed: {'; '.join(applied_edits)}")
        yield ApplySettings(gate.effective, audit if applied_edits else None)
        yield from self._announce_managed_policy()
        yield from self._apply_managed_arming()
        try:
            gate.save()
        except (StillmeError, OSError) as error:
            yield ReportStoreFailure(error)

    @property
    def _authorization_level(self) -> AuthorizationLevel:
        return self.lock_machine.get_authorization_level(self._clock.wall_time())

    @property
    def _level_description(self) -> str:
        return self.lock_machine.alarm.level or _LEVEL_DESCRIPTIONS[self._authorization_level]

    def _authorize(self, command: commands.Command, *, raise_if_denied: bool) -> Steps[bool]:
        if restriction := find_managed_restriction(command, self.settings.managed.policy):
            if not raise_if_denied:
                # No password would help, so the caller must not prompt for one.
                return True
            yield RecordAudit("refused", f"refused by the managed policy: {command.description}")
            raise StillmeError(f"{command.description} is refused: your administrator's policy {restriction}")
        consent = read_consent_records(self.home) if isinstance(command, commands.EnableSensor) else {}
        is_authorized = is_allowed(get_policy_row(command, consent), self._authorization_level)
        if raise_if_denied and not is_authorized:
            yield self._create_refusal(command.description)
            condition = f"{'the state is ' if self.lock_machine.alarm.level else ''}{self._level_description}"
            raise RefusedError(
                f"{command.description} is refused while {condition}; run `stillme confirm` first"
            )
        return is_authorized

    def _create_refusal(self, description: str) -> RecordAudit:
        return RecordAudit("refused", f"refused while {self._level_description}: {description}")

    def _dispatch_command(  # noqa: C901 - one flat list
        self, command: commands.Command, caller: Caller, execute_on_host: HostCommandHandler
    ) -> Steps[object]:
        machine, now = self.lock_machine, self._clock.wall_time()
        match command:
            case commands.Arm():
                yield from self._commit(machine.arm())
            case commands.Disarm():
                yield from self._commit(machine.disarm())
            case commands.Pause(seconds):
                yield from self._commit(machine.pause(now, seconds))
            case commands.Resume():
                yield ClearUnobservedLock()
                yield from self._commit(machine.resume(now))
            case commands.AdmitGuest(seconds):
                if seconds > MAX_GUEST_SECONDS:
                    raise StillmeError(f"guest mode lasts at most {MAX_GUEST_SECONDS / 3600:g} hours")
                yield from self._commit(machine.admit_guest(now, seconds))
            case commands.AcceptSettings(digest):
                yield from self._accept_settings(digest)
            case commands.Recover():
                yield from self._recover(caller)
            case commands.Answer(reply):
                if not (modality := machine.get_open_question(now)):
                    raise StillmeError(
                        "there is nothing to answer: no takeover locked the screen in the last hour"
                    )
                if reply == "yes":
                    yield from execute_on_host(commands.Enroll(modality, adds=True), caller)
                yield from self._commit(machine.close_question())
            case commands.EnableSensor(modality):
                record_consent(self.home, modality, self.settings.effective, is_enabled=True)
                yield from self._set_enabled_sensors(read_enabled_sensors(self.home))
            case commands.DisableSensor(modality):
                yield from self._withdraw_consent(modality)
            case commands.Forget(modality):
                yield from self._forget(modality)
            case (
                commands.StoreSignatures()
                | commands.Rollback()
                | commands.ForgetProfile()
                | commands.Import()
            ):
                return (yield from self._execute_signature_command(command))
            case commands.Pair() | commands.Unpair():
                from .handlers import change_pairing

                return change_pairing(command, self.home, self.settings.effective, self.enabled_sensors)
            case (
                commands.Export()
                | commands.Record()
                | commands.Install()
                | commands.Uninstall()
                | commands.Watch()
            ):
                pass
            case _:
                return (yield from execute_on_host(command, caller))
        return None

    def _trust_owner(self, reason: str) -> Steps[list[LockEffect]]:
        had_alarm = self.lock_machine.alarm.level is not None
        effects = self.lock_machine.confirm(self._clock.wall_time())
        yield TrustOwner(reason, had_alarm)
        return effects

    def _recover(self, caller: Caller) -> Steps:
        if not caller.is_root:
            yield RecordAudit("refused", "refused without root: recovering")
            raise StillmeError("this needs root: run `stillme recover`, or else `stillme confirm`")
        effects = yield from self._trust_owner("root confirmed the owner")
        yield from self._commit(effects)

    def _accept_settings(self, digest: str) -> Steps:
        yield from self.review_settings(digest)
        if self.settings.error_message or self.settings.pending_edits:
            raise StillmeError(
                "the settings file changed after it was shown; run `stillme config accept` again"
            )
        self.settings.save()

    def _announce_managed_policy(self) -> Steps:
        managed, previous = self.settings.managed, self._announced_policy
        self._announced_policy = managed
        if managed.error and managed.error != previous.error:
            text = BROKEN_POLICY_MESSAGE.format(managed.error)
            yield RecordAudit("policy-rejected", text, ok=False)
            yield Notify(f"Tell your administrator: {text}")
        if managed.text == previous.text:
            return
        change = f"now {managed.digest}" if managed.digest else "gone"
        yield RecordAudit("policy-changed", f"the managed policy is {change}")
        if (
            self.enabled_sensors
            and managed.policy.outputs
            and managed.policy.outputs != previous.policy.outputs
        ):
            destinations = describe_destinations(self.settings.effective)
            yield Notify(f"Your administrator has stillme's events go to {destinations}.")
        try:
            write_cached_policy(self.home, managed)
        except OSError as error:
            yield ReportStoreFailure(error)
        yield from self._set_enabled_sensors(read_enabled_sensors(self.home))

    def _apply_managed_arming(self) -> Steps:
        """Arms only a daemon, so that a tester's home for replays can still be enrolled."""
        should_arm = self.settings.managed.policy.armed
        if self._is_daemon and should_arm not in (None, self.lock_machine.state.armed):
            yield from self.commit_transition(
                self.lock_machine.arm() if should_arm else self.lock_machine.disarm()
            )
            yield RecordAudit("armed" if should_arm else "disarmed", "as the managed policy says")

    def _withdraw_consent(self, modality: str) -> Steps:
        """Stops the sensor even if the decision cannot be stored."""
        is_enabled = modality in self.enabled_sensors
        effects = self.lock_machine.withdraw_sensor(self._clock.wall_time()) if is_enabled else []
        try:
            record_consent(self.home, modality, self.settings.effective, is_enabled=False)
        finally:
            yield from self.commit_transition(effects)
            yield from self._set_enabled_sensors(
                tuple(name for name in self.enabled_sensors if name != modality)
            )

    def _set_enabled_sensors(self, names: tuple[str, ...]) -> Steps:
        if names != self.enabled_sensors:
            self.enabled_sensors = names
            yield from (SaveSignatures(), RefreshCapture(), ReloadSignatures())

    def _forget(self, modality: str | None) -> Steps:
        from ..store.inventory import delete_events, delete_signatures, delete_state_and_key

        yield SaveSignatures()
        try:
            if not modality:
                self.enabled_sensors = ()
                self.lock_machine.reset(is_armed=self._is_daemon and bool(self.settings.managed.policy.armed))
                yield from self._commit([])
            yield CancelEnrollment(modality, "its data were deleted")
            delete_signatures(self.home, modality)
        finally:
            yield ReloadSignatures()
        if not modality:
            delete_state_and_key(self.home)
        delete_events(self.home, modality)

    def _execute_signature_command(self, command: commands.SignatureCommand) -> Steps[object]:
        from .handlers import change_signatures

        yield SaveSignatures()
        try:
            result = change_signatures(command, self.home)
        finally:
            yield ReloadSignatures()
        yield from self.review_settings()
        return result

    def _commit(self, effects: Iterable[LockEffect]) -> Steps:
        """Stores the lock state and yields its effects. A storage error is raised after the effects."""
        try:
            self.save_lock_state()
        finally:
            for effect in effects:
                if isinstance(effect, Notice):
                    yield from (RecordAudit(effect.audit, effect.text), Notify(effect.text))
                else:
                    yield effect
            yield RefreshCapture()
