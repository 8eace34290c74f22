"""The evidence, and the change-point statistics that it updates."""

import math
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from ....models.core.windows import Flaw
from ...events.event import Weighed


@dataclass(frozen=True, slots=True)
class Evidence:
    """The score of some samples that no other evidence has counted."""

    t: float
    modality: str
    llr: float
    usable: float
    """From 0 to 1: the share of the samples that the model could go by."""
    alarm_weight: float
    direct: bool
    flaw: Flaw | None = None
    by_hand: bool = True
    """Whether the modality needs a hand on the computer, so that an absence can be seen."""
    faint: bool = False

    @property
    def weight(self) -> float:
        # A piece that is half numbers and shortcuts tends to be odd in its other half too.
        return self.usable**2 * self.alarm_weight


class Intruder(NamedTuple):
    """A kind of intruder, as a test on each LLR.

    A person's successive LLRs are far from independent, so they cannot simply be added up. What
    counts against the owner is how far each falls below `reference`, times `slope`.
    """

    reference: float
    slope: float
    log_hazard: float
    """The log odds of such a takeover before any one piece of evidence."""
    after_absence: float
    """What half a minute with nobody at the computer adds to that."""


class Tests(NamedTuple):
    """The tests for one kind of evidence, and the range that its LLRs are held within."""

    intruders: tuple[Intruder, Intruder]
    least_llr: float
    most_llr: float
    assures_above: float = 0.0
    assurance_per_llr: float = 0.5


_NEVER = -1e6
# One who is nothing like the owner shows at once; one who is rather like them, only in time.
# However odd, one piece alone raises no alarm, unless it follows an absence.
BY_HAND = Tests((Intruder(-0.7, 2.5, -16.0, 8.0), Intruder(0.0, 0.4, -8.0, 2.5)), -7.0, 2.5)
# A voice or a walk comes and goes, so a silence says little.
FROM_AFAR = Tests((Intruder(0.0, 2.5, -8.0, 0.5), Intruder(1.0, 0.9, -6.0, 0.5)), -3.0, 5.0)
# A change of task moves the mouse's scores almost as far as a change of person. So mildly low ones count
# only in the second test, which is opened by a long absence and soon closed by the owner's evidence.
# In simulated work, one stranger in twenty averages 0.8, so mildly high ones give no trust.
FAINT = Tests((Intruder(-3.0, 2.5, -16.0, 4.0), Intruder(-0.8, 2.5, _NEVER, 0.0)), -6.0, 2.5, 0.8, 1.0)
LONG_ABSENCE_SECONDS, LOG_HAZARD_AFTER_IT = 180.0, -3.0
# The hazard grows with the logarithm of the idle time between these two.
NO_ABSENCE_SECONDS, FULL_ABSENCE_SECONDS = 5.0, 30.0
# Neither an alarm nor trust may pile up beyond what a short while of the opposite evidence undoes.
MOST_LOG_ODDS = 5.0
MOST_ASSURANCE = 5.0


def probability(log_odds: float) -> float:
    return 1 / (1 + math.exp(-log_odds))


def compute_assurance(evidence: Evidence) -> float:
    """The evidence for the owner in one piece, in nats."""
    tests = _select_tests(evidence)
    surplus = max(tests.least_llr, min(evidence.llr, MOST_ASSURANCE)) - tests.assures_above
    return evidence.usable * tests.assurance_per_llr * surplus


def _select_tests(evidence: Evidence) -> Tests:
    return FAINT if evidence.faint else BY_HAND if evidence.by_hand else FROM_AFAR


def _log_sum(first: float, second: float) -> float:
    return max(first, second) + math.log1p(math.exp(-abs(first - second)))


class Belief:
    """A Shiryaev-Roberts change-point filter, and beside it the plain recent evidence for the owner.

    The filter starts from the assumption that takeovers are rare, which is right for raising an
    alarm but is no reason to trust. So trust also needs `assurance`, which starts from even odds.
    """

    def __init__(self) -> None:
        # The log odds of each test's intruder. Faint evidence has tests of its own, so as to dilute no other.
        self._clear, self._faint = [_NEVER, _NEVER], [_NEVER, _NEVER]
        self.assurance = 0.0
        self.last_evidence = -math.inf

    @property
    def alarm(self) -> float:
        """The log odds that someone has taken over."""
        return math.log(sum(map(math.exp, self._clear + self._faint)) + 1e-30)

    @property
    def log_odds(self) -> float:
        """The log odds that it is the owner."""
        return min(-self.alarm, self.assurance)

    def weigh(self, evidence: Evidence, extra_hazard: float, idle_seconds: float) -> None:
        longest = FULL_ABSENCE_SECONDS / NO_ABSENCE_SECONDS
        absence = math.log(max(1, min(idle_seconds / NO_ABSENCE_SECONDS, longest)), longest)
        tests = _select_tests(evidence)
        llr = max(tests.least_llr, min(evidence.llr, tests.most_llr))
        weight = evidence.weight
        if evidence.by_hand and idle_seconds >= LONG_ABSENCE_SECONDS:
            self._faint[1] = max(self._faint[1], LOG_HAZARD_AFTER_IT + extra_hazard)
        own = self._faint if evidence.faint else self._clear
        if not evidence.faint:
            # Clear evidence for the owner answers faint evidence against them, but never the other way round.
            self._faint = [odds - weight * max(evidence.llr, 0) for odds in self._faint]
        own[:] = [
            min(
                _log_sum(odds, kind.log_hazard + extra_hazard + absence * kind.after_absence)
                + weight * kind.slope * (kind.reference - llr),
                MOST_LOG_ODDS,
            )
            for odds, kind in zip(own, tests.intruders, strict=True)
        ]
        self.assure(compute_assurance(evidence))
        self.last_evidence = evidence.t

    def assure(self, nats: float) -> None:
        self.assurance = max(0.0, min(self.assurance + nats, MOST_ASSURANCE))

    def assume_takeover(self, log_odds: float) -> None:
        self._clear, self.assurance = [log_odds, log_odds], 0.0


MOST_PIECES = 12


class Trail:
    def __init__(self) -> None:
        self._pieces: deque[tuple[Evidence, float]] = deque(maxlen=MOST_PIECES)

    def add(self, evidence: Evidence, idle_seconds: float = 0) -> None:
        self._pieces.append((evidence, idle_seconds))

    def start_from_latest(self) -> None:
        """The latest piece left no worry, so no earlier one can be part of an alarm."""
        self._pieces = deque([self._pieces[-1]], MOST_PIECES)

    def seen_from(self, now: float) -> list[Weighed]:
        return [
            Weighed(
                round(now - each.t, 1),
                each.modality,
                round(each.llr, 1),
                0 if each.flaw else round(each.weight, 2),
                each.flaw,
                round(idle) if each.by_hand and NO_ABSENCE_SECONDS < idle < float("inf") else None,
            )
            for each, idle in self._pieces
        ]
