"""Turns direct and ambient evidence, and activity that is no evidence, into a state."""

import math
from collections import defaultdict

from ....models.core.windows import FLAW_DESCRIPTIONS
from ...events.event import ALARM_STATES, Doubt, State, Weighed
from ..lock_state import Alarm, Decision
from ..presence import ActivityTracker
from .belief import (
    FULL_ABSENCE_SECONDS,
    MOST_ASSURANCE,
    MOST_LOG_ODDS,
    Belief,
    Evidence,
    Trail,
    compute_assurance,
    probability,
)

# In log odds: trust of 0.8, 0.27 and 0.02.
TRUSTED_ABOVE, SUSPECT_BELOW, UNTRUSTED_BELOW = 1.39, -1.0, -3.9
SENSITIVITIES = {"relaxed": -4.0, "balanced": 0.0, "strict": 2.0}
"""What each adds to the log hazard of a takeover."""

AWAY_SECONDS = 15.0
JUST_UNLOCKED_SECONDS = 120.0
UNLOCK_FORGOTTEN_AFTER_IDLE_SECONDS = 30.0
HAZARD_WHILE_AWAY, HAZARD_JUST_UNLOCKED = 2.0, -3.0

AMBIENT_LIMIT = 2.5
COST_OF_UNUSABLE_EVIDENCE, COST_OF_A_SECOND_UNVERIFIED = 1.0, 0.125
SUSTAINED_MACHINE_PIECES = 8
SHARE_MEMORY = 0.85
# Log odds of a takeover below which the evidence so far hardly brings an alarm nearer.
AT_EASE_BELOW = -6.0
LEANS_AGAINST = "the evidence leans against the owner"
UNVOUCHED = "two minutes of use after an absence, with no sign of the owner"
_NEVER = float("-inf")
_RANGES: dict[State, tuple[float, float]] = {
    "trusted": (TRUSTED_ABOVE, math.inf),
    "unknown": (SUSPECT_BELOW, TRUSTED_ABOVE),
    "suspect": (UNTRUSTED_BELOW, SUSPECT_BELOW),
    "untrusted": (-math.inf, UNTRUSTED_BELOW),
    "learning": (0, 0),
    "paused": (0, 0),
}


class TrustFilter:
    """Direct evidence decides. Ambient evidence shades it, and alone can trust or suspect but no more."""

    def __init__(self, hazard: float, unknown_after_seconds: float, alarm: Alarm) -> None:
        """`alarm` may still be raised from an earlier run."""
        self._alarm = alarm
        self.tune(hazard, unknown_after_seconds)
        self.state: State = "learning"
        self.reason, self._learning = "", True
        self._now = self._unlocked = self._last_touch = _NEVER
        self.recognised_at = _NEVER
        """The last sign of the owner that is not faint, since many a stranger gives a faint one."""
        self._assurance_since_absence: float | None = None
        """From conclusive evidence after the latest absence. None once that has identified the owner."""
        self.holds_doubt = False
        """Whether evidence for the owner leaves a doubt standing."""
        self._longest_idle, self.use = 0.0, ActivityTracker()
        self._clear()
        if doubt := alarm.level:
            self._direct.assume_takeover(MOST_LOG_ODDS if doubt == "untrusted" else -SUSPECT_BELOW)

    def _clear(self) -> None:
        self._direct, self._machine_pieces, self._trail = Belief(), 0, Trail()
        self._lose_trust()

    def _lose_trust(self) -> None:
        self._direct.assurance, self._direct.last_evidence = 0.0, _NEVER
        self._ambient, self._vouched_by = Belief(), ""
        self._influence: dict[str, float] = defaultdict(float)
        self._last_machine = self._last_unverified = self._last_away = self._unlocked = _NEVER

    def tune(self, hazard: float, unknown_after_seconds: float) -> None:
        self._hazard, self._unknown_after_seconds = hazard, unknown_after_seconds

    @property
    def doubt(self) -> Doubt | None:
        return self._alarm.level

    @property
    def trust(self) -> float:
        """The probability that the owner is there, held within the range that the state stands for."""
        least, most = _RANGES[self.state]
        return probability(max(least, min(self._log_odds, most)))

    @property
    def shares(self) -> dict[str, float]:
        """Each modality's part in the recent evidence."""
        total = sum(self._influence.values())
        return {name: round(part / total, 2) for name, part in self._influence.items() if total}

    @property
    def evidence(self) -> list[Weighed] | None:
        """In an alarm, the latest pieces since all was well, both for and against the owner."""
        return (self._trail.seen_from(self._now) or None) if self.state in ALARM_STATES else None

    @property
    def just_unlocked(self) -> bool:
        """Whether the owner gave their password a moment ago, and has not left since."""
        return self._now - self._unlocked < JUST_UNLOCKED_SECONDS

    @property
    def has_unverified_absence(self) -> bool:
        """Whether the computer was, or is, left unattended, with no conclusive sign of the owner since."""
        return (
            self._assurance_since_absence is not None or self._now - self._last_touch >= FULL_ABSENCE_SECONDS
        )

    def pause(self, reason: str) -> None:
        self._lose_trust()
        self.state, self.reason = "paused", reason

    def start(self, reason: str, *, learning: bool) -> None:
        """Begins or resumes the watch. What spoke against the owner before still does."""
        if self.state != "paused":
            self._lose_trust()
        self.state, self._learning = "unknown", learning
        if self.doubt:
            self._direct.last_evidence = self._now
        self._decide(reason, self._vouched_by, against="an earlier doubt still stands")

    def weigh(self, evidence: Evidence) -> Decision | None:
        """Takes one piece of evidence, and returns what the direct evidence now says, if anything."""
        if evidence.flaw:
            return self._count_flawed(evidence)
        belief = self._direct if evidence.direct else self._ambient
        if evidence.direct and self._last_touch > _NEVER:
            idle_seconds, self._longest_idle = self._longest_idle, 0.0
        else:
            idle_seconds = evidence.t - belief.last_evidence
        belief.weigh(evidence, self._hazard + self._circumstances(direct=evidence.direct), idle_seconds)
        self._trail.add(evidence, idle_seconds)
        if evidence.llr > 0 and max(self._direct.alarm, self._ambient.alarm) < AT_EASE_BELOW:
            self._trail.start_from_latest()
        for name in self._influence:
            self._influence[name] *= SHARE_MEMORY
        self._influence[evidence.modality] += (
            evidence.usable * abs(evidence.llr) * (1 if evidence.direct else 0.5)
        )
        finding, previous_doubt = None, self.doubt
        if evidence.direct:
            self._machine_pieces = max(self._machine_pieces - 2, 0)
            self._last_unverified = _NEVER
            finding = self._find()
            if self._assurance_since_absence is not None and evidence.by_hand and not evidence.faint:
                total = max(self._assurance_since_absence + compute_assurance(evidence), 0)
                self._assurance_since_absence = None if total >= TRUSTED_ABOVE else total
            # After a short absence, the owner's earlier evidence alone would still find them.
            if finding == "owner" and evidence.llr > 0 and evidence.by_hand:
                self.use.record_owner(last_there := min(evidence.t, self._last_touch))
                if not evidence.faint:
                    self.recognised_at = last_there
        self._decide("recent evidence neither confirms nor contradicts the owner")
        # An alarm that stands is not raised again, with another lock, by evidence that favors the owner.
        return None if finding == "untrusted" == previous_doubt and evidence.llr > 0 else finding

    def notice_touch(self, *, active: bool = True, verifiable: bool = False) -> Decision | None:
        """A key, the mouse or a pen is in use. A takeover needs a time in which none was.

        `verifiable` says that the owner would be recognised, so that use with no sign of them is suspect.
        """
        idle_seconds, self._last_touch = self._now - self._last_touch, self._now
        if idle_seconds >= FULL_ABSENCE_SECONDS:
            self._assurance_since_absence = 0.0
        if idle_seconds > self._longest_idle:
            self._longest_idle = idle_seconds
            if idle_seconds >= UNLOCK_FORGOTTEN_AFTER_IDLE_SECONDS:
                self._unlocked = _NEVER
        self.use.record_input(self._now, active=active, verifiable=verifiable)
        if not (
            verifiable and active and self.use.is_overdue and self._now - self._direct.last_evidence >= 1
        ):
            return None
        if not self.doubt:
            self._direct.assurance = 0.0
        self._alarm.apply_decision("unvouched")
        self._direct.last_evidence = self._now
        self._decide(UNVOUCHED)
        return "unvouched"

    def notice_unverified(self, what: str) -> None:
        """A device is in use for which there is no signature. That counts once a second."""
        if self._now - self._last_unverified > 0.99:
            self._count_unverified(COST_OF_A_SECOND_UNVERIFIED)
            self._decide(f"only the {what} is in use, which cannot be verified")

    def notice_away(self) -> None:
        self._last_away = self._now

    def wait_until(self, t: float) -> None:
        """Lets time pass. Silence turns `trusted` and `suspect` into `unknown`, but ends no doubt."""
        self._now, oldest = t, t - self._unknown_after_seconds
        direct, ambient = self._direct, self._ambient
        # Spelt out, since it runs for every sample.
        direct_expired = _NEVER < direct.last_evidence < oldest
        ambient_expired = _NEVER < ambient.last_evidence < oldest
        machine_expired = _NEVER < self._last_machine < oldest
        if not (direct_expired or ambient_expired or machine_expired):
            return
        if direct_expired:
            direct.assurance, direct.last_evidence = 0.0, _NEVER
        if ambient_expired:
            self._ambient = Belief()
        if machine_expired:
            self._machine_pieces, self._last_machine = 0, _NEVER
        self._decide(f"no evidence for {self._unknown_after_seconds:g} seconds")

    def lose_track(self, reason: str) -> None:
        """Treats all evidence so far as stale."""
        self._lose_trust()
        self._decide(reason)

    def confirm(self, reason: str) -> None:
        """The system has checked the owner's password."""
        self.vouch(reason)
        self._unlocked = self._last_touch = self._now
        self._longest_idle = 0.0

    def vouch(self, reason: str) -> None:
        """Ends any doubt, and trusts the owner as if on fresh evidence."""
        self._alarm.clear()
        self._clear()
        self.use.record_owner(self._now)
        self._direct.assure(MOST_ASSURANCE)
        self._direct.last_evidence = self.recognised_at = self._now
        self._vouched_by, self._assurance_since_absence = reason, None
        self._decide(reason, reason)

    @property
    def _sustained_machine(self) -> bool:
        return self._machine_pieces >= SUSTAINED_MACHINE_PIECES and self._last_machine > _NEVER

    @property
    def _has_direct(self) -> bool:
        return self._direct.last_evidence > _NEVER

    @property
    def _log_odds(self) -> float:
        ambient = self._ambient.log_odds
        unverified = self._now - self._last_unverified < self._unknown_after_seconds
        if self.doubt or unverified or (self._has_direct and not self._direct.assurance):
            # A voice nearby does not vouch for whoever is working the computer.
            ambient = min(ambient, 0)
        direct = self._direct.log_odds if self._has_direct or self.doubt == "untrusted" else 0.0
        limit = min(AMBIENT_LIMIT, abs(direct) / 2) if direct else AMBIENT_LIMIT
        return direct + max(-limit, min(ambient, limit))

    def _circumstances(self, *, direct: bool) -> float:
        if self.just_unlocked:
            return HAZARD_JUST_UNLOCKED
        return HAZARD_WHILE_AWAY * (direct and self._now - self._last_away < AWAY_SECONDS)

    def _count_flawed(self, evidence: Evidence) -> Decision | None:
        if evidence.by_hand:
            self._count_unverified(COST_OF_UNUSABLE_EVIDENCE)
        finding: Decision | None = None
        if evidence.flaw == "machine":
            self._trail.add(evidence)
            self._machine_pieces = min(self._machine_pieces + 1, SUSTAINED_MACHINE_PIECES + 2)
            self._last_machine = evidence.t
            if evidence.direct and self._sustained_machine:
                finding = "suspect"
                self._alarm.apply_decision(finding)
        self._decide(f"{evidence.modality} input {FLAW_DESCRIPTIONS[evidence.flaw or 'unusable']}")
        return finding

    def _count_unverified(self, cost: float) -> None:
        self._direct.assure(-cost)
        self._last_unverified = self._now

    def _find(self) -> Decision | None:
        log_odds = self._direct.log_odds
        finding: Decision
        if log_odds < UNTRUSTED_BELOW:
            finding = "untrusted"
        elif log_odds < SUSPECT_BELOW or self._sustained_machine:
            finding = "suspect"
        elif log_odds >= TRUSTED_ABOVE and not (self.doubt and self.holds_doubt):
            finding = "owner"
        else:
            return None
        self._alarm.apply_decision(finding)
        return finding

    def _decide(
        self, neither: str, trusted: str = "the evidence matches the owner", against: str = ""
    ) -> None:
        """Sets the state. The arguments are the reasons to give for each kind of outcome."""
        if self.state == "paused":
            return
        log_odds, own = self._log_odds, self._direct.log_odds if self._has_direct else 0
        # Suspicion on ambient evidence lasts until that leans the other way, or it would flicker.
        leans_against = log_odds < (0 if self.state == "suspect" else SUSPECT_BELOW)
        if self.doubt == "untrusted":
            self.state, self.reason = "untrusted", against or "the evidence says that someone else is here"
        elif self._sustained_machine:
            self.state, self.reason = "suspect", "sustained machine-made input"
        elif (self.doubt and self._has_direct) or leans_against:
            otherwise = UNVOUCHED if self.use.is_overdue and not leans_against else LEANS_AGAINST
            self.state, self.reason = "suspect", against or otherwise
        elif self._learning:
            self.state, self.reason = "learning", neither
        elif max(own, log_odds) >= TRUSTED_ABOVE:
            self.state, self.reason = "trusted", trusted
        else:
            self.state, self.reason = "unknown", neither
