"""Measures `stillme fleet --json` with 10,000 simulated hosts, each separately connected to Mosquitto."""

import json
import multiprocessing
import resource
import selectors
import subprocess
import time
from datetime import datetime
from pathlib import Path

import numpy as np
import psutil
from msgspec.structs import replace
from paho.mqtt.client import Client, MQTTv5
from paho.mqtt.enums import CallbackAPIVersion

from stillme.benchmarks.common import (
    STILLME_EXECUTABLE,
    import_test_support,
    measure_cpu_percent,
    print_measurement,
    use_temporary_home,
)
from stillme.config.settings import IdentitySettings, Settings
from stillme.daemon.events.enrichment import EventEnricher
from stillme.daemon.events.event import SCHEMA_VERSION, Event, Overview, get_utc_timestamp
from stillme.daemon.events.formats import render_native

# One heartbeat per 10 s and equally many scores: the traffic of a fleet with half of its users active.
HOST_COUNT, EVENTS_PER_HOST, EVENT_INTERVAL_SECONDS = 10_000, 12, 5
EVENT_COUNT = HOST_COUNT * EVENTS_PER_HOST
OVERVIEW = Overview({"keystroke": "up", "mouse": "up"}, days=10, hours=41.5, verified=0.88)


def simulate_hosts(port: int) -> None:
    """Publishes what the MQTT output publishes for each score: the event, and the retained state."""
    selector, hosts = selectors.DefaultSelector(), []
    for host_index in range(HOST_COUNT):
        client = Client(CallbackAPIVersion.VERSION2, protocol=MQTTv5)
        client.connect("127.0.0.1", port, keepalive=600)
        selector.register(client.socket(), selectors.EVENT_READ, client)  # type: ignore[arg-type]
        settings = Settings(identity=IdentitySettings(f"desk-{host_index}", "owner"))
        hosts.append((client, EventEnricher(settings)))
    start_time = time.monotonic() + 1
    for event_index in range(EVENT_COUNT):
        publish_time = start_time + EVENT_INTERVAL_SECONDS * event_index / HOST_COUNT
        while (remaining_seconds := publish_time - time.monotonic()) > 0:
            for key, _ in selector.select(remaining_seconds):
                key.data.loop_read()
        (client, enricher), seq = hosts[event_index % HOST_COUNT], event_index // HOST_COUNT + 1
        event = Event(
            SCHEMA_VERSION,
            seq,
            "score",
            seq,
            "trusted",
            0.99,
            "keystroke",
            4.2,
            time=get_utc_timestamp(),
            overview=OVERVIEW,
        )
        event = replace(enricher.enrich_event(event, {"keystroke": "0" * 12}), serial=seq)
        for subtopic in ("events", "state"):
            topic = f"stillme/hosts/{event.host}/owner/{subtopic}"
            client.publish(topic, render_native(event), qos=1, retain=subtopic == "state")
    time.sleep(2)


def measure_fleet(directory: Path) -> None:
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, 4 * HOST_COUNT), hard_limit))
    with import_test_support("receivers").Mosquitto(directory, "allow_anonymous true") as broker:
        command = [STILLME_EXECUTABLE, "fleet", f"127.0.0.1:{broker.port}", "--plain-tcp", "--json"]
        with psutil.Popen(command, stdout=subprocess.PIPE) as fleet:
            time.sleep(2)
            simulator = multiprocessing.Process(target=simulate_hosts, args=(broker.port,))
            simulator.start()
            timestamped_lines: list[tuple[float, bytes]] = []

            def read_fleet_output() -> None:
                # If an event is lost, the loop ends when the first host is marked silent.
                for line in fleet.stdout:
                    timestamped_lines.append((time.time(), line))
                    if len(timestamped_lines) == EVENT_COUNT or b'"silent":true' in line:
                        return

            cpu_percent, memory_bytes = measure_cpu_percent(fleet, read_fleet_output), fleet.memory_info().rss
            fleet.terminate()
            simulator.join()
        start_time = time.monotonic()
        summary = json.loads(subprocess.run([*command, "--summary"], capture_output=True).stdout)
        print_measurement(
            "fleet: --summary",
            time.monotonic() - start_time,
            f"s, and it missed {HOST_COUNT - summary['ready']} hosts",
        )
    rows = [(arrival_time, json.loads(line)) for arrival_time, line in timestamped_lines]
    delays_ms = [
        1000 * (arrival_time - datetime.fromisoformat(row["time"]).timestamp()) for arrival_time, row in rows
    ]
    received_count = len({(row["host"], row["serial"]) for _, row in rows})
    print_measurement("fleet: events lost", EVENT_COUNT - received_count, "")
    print_measurement("fleet: delay, median", float(np.median(delays_ms)), "ms")
    print_measurement("fleet: delay, 99th percentile", float(np.percentile(delays_ms, 99)), "ms")
    print_measurement("fleet: CPU", cpu_percent, "%")
    print_measurement("fleet: memory", memory_bytes / 1e6, "MB")


if __name__ == "__main__":
    with use_temporary_home() as home_directory:
        measure_fleet(home_directory)
