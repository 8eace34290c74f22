import math

import pytest

from stillme.collectors.session.state import Locker, SessionState
from stillme.collectors.session.unlocking import GracePeriods, UnlockVerifier, read_grace_periods

REQUESTED, LOCKED_HINT, SAVER = (
    SessionState(is_lock_requested=True),
    SessionState(is_locked=True),
    SessionState(is_saver_active=True),
)
I3LOCK, LOCKER_WITH_GRACE = (
    SessionState(locker=Locker("a locker", grace_seconds)) for grace_seconds in (0, 30)
)


@pytest.mark.parametrize(
    ("states", "unlock_time", "expected_authenticated"),
    [
        ([LOCKED_HINT], 4, False),
        ([LOCKED_HINT], 6, True),
        ([REQUESTED, LOCKED_HINT], 1, True),
        ([REQUESTED], 6, False),
        ([SAVER], 600, False),
        ([REQUESTED, SAVER], 3, True),
        ([SAVER, SessionState(is_saver_active=True, is_locked=True), SAVER], 60, True),
        ([I3LOCK], 0.3, False),
        ([REQUESTED, I3LOCK], 0.3, False),
        ([I3LOCK], 3, True),
        ([REQUESTED, LOCKER_WITH_GRACE], 20, False),
        ([LOCKER_WITH_GRACE], 31, True),
    ],
)
def test_an_unlock_authenticates_only_if_the_password_was_required(
    states, unlock_time, expected_authenticated
):
    verifier = UnlockVerifier(lambda: GracePeriods(5))
    assert not any(verifier.update_state(state, 0) for state in states)
    assert verifier.update_state(SessionState(), unlock_time) == expected_authenticated
    assert not verifier.update_state(SessionState(is_active=False), unlock_time + 60)


def test_an_unlock_signal_without_a_lock_does_not_authenticate():
    verifier = UnlockVerifier(lambda: GracePeriods(5))
    verifier.record_unlock_signal(is_privileged=True)
    assert [verifier.update_state(state, 0) for state in (LOCKED_HINT, SessionState())] == [False, False]


@pytest.mark.parametrize("is_privileged", [False, True])
@pytest.mark.parametrize("lock_screen", [LOCKED_HINT, I3LOCK, SessionState(is_active=False)])
def test_an_unlock_signal_authenticates_only_if_it_is_restricted_to_root(lock_screen, is_privileged):
    verifier = UnlockVerifier(lambda: GracePeriods(5))
    verifier.update_state(REQUESTED, 0)
    verifier.update_state(lock_screen, 0)
    verifier.record_unlock_signal(is_privileged=is_privileged)
    assert verifier.update_state(SessionState(), 600) == is_privileged


@pytest.mark.parametrize(
    ("configuration", "idle_seconds", "requested_seconds"),
    [
        ("", 5, 0),
        ("[Daemon]\nLockGrace=300", 300, 0),
        ("[Daemon]\nLock=false", math.inf, 0),
        ("[Daemon]\nRequirePassword=false", math.inf, math.inf),
        ("?", 5, 0),
    ],
)
def test_kde_grace_periods_are_read_from_kscreenlockerrc(
    tmp_path, monkeypatch, configuration, idle_seconds, requested_seconds
):
    (tmp_path / "xdg").mkdir()
    (tmp_path / "xdg/kscreenlockerrc").write_text(configuration)
    monkeypatch.setenv("XDG_CURRENT_DESKTOP", "KDE")
    assert read_grace_periods() == (idle_seconds, requested_seconds)

    verifier = UnlockVerifier()
    assert [verifier.update_state(state, 0) for state in (REQUESTED, LOCKED_HINT)] == [False, False]
    assert verifier.update_state(SessionState(), 3600) == (requested_seconds == 0)
