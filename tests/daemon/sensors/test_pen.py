"""The installed daemon, and real pen strokes through umockdev and evdev."""

import pytest
from evdev import ecodes
from msgspec.structs import replace

from harness import read_samples, write_recording
from stillme.collectors.readers.parquet import read_parquet_table
from stillme.models.core.samples import Pen
from tablet import START_DELAY_SECONDS, build_pen_events, build_umockdev_command


def test_real_strokes_are_scored_when_the_pen_stops(stillme, data, tmp_path):
    subjects = read_parquet_table(data / "pen" / "svc2004_task2.parquet", "pen")
    assert stillme("enroll", "--from", write_recording(tmp_path / "first", subjects["1"][1])).status == 0
    owner_strokes, impostor_strokes = (list(subjects[name][2].spans[0].read()) for name in "12")
    # The emulated tablet reports a constant pen tilt, which is left out of the score.
    owner_strokes = [replace(sample, azimuth=90, altitude=60) for sample in owner_strokes]
    stillme.command_prefix = build_umockdev_command(tmp_path, build_pen_events(owner_strokes))
    daemon = stillme.start_daemon("pen")
    stillme.command_prefix = []
    live_llr = stillme.start_watcher().expect_event(kind="score", modality="pen")["llr"]
    assert "reading Slate" in "".join(daemon.lines)

    replayed_llr, impostor_llr = (
        stillme("replay", write_recording(tmp_path / name, strokes), "--json").json[0]["llr"]
        for name, strokes in (("owner", owner_strokes), ("impostor", impostor_strokes))
    )
    assert live_llr == pytest.approx(replayed_llr, rel=0.1)
    assert live_llr > max(impostor_llr, 0) + 1.5


def test_evdev_events_become_samples_and_syn_dropped_ends_the_stroke(stillme, tmp_path):
    events = build_pen_events([Pen(step / 100, 10 * step, 5 * step, 0 < step < 6, 0.5) for step in range(8)])
    drop_index = next(index for index, event in enumerate(events) if event[0] == 0.03)
    events.insert(drop_index, (0.03, ecodes.EV_SYN, ecodes.SYN_DROPPED, 0))
    stillme("sensors", "enable", "pen", "--yes")
    stillme.command_prefix = build_umockdev_command(tmp_path, events)
    assert (
        stillme.start("record", tmp_path / "r", "--plaintext", "--duration", START_DELAY_SECONDS + 1).wait()
        == 0
    )
    samples = read_samples(tmp_path / "r")
    assert [(sample.x, sample.down) for sample in samples] == [
        (10, True),
        (20, True),
        (20, False),
        (40, True),
        (50, True),
        (60, False),
    ]
    assert [sample.t - samples[0].t for sample in samples] == pytest.approx(
        [0, 0.01, 0.02, 0.03, 0.04, 0.05], abs=1e-5
    )
    assert (samples[0].pressure, samples[0].azimuth, samples[0].altitude) == (0.5, 90, 60)


def test_a_touchpad_is_not_detected_as_a_tablet(stillme, tmp_path):
    stillme.command_prefix = build_umockdev_command(
        tmp_path, [], buttons=(ecodes.BTN_TOOL_FINGER, ecodes.BTN_TOUCH)
    )
    stillme.start_daemon("pen")
    assert "no pen tablet" in stillme.get_sensor_status("pen")["detail"]
