"""The running daemon's CPU and memory use, and the latency from input to a score in `stillme watch`.

Arguments, if any, select the scenarios whose names contain them.
"""

import json
import subprocess
import sys
import threading
import time
from bisect import bisect
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

from stillme.collectors import clock
from stillme.config.settings import TrustSettings
from stillme.daemon import api

from .common import (
    STILLME_EXECUTABLE,
    measure_command,
    measure_cpu_percent,
    measure_wakeups_per_second,
    print_measurement,
    print_memory_usage,
    run_daemon,
    save_recording,
    use_temporary_home,
)
from .sensors import (
    Sensor,
    open_keyboard,
    open_microphone,
    open_mouse,
    open_phone,
    open_tablet,
)
from .subjects import create_generators

SensorFactory = Callable[[Path, int], AbstractContextManager[Sensor]]
ALL_SENSORS: dict[str, SensorFactory] = {
    "keystroke": open_keyboard,
    "mouse": open_mouse,
    "gait": open_phone,
    "voice": open_microphone,
    "pen": open_tablet,
}
# The duration in seconds and the sensors of each scenario.
SCENARIOS: dict[str, tuple[int, dict[str, SensorFactory]]] = {
    "typing": (40, {"keystroke": open_keyboard}),
    "typing ten times as fast": (15, {"keystroke": partial(open_keyboard, speed=10)}),
    "keyboard and mouse": (20, {"keystroke": open_keyboard, "mouse": open_mouse}),
    "moving a 1,000 Hz mouse": (40, {"mouse": open_mouse}),
    "Sensor Logger, 5 messages a second": (30, {"gait": open_phone}),
    "SensorSpot, 200 messages a second": (30, {"gait": partial(open_phone, app="sensor_spot")}),
    "a quiet room": (30, {"voice": partial(open_microphone, has_speech=False)}),
    "writing": (30, {"pen": open_tablet}),
    "all sensors busy": (240, ALL_SENSORS),
}


def print_score_latencies(
    scenario: str, sensors: Mapping[str, Sensor], arrivals: list[tuple[float, bytes]]
) -> None:
    """Prints each modality's score latency. `arrivals` pairs an arrival time with a line of `watch --json`.

    Latency starts when the last input was sent; for voice and pen, when the daemon had the whole window.
    """
    scores = [
        (arrival_time, event)
        for arrival_time, line in arrivals
        if (event := json.loads(line))["kind"] == "score"
    ]
    for name, sensor in sensors.items():
        send_times = sensor.send_times
        latencies_ms = [
            1000
            * (arrival_time - (send_times[bisect(send_times, event["t"]) - 1] if send_times else event["t"]))
            for arrival_time, event in scores
            if event["modality"] == name
        ]
        assert latencies_ms or scenario == "a quiet room", (
            f"expected at least one {name} score in {scenario!r}"
        )
        if latencies_ms:
            detail = f"ms (median {median(latencies_ms):.1f}, of {len(latencies_ms)})"
            print_measurement(
                f"{scenario}: {name} score at `watch`, 99%", float(np.percentile(latencies_ms, 99)), detail
            )


def measure_scenario(scenario: str, seconds: int, sensor_factories: Mapping[str, SensorFactory]) -> None:
    with use_temporary_home() as home, ExitStack() as stack:
        for name in sensor_factories:
            generator = create_generators(0)[name]
            api.enroll(
                save_recording(home / f"{name}.jsonl", generator.generate(generator.enrollment_size)),
                home=home,
            )
            measure_command("sensors", "enable", name, "--yes")
        sensors = {
            name: stack.enter_context(open_sensor(home, seconds))
            for name, open_sensor in sensor_factories.items()
        }
        command_prefix = [argument for sensor in sensors.values() for argument in sensor.command_prefix]
        process, startup_seconds = stack.enter_context(
            run_daemon([f"{name} is " for name in sensor_factories], command_prefix)
        )
        watcher = stack.enter_context(
            subprocess.Popen([STILLME_EXECUTABLE, "watch", "--json"], stdout=subprocess.PIPE)
        )
        stack.callback(watcher.terminate)
        arrivals: list[tuple[float, bytes]] = []
        lines = ((clock.now(), line) for line in watcher.stdout or ())
        threading.Thread(target=arrivals.extend, args=[lines], daemon=True).start()
        time.sleep(1)

        def play_all_sensors() -> None:
            with ThreadPoolExecutor(len(sensors)) as pool:
                list(pool.map(lambda sensor: sensor.play_input(), sensors.values()))

        print_measurement(f"{scenario}: CPU", measure_cpu_percent(process, play_all_sensors), "%")
        print_memory_usage(scenario, process)
        print_score_latencies(scenario, sensors, list(arrivals))
        if scenario == "typing":
            # The daemon is idle only after the last evidence has expired.
            time.sleep(TrustSettings().unknown_after_seconds + 10)
            print_measurement("idle: CPU", measure_cpu_percent(process, partial(time.sleep, 30)), "%")
            print_measurement(
                "idle: wake-ups", measure_wakeups_per_second(process, partial(time.sleep, 30)), "per second"
            )
            print_measurement("start to ready", startup_seconds, "s")
            check_seconds = (measure_command("check", "--unless-doubt")[0] for _ in range(15))
            print_measurement("stillme check", 1000 * median(check_seconds), "ms")
            print_measurement(
                "stillme status", 1000 * median(measure_command("status")[0] for _ in range(15)), "ms"
            )


if __name__ == "__main__":
    for scenario, (seconds, sensor_factories) in SCENARIOS.items():
        if any(pattern in scenario for pattern in sys.argv[1:] or [scenario]):
            measure_scenario(scenario, seconds, sensor_factories)
