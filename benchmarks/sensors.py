"""Simulated input through real servers: X, Mosquitto and PulseAudio, and a tablet emulated by umockdev."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soundfile
from msgspec.structs import replace
from Xlib import X, display

from stillme.collectors import clock
from stillme.collectors.simulated.subjects import AUDIO_RATE_HZ, Speaker, Walker, Writer

from .common import STILLME_EXECUTABLE, import_test_support
from .subjects import FIRST_SEED, create_generators

KEYSTROKES_PER_SECOND = 8
UTTERANCE_SECONDS = 5
REPORTS_PER_SAMPLE = 16
# Removes umockdev from the children's environment, since microphone capture fails under it.
_UNMOCK_CHILDREN_SCRIPT = """
import os, runpy, sys
del os.environ["LD_PRELOAD"], sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


class Sensor(NamedTuple):
    play_input: Callable[[], object]
    send_times: list[float]
    """The time at which each input was sent. Empty if that is unknown."""
    command_prefix: tuple[object, ...] = ()
    """The wrapper command that the daemon must run under."""


def _run_schedule(schedule: Iterable[tuple[float, Callable[[], object]]], send_times: list[float]) -> None:
    """Calls each function of `schedule` at its offset in seconds, and appends the time to `send_times`."""
    start_time = clock.now()
    for t, send in schedule:
        time.sleep(max(0, start_time + t - clock.now()))
        send_times.append(clock.now())
        send()


@contextmanager
def _connect_to_x_server(home: Path) -> Iterator[Any]:
    """Yields a connection to the X server that the keyboard and mouse of one scenario share."""
    with ExitStack() as stack:
        if not (home / "display").exists():
            server = import_test_support("x_server").XServer()
            stack.callback(server.stop)
            os.environ["DISPLAY"] = server.display
            (home / "display").touch()
        connection: Any = display.Display()
        # Select the events, as some client does on any desktop. Otherwise X delays the recorded events.
        connection.screen().root.change_attributes(
            event_mask=X.KeyPressMask | X.KeyReleaseMask | X.PointerMotionMask
        )
        yield connection


def _inject_event(connection: Any, event_type: int, detail: int, **movement: int) -> None:
    connection.xtest_fake_input(event_type, detail, **movement)
    connection.flush()
    while connection.pending_events():
        connection.next_event()


@contextmanager
def open_mouse(home: Path, seconds: int) -> Iterator[Sensor]:
    """Yields a mouse that sends one report per millisecond while it moves."""
    with _connect_to_x_server(home) as connection:
        schedule = []
        for sample in create_generators(0)["mouse"].generate(seconds):
            if sample.button:
                event_type = X.ButtonPress if sample.down else X.ButtonRelease
                schedule.append((sample.t, partial(_inject_event, connection, event_type, 1)))
                continue
            deltas = np.diff(np.linspace(0, [sample.dx, sample.dy], REPORTS_PER_SAMPLE + 1).round(), axis=0)
            schedule += [
                (
                    sample.t - (REPORTS_PER_SAMPLE - 1 - index) / 1000,
                    partial(_inject_event, connection, X.MotionNotify, 1, x=int(x), y=int(y)),
                )
                for index, (x, y) in enumerate(deltas)
            ]
        send_times: list[float] = []
        yield Sensor(partial(_run_schedule, schedule, send_times), send_times)


@contextmanager
def open_keyboard(home: Path, seconds: int, speed: int = 1) -> Iterator[Sensor]:
    support = import_test_support("x_server")
    with _connect_to_x_server(home) as connection:

        def send_key(key: Any) -> None:
            _inject_event(connection, X.KeyPress if key.down else X.KeyRelease, support.KEYCODES[key.code])

        keys = create_generators(0)["keystroke"].generate(KEYSTROKES_PER_SECOND * seconds * speed)
        send_times: list[float] = []
        yield Sensor(
            partial(_run_schedule, [(key.t / speed, partial(send_key, key)) for key in keys], send_times),
            send_times,
        )


@contextmanager
def open_phone(_home: Path, seconds: int, app: str = "sensor_logger") -> Iterator[Sensor]:
    support, port = import_test_support("phone"), import_test_support("receivers").find_free_port()
    options = ["--bind", "127.0.0.1", "--port", str(port), "--yes", "--no-wait", "--json"]
    mqtt_settings = json.loads(
        subprocess.run([STILLME_EXECUTABLE, "pair", *options], capture_output=True, check=True).stdout
    )
    walker = Walker(FIRST_SEED)
    build_messages = {
        "sensor_logger": support.build_sensor_logger_messages,
        "sensor_spot": support.build_sensor_spot_messages,
    }[app]
    messages = build_messages(walker.walk_steps(round(seconds * walker.steps_per_second)))
    send_times: list[float] = []

    def publish_messages() -> None:
        with support.connect_mqtt_client(mqtt_settings) as client:
            send_functions = (
                partial(client.publish, mqtt_settings["topic"], message) for message in messages
            )
            _run_schedule(
                zip(np.linspace(0, seconds, len(messages)), send_functions, strict=True), send_times
            )

    yield Sensor(publish_messages, send_times)


@contextmanager
def open_microphone(home: Path, seconds: int, *, has_speech: bool = True) -> Iterator[Sensor]:
    blocks = Speaker(FIRST_SEED).speak_sentences(seconds, sentence_seconds=UTTERANCE_SECONDS)
    speech = np.frombuffer(b"".join(block.pcm for block in blocks), "<i2")[: seconds * AUDIO_RATE_HZ]
    # Use low-level noise, since digital silence counts as a muted microphone and takes less CPU.
    noise = np.random.default_rng(0).normal(0, 0.001, len(speech))
    soundfile.write(home / "room.wav", speech if has_speech else noise, AUDIO_RATE_HZ)
    server = import_test_support("sound_server").SoundServer()
    os.environ["PULSE_SERVER"] = server.address
    try:
        server.add_microphone()
        yield Sensor(partial(server.play_file, home / "room.wav"), [])
    finally:
        server.close()


@contextmanager
def open_tablet(home: Path, seconds: int) -> Iterator[Sensor]:
    support, writer = import_test_support("tablet"), Writer(FIRST_SEED)
    points = [point for start in range(0, seconds, 9) for point in writer.write_cursive(6, start)]
    events = support.build_pen_events([replace(point, x=5 * point.x, y=5 * point.y) for point in points])
    yield Sensor(
        partial(time.sleep, seconds),
        [],
        (*support.build_umockdev_command(home, events), sys.executable, "-c", _UNMOCK_CHILDREN_SCRIPT),
    )
