"""Fault injection: no stored data is lost, and the daemon continues or reports the error.

Restarts of the X server, broker and sound server are tested with their sensors, a client that never
reads in test_socket.py, and a locked keyring in test_keyring.py.
"""

import gzip
import json
import os
import random
import re
import shutil
import struct
import sys
import time
import zipfile

import pytest

from harness import EXECUTABLE, BackgroundProcess, run_process, wait_until, write_recording
from phone import build_sensor_logger_messages, connect_mqtt_client, publish_messages
from receivers import find_free_port
from stillme.collectors.simulated.subjects import Walker
from stillme.daemon import api
from stillme.daemon.store.installation import Installation

SAVE_SIGNATURE_FOREVER = """
from dataclasses import replace
from stillme.daemon.store.installation import Installation
from stillme.daemon.store.live_signatures import LiveSignatures

live_signatures = LiveSignatures(Installation.from_directory())
(signature,), *_ = live_signatures.load_signatures(("keystroke",))
while True:
    (profile,) = signature.profiles
    count = len(profile.recent_embeddings) % 5 + 1
    signature.set_profile(replace(profile, recent_embeddings=profile.enrolled_embeddings[:count]))
    live_signatures.record_change(signature)
    live_signatures.flush()
    print("saved", flush=True)
"""

pytestmark = pytest.mark.slow


def load_window_counts():
    return [
        signature.window_count for signature in Installation.from_directory().signature_store.load_enrolled()
    ]


@pytest.mark.parametrize("is_first_enrollment", [False, True])
def test_an_enrollment_killed_at_any_write_leaves_the_old_or_the_new_signature(
    stillme, home, tmp_path, owner, is_first_enrollment
):
    old_recording, new_recording = (
        write_recording(tmp_path / str(count), owner.type_keys(count)) for count in (500, 750)
    )
    # strace kills the process on entry to the nth call of a syscall. SQLite's many writes are sampled.
    kill_points = [
        (syscall, call_number) for syscall in ("fsync", "/^rename") for call_number in (1, 2, 3, 4)
    ]
    kill_points += [
        ("pwrite64", call_number)
        for call_number in random.Random(is_first_enrollment).sample(range(1, 20), 3)
    ]
    counts_after_kill = []
    for syscall, call_number in kill_points:
        shutil.rmtree(home, ignore_errors=True)
        if not is_first_enrollment:
            api.enroll(old_recording, home=home)
        strace_command = (
            "strace",
            "-o",
            os.devnull,
            "-e",
            f"trace={syscall}",
            "-e",
            f"inject={syscall}:signal=KILL:when={call_number}",
        )
        if run_process(*strace_command, EXECUTABLE, "enroll", "--from", new_recording).returncode:
            counts_after_kill.append(tuple(load_window_counts()))
            assert stillme("enroll", "--from", new_recording).status == 0
        assert load_window_counts() == [6]
        assert stillme("history", "--json").json[-1]["audit"] == "enrolled"
    assert set(counts_after_kill) == {() if is_first_enrollment else (4,), (6,)}


def test_updates_killed_at_random_times_never_corrupt_the_signature(enrolled, tmp_path, owner):
    rng = random.Random(0)
    for _ in range(12):
        writer = BackgroundProcess([sys.executable, "-c", SAVE_SIGNATURE_FOREVER], "")
        writer.expect_line("saved")
        time.sleep(rng.uniform(0, 0.03))
        writer.process.kill()
        writer.wait()
        (signature,) = Installation.from_directory().signature_store.load_enrolled()
        assert (signature.window_count, bool(signature.profiles[0].recent_embeddings)) == (12, True)

    (enrolled / "signatures/.keystroke.signature.abcd1234").touch()
    for path in (enrolled / "signatures").iterdir():
        os.utime(path, (0, 0))
    api.enroll(write_recording(tmp_path / "again", owner.type_keys(500)), home=enrolled)
    assert {path.name for path in (enrolled / "signatures").iterdir()} == {
        "keystroke.signature",
        "keystroke.replaced",
    }


def test_on_a_full_disk_monitoring_continues_and_the_store_recovers(
    stillme, small_disk, enrolled, x_server, owner, intruder, tmp_path
):
    recording = write_recording(tmp_path / "typing", owner.type_keys(500))
    expected_output = small_disk(EXECUTABLE, "replay", recording, "--json").stdout
    assert "No space" in small_disk("dd", "if=/dev/zero", f"of={enrolled}/filler").stderr
    assert "No space left" in small_disk(EXECUTABLE, "enroll", "--from", recording).stderr
    daemon = stillme.start("run")
    daemon.expect_line("keystroke is up")
    x_server.type_keys(intruder.type_keys(200), speed=8)
    daemon.expect_line("untrusted")
    assert "events are not being kept" in "".join(daemon.lines)

    small_disk("rm", enrolled / "filler")
    assert daemon.stop() == 0
    assert (
        json.loads(small_disk(EXECUTABLE, "history", "--json").stdout.splitlines()[-1])["audit"] == "stopped"
    )
    assert small_disk(EXECUTABLE, "replay", recording, "--json").stdout == expected_output != ""


def test_a_read_only_disk_is_reported_and_can_still_be_read(small_disk, enrolled, x_server, owner, tmp_path):
    recording = write_recording(tmp_path / "typing", owner.type_keys(500))
    assert small_disk("mount", "-o", "remount,bind,ro", enrolled).returncode == 0
    for command in (["run"], ["enroll", "--from", recording], ["arm"]):
        result = small_disk(EXECUTABLE, *command)
        assert result.returncode == 2
        assert re.fullmatch(r"stillme: .*Read-only file system\n", result.stderr)
    assert small_disk(EXECUTABLE, "replay", recording, "--expect", "trusted").returncode == 0
    assert "consent" in small_disk(EXECUTABLE, "history").stdout


def test_a_flood_of_messages_is_dropped_and_the_next_walk_is_scored(stillme, home, tmp_path):
    walker = Walker(0)
    api.enroll(write_recording(tmp_path / "walk", walker.walk_steps(60)), home=home)
    options = ("--bind", "127.0.0.1", "--port", find_free_port(), "--yes", "--no-wait", "--json")
    (phone,), daemon = stillme("pair", *options).json, stillme.start_daemon("gait")
    wait_until(lambda: stillme.get_sensor_status("gait")["detail"] == "connected, no data")
    watcher = stillme.start_watcher()
    with connect_mqtt_client(phone) as client:
        for message in [b"[" * 2**20, b"x" * 2**21, *[b'{"t": 1}'] * 1500] * 10:
            publish_result = client.publish(phone["topic"], message)
        while not publish_result.is_published():
            assert stillme.get_status()["pid"] == daemon.process.pid
    wait_until(lambda: stillme.get_sensor_status("gait")["dropped"] == 15_020)
    publish_messages(phone, build_sensor_logger_messages(walker.walk_steps(20)))
    watcher.expect_event(kind="score", modality="gait")


def write_huge_line(path):
    path.write_bytes(gzip.compress(b'{"stillme": 1}\n') + gzip.compress(b"1" * 2**24) * 200)


def write_many_blank_lines(path):
    path.write_bytes(gzip.compress(b'{"stillme": 1}\n') + gzip.compress(b"\n" * 2**24) * 200)


def write_nested_json(path):
    path.write_text('{"stillme": 1}\n{"t": 0, "type": "key", "more": ' + "[" * 5_000_000)


def write_xml_entity_bomb(path):
    entities = "".join(f'<!ENTITY e{depth} "{f"&e{depth - 1};" * 10}">' for depth in range(1, 10))
    path.write_text(f'<!--<WhiteboardCaptureSession--><!DOCTYPE a [<!ENTITY e0 "x">{entities}]><a>&e9;</a>')


def write_zip_bomb(path, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        archive.writestr("Accelerometer.csv", bytes(2**25))


def write_zip_with_false_size(path):
    write_zip_bomb(path, zipfile.ZIP_BZIP2)
    path.write_bytes(path.read_bytes().replace(struct.pack("<I", 2**25), struct.pack("<I", 1000)))


@pytest.mark.parametrize(
    ("write_bomb", "expected_error"),
    [
        (write_huge_line, "longer than the limit"),
        (write_many_blank_lines, "blank lines in a row"),
        (write_nested_json, "nested too deeply"),
        (write_xml_entity_bomb, "EntitiesForbidden"),
        (write_zip_bomb, "times its size"),
        (write_zip_with_false_size, "compression is not the usual one"),
    ],
)
def test_a_decompression_or_parser_bomb_is_rejected_under_a_memory_limit(
    enrolled, tmp_path, write_bomb, expected_error
):
    write_bomb(tmp_path / "bomb")
    result = run_process("prlimit", f"--data={400 * 2**20}", EXECUTABLE, "replay", tmp_path / "bomb")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert expected_error in result.stderr
