"""Runs the named benchmarks, or all of them, each in a separate process."""

import subprocess
import sys
from argparse import ArgumentParser

BENCHMARK_NAMES = ("interfaces", "live", "encoders", "gmm", "week", "dashboard", "fleet")

parser = ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", metavar="PART", help=", ".join(BENCHMARK_NAMES))
for name in parser.parse_args().names or BENCHMARK_NAMES:
    if name not in BENCHMARK_NAMES:
        parser.error(f"unknown benchmark {name!r}; expected one of: {', '.join(BENCHMARK_NAMES)}")
    print(f"\n{name}", flush=True)
    subprocess.run([sys.executable, "-m", f"{__package__}.{name}"], check=True)
