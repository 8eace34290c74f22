"""Decides which commands and edits of the settings are allowed."""

from collections.abc import Mapping
from typing import get_args

from msgspec.structs import replace

from ...config.changes import describe_changes
from ...config.loading import load_settings
from ...config.managed import Policy
from ...config.paths import Home
from ...config.settings import Settings, compute_digest
from ...models.core.errors import StillmeError
from ..engine.lock_state import AuthorizationLevel
from ..store.consent import ConsentRecord, load_managed_policy
from ..store.state import ACCEPTED_SETTINGS_FILE, AcceptedSettings, predates_accepted_settings
from .commands import Answer, Arm, Command, Disarm, EnableSensor

_ANY_LEVEL: frozenset[AuthorizationLevel] = frozenset(get_args(AuthorizationLevel))
_OWNER_LEVELS: frozenset[AuthorizationLevel] = frozenset({"unarmed", "confirmed"})
_CONFIRMED_LEVEL: frozenset[AuthorizationLevel] = frozenset({"confirmed"})

EDIT_SETTINGS = "accept-settings"
POLICY_TABLE: Mapping[str, frozenset[AuthorizationLevel]] = {
    # They only read, or they increase protection.
    **dict.fromkeys(("status", "readiness", "watch", "dashboard", "rehearse"), _ANY_LEVEL),
    **dict.fromkeys(("arm", "resume", "install"), _ANY_LEVEL),
    **dict.fromkeys(("first-consent", "try-lock", "challenge", "finish", "cancel", "answer-no"), _ANY_LEVEL),
    # The system checks these itself: the password, and being root.
    **dict.fromkeys(("confirm", "recover"), _ANY_LEVEL),
    # Consent can always be withdrawn. While armed, that locks the screen.
    "disable": _ANY_LEVEL,
    # They reduce protection.
    **dict.fromkeys(("pause", "guest", "disarm", "uninstall", EDIT_SETTINGS), _OWNER_LEVELS),
    # They change who counts as the owner, or disclose or delete the owner's data.
    **dict.fromkeys(
        ("enrol", "store-signatures", "rollback", "pair", "unpair", "additional-sensor"), _OWNER_LEVELS
    ),
    **dict.fromkeys(("import", "export", "forget", "forget-profile", "record"), _OWNER_LEVELS),
    "answer-yes": _CONFIRMED_LEVEL,
}


def get_policy_row(command: Command, consent: Mapping[str, ConsentRecord]) -> str:
    """Returns the command's key in POLICY_TABLE."""
    if isinstance(command, Answer):
        return f"answer-{command.reply}"
    if isinstance(command, EnableSensor):
        is_enabled = command.modality in consent and consent[command.modality].enabled
        return "first-consent" if is_enabled or consent.keys() <= {command.modality} else "additional-sensor"
    return command.name


def find_managed_restriction(command: Command, policy: Policy) -> str | None:
    """Returns why the managed policy forbids the command, or None."""
    if isinstance(command, Arm | Disarm) and policy.armed not in (None, isinstance(command, Arm)):
        return f"keeps stillme {'armed' if policy.armed else 'unarmed'}"
    if isinstance(command, EnableSensor) and not policy.allows_sensor(command.modality):
        return "does not offer that sensor"
    return None


def is_allowed(row: str, level: AuthorizationLevel) -> bool:
    return level in POLICY_TABLE.get(row, ())


class SettingsGate:
    """Holds a refused edit of the settings, and every later one, pending until it is accepted or undone."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._stored = self._accepted = ACCEPTED_SETTINGS_FILE.read(home)
        self.managed = load_managed_policy(home)
        self.error_message: str | None = None
        """Why the file could not be used, when it was last read."""
        self.edited = self.accepted
        """The settings that the file asked for, when it was last read."""

    @property
    def accepted(self) -> Settings:
        return self._accepted.settings or Settings()

    @property
    def effective(self) -> Settings:
        return self.managed.policy.apply_overrides(self.accepted)

    @property
    def pending_edits(self) -> list[str]:
        return self._accepted.pending_changes

    def review(
        self, level: AuthorizationLevel, accepted_digest: str | None = None
    ) -> tuple[list[str], list[str]]:
        """Reads the file. Returns the edits that take effect now, and those that are newly refused."""
        previous = self._accepted
        try:
            self.edited, self.error_message = load_settings(self._home.settings_file), None
        except (StillmeError, OSError) as error:
            self.error_message = str(error)
            return [], []
        if previous.settings:
            # Edits that the managed policy overrides have no effect, so they are not announced or pending.
            self.edited = self.managed.policy.revert_overridden_edits(self.edited, previous.settings)
        if self._applies_edits(level) or accepted_digest == compute_digest(self.edited):
            self._accepted = AcceptedSettings(settings=self.edited)
        else:
            retained = replace(self.accepted, log_level=self.edited.log_level)
            self._accepted = AcceptedSettings(
                settings=retained, pending_changes=describe_changes(retained, self.edited)
            )
        applied = describe_changes(previous.settings, self.accepted) if previous.settings else []
        return applied, [edit for edit in self.pending_edits if edit not in previous.pending_changes]

    def require_usable(self, level: AuthorizationLevel) -> None:
        """Raises if the file is bad, unless the accepted settings have to keep protecting the owner."""
        if self.error_message and level != "confirmed" and self._applies_edits(level):
            raise StillmeError(self.error_message)

    def save(self) -> None:
        if self._accepted != self._stored:
            ACCEPTED_SETTINGS_FILE.write(self._home, self._accepted)
            self._stored = self._accepted

    def _applies_edits(self, level: AuthorizationLevel) -> bool:
        is_upgrade = self._accepted.settings is None and predates_accepted_settings(self._home)
        return is_upgrade or (is_allowed(EDIT_SETTINGS, level) and not self.pending_edits)
