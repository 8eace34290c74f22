"""Runs the daemon as systemd's unit does: from a login to a desktop until its logout."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from jeepney import DBusAddress, Properties

from ...collectors.dbus import connect_bus
from ...collectors.session.logind import wait_for_desktop, wait_for_session_end
from ...config.paths import Home
from ...models.core.errors import StillmeError
from ..actions.notification import show_notification
from ..events.describe import escape_unprintable
from ..store.consent import read_enabled_sensors
from ..store.keys import KeyringError
from .system import notify_systemd

WATCHDOG_INTERVAL_SECONDS = 5
RETRY_SECONDS = 10
_KEYRING = DBusAddress(
    "/org/freedesktop/secrets/aliases/default", "org.freedesktop.secrets", "org.freedesktop.Secret.Collection"
)

log = logging.getLogger(__name__)


async def run_with_desktop(
    home: Home, unlock_key: Callable[[Home], None], serve: Callable[[], Awaitable[None]]
) -> None:
    """Calls `serve` once there is a desktop and consent. Each new cause of failure gives one notification.

    Retrying here, and not through systemd's restart, is what keeps that to one.
    """
    notify_systemd("READY=1\nSTATUS=waiting for a desktop")
    with _ping_watchdog():
        await wait_for_desktop()
    reported_text = None
    while True:
        try:
            with _ping_watchdog():
                while not read_enabled_sensors(home):
                    notify_systemd("STATUS=waiting for consent; run `stillme setup`")
                    await asyncio.sleep(RETRY_SECONDS)
                notify_systemd("STATUS=waiting for the keyring")
                await asyncio.to_thread(unlock_key, home)
            notify_systemd("STATUS=")
            await serve()
            return
        except (StillmeError, OSError) as error:
            with _ping_watchdog():
                text = f"stillme is not watching yet: {escape_unprintable(str(error))}"
                notify_systemd(f"STATUS={text}")
                if reported_text != (reported_text := text):
                    log.warning("%s", text)
                    with suppress(StillmeError):
                        await show_notification(text, is_urgent=True)
                await asyncio.sleep(RETRY_SECONDS)
                # The keyring asks for its password once. After that, only its being unlocked brings a retry.
                while isinstance(error, KeyringError) and await _is_keyring_locked():  # noqa: ASYNC110
                    await asyncio.sleep(RETRY_SECONDS)


async def run_until_logout(coroutine: Coroutine[Any, Any, None]) -> None:
    tasks = [asyncio.create_task(coroutine), asyncio.create_task(wait_for_session_end())]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        with suppress(asyncio.CancelledError):
            await tasks[0]


async def _is_keyring_locked() -> bool:
    """Also true if the keyring does not answer, or does not exist yet."""
    with suppress(StillmeError):
        async with connect_bus("SESSION", "ask the keyring") as bus:
            return bool((await bus.call(Properties(_KEYRING).get("Locked")))[0][1])
    return True


@contextmanager
def _ping_watchdog() -> Iterator[None]:
    """Keeps systemd's watchdog from expiring during the block."""

    async def send_pings() -> None:
        while True:
            notify_systemd("WATCHDOG=1")
            await asyncio.sleep(WATCHDOG_INTERVAL_SECONDS)

    task = asyncio.create_task(send_pings())
    try:
        yield
    finally:
        task.cancel()
