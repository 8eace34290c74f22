"""The installed daemon, a real sound server and real speech."""

import csv

import numpy as np
import soundfile

from harness import wait_until
from stillme.collectors.simulated.subjects import Speaker


def list_utterances(data, speaker):
    """Returns the speaker's LibriSpeech file paths, as one list for each chapter."""
    directory, chapters = data / "voice" / "librispeech", {}
    for row in csv.DictReader((directory / "index.csv").read_text().splitlines()):
        if row["speaker"] == speaker:
            chapters.setdefault(row["session"], []).append(directory / row["path"])
    return list(chapters.values())


def convert_to_wav(source, path):
    soundfile.write(path, *soundfile.read(source))
    return path


def test_real_speech_is_scored_and_a_muted_microphone_gives_no_score(stillme, sound_server, data, tmp_path):
    (enrollment_paths, test_paths), (impostor_paths, *_) = (
        list_utterances(data, "84"),
        list_utterances(data, "174"),
    )
    assert stillme("enroll", "--from", *enrollment_paths).status == 0
    sound_server.add_microphone()
    stillme.start_daemon("voice")
    watcher = stillme.start_watcher()

    sound_server.play_file(convert_to_wav(test_paths[0], tmp_path / "owner.wav"))
    assert watcher.expect_event(kind="score", modality="voice")["llr"] > 0
    sound_server.play_file(convert_to_wav(impostor_paths[0], tmp_path / "impostor.wav"))
    watcher.expect_line('"llr":-')

    sound_server.run_pactl("set-source-mute", "headset", "1")
    watcher.expect_line("is muted")
    line_count = len(watcher.lines)
    sound_server.play_file(
        convert_to_wav(min(test_paths, key=lambda path: path.stat().st_size), tmp_path / "muted.wav")
    )
    assert '"score"' not in "".join(watcher.lines[line_count:])


def test_a_monitor_source_is_never_opened_by_default_and_a_replugged_microphone_is_found(
    stillme, sound_server
):
    stillme.start_daemon("voice")
    assert (stillme.get_sensor_status("voice")["health"], stillme.get_sensor_status("voice")["samples"]) == (
        "down",
        0,
    )
    assert "no microphone" in stillme.get_sensor_status("voice")["detail"]
    watcher = stillme.start_watcher()

    module = sound_server.add_microphone()
    assert "headset" in watcher.expect_event(health="up")["reason"]
    sound_server.remove_microphone(module)
    watcher.expect_event(health="down")
    wait_until(lambda: not sound_server.run_pactl("list", "short", "source-outputs"))

    sound_server.add_microphone()
    watcher.expect_event(health="up")


def test_a_bluetooth_headset_is_opened_only_when_configured(stillme, sound_server, home):
    bluetooth_options = ("source_name=earphones", "source_properties=device.bus=bluetooth")
    sound_server.run_pactl("load-module", "module-remap-source", "master=room.monitor", *bluetooth_options)
    sound_server.run_pactl("set-default-source", "earphones")
    stillme.start_daemon("voice")
    assert "only a Bluetooth microphone" in stillme.get_sensor_status("voice")["detail"]
    assert not sound_server.run_pactl("list", "short", "source-outputs").count("native")
    sound_server.add_microphone("built_in")
    wait_until(
        lambda: (
            "built_in" in stillme.get_sensor_status("voice")["detail"]
            and stillme.get_sensor_status("voice")["health"] != "down"
        )
    )
    (home / "config.yaml").write_text("microphone:\n  device: earphones")
    wait_until(lambda: "'earphones'" in stillme.get_sensor_status("voice")["detail"])


def test_a_configured_monitor_source_is_reopened_after_the_sound_server_restarts(stillme, sound_server, home):
    home.mkdir()
    (home / "config.yaml").write_text("microphone:\n  device: room.monitor")
    stillme.start_daemon("voice")
    watcher = stillme.start_watcher()
    sound_server.stop()
    watcher.expect_event(health="down")
    sound_server.start()
    assert "room.monitor" in watcher.expect_event(health="up")["reason"]


def test_voice_is_enrolled_only_from_prompted_speech(stillme, sound_server, home, tmp_path):
    pcm = np.frombuffer(b"".join(block.pcm for block in Speaker(1).speak_sentences(16)), "<i2")
    soundfile.write(tmp_path / "speech.wav", pcm, 16_000)
    sound_server.add_microphone()
    stillme.start_daemon("voice")
    enrollment = stillme.start("enroll", "voice")
    enrollment.expect_line("The ferry left")
    enrollment.expect_line("voice is up")
    sound_server.play_file(tmp_path / "speech.wav")
    enrollment.expect_line("My neighbor")
    assert stillme.get_sensor_status("voice")["progress"] is None
    assert not list(home.glob("signatures/*"))
    assert enrollment.stop() == 0
    assert stillme.get_sensor_status("voice")["progress"] == 1
