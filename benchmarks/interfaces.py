"""Times each command and the Python API for every modality, on a typical input and one ten times as long."""

from collections import deque
from collections.abc import Callable
from pathlib import Path
from statistics import median

from stillme.daemon import api
from stillme.models.core.samples import Key

from .common import (
    measure_command,
    measure_seconds,
    print_measurement,
    save_recording,
    use_temporary_home,
)
from .subjects import create_generators

SUBJECT_COUNT = 4
ITEMS_PER_SESSION = 8
ITEM_SIZES = {"keystroke": 150, "mouse": 12, "gait": 14, "voice": 4, "pen": 5}


def write_labeled_dataset(directory: Path, name: str, scale: int) -> Path:
    """Writes recordings of modality `name` as `directory`/SUBJECT/SESSION/ITEM.jsonl."""
    for subject_index in range(SUBJECT_COUNT):
        generator = create_generators(subject_index)[name]
        for session in (1, 2):
            (session_directory := directory / str(subject_index) / str(session)).mkdir(parents=True)
            for item_index in range(scale * ITEMS_PER_SESSION):
                save_recording(
                    session_directory / f"{item_index}.jsonl", generator.generate(ITEM_SIZES[name])
                )
    return directory


def measure_best_of_three(measure: Callable[[], float]) -> float:
    return min(measure() for _ in range(3))


def measure_interfaces(home: Path, name: str, scale: int) -> dict[str, float]:
    """Returns the seconds that each interface takes on `scale` times the typical input."""
    generator, enrollment_path = create_generators(0)[name], home / "owner.jsonl"
    samples = generator.generate(scale * generator.probe_size)
    path = save_recording(home / f"{scale}.jsonl", samples)
    dataset_directory = write_labeled_dataset(home / f"subjects-{scale}", name, scale)
    api.enroll(enrollment_path, home=home)
    replay_seconds, megabytes = min(measure_command("replay", path, "--json") for _ in range(3))
    label = f"{name}, replay of {scale * generator.probe_size:,} {generator.unit}"
    if isinstance(samples[0], Key):
        print_measurement(label, len(samples) / replay_seconds, f"events/s, in {megabytes:.0f} MB")
    else:
        print_measurement(label, samples[-1].t / replay_seconds, f"x real time, in {megabytes:.0f} MB")
    return {
        "replay": replay_seconds,
        "replay --format ecs": measure_best_of_three(
            lambda: measure_command("replay", path, "--format", "ecs")[0]
        ),
        "api.replay": measure_best_of_three(
            lambda: measure_seconds(lambda: deque(api.replay(path), maxlen=0))
        ),
        "compare": measure_best_of_three(
            lambda: measure_command("compare", "--enroll", enrollment_path, "--probe", path)[0]
        ),
        "enroll": measure_best_of_three(lambda: measure_command("enroll", "--from", path)[0]),
        "evaluate": measure_command("evaluate", name, "--data", dataset_directory)[0],
    }


def main() -> None:
    for name, generator in create_generators(0).items():
        with use_temporary_home() as home:
            save_recording(home / "owner.jsonl", generator.generate(generator.enrollment_size))
            typical_seconds, large_seconds = (measure_interfaces(home, name, scale) for scale in (1, 10))
        for interface, seconds in typical_seconds.items():
            large_summary = f"{large_seconds[interface]:.2f} s, {large_seconds[interface] / seconds:.1f} x"
            print_measurement(f"{name}, {interface}", seconds, f"s; ten times the input: {large_summary}")
    print_measurement("stillme --help", 1000 * median(measure_command("--help")[0] for _ in range(15)), "ms")


if __name__ == "__main__":
    main()
