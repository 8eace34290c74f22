"""Shared helpers for running stillme, and for measuring its time, CPU and memory use."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType

import psutil

from stillme.collectors.readers.native import open_native_writer
from stillme.models.core.samples import Sample

STILLME_EXECUTABLE = str(Path(sys.executable).with_name("stillme"))


def import_test_support(name: str) -> ModuleType:
    """Imports the module `name` from tests/support, which has real servers and simulated apps."""
    sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
    return import_module(name)


def print_measurement(name: str, value: float, unit: str) -> None:
    print(f"{name:<62} {value:>10,.2f} {unit}", flush=True)


@contextmanager
def use_temporary_home() -> Iterator[Path]:
    """Sets STILLME_HOME to a temporary directory, and yields that directory."""
    with tempfile.TemporaryDirectory() as directory:
        os.environ["STILLME_HOME"] = directory
        yield Path(directory)


def save_recording(path: Path, samples: Iterable[Sample]) -> Path:
    with open_native_writer(path, None) as write_sample:
        for sample in samples:
            write_sample(sample)
    return path


def measure_seconds(workload: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    workload()
    return time.perf_counter() - start_time


def measure_command(*arguments: object) -> tuple[float, float]:
    """Runs stillme with `arguments`. Returns the elapsed seconds and the peak resident memory in MB."""
    start_time, peak_bytes = time.perf_counter(), 0
    with psutil.Popen(
        [STILLME_EXECUTABLE, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        while process.poll() is None:
            peak_bytes = max(peak_bytes, process.memory_info().rss)
            time.sleep(0.005)
    if process.returncode:
        raise RuntimeError(f"stillme {arguments[0]} exited with status {process.returncode}")
    return time.perf_counter() - start_time, peak_bytes / 1e6


@contextmanager
def run_daemon(
    ready_messages: Sequence[str], command_prefix: Sequence[object] = ()
) -> Iterator[tuple[psutil.Process, float]]:
    """Runs the daemon, under the wrapper `command_prefix` if there is one.

    Yields its process, and the seconds until it had logged all of `ready_messages`.
    """
    start_time, pending_messages = time.perf_counter(), set(ready_messages)
    with subprocess.Popen(
        [*map(str, command_prefix), STILLME_EXECUTABLE, "run"], stderr=subprocess.PIPE, text=True
    ) as child_process:
        try:
            for line in child_process.stderr or ():
                if not (pending_messages := {text for text in pending_messages if text not in line}):
                    break
            else:
                raise RuntimeError(f"the daemon exited before logging {sorted(pending_messages)}")
            process = psutil.Process(child_process.pid)
            yield process.children()[0] if command_prefix else process, time.perf_counter() - start_time
        finally:
            child_process.terminate()


def print_memory_usage(scenario: str, process: psutil.Process) -> None:
    """Prints the memory use of `process` and its children, counting each page once and in full.

    The proportional set size is printed too. It is lower, since this benchmark shares some of the pages.
    """
    children_bytes = sum(child.memory_full_info().uss for child in process.children())
    pss_bytes = sum(member.memory_full_info().pss for member in (process, *process.children()))
    total_megabytes = (process.memory_info().rss + children_bytes) / 1e6
    print_measurement(
        f"{scenario}: memory", total_megabytes, f"MB; {pss_bytes / 1e6:.0f} MB proportional set size"
    )


def measure_wakeups_per_second(process: psutil.Process, workload: Callable[[], object]) -> float:
    """Returns the voluntary context switches per second of `process` and its children during `workload`."""

    def count_wakeups() -> int:
        threads = (thread for member in (process, *process.children()) for thread in member.threads())
        return sum(psutil.Process(thread.id).num_ctx_switches().voluntary for thread in threads)

    initial_count = count_wakeups()
    elapsed_seconds = measure_seconds(workload)
    return (count_wakeups() - initial_count) / elapsed_seconds


def measure_cpu_percent(process: psutil.Process, workload: Callable[[], object]) -> float:
    """Returns the CPU use of `process` and its children during `workload`, in percent of one core."""
    process_tree = [process, *process.children()]

    def read_cpu_seconds() -> float:
        # Read Linux's per-process CPU clock, since the usual counters have a resolution of 10 ms.
        return sum(time.clock_gettime(~member.pid << 3 | 2) for member in process_tree)

    initial_cpu_seconds = read_cpu_seconds()
    elapsed_seconds = measure_seconds(workload)
    return 100 * (read_cpu_seconds() - initial_cpu_seconds) / elapsed_seconds
