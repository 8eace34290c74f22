"""The daemon's CPU and memory use with an open dashboard tab, and its history latency. Needs Xvfb."""

import asyncio
import json
import os
import subprocess
import time
from contextlib import closing
from functools import partial
from urllib.request import urlopen

from aiohttp import ClientSession

from stillme.config.paths import Home
from stillme.daemon.events.event import SCHEMA_VERSION, Event, get_utc_timestamp
from stillme.daemon.store.history import History

from .common import (
    STILLME_EXECUTABLE,
    import_test_support,
    measure_command,
    measure_cpu_percent,
    measure_seconds,
    print_measurement,
    print_memory_usage,
    run_daemon,
    use_temporary_home,
)


def simulate_open_tab(url: str) -> None:
    """Reads the dashboard's WebSocket for 20 seconds, as a browser tab would."""

    async def receive_messages() -> None:
        deadline = time.monotonic() + 20
        async with ClientSession() as session, session.ws_connect(f"{url}events") as websocket:
            while time.monotonic() < deadline:
                await websocket.receive_str()

    asyncio.run(receive_messages())


def fetch_week_history(url: str) -> None:
    with urlopen(f"{url}history?days=7") as response:
        assert json.load(response)["events"]


def fill_history(event_count: int) -> None:
    score = Event(
        SCHEMA_VERSION, 0, "score", 0, "trusted", 0.99, modality="keystroke", llr=5, time=get_utc_timestamp()
    )
    with closing(History(Home.from_environment())) as history:
        history.delete_events(None)
        history.add_events([score] * event_count)


if __name__ == "__main__":
    x_server = import_test_support("x_server").XServer()
    os.environ["DISPLAY"] = x_server.display
    try:
        with use_temporary_home():
            measure_command("sensors", "enable", "keystroke", "--yes")
            with run_daemon(["keystroke is up"]) as (process, _):
                dashboard_url = subprocess.check_output(
                    [STILLME_EXECUTABLE, "dashboard", "--print-url"], text=True
                ).strip()
                print_measurement(
                    "one open tab: CPU",
                    measure_cpu_percent(process, partial(simulate_open_tab, dashboard_url)),
                    "%",
                )
                print_memory_usage("one open tab", process)
                for event_count in (10_000, 100_000):
                    fill_history(event_count)
                    print_measurement(
                        f"history of {event_count:,} events",
                        measure_seconds(partial(fetch_week_history, dashboard_url)),
                        "s",
                    )
    finally:
        x_server.stop()
