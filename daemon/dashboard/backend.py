"""The dashboard server's two backends: one for the running daemon and one for the demo."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import closing, suppress
from typing import Annotated, Any

import segno
from msgspec import Meta, Struct

from ...collectors import clock
from ...collectors.phone.pairing import read_paired_phones
from ...config.managed import Policy
from ...config.settings import Settings
from ...models.core import registry
from ...models.core.errors import StillmeError
from ...models.core.samples import Pen, Position, Sample, Seconds, convert_tilt_to_angles
from ..control.commands import PageCommand, Pair
from ..control.controller import Controller
from ..events.enrichment import EventEnricher
from ..events.event import Event
from ..store.consent import format_consent_text
from ..store.history import History
from .report import EventDigest

_PAD_SOURCE = "the dashboard's pad"
_TiltDegrees = Annotated[float, Meta(ge=-90, le=90)]


class PenPoint(Struct, array_like=True):
    """One Pointer Events sample from the pad. `t` is in seconds on the browser's clock."""

    t: Seconds
    x: Position
    y: Position
    down: bool
    pressure: Annotated[float, Meta(ge=0, le=1)]
    tilt_x: _TiltDegrees
    tilt_y: _TiltDegrees


def _describe_modalities(settings: Settings, policy: Policy) -> dict[str, object]:
    """Returns the consent text, unit and enrollment size of each modality that `policy` allows."""
    modalities = map(registry.get_modality, filter(policy.allows_sensor, registry.MODALITIES))
    return {
        modality.name: {
            "consent": format_consent_text(modality.name, settings),
            "unit": modality.unit,
            "needed": modality.count_units(modality.windows_to_learn),
        }
        for modality in modalities
    }


class LiveBackend:
    """Serves the running daemon's status and history, and forwards commands and pen samples to it."""

    def __init__(
        self,
        controller: Controller,
        get_status: Callable[[], object],
        get_readiness: Callable[[], object],
        execute_command: Callable[[PageCommand], Awaitable[object]],
        submit_sample: Callable[[Sample], object],
    ) -> None:
        self._controller, self._get_status, self._get_readiness = controller, get_status, get_readiness
        self._execute_command, self._submit_sample = execute_command, submit_sample
        self._pad_clock = clock.DeviceClock()

    def get_snapshot(self) -> object:
        return {"status": self._get_status(), "enabled": self._controller.enabled_sensors}

    def get_facts(self) -> object:
        settings, phones = self._controller.settings, {}
        with suppress(StillmeError, OSError):
            phones = {
                name: phone.listener for name, phone in read_paired_phones(self._controller.home).items()
            }
        return {
            "modalities": _describe_modalities(settings.effective, settings.managed.policy),
            "readiness": self._get_readiness(),
            "phones": phones,
        }

    async def read_history(self, days: float) -> object:
        def read_digest() -> object:
            digest = EventDigest()
            with closing(History(self._controller.home)) as history:
                for event in history.read_events(time.time() - 86_400 * days):
                    digest.add(event)
            return digest.to_dict()

        return await asyncio.to_thread(read_digest)

    def submit_pen_points(self, points: list[PenPoint]) -> None:
        """Submits `points` as pen samples. Ignores them unless the pen sensor is enabled."""
        arrival_time = clock.now()
        for point in points if "pen" in self._controller.enabled_sensors else ():
            # Browsers report zero tilt both for an upright pen and for a pen without a tilt sensor.
            has_tilt = point.tilt_x or point.tilt_y
            angles = (
                convert_tilt_to_angles(math.radians(point.tilt_x), math.radians(point.tilt_y))
                if has_tilt
                else (None, None)
            )
            t = self._pad_clock.place(point.t, arrival_time - (points[-1].t - point.t))
            self._submit_sample(
                Pen(t, point.x, point.y, point.down, point.pressure, *angles, source=_PAD_SOURCE)
            )

    async def execute_command(self, command: PageCommand) -> object:
        # Shield the command, so that closing the tab cannot cancel a confirmation before it is recorded.
        result: Any = await asyncio.shield(self._execute_command(command))
        if isinstance(command, Pair):
            return result | {"qr": segno.make_qr(result["url"]).svg_data_uri(scale=5, light="white")}
        return result


class DemoBackend:
    """Serves simulated scenes, which the page plays back, and rejects every command."""

    def __init__(self, demo_items: Iterable[str | Event]) -> None:
        """`demo_items` yields each scene's caption, followed by that scene's events."""
        self._scenes: list[tuple[str, list[Event]]] = []
        enricher = EventEnricher(Settings())
        for item in demo_items:
            if isinstance(item, str):
                self._scenes.append((item, []))
            else:
                self._scenes[-1][1].append(enricher.add_identifiers(item))

    def get_snapshot(self) -> object:
        return None

    def get_facts(self) -> object:
        return {"modalities": _describe_modalities(Settings(), Policy()), "scenes": self._scenes}

    async def read_history(self, days: float) -> object:
        return {"events": [], "omitted": 0}

    async def execute_command(self, command: PageCommand) -> object:
        raise StillmeError("commands are not available in the demo")

    def submit_pen_points(self, points: list[PenPoint]) -> None:
        """Ignores `points`, since the demo uses no real input."""
