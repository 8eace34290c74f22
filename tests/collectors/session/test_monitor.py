import asyncio
from dataclasses import fields

from stillme.collectors.session.lock_listeners import LockListener
from stillme.collectors.session.monitor import SessionMonitor
from stillme.collectors.session.state import SessionState, StateChanges
from stillme.config.settings import ScreenLockSettings


class FakeSession:
    async def follow(self, on_state, _on_unlock_signal):
        self.on_state = on_state
        on_state(is_locked=False, is_active=True)
        await asyncio.Event().wait()

    async def lock(self):
        asyncio.get_running_loop().call_soon(lambda: self.on_state(is_locked=True))


class FakeLockListener(LockListener):
    def rescan(self, now):
        self.name = "fake-listener"


def test_state_changes_has_a_key_for_each_field_of_the_state():
    assert StateChanges.__optional_keys__ == {field.name for field in fields(SessionState)}


def test_the_monitor_uses_an_injected_session_and_lock_listener(monkeypatch):
    monkeypatch.delenv("DBUS_SESSION_BUS_ADDRESS", raising=False)
    session = FakeSession()
    monitor = SessionMonitor(ScreenLockSettings(), session=session, lock_listener=FakeLockListener())

    async def lock_and_unlock():
        async with monitor.monitor_session():
            assert (monitor.lock_problem, monitor.state.pause_reason) == (None, None)
            await monitor.lock_screen()
            assert monitor.has_lock_succeeded
            assert monitor.state.pause_reason == "the screen is locked"
            session.on_state(is_locked=False)
            assert await monitor.wait_for_unlock()
            session.on_state(is_suspending=True)
            assert monitor.state.pause_reason == "the computer is going to sleep"

    asyncio.run(lock_and_unlock())
