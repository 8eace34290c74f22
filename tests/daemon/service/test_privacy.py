"""The daemon stores no keys or audio, and opens no network socket by default."""

import base64
import io
import re
import signal

import numpy as np
import psutil
import soundfile

from harness import snapshot_directory, wait_until, write_recording
from scenes import replace_keys, retime_keys, slice_keystrokes
from stillme.collectors.simulated.subjects import Speaker
from stillme.config.encryption import MAGIC, EncryptedReader
from stillme.config.paths import Home
from stillme.daemon.engine.enrollment import enroll_from_recordings
from stillme.daemon.store.installation import Installation
from stillme.daemon.store.keys import load_key
from stillme.models.keystroke.layout import get_key_index
from stillme.models.scoring.bundle import read_bundle
from x_server import KEYCODES

CANARY = "zqxjvkwy"
CANARY_CODES = [f"Key{letter.upper()}" for letter in CANARY]


def find_leaks(haystack):
    """Returns the names of the canary encodings, and of any raw sample, that occur in `haystack`."""
    number_sequences = (
        [get_key_index(code) for code in CANARY_CODES],
        [KEYCODES[code] for code in CANARY_CODES],
    )
    patterns = {
        "the word": CANARY.encode(),
        "its key codes": b".{0,80}".join(code.encode() for code in CANARY_CODES[:3]),
        "a sample": rb'"(pcm|code)"|sound \d',
    }
    for kind, numbers in zip(("key numbers", "X keycodes"), number_sequences, strict=True):
        patterns[f"{kind} as text"] = rb"\D{1,30}".join(b"%d" % number for number in numbers)
        for dtype in ("u1", "<i4", "<f4", "<f8"):
            patterns[f"{kind} as {dtype}"] = b".{0,16}".join(
                re.escape(np.array(number, dtype).tobytes()) for number in numbers
            )
    return [
        name for name, pattern in patterns.items() if re.search(pattern, haystack, re.DOTALL | re.IGNORECASE)
    ]


def decrypt_contents(path, contents, home):
    """Returns `contents`; for an encrypted signature, its plaintext without the model bundle."""
    if not contents.startswith(MAGIC):
        return contents
    reader = EncryptedReader(
        io.BytesIO(contents), load_key(Home.from_directory(home)), f"{path.stem} signature", path
    )
    # Megabytes of model weights can contain any short byte sequence by chance.
    return reader.readall().replace(read_bundle(path.stem).encode(), b"")


def test_no_keys_or_audio_reach_any_file_log_or_event(
    stillme, x_server, sound_server, desktop, home, owner, tmp_path, monkeypatch
):
    speaker, canary_keys = Speaker(1), replace_keys(owner.type_keys(1650), [*CANARY_CODES, "Space"])
    stillme("enroll", "--from", write_recording(tmp_path / "voice", speaker.speak_sentences(20)))
    speech = np.frombuffer(b"".join(block.pcm for block in speaker.speak_sentences(4)), "<i2")
    soundfile.write(tmp_path / "speech.wav", speech, 16_000)
    # Enrollment rejects very fast typing, so all but the last window is enrolled offline.
    # Its timing is scaled to match the live typing at speed=4 below.
    fast_keys = retime_keys(
        slice_keystrokes(canary_keys, 0, 1400), gap=lambda _, gap: gap / 4, hold=lambda _, hold: hold / 4
    )
    (enroller,) = enroll_from_recordings([fast_keys], Installation.from_directory().create_empty_signature)
    enroller.update_progress()
    Installation.from_directory().signature_store.save_unfinished(enroller.signature)
    (home / "config.yaml").write_text("log_level: debug")
    for name in ("HOME", "TMPDIR"):
        monkeypatch.setenv(name, str(home))
    monkeypatch.chdir(home)
    sound_server.add_microphone()
    stillme("sensors", "enable", "voice", "--yes")
    daemon, watcher = stillme.start_daemon(), stillme.start_watcher()
    wait_until(lambda: stillme.get_sensor_status("voice")["health"] == "up")
    recorder = stillme.start("record", tmp_path / "control", "--plaintext")
    recorder.expect_line("keystroke is up")

    x_server.type_keys(slice_keystrokes(canary_keys, 1400, 150), speed=4)
    wait_until(lambda: stillme.get_sensor_status("keystroke")["progress"] == 1)
    x_server.type_keys(canary_keys, speed=100)
    watcher.expect_event(kind="score", modality="keystroke")
    sound_server.play_file(tmp_path / "speech.wav")
    watcher.expect_event(kind="score", modality="voice")
    recorder.stop()
    for capture_process in psutil.Process(daemon.process.pid).children():
        assert capture_process.rlimit(psutil.RLIMIT_CORE) == (0, 0)
        capture_process.send_signal(signal.SIGSEGV)
        watcher.expect_event(health="down")
    daemon.stop()

    # Positive control: the search finds the plaintext recording, which also gives the audio as captured.
    control_recording = (tmp_path / "control").read_bytes()
    assert find_leaks(control_recording) == ["its key codes", "a sample"]
    captured_pcm = max(
        (base64.b64decode(encoded_pcm) for encoded_pcm in re.findall(rb'"pcm":"([^"]+)"', control_recording)),
        key=lambda pcm: len(set(pcm)),
    )
    audio_excerpt = np.frombuffer(captured_pcm, "<i2")[2000:2012]
    files = {
        str(path): decrypt_contents(path, contents, home)
        for path, contents in snapshot_directory(home).items()
    }
    assert {"keystroke.signature", "history.sqlite"} <= {path.name for path in snapshot_directory(home)}
    for name, contents in (
        files | {"log": "".join(daemon.lines).encode(), "events": "".join(watcher.lines).encode()}
    ).items():
        assert find_leaks(contents) == [], name
        assert audio_excerpt.tobytes() not in contents, name
        assert (audio_excerpt / 32768).astype("<f4").tobytes() not in contents, name


def test_by_default_the_daemon_opens_no_network_socket(stillme, x_server, desktop, enrolled, owner, tmp_path):
    stillme.command_prefix = ["strace", "--follow-forks", "--trace=%network", "--output", tmp_path / "calls"]
    daemon = stillme.start_daemon()
    stillme.command_prefix = []
    watcher = stillme.start_watcher()
    x_server.type_keys(owner.type_keys(130), speed=50)
    watcher.expect_event(kind="score")
    psutil.Process(stillme.get_status()["pid"]).terminate()
    daemon.wait()
    syscalls = (tmp_path / "calls").read_text()
    assert "AF_UNIX" in syscalls
    assert "AF_INET" not in syscalls
