"""Fuzz targets for stillme's parsers, and their valid seed inputs.

A target takes bytes, and fails if its parser raises anything other than StillmeError. test_fuzzing.py runs a
few mutations of the seeds. For a long, coverage-guided run:

    pip install atheris
    python tests/support/fuzz.py TARGET CORPUS_DIRECTORY -max_total_time=300
"""

import asyncio
import gzip
import io
import json
import math
import socket
import tempfile
import zipfile
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path

import msgspec
import soundfile
from msgspec.structs import replace

import scenes
from harness import serve_sockets
from phone import build_sensor_logger_messages, build_sensor_spot_messages
from stillme.collectors.phone.receiver import Receiver
from stillme.collectors.readers.recording import read_recording
from stillme.collectors.simulated.subjects import MouseUser, Speaker, Typist, Walker, Writer
from stillme.config.loading import SettingsError, load_settings
from stillme.config.paths import Home
from stillme.config.settings import Settings
from stillme.daemon.control.endpoint import Endpoint
from stillme.daemon.engine.signature import Signature
from stillme.daemon.events.enrichment import EventEnricher
from stillme.daemon.events.formats import get_renderer
from stillme.daemon.events.status import Status
from stillme.daemon.fleet.registry import HostRegistry
from stillme.daemon.fleet.report import format_row_cells
from stillme.daemon.offline.replay import Replay
from stillme.models.core import registry
from stillme.models.core.errors import StillmeError
from stillme.models.scoring.bundle import decode_bundle, read_bundle
from stillme.models.scoring.model import Model

FIXTURES = Path(__file__).parents[1] / "fixtures"
SEPARATOR = b"\n--\n"
_temporary_directory = tempfile.TemporaryDirectory()
TEMPORARY_PATH = Path(_temporary_directory.name)


@cache
def get_enrolled_signatures():
    recordings = [
        Typist(1).type_keys(250),
        Walker(1).walk_steps(20),
        Writer(1).write_cursive(6),
        Speaker(1).speak_sentences(4),
    ]
    return scenes.enroll_signatures(*recordings)


def replay_and_render(samples):
    for event in Replay("fuzzed", islice(samples, 5000), get_enrolled_signatures(), Settings()):
        assert math.isfinite(event.llr or 0)
        for name in ("native", "ocsf", "ecs", "cef"):
            get_renderer(name)(event)


def fuzz_recording(data):
    (TEMPORARY_PATH / "recording").write_bytes(data)
    with suppress(StillmeError):
        replay_and_render(read_recording(TEMPORARY_PATH / "recording", lambda: bytes(32)))


def create_recording_seeds():
    def encode_native(samples):
        return b'{"stillme": 1}\n' + msgspec.json.Encoder().encode_lines(samples)

    keys, pen_samples, wav_file = Typist(2).type_keys(126), Writer(2).write_cursive(2)[::3], io.BytesIO()
    soundfile.write(wav_file, [0.1, -0.1] * 50, 8000, format="WAV")
    points = "".join(
        f'<Point x="{sample.x:.0f}" y="{sample.y:.0f}" time="{sample.t}"/>' for sample in pen_samples
    )
    tables = (
        "KEYCODE\tPRESS_TIME\tRELEASE_TIME\n65\t1000\t1080\n66\t1200\t1290\n",
        "EID,key,direction,time\n0,A,0,2017-05-17 13:36:23.555\n1,A,1,2017-05-17 13:36:23.655\n",
        f"{len(pen_samples)}\n"
        + "".join(
            f"{point.x:.0f} {point.y:.0f} {1000 * point.t:.0f} 1 1200 500 400\n" for point in pen_samples
        ),
        "client timestamp,button,state,x,y\n0,NoButton,Move,4,5\n16,Left,Pressed,6,5\n90,Scroll,Up,0,0\n",
        f"<WhiteboardCaptureSession><Stroke>{points}</Stroke></WhiteboardCaptureSession>",
    )
    pointer_and_screen = b'{"t": 1, "type": "pointer"}\n{"t": 2, "type": "screen", "locked": false}\n'
    audio = b'{"t": 3, "type": "audio", "rate": 8000, "pcm": "AAECAw=="}\n'
    return [
        *map(
            encode_native,
            (keys, pen_samples, MouseUser(2).point_and_click(2), Walker(2).walk_steps(8, rate_hz=20)),
        ),
        encode_native([]) + pointer_and_screen + audio,
        gzip.compress(encode_native(keys[:4]), mtime=0),
        wav_file.getvalue(),
        create_export_zip(create_export_seeds()[0]),
        *map(str.encode, tables),
    ]


def create_export_zip(data):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, contents in zip(
            ("Accelerometer", "Gyroscope", "Gravity", "Metadata"), data.split(SEPARATOR), strict=False
        ):
            archive.writestr(zipfile.ZipInfo(f"{name}.csv"), contents, zipfile.ZIP_DEFLATED)
    return file.getvalue()


def fuzz_export(data):
    fuzz_recording(create_export_zip(data))


def create_export_seeds():
    walk_samples = Walker(2).walk_steps(8, rate_hz=20)

    def encode_table(header, get_vector):
        rows = (
            ",".join(f"{number:.2f}" for number in (sample.t, *get_vector(sample))) for sample in walk_samples
        )
        return "\n".join([header, *rows]).encode()

    sensor_logger_header, phyphox_header = (
        "seconds_elapsed,x,y,z",
        '"Time (s)","X (m/s^2)","Y (m/s^2)","Z (m/s^2)"',
    )
    vector_getters = (
        lambda sample: (sample.accel[0], sample.accel[1] - 9.8, sample.accel[2]),
        lambda sample: sample.gyro,
    )
    return [
        SEPARATOR.join(
            [
                *(
                    encode_table(sensor_logger_header, getter)
                    for getter in (*vector_getters, lambda _: (0, 9.8, 0))
                ),
                b"platform\nios",
            ]
        ),
        SEPARATOR.join(
            [
                encode_table(phyphox_header, lambda sample: sample.accel),
                encode_table(phyphox_header, vector_getters[1]),
            ]
        ),
    ]


class _RecordingSink:
    def __init__(self):
        self.samples = []
        self.emit = self.samples.append

    def drop(self):
        pass

    def report(self, _health, _detail, is_idle=False):
        pass


def fuzz_phone(data):
    receiver = Receiver(sink := _RecordingSink())

    async def receive_messages():
        for now, message in enumerate(data.split(SEPARATOR)):
            await receiver.receive_message("topic", message, is_retained=False, now=now)
            await receiver.update_health(now)
        await receiver.update_health(1e6)

    asyncio.run(receive_messages())
    assert all(before.t <= after.t for before, after in zip(sink.samples, sink.samples[1:], strict=False))
    replay_and_render(sink.samples)


def create_phone_seeds():
    walk_samples = Walker(2).walk_steps(8, rate_hz=20)
    native_message = json.dumps(
        [{"t": sample.t, "accel": sample.accel, "gyro": sample.gyro} for sample in walk_samples]
    ).encode()
    return [
        native_message,
        SEPARATOR.join(build_sensor_logger_messages(walk_samples[:10], batch_size=5)),
        SEPARATOR.join(build_sensor_spot_messages(walk_samples[:6])),
    ]


def fuzz_control(data):
    async def execute_command(_command, _caller):
        return Status("unknown", 0.5, 1, {})

    def send_request(endpoint):
        with endpoint.connect()[0] as connection, connection.makefile("rb") as lines:
            # The server may reply and close before it has read all of an invalid request.
            with suppress(OSError):
                connection.sendall(data)
                connection.shutdown(socket.SHUT_WR)
            return lines.readline()

    async def serve_request():
        home = Home.from_directory(TEMPORARY_PATH)
        async with serve_sockets(home, execute_command):
            assert json.loads(await asyncio.to_thread(send_request, Endpoint(home)))

    asyncio.run(serve_request())


def create_control_seeds():
    commands = (b'{"name": "watch"}', b'{"name": "rehearse", "command": {"name": "guest", "seconds": 60}}')
    return [b'{"version": 2, "secret": "", "size": %d}\n%b' % (len(command), command) for command in commands]


@cache
def _get_small_bundle():
    bundle = read_bundle("pen", architecture="paper")
    mixture = replace(bundle.verifier.mixture, ubms=bundle.verifier.mixture.ubms[:1])
    return replace(
        bundle, card=replace(bundle.card, sources={}), verifier=replace(bundle.verifier, mixture=mixture)
    )


def fuzz_bundle(data):
    """Fuzzes bundle decoding. An empty graph is replaced by a valid one, since ONNX Runtime parses that."""
    with suppress(StillmeError):
        decoded = decode_bundle(data, "fuzzed")
        model = Model(replace(decoded, graph=decoded.graph or _get_small_bundle().graph))
        (signature,) = scenes.enroll_signatures(
            Writer(1).write_cursive(2),
            create_blank=lambda name: Signature(registry.get_modality(name), model),
        )
        for event in Replay("fuzzed", Writer(2).write_cursive(2), [signature], Settings()):
            assert math.isfinite(event.llr or 0)


def create_bundle_seeds():
    return [replace(_get_small_bundle(), graph=b"").encode()]


def fuzz_settings(data):
    (TEMPORARY_PATH / "config.yaml").write_bytes(data)
    with suppress(SettingsError):
        EventEnricher(load_settings(TEMPORARY_PATH / "config.yaml"))


def create_settings_seeds():
    return [path.read_bytes() for path in sorted(FIXTURES.glob("*/home/config.yaml"))]


def fuzz_fleet(data):
    host_registry = HostRegistry(30)
    for index, message in enumerate(data.split(SEPARATOR)):
        host_registry.handle_message("t/host/user/state", message, is_retained=not index, now=1e9)
    host_registry.mark_silent_hosts(2e9)
    assert all(text.isprintable() for row in host_registry.get_rows() for text in format_row_cells(row))


def create_fleet_seeds():
    event = b'{"seq":%d,"serial":2,"state":"suspect","trust":0.2,"time":"2027-01-02T09:30:00Z","peak":"x"}'
    return [SEPARATOR.join([event % 1, event % 2])]


# By name: the target, and the function that creates its seeds.
TARGETS = {
    "recording": (fuzz_recording, create_recording_seeds),
    "export": (fuzz_export, create_export_seeds),
    "phone": (fuzz_phone, create_phone_seeds),
    "control": (fuzz_control, create_control_seeds),
    "bundle": (fuzz_bundle, create_bundle_seeds),
    "settings": (fuzz_settings, create_settings_seeds),
    "fleet": (fuzz_fleet, create_fleet_seeds),
}
