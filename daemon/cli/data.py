"""Commands that list, delete and archive stored data, and that record, replay and compare recordings."""

import sys
from argparse import Namespace
from functools import partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from msgspec.structs import replace

from ...config.paths import Home
from ...models.core.errors import StillmeError
from ...models.core.registry import MODALITIES
from ..control.commands import Export, Forget, Import, Record
from ..events.describe import escape_unprintable
from .console import get_event_format, print_event, print_result, prompt_yes_no
from .control import require_authorization, send_with_confirmation
from .options import (
    RECORDING_LIST_OPTIONS,
    Subparsers,
    add_columns_option,
    add_command,
    add_format_option,
    parse_positive_float,
    parse_positive_int,
    validate_output_path,
)
from .settings import require_usable_sensors

if TYPE_CHECKING:
    from ..store.archive import ArchiveContents

_MIN_PASSPHRASE_LENGTH = 10


def add_commands(commands: Subparsers) -> None:
    _add_store_parsers(commands)
    _add_archive_parsers(commands)
    _add_record_parser(commands)
    _add_replay_parser(commands)
    _add_compare_parser(commands)


def _add_store_parsers(commands: Subparsers) -> None:
    add_command(commands, "data", _list_stored_data, "list everything that is stored")
    forget = add_command(commands, "forget", _delete_stored_data, "delete one modality's data, or all")
    forget.add_argument("modality", nargs="?", type=str.lower, choices=MODALITIES)
    forget.add_argument("--yes", action="store_true", help="do not ask first")


def _list_stored_data(arguments: Namespace) -> None:
    from ..store.consent import read_consent_records
    from ..store.inventory import list_stored_files

    home = Home.from_environment()
    for path, description in list_stored_files(home).items():
        size_bytes = path.stat().st_size
        result = {"file": str(path), "bytes": size_bytes, "holds": description}
        print_result(arguments, result, f"{size_bytes:>11,}  {path}: {description}")
    for sensor, consent in read_consent_records(home).items():
        line = f"Consent to {sensor} was {'given' if consent.enabled else 'withheld'} at {consent.time}"
        print_result(arguments, {"sensor": sensor, "consent": consent}, line)


def _delete_stored_data(arguments: Namespace) -> None:
    home, modality = Home.from_environment(), arguments.modality
    description = (
        f"the {modality} signature and its events"
        if modality
        else "all signatures, history, consent and pairings, and the key to your encrypted recordings"
    )
    require_authorization(home, Forget(modality))
    if not arguments.yes and not prompt_yes_no(f"Delete {description}?", "forget --yes"):
        raise StillmeError("nothing was deleted")
    send_with_confirmation(home, Forget(modality))
    print_result(arguments, {"forgot": modality or "everything"}, f"Deleted {description}.")


def _add_archive_parsers(commands: Subparsers) -> None:
    export_parser = add_command(
        commands, "export", _export_data, "archive signatures, history and settings under a passphrase"
    )
    import_parser = add_command(commands, "import", _import_data, "restore an exported archive")
    for parser in (export_parser, import_parser):
        parser.add_argument("file", type=Path, metavar="FILE")
        parser.add_argument(
            "--passphrase-file", type=Path, metavar="FILE", help="default: prompt, or read standard input"
        )
    import_parser.add_argument("--replace", action="store_true", help="overwrite the existing signatures")


def _export_data(arguments: Namespace) -> None:
    from ..control.file_commands import export_archive

    require_authorization(home := Home.from_environment(), Export())
    _reject_existing_file(arguments.file)
    validate_output_path(arguments.file, lambda _path: False)
    passphrase = _read_passphrase(arguments.passphrase_file, is_new=True)
    contents, event_count = export_archive(
        home, arguments.file, passphrase, partial(send_with_confirmation, home)
    )
    _print_archive_summary(arguments, "Exported", contents, event_count)


def _import_data(arguments: Namespace) -> None:
    from ..control.file_commands import import_archive

    require_authorization(home := Home.from_environment(), Import())
    passphrase = _read_passphrase(arguments.passphrase_file, is_new=False)
    archive, notes = import_archive(
        home, arguments.file, passphrase, partial(send_with_confirmation, home), replace=arguments.replace
    )
    # The JSON result omits the notes, so they go to standard error.
    if arguments.json:
        for note in notes:
            print(escape_unprintable(note), file=sys.stderr)
    notes.append("Consent and pairings are not imported; enable each sensor on this computer.")
    _print_archive_summary(arguments, "Imported", archive.contents, archive.event_count, *notes)


def _reject_existing_file(path: Path) -> None:
    if path.exists():
        raise StillmeError(f"{path} already exists; choose another name")


def _read_passphrase(path: Path | None, *, is_new: bool) -> str:
    """Reads the passphrase from `path` or standard input. If `is_new`, a terminal has to enter it twice."""
    from getpass import getpass

    if path:
        passphrase = path.read_text(encoding="utf-8-sig", errors="replace").rstrip("\n")
    elif not sys.stdin.isatty():
        passphrase = sys.stdin.readline().rstrip("\r\n")
    else:
        passphrase = getpass("Passphrase: ")
        if is_new and getpass("Again: ") != passphrase:
            raise StillmeError("the passphrases differ")
    if is_new and len(passphrase) < _MIN_PASSPHRASE_LENGTH:
        raise StillmeError(f"the passphrase needs {_MIN_PASSPHRASE_LENGTH} characters or more")
    return passphrase


def _print_archive_summary(
    arguments: Namespace, verb: str, contents: ArchiveContents, event_count: int, *notes: str
) -> None:
    modalities = list(contents.signatures)
    result = {"file": str(arguments.file), "signatures": modalities, "events": event_count}
    line = f"{verb} {event_count:,} events and these signatures: {', '.join(modalities) or 'none'}."
    print_result(arguments, result, line, *notes)


def _add_record_parser(commands: Subparsers) -> None:
    parser = add_command(commands, "record", _record_samples, "capture the enabled sensors into a new file")
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.add_argument(
        "--plaintext", action="store_true", help="do not encrypt; gzipped if FILE ends in .gz"
    )
    parser.add_argument(
        "--duration", type=parse_positive_float, metavar="SECONDS", help="default: until Ctrl-C"
    )


def _record_samples(arguments: Namespace) -> None:
    from ...collectors import clock
    from ...collectors.readers.native import open_native_writer
    from ...models.core.samples import Sample
    from ..control.local_host import open_installation
    from ..service.process import run_until_stopped
    from ..store.keys import load_or_create_key
    from .capture import capture

    installation = open_installation(home := Home.from_environment())
    require_authorization(home, Record())
    _reject_existing_file(arguments.file)
    sensors = require_usable_sensors(installation.settings, home)
    key = None if arguments.plaintext else load_or_create_key(home)
    send_with_confirmation(home, Record())
    start_time, sample_count = round(clock.now(), 3), 0
    with open_native_writer(arguments.file, key) as writer:

        def write_sample(sample: Sample) -> None:
            nonlocal sample_count
            sample_count += 1
            writer(replace(sample, t=round(sample.t - start_time, 6)))

        encryption_note = "unencrypted, passwords included" if key is None else "encrypted"
        print(f"Recording {' and '.join(sensors)}, {encryption_note}. Ctrl-C stops.", file=sys.stderr)
        run_until_stopped(
            capture(
                installation,
                sensors,
                write_sample,
                arguments.duration,
                writer.flush,
                arguments.create_collector,
            )
        )
    result = {"file": str(arguments.file), "samples": sample_count, "encrypted": key is not None}
    print_result(arguments, result, f"Wrote {sample_count:,} samples to {arguments.file}.")


def _add_replay_parser(commands: Subparsers) -> None:
    parser = add_command(
        commands, "replay", _replay_recordings, "score recordings against the stored signatures"
    )
    add_format_option(parser)
    add_columns_option(parser)
    parser.add_argument("recordings", **RECORDING_LIST_OPTIONS)
    parser.add_argument("--report", type=Path, metavar="FILE", help="also write a page with the timeline")
    parser.add_argument(
        "--speed", type=parse_positive_float, help="multiple of real time (default: unlimited)"
    )
    parser.add_argument(
        "--expect",
        choices=("trusted", "untrusted"),
        help="exit with 1 unless each recording has this outcome",
    )
    parser.add_argument(
        "--within", type=parse_positive_float, metavar="SECONDS", help="a deadline for --expect untrusted"
    )


def _replay_recordings(arguments: Namespace) -> int:
    from ...config.files import write_atomically
    from ..dashboard.report import EventDigest, is_report_file, render_report
    from ..offline.replay import Replay, load_enrolled_signatures, pace_samples
    from ..store.installation import Installation

    if arguments.within and arguments.expect != "untrusted":
        raise StillmeError("--within requires --expect untrusted")
    installation = Installation.from_directory(columns=arguments.columns)
    signatures, sequence_numbers = load_enrolled_signatures(installation), count(1)
    has_failed, digests = False, []
    if arguments.report:
        validate_output_path(arguments.report, is_report_file)
    for path in arguments.recordings:
        samples = installation.read_recording(path)
        samples = pace_samples(samples, arguments.speed) if arguments.speed else samples
        replay = Replay(path, samples, signatures, installation.settings, sequence_numbers)
        if not get_event_format(arguments):
            print(escape_unprintable(path))
        digests.append((path, digest := EventDigest()))
        for event in replay:
            if arguments.report:
                digest.add(event)
            print_event(arguments, event, lambda event: f"{event.t:10.1f} s")
        if arguments.expect and (
            failure := replay.find_unmet_expectation(arguments.expect, arguments.within)
        ):
            has_failed = True
            print(escape_unprintable(failure), file=sys.stderr)
        elif not replay.score_count:
            warning = f"{path}: no full window of an enrolled modality, so no scores"
            print(escape_unprintable(warning), file=sys.stderr)
    if arguments.report:
        write_atomically(arguments.report, render_report(digests))
    return int(has_failed)


def _add_compare_parser(commands: Subparsers) -> None:
    parser = add_command(commands, "compare", _print_comparisons, "score recordings against each other")
    add_columns_option(parser)
    parser.add_argument("--enroll", required=True, help="one recording per person", **RECORDING_LIST_OPTIONS)
    parser.add_argument("--probe", required=True, help="recordings to score", **RECORDING_LIST_OPTIONS)
    parser.add_argument(
        "--pool", type=_parse_pool_size, default=1, metavar="N", help="windows per score, or `all`"
    )


def _parse_pool_size(text: str) -> int | Literal["all"]:
    return "all" if text.lower() == "all" else parse_positive_int(text)


def _print_comparisons(arguments: Namespace) -> None:
    from ..offline.compare import compare_recordings
    from ..store.installation import Installation

    installation = Installation.from_directory(columns=arguments.columns)
    unscored_probes = dict.fromkeys(arguments.probe)
    for comparison in compare_recordings(installation, arguments.enroll, arguments.probe, arguments.pool):
        unscored_probes.pop(comparison.probe, None)
        line = (
            f"{comparison.llr:+7.2f}  {comparison.modality} window {comparison.window} "
            f"of {comparison.probe} against {comparison.signature}"
        )
        print_result(arguments, comparison, line)
    if unscored_probes:
        message = f"{', '.join(unscored_probes)}: too few full windows of an enrolled modality to score"
        if unscored_probes.keys() == set(arguments.probe):
            raise StillmeError(message)
        print(escape_unprintable(message), file=sys.stderr)
