"""Runs the test steps on each named desktop, and prints the results as a Markdown table."""

import sys
import tempfile
import time
import traceback
from pathlib import Path

import payload
from desktops import DESKTOPS
from guest import Guest
from images import build_guest_image
from session import Session
from steps import STEPS, NotApplicableError


def run_steps(session, steps=STEPS):
    """Returns each step's result. Continues with the remaining steps after a failure."""
    results = []
    for step in steps:
        start_time = time.monotonic()
        try:
            step(session)
            results.append("yes")
        except NotApplicableError:
            results.append("")
        except AssertionError, LookupError, ValueError:
            traceback.print_exc()
            session.guest.save_screenshot(step.__name__)
            results.append("FAILED")
        print(
            f"{results[-1]:<7}{step.__doc__} ({time.monotonic() - start_time:.0f} s)",
            file=sys.stderr,
            flush=True,
        )
    return results


def main(names):
    if unknown_names := set(names) - DESKTOPS.keys():
        sys.exit(f"unknown desktop {', '.join(unknown_names)}; expected one of: {', '.join(DESKTOPS)}")
    output_directory = Path(tempfile.mkdtemp(prefix="stillme-desktop-"))
    payload_disk, columns = payload.build_payload_disk(output_directory), []
    for name in names:
        (output_directory / name).mkdir()
        print(
            f"{name}: saving the console log and failure screenshots in {output_directory / name}",
            file=sys.stderr,
        )
        guest = Guest(build_guest_image(name, DESKTOPS[name]), payload_disk, output_directory / name)
        try:
            columns.append(run_steps(Session(guest, DESKTOPS[name])))
        finally:
            guest.stop()
    payload_disk.unlink()
    print(f"| Step | {' | '.join(names)} |\n{'|---' * (len(names) + 1)}|")
    for step, *results in zip(STEPS, *columns, strict=True):
        print(f"| {step.__doc__} | {' | '.join(results)} |")
    return any("FAILED" in results for results in columns)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(DESKTOPS)))
