"""Runs notifications, hooks and locks as background tasks, so that they cannot delay scoring."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from pathlib import Path
from typing import Any

import msgspec

from ...config.settings import ActionSettings
from ...models.core.errors import StillmeError
from ..events.event import Event
from .notification import Buttons, show_notification
from .programs import run_program

MAX_CONCURRENT_ACTIONS = 16
MIN_OFFER_INTERVAL_SECONDS = 600


class ActionRunner:
    def __init__(self, settings: ActionSettings, on_result: Callable[[str, bool, str], object]) -> None:
        """`on_result` takes the action's name, whether it succeeded, and a message."""
        self.settings, self._on_result = settings, on_result
        self._last_offer_time = float("-inf")
        self._tasks: set[asyncio.Task[None]] = set()

    def handle_event(self, event: Event) -> None:
        """Starts the notification and the hooks that are configured for a state event."""
        if event.kind != "state":
            return
        if event.state == "untrusted":
            self.send_notification(
                f"Someone else seems to be at this computer: {event.reason}.", is_urgent=True
            )
        for hook in self.settings.hooks:
            if event.state in hook.states:
                command = [
                    str(Path(hook.command[0]).expanduser())
                    if hook.command[0].startswith("~/")
                    else hook.command[0],
                    *hook.command[1:],
                ]
                coroutine = run_program(command, msgspec.json.encode(event) + b"\n", hook.timeout_seconds)
                self.start_action("hook", coroutine, f"ran {hook.command[0]}")

    def send_notification(
        self, text: str, buttons: Buttons | None = None, *, is_urgent: bool = False
    ) -> None:
        if self.settings.notify:
            self.start_action(
                "notify", show_notification(text, buttons, is_urgent=is_urgent), "showed a notification"
            )

    def send_warning(self, text: str, buttons: Buttons | None = None) -> None:
        """Warns that protection is degraded, regardless of `settings.notify` and MAX_CONCURRENT_ACTIONS."""
        self.start_action(
            "notify", show_notification(text, buttons, is_urgent=True), "showed a warning", is_essential=True
        )

    def offer_challenge(self, t: float, on_accept: Callable[[], Awaitable[object]]) -> None:
        """Shows a notification with a challenge button, at most once per MIN_OFFER_INTERVAL_SECONDS."""
        if self.settings.notify and t - self._last_offer_time > MIN_OFFER_INTERVAL_SECONDS:
            self._last_offer_time = t
            text = "Is that still you? Take the challenge in `stillme dashboard` to restore trust."
            self.start_action(
                "notify",
                show_notification(text, {"accept": ("Take the challenge", on_accept)}),
                "offered the challenge",
            )

    def start_action(
        self,
        name: str,
        coroutine: Coroutine[Any, Any, None],
        success_message: str,
        *,
        is_essential: bool = False,
    ) -> None:
        """Runs `coroutine` as a task. Unless `is_essential`, it is subject to MAX_CONCURRENT_ACTIONS."""
        if len(self._tasks) >= MAX_CONCURRENT_ACTIONS and not is_essential:
            coroutine.close()
            self._on_result(name, False, f"skipped: {MAX_CONCURRENT_ACTIONS} actions are still running")
            return
        task = asyncio.create_task(self._run_action(name, coroutine, success_message), name=name)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _run_action(
        self, name: str, coroutine: Coroutine[Any, Any, None], success_message: str
    ) -> None:
        try:
            await coroutine
        except StillmeError as error:
            self._on_result(name, False, str(error))
        else:
            self._on_result(name, True, success_message)
