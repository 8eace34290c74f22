"""Starts and stops the daemon, and any other process that holds live samples."""

import asyncio
import signal
import sys
import time
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from ...config.paths import Home
from ...models.core.errors import StillmeError
from ..control.client import RETRY_SECONDS, is_running, try_control_lock
from ..store.keys import KeyringError, load_or_create_key
from .system import disable_core_dumps

if TYPE_CHECKING:
    from .sensors import CollectorFactory


def run_until_stopped(coroutine: Coroutine[Any, Any, None]) -> None:
    """Runs the coroutine. SIGTERM, SIGHUP and Ctrl-C cancel it, so that it cleans up."""
    disable_core_dumps()
    with (
        suppress(asyncio.CancelledError, KeyboardInterrupt),
        asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner,
    ):
        runner.run(_cancel_on_signals(coroutine))


def run_daemon(
    home: Home, create_collector: CollectorFactory | None, on_ready: Callable[[], object] | None = None
) -> None:
    """Runs the daemon in the foreground until it is stopped. `on_ready` is called in another thread."""

    async def call_when_ready(callback: Callable[[], object]) -> None:
        while not await asyncio.to_thread(is_running, home):  # noqa: ASYNC110 - polls as any client does
            await asyncio.sleep(RETRY_SECONDS)
        await asyncio.to_thread(callback)

    async def run_tasks() -> None:
        callbacks = [call_when_ready(on_ready)] if on_ready else []
        await asyncio.gather(_serve_home(home, create_collector), *callbacks)

    with _acquire_instance_lock(home):
        unlock_key(home)
        run_until_stopped(run_tasks())


def run_daemon_with_desktop(
    home: Home, create_collector: CollectorFactory | None, prepare: Callable[[], object]
) -> None:
    """Waits for a desktop, calls `prepare`, and runs the daemon until the logout. For Linux's service."""
    from .systemd import run_until_logout, run_with_desktop

    async def serve_session() -> None:
        prepare()
        with _acquire_instance_lock(home):
            await run_until_logout(_serve_home(home, create_collector))

    run_until_stopped(run_with_desktop(home, unlock_key, serve_session))


@contextmanager
def ensure_daemon(home: Home, create_collector: CollectorFactory | None = None) -> Iterator[None]:
    """Makes sure that a daemon runs during the block, if need be in a thread of this process."""
    if is_running(home):
        yield
        return
    disable_core_dumps()
    with _acquire_instance_lock(home), ThreadPoolExecutor(1) as pool:
        unlock_key(home)
        loop = asyncio.SelectorEventLoop()
        task = loop.create_task(_serve_home(home, create_collector))
        future = pool.submit(_run_task, loop, task)
        try:
            while not is_running(home) and not future.done():
                time.sleep(RETRY_SECONDS)
            if not future.done():
                yield
        finally:
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(task.cancel)
            future.result()


def unlock_key(home: Home) -> None:
    """Raises for a locked keyring, which would block the event loop. The daemon reports a damaged key."""
    try:
        load_or_create_key(home)
    except KeyringError:
        raise
    except StillmeError:
        pass


async def _cancel_on_signals(coroutine: Coroutine[Any, Any, None]) -> None:
    task = asyncio.current_task()
    assert task is not None
    if sys.platform != "win32":
        for signal_number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(signal_number, task.cancel)
    await coroutine


@contextmanager
def _acquire_instance_lock(home: Home) -> Iterator[None]:
    """Holds the control lock. Waits for a command that has it, and raises if a daemon has it."""
    while True:
        with try_control_lock(home) as is_acquired:
            if is_acquired:
                yield
                return
        if is_running(home):
            raise StillmeError("stillme is already running; see `stillme status`")
        time.sleep(RETRY_SECONDS)


def _run_task(loop: asyncio.AbstractEventLoop, task: asyncio.Task[None]) -> None:
    with suppress(asyncio.CancelledError), asyncio.Runner(loop_factory=lambda: loop):
        loop.run_until_complete(task)


async def _serve_home(home: Home, create_collector: CollectorFactory | None) -> None:
    from .daemon import Daemon

    await Daemon(home, create_collector=create_collector).run()
