import sys

import pytest

from harness import run_process, write_recording
from stillme.collectors.simulated.subjects import Typist
from stillme.daemon import __version__
from stillme.daemon.cli.arguments import COMMAND_GROUPS, build_parser
from stillme.models.scoring.bundle import read_bundle


@pytest.mark.slow
def test_demo_enrolls_the_owner_detects_the_intruder_and_stores_nothing(stillme, home):
    events = stillme("demo", "--json").json
    changes = [event["state"] for event in events if event["kind"] == "state"]
    assert (events[0]["state"], *changes[:2], changes[-1]) == ("learning", "unknown", "trusted", "untrusted")
    assert {event["modality"] for event in events if event["kind"] == "score"} == {
        "keystroke",
        "mouse",
        "gait",
        "voice",
        "pen",
    }
    assert [event["reason"].split(":")[0] for event in events if event["kind"] == "audit"] == [
        "challenge pass",
        "challenge fail",
    ]
    assert all(event["trust"] < 0.02 for event in events if event["state"] == "untrusted")
    assert all(event["simulated"] for event in events)
    assert "Simulated people" in stillme("demo").out
    assert not home.exists()


@pytest.mark.parametrize(("pool", "window_count"), [("1", 4), ("3", 1), ("all", 1)])
def test_compare_scores_each_window_against_each_signature(
    stillme, home, tmp_path, owner, intruder, pool, window_count
):
    first = write_recording(tmp_path / "first", owner.type_keys(100))
    second = write_recording(tmp_path / "second", intruder.type_keys(700))
    probe = write_recording(tmp_path / "probe", owner.type_keys(520))
    rows = stillme("compare", "--enroll", first, second, "--probe", probe, "--pool", pool, "--json").json
    assert [(row["window"], row["signature"]) for row in rows] == [
        (window, str(path)) for window in range(window_count) for path in (first, second)
    ]
    assert all((row["llr"] > 0) == (row["signature"] == str(first)) for row in rows)
    assert not home.exists()


def test_compare_rejects_a_probe_that_is_too_short(stillme, tmp_path, owner):
    short_recording = write_recording(tmp_path / "short", owner.type_keys(100))
    assert (
        "too few full windows"
        in stillme("compare", "--enroll", short_recording, "--probe", short_recording).error
    )


def test_version_option_prints_the_version(stillme):
    assert stillme("--version").out == f"stillme {__version__}\n"


def test_config_init_check_and_show_use_the_settings_file(stillme, home):
    assert stillme("config", "init").out.strip() == str(home / "config.yaml")
    assert "is valid" in stillme("config", "check").out
    (home / "config.yaml").write_text("log_level: debug")
    stillme("config", "init")
    assert stillme("config", "show", "--json").json[0]["log_level"] == "debug"
    (home / "config.yaml").write_text("log_level: debug\ntrust: [")
    assert "config.yaml:2:" in stillme("config", "check").error


def test_sensors_are_disabled_by_default(stillme):
    assert not any(row["enabled"] for row in stillme("sensors", "--json").json)
    stillme("sensors", "enable", "keystroke", "--yes")
    assert {"sensor": "keystroke", "enabled": True} in stillme("sensors", "list", "--json").json


def test_record_rejects_an_existing_file(stillme, tmp_path):
    (tmp_path / "existing").write_text("keep")
    assert "already exists" in stillme("record", tmp_path / "existing").error


def test_control_characters_in_a_file_name_are_escaped(stillme):
    assert r"a\x1b[2J\nb" in stillme("compare", "--enroll", "a\x1b[2J\nb", "--probe", "c").error


@pytest.mark.parametrize(
    ("command", "expected_groups"),
    [("check", set()), ("status", {"monitoring"}), ("--help", set(COMMAND_GROUPS))],
)
def test_fast_commands_import_only_their_groups_and_no_heavy_library(command, expected_groups):
    script = (
        "import atexit, sys; from stillme.daemon.cli import main; "
        "atexit.register(lambda: print(*sys.modules)); main(sys.argv[1:])"
    )
    output = run_process(sys.executable, "-c", script, command, check=True).stdout
    modules = set(output.splitlines()[-1].split())
    assert {group for group in COMMAND_GROUPS if f"stillme.daemon.cli.{group}" in modules} == expected_groups
    assert not {"numpy", "onnxruntime", "cryptography", "rich", "asyncio", "yaml", "sqlite3"} & modules


def test_command_groups_list_the_commands_of_each_module():
    def list_commands(parser):
        return tuple(parser._subparsers._group_actions[0].choices)

    for commands in COMMAND_GROUPS.values():
        assert list_commands(build_parser(commands[0])) == commands


@pytest.mark.slow
def test_train_and_evaluate_read_one_directory_per_subject(stillme, home, tmp_path):
    dataset_directory = tmp_path / "team" / "keystroke" / "office"
    for seed in range(9):
        typist = Typist(seed)
        for day in (1, 2):
            write_recording(dataset_directory / f"p{seed}" / f"day{day}.jsonl.gz", typist.type_keys(750))
    (tmp_path / "team" / "test-users.json").write_text('{"keystroke/office": ["p0", "p1", "p2"]}')
    bundle, plot = tmp_path / "custom.bundle", tmp_path / "det.png"

    assert (
        stillme("train", "keystroke", "--data", dataset_directory, "--steps", 30, "--out", bundle).status == 0
    )
    source = read_bundle("keystroke", bundle).card.sources["office"]
    assert sorted(source.training + source.validation) == [f"p{seed}" for seed in range(3, 9)]

    rows = stillme(
        "evaluate", "keystroke", "--data", dataset_directory, "--model", bundle, "--plot", plot, "--json"
    ).json
    assert {row["people"] for row in rows} == {3}
    assert {row["table"] for row in rows} == {
        "Error rates",
        "Each score alone",
        "Enrolment size",
        "Test size",
    }
    assert rows[0]["eer"] < 20
    assert plot.read_bytes().startswith(b"\x89PNG")

    (tmp_path / "team" / "test-users.json").write_text('{"keystroke/office": ["p3", "p4", "p5"]}')
    assert (
        "nothing to measure"
        in stillme("evaluate", "keystroke", "--data", dataset_directory, "--model", bundle).error
    )


@pytest.mark.slow
def test_evaluate_takeover_reports_each_sensitivity(stillme, tmp_path):
    for seed, (gap_ms, hold_ms) in enumerate([(140, 70), (210, 100), (290, 130)]):
        write_recording(
            tmp_path / "people" / f"p{seed}.jsonl",
            Typist(seed, gap_ms=gap_ms, hold_ms=hold_ms).type_keys(3000),
        )
    results = stillme(
        "evaluate", "takeover", "--data", tmp_path / "people", "--plot", tmp_path / "p.svg", "--json"
    ).json
    assert [result["sensitivity"] for result in results] == ["relaxed", "balanced", "strict"]
    assert {(result["owner_keystrokes"], result["false_alarms"]["count"]) for result in results} == {
        (4500, 0)
    }
    assert results[0]["false_alarms"]["interval"] == [0, pytest.approx(82, abs=1)]
    relaxed, balanced, strict = (result["after_a_pause"]["median_keystrokes"] for result in results)
    assert relaxed >= balanced >= strict >= 25
    assert balanced <= results[1]["at_once"]["median_keystrokes"]
    assert results[1]["keyboards"]["dual-role home row"]["strangers_caught"] == 3
    assert (results[1]["short_visits_caught"], results[1]["false_alarms_with_pauses"]["count"]) == (100, 0)
    assert "caught within" in (tmp_path / "p.svg").read_text()


def test_non_ascii_output_is_escaped_on_an_ascii_terminal(stillme, home, monkeypatch):
    home.mkdir()
    (home / "config.yaml").write_text("microphone: {device: Zoë}", encoding="utf-8")
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    stillme.start("config", "show").expect_line(r"Zo\xeb")
    stillme.start("config", "show", "--json").expect_line(r"Zo\u00eb")


@pytest.mark.parametrize("command", ["check", "status"])
def test_control_characters_in_an_unknown_argument_are_escaped(stillme, command):
    assert "unrecognized arguments: \\x1b[2J" in stillme(command, "\x1b[2J").err
