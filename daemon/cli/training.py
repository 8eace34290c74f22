"""Commands that work on labeled data sets: `train` and `evaluate`."""

import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...config.paths import Home
from ...models.core import registry
from ...models.core.errors import StillmeError
from ..events.describe import escape_unprintable
from .console import print_result
from .options import (
    Subparsers,
    add_columns_option,
    add_command,
    parse_nonnegative_int,
    parse_positive_int,
    validate_output_path,
)

if TYPE_CHECKING:
    from ...collectors.readers.datasets import LabeledData
    from ...models.core.dataset import Dataset
    from ...models.evaluation.report import ErrorRateRow, MetricRow
    from ...models.scoring.bundle import ModelCard
    from ...models.scoring.model import Model
    from ..offline.takeover.mouse_protocol import RealWorkResult, SameDeskResult, VisitStatistics
    from ..offline.takeover.typing_protocol import (
        DetectionStatistics,
        FalseAlarmStatistics,
        TypingTakeoverResult,
    )
    from ..offline.takeover.working_day import WorkingDayResult

type _TrainingResult = tuple[bytes, Mapping[str, float]]
"""The model file's contents, and the EER in percent on the validation subjects of each data set."""
type _EvaluationResult = tuple[list[str], list[ErrorRateRow | MetricRow]]
"""Heading lines that describe the model, and the result rows."""
type _ModelAndDataset = tuple[Model, Dataset]

# The sets that are paired into chimeric subjects, unless --sets names a pen set and then a voice set.
_CHIMERA_SETS = {"pen": "iam_ondb", "voice": "librispeech"}
# The typists who are paired with mouse users into chimeric subjects. They all used the same keyboard.
_CHIMERA_TYPING_SET = "bbmas"
# The only public set in which the same subjects provide two modalities.
_FUSION_SET, _FUSION_MODALITIES = "bbmas", ("keystroke", "gait")
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_PIPED_TABLE_WIDTH = 150
_METRIC_COLUMNS: dict[str, Callable[[Any], object]] = {
    "Data": lambda row: escape_unprintable(row.dataset),
    "Metric": lambda row: escape_unprintable(row.name),
    "Value": lambda row: f"{row.value:g} {row.unit}",
}
_ERROR_RATE_COLUMNS: dict[str, Callable[[Any], object]] = {
    "Data": lambda row: escape_unprintable(row.dataset),
    "People": lambda row: row.people,
    "Protocol": lambda row: row.protocol,
    "Enroll": lambda row: row.enrol,
    "Test": lambda row: row.test,
    "Score": lambda row: row.score,
    "EER %": lambda row: f"{row.eer:.2f}",
    "95% interval": lambda row: row.eer_interval and "{:.2f}-{:.2f}".format(*row.eer_interval),
    "Cllr (min)": lambda row: None if row.cllr is None else f"{row.cllr:.3f} ({row.minimum_cllr:.3f})",
}


def add_commands(commands: Subparsers) -> None:
    _add_train_parser(commands)
    _add_evaluate_parser(commands)


def _add_dataset_options(parser: ArgumentParser, *extra_modalities: str) -> None:
    parser.add_argument("modality", type=str.lower, choices=(*registry.MODALITIES, *extra_modalities))
    add_columns_option(parser)
    parser.add_argument(
        "--data",
        type=Path,
        default=os.environ.get("STILLME_DATA"),
        metavar="PATH",
        help="a table, a directory per person, or a collection of those (default: $STILLME_DATA)",
    )
    parser.add_argument(
        "--sets", nargs="+", default=(), metavar="NAME", help="use only these sets of a collection"
    )
    parser.add_argument(
        "--arch",
        choices=registry.ARCHITECTURES,
        default="default",
        help="stillme's architecture, or the paper's",
    )


def load_labeled_data(arguments: Namespace, modality: str, set_names: list[str] | None = None) -> LabeledData:
    """Reads the data sets of `modality` in --data: those in `set_names`, or else in --sets, or else all."""
    from ...collectors.readers.datasets import read_labeled_data
    from ...collectors.readers.key_names import parse_column_options
    from ..store.keys import load_key

    if not arguments.data:
        raise StillmeError("no data was given; pass --data PATH or set STILLME_DATA")
    return read_labeled_data(
        arguments.data,
        modality,
        lambda: load_key(Home.from_environment()),
        set_names or arguments.sets,
        parse_column_options(arguments.columns),
    )


def select_evaluation_subjects(
    arguments: Namespace, dataset: Dataset, data: LabeledData, card: ModelCard
) -> Dataset:
    """Returns the test or the validation subjects of `dataset`, as --people selects."""
    select_subjects = _select_test_subjects if arguments.people == "test" else _select_validation_subjects
    return select_subjects(dataset, data, card)


def _select_test_subjects(dataset: Dataset, data: LabeledData, card: ModelCard) -> Dataset:
    """Selects the test subjects of `data`, or else of `card`, or else all; never one the model has seen."""
    source = card.sources.get(dataset.name)
    if data.test_subjects is not None:
        dataset = dataset.select_subjects(set(data.test_subjects.get(dataset.name, ())))
    elif source and source.test:
        dataset = dataset.select_subjects(set(source.test))
    return dataset.exclude_subjects(source.training + source.validation) if source else dataset


def _select_validation_subjects(dataset: Dataset, data: LabeledData, card: ModelCard) -> Dataset:
    """Selects the subjects who are neither in the model's training set nor reserved for testing."""
    source = card.sources.get(dataset.name)
    dataset = dataset.exclude_subjects((data.test_subjects or {}).get(dataset.name, ()))
    return dataset.exclude_subjects(source.training + source.test) if source else dataset


def _load_model(modality: str, path: Path | None, architecture: str) -> Model:
    """Loads the bundle at `path`, or the shipped one if `path` is None."""
    from ...models.scoring.bundle import read_bundle
    from ...models.scoring.model import Model

    return Model(read_bundle(modality, path, architecture))


def _load_chimera_inputs(arguments: Namespace, *, use_test_subjects: bool) -> list[_ModelAndDataset]:
    """Returns the shipped model and the subjects for pen, and then for voice."""
    if len(arguments.sets) not in (0, 2):
        raise StillmeError("--sets must name a pen set and then a voice set")
    select_subjects = _select_test_subjects if use_test_subjects else _select_validation_subjects
    inputs = []
    for modality, set_name in zip(_CHIMERA_SETS, arguments.sets or _CHIMERA_SETS.values(), strict=True):
        model = _load_model(modality, None, arguments.arch)
        data = load_labeled_data(arguments, modality, [set_name])
        inputs.append((model, select_subjects(data.datasets[0], data, model.bundle.card)))
    return inputs


@contextmanager
def _require_extra(extra: str) -> Iterator[None]:
    """Turns a missing module into an error that says how to install the optional dependencies `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise StillmeError(
            f"this command needs {error.name}. In a checkout of stillme, run: pip install '.[{extra}]'"
        ) from None


def _add_train_parser(commands: Subparsers) -> None:
    parser = add_command(commands, "train", _run_training, "build a model bundle from user-labeled data")
    _add_dataset_options(parser, registry.CHALLENGE, registry.VAD_MODEL_NAME)
    parser.add_argument("--out", type=Path, metavar="FILE", help="default: MODALITY-ARCH.bundle")
    parser.add_argument("--seed", type=parse_nonnegative_int, default=0)
    parser.add_argument("--steps", type=parse_positive_int, help="default: as for the shipped model")
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: cuda if available")


def _run_training(arguments: Namespace) -> None:
    from ...config.files import write_atomically

    train, default_name = {
        registry.CHALLENGE: (_fit_challenge_fusion, f"{registry.CHALLENGE}-{arguments.arch}.json"),
        registry.VAD_MODEL_NAME: (_train_voice_activity_detector, f"{registry.VAD_MODEL_NAME}.onnx"),
    }.get(arguments.modality, (_train_bundle, f"{arguments.modality}-{arguments.arch}.bundle"))
    output_path = arguments.out or Path(default_name)
    validate_output_path(output_path, lambda existing: existing.suffix == Path(default_name).suffix)
    with _require_extra("train"):
        contents, validation_eers = train(arguments)
    write_atomically(output_path, contents)
    lines = (f"  {name}: {eer}% EER on validation people" for name, eer in validation_eers.items())
    result = {"bundle": str(output_path), "validation_eer": validation_eers}
    print_result(arguments, result, f"Wrote {output_path}", *lines)


def _train_bundle(arguments: Namespace) -> _TrainingResult:
    from ...models.training import trainer

    data = load_labeled_data(arguments, arguments.modality)
    bundle = trainer.train_model(
        registry.get_modality(arguments.modality),
        data.datasets,
        _get_held_out_subjects(data, arguments.modality),
        architecture=arguments.arch,
        seed=arguments.seed,
        steps=arguments.steps,
        device=arguments.device,
        command=_format_training_command(arguments),
    )
    return bundle.encode(), bundle.card.validation_eer


def _fit_challenge_fusion(arguments: Namespace) -> _TrainingResult:
    from ...models.spoken_handwriting.evaluation import fit_fusion_model

    pen, voice = _load_chimera_inputs(arguments, use_test_subjects=False)
    fusion = fit_fusion_model(pen, voice, seed=arguments.seed, command=_format_training_command(arguments))
    return fusion.encode(), {}


def _train_voice_activity_detector(arguments: Namespace) -> _TrainingResult:
    from ...models.voice.detector_training import train_detector

    data = load_labeled_data(arguments, "voice")
    held_out_subjects = _get_held_out_subjects(data, "voice")
    datasets = [
        dataset.exclude_subjects(held_out_subjects.get(dataset.name, ())) for dataset in data.datasets
    ]
    return train_detector(datasets, steps=arguments.steps, seed=arguments.seed), {}


def _get_held_out_subjects(data: LabeledData, modality: str) -> dict[str, list[str]]:
    """Returns the test subjects of each set: those listed in `data`, or else those of the shipped model."""
    from ...models.scoring.bundle import read_bundle

    if data.test_subjects is not None:
        return data.test_subjects
    # A new modality has no shipped model yet.
    with suppress(FileNotFoundError):
        return {name: source.test for name, source in read_bundle(modality).card.sources.items()}
    return {}


def _format_training_command(arguments: Namespace) -> str:
    """Returns the command line that reproduces this run, without the machine-specific paths."""
    options = {"arch": arguments.arch, "seed": arguments.seed, "steps": arguments.steps}
    options["sets"] = " ".join(arguments.sets) or None
    formatted_options = (f"--{name} {value}" for name, value in options.items() if value is not None)
    return " ".join(["stillme train", arguments.modality, *formatted_options])


def _add_evaluate_parser(commands: Subparsers) -> None:
    parser = add_command(commands, "evaluate", _run_evaluation, "measure a model bundle's error rates")
    _add_dataset_options(parser, registry.CHALLENGE, registry.FUSION, registry.TAKEOVER)
    parser.add_argument("--model", type=Path, metavar="FILE", help="default: the shipped model")
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="draw DET curves, or the takeover trade-off"
    )
    parser.add_argument("--people", choices=("test", "validation"), default="test", help="tune on validation")


def _run_evaluation(arguments: Namespace) -> None:
    if arguments.plot:
        validate_output_path(arguments.plot, lambda existing: existing.suffix.lower() in _PLOT_SUFFIXES)
        if arguments.plot.suffix.lower() not in _PLOT_SUFFIXES:
            raise StillmeError(f"{arguments.plot}: the plot's name must end in {', '.join(_PLOT_SUFFIXES)}")
    with _require_extra("evaluate"):
        if arguments.modality == registry.TAKEOVER:
            _evaluate_takeover(arguments)
            return
        # Imported first, so that a missing dependency is reported before the slow evaluation.
        from ...models.evaluation.det import plot_det

        evaluators = {registry.CHALLENGE: _evaluate_challenge, registry.FUSION: _evaluate_fusion}
        heading, rows = evaluators.get(arguments.modality, _evaluate_bundle)(arguments)
        if arguments.json:
            for row in rows:
                print_result(
                    arguments, {name: value for name, value in asdict(row).items() if name != "curve"}
                )
        else:
            _print_result_tables(heading, rows)
        if arguments.plot:
            plot_det(rows, f"{arguments.modality}, {arguments.arch} model", arguments.plot)


def _evaluate_bundle(arguments: Namespace) -> _EvaluationResult:
    from ...collectors.readers.recording import read_recording
    from ...models.evaluation.report import ErrorRateRow, load_evaluation

    model = _load_model(arguments.modality, arguments.model, arguments.arch)
    evaluate, data = load_evaluation(arguments.modality), load_labeled_data(arguments, arguments.modality)
    card = model.bundle.card
    rows: list[ErrorRateRow | MetricRow] = []
    for full_dataset in data.datasets:
        dataset = select_evaluation_subjects(arguments, full_dataset, data, card)
        if dataset.subjects:
            print(
                escape_unprintable(f"measuring {dataset.name}: {len(dataset.subjects)} people"),
                file=sys.stderr,
            )
            rows += evaluate(model, dataset)
    if not any(isinstance(row, ErrorRateRow) for row in rows):
        raise StillmeError(
            f"{arguments.data}: nothing to measure; expected at least two people whom the model has not "
            "seen, each with enough data to enroll and to test (docs/accuracy.md)"
        )
    if data.noise_paths:
        from ...models.voice.evaluation import measure_false_speech_rate

        rows += measure_false_speech_rate(
            {path.stem: partial(read_recording, path, bytes) for path in data.noise_paths}
        )
    credit_lines = (f"  {name}: {source.credit} ({source.terms})" for name, source in card.sources.items())
    return [f"Model: {card.command}. Training data:", *credit_lines], rows


def _evaluate_fusion(arguments: Namespace) -> _EvaluationResult:
    from ...models.evaluation.fusion import evaluate_fusion
    from ...models.gait.evaluation import WALKING_ACTIVITY

    inputs = []
    for modality in _FUSION_MODALITIES:
        model = _load_model(modality, None, arguments.arch)
        data = load_labeled_data(arguments, modality, arguments.sets[:1] or [_FUSION_SET])
        inputs.append(
            (model, select_evaluation_subjects(arguments, data.datasets[0], data, model.bundle.card))
        )
    typing_input, (gait_model, gait_dataset) = inputs
    walking_dataset = gait_dataset.select_activity(WALKING_ACTIVITY)
    rows: list[ErrorRateRow | MetricRow] = list(
        evaluate_fusion(inputs, f"{gait_dataset.name}, whole sessions")
    )
    if walking_dataset.has_spans:
        rows += evaluate_fusion(
            [typing_input, (gait_model, walking_dataset)], f"{gait_dataset.name}, labelled walking"
        )
    return [f"The shipped {' and '.join(_FUSION_MODALITIES)} models, fused"], rows


def _evaluate_challenge(arguments: Namespace) -> _EvaluationResult:
    from ...models.spoken_handwriting import evaluation
    from ...models.spoken_handwriting.challenge import read_fusion

    fusion = read_fusion(arguments.model, arguments.arch)
    pen, voice = _load_chimera_inputs(arguments, use_test_subjects=arguments.people == "test")
    return [f"Model: {fusion.command}, on {fusion.fitted_on}"], list(evaluation.evaluate(fusion, pen, voice))


def _print_result_tables(heading: Sequence[str], rows: Sequence[ErrorRateRow | MetricRow]) -> None:
    """Prints one table for each value of `row.table`, without the columns that are empty."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    from ...models.evaluation.report import ErrorRateRow

    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _PIPED_TABLE_WIDTH
    console.print(*map(escape_unprintable, heading), sep="\n")
    for title in dict.fromkeys(row.table for row in rows):
        table_rows = [row for row in rows if row.table == title]
        all_columns = _ERROR_RATE_COLUMNS if isinstance(table_rows[0], ErrorRateRow) else _METRIC_COLUMNS
        columns = {
            header: format_cell
            for header, format_cell in all_columns.items()
            if any(format_cell(row) is not None for row in table_rows)
        }
        table = Table(
            *columns, title=f"\n{title}", title_justify="left", box=box.SIMPLE_HEAD, show_edge=False
        )
        for row in table_rows:
            table.add_row(*(str(format_cell(row) or "") for format_cell in columns.values()))
        console.print(table)
    console.print(
        "\nSizes without a unit are windows. All people share one threshold; "
        "intervals are bootstrapped over people."
    )
    console.print("Most public sets have one day and one device per person: expect more errors in use.")


def _evaluate_takeover(arguments: Namespace) -> None:
    from ..offline.takeover.mouse_protocol import evaluate_mouse_takeover
    from ..offline.takeover.plot import plot_trade_off
    from ..offline.takeover.typing_protocol import MIN_KEYSTROKES, evaluate_typing_takeover
    from ..offline.takeover.working_day import evaluate_working_days

    typing_inputs, mouse_inputs = _load_takeover_inputs(arguments)
    typing_results: list[TypingTakeoverResult] = []
    for model, dataset in typing_inputs:
        for typing_result in evaluate_typing_takeover(model, dataset):
            print_result(arguments, typing_result, *_format_typing_result(typing_result))
            typing_results.append(typing_result)
    chimera_inputs = [
        (model, dataset) for model, dataset in typing_inputs if dataset.name == _CHIMERA_TYPING_SET
    ]
    has_mouse_results = False
    for mouse_input in mouse_inputs:
        for mouse_result in evaluate_mouse_takeover(*mouse_input):
            print_result(arguments, mouse_result, *_format_mouse_result(mouse_result))
            has_mouse_results = True
        for typing_input in chimera_inputs:
            for day_result in evaluate_working_days(typing_input, mouse_input):
                print_result(arguments, day_result, *_format_working_day_result(day_result))
    if not typing_results and not has_mouse_results:
        raise StillmeError(f"{arguments.data}: needs two unseen people with {MIN_KEYSTROKES:,} keystrokes")
    if arguments.plot:
        plot_trade_off(typing_results, arguments.plot)


def _load_takeover_inputs(arguments: Namespace) -> list[list[_ModelAndDataset]]:
    """Returns two lists of (model, subjects): one for the keystroke sets and one for the mouse sets."""
    from ...models.scoring.bundle import read_bundle_file

    if not (arguments.data and (arguments.data / "mouse").is_dir()) or arguments.arch != "default":
        return [_load_modality_inputs(arguments, "keystroke", arguments.sets, arguments.model), []]
    is_mouse_model = arguments.model and read_bundle_file(arguments.model).card.modality == "mouse"
    custom_model_paths = {"mouse" if is_mouse_model else "keystroke": arguments.model}
    available_mouse_sets = {path.stem for path in (arguments.data / "mouse").iterdir()}
    requested_sets = {
        "keystroke": [name for name in arguments.sets if name not in available_mouse_sets],
        "mouse": [name for name in arguments.sets if name in available_mouse_sets],
    }
    return [
        _load_modality_inputs(arguments, modality, set_names, custom_model_paths.get(modality))
        if (arguments.data / modality).is_dir() and (set_names or not arguments.sets)
        else []
        for modality, set_names in requested_sets.items()
    ]


def _load_modality_inputs(
    arguments: Namespace, modality: str, set_names: list[str], model_path: Path | None
) -> list[_ModelAndDataset]:
    model = _load_model(modality, model_path, arguments.arch)
    data = load_labeled_data(arguments, modality, set_names)
    return [
        (model, select_evaluation_subjects(arguments, dataset, data, model.bundle.card))
        for dataset in data.datasets
    ]


def _format_typing_result(result: TypingTakeoverResult) -> Iterator[str]:
    enrollment_note = f" ({result.not_enrolled} more could not enroll)" if result.not_enrolled else ""
    yield (
        f"{result.dataset}{', another day' * result.another_day}, {result.sensitivity}: "
        f"{result.people} people{enrollment_note}, {result.owner_keystrokes:,} keystrokes"
    )
    rows = {
        "False alarms per 100,000": _format_false_alarms(result.false_alarms),
        "  with a 30 s pause in 300": result.false_alarms_with_pauses
        and _format_false_alarms(result.false_alarms_with_pauses),
        "Intruder after 30 s": _format_detection(result.after_a_pause),
        "  at once": _format_detection(result.at_once),
        "  after all the owner's typing": result.after_all_the_owners_typing
        and _format_detection(result.after_all_the_owners_typing),
        "Visits of 85 keystrokes": result.short_visits_caught is not None
        and f"{result.short_visits_caught}% caught",
        **{
            f"Keyboard: {name}": f"{trial.strangers_caught} of {trial.pairs} impostors caught in 600 "
            f"keystrokes, {trial.owners_accused} owners with a false alarm"
            for name, trial in (result.keyboards or {}).items()
        },
        "EER, ordered, one window": result.ordered_eer is not None and f"{result.ordered_eer}%",
    }
    yield from _format_labeled_rows(rows)


def _format_false_alarms(alarms: FalseAlarmStatistics) -> str:
    return (
        f"{alarms.per_100k} (95% interval {alarms.interval[0]} to {alarms.interval[1]}); "
        f"{alarms.count} in total, {alarms.owners} owners affected; "
        f"{alarms.time_suspect}% of typing in suspect"
    )


def _format_detection(detection: DetectionStatistics) -> str:
    return (
        f"median {detection.median_keystrokes or 'never'} keystrokes, "
        f"90% by {detection.keystrokes_90th_percentile or 'never'}; "
        f"within 250 {detection.caught_within_250}%, 500 {detection.caught_within_500}%; "
        f"never {detection.never_caught}%; learned {detection.learnt}%"
    )


def _format_mouse_result(result: SameDeskResult | RealWorkResult) -> Iterator[str]:
    from ..offline.takeover.mouse_protocol import SameDeskResult

    if isinstance(result, SameDeskResult):
        yield f"{result.dataset}, mouse, same desk, after five idle minutes: {result.people} people"
        rows = {"Owners": _format_visits(result.owners), "Impostors": _format_visits(result.strangers)}
    else:
        yield f"{result.dataset}, mouse, real work: {result.people} people, {result.hours} hours of use"
        rows = {
            "False alarms per 40 hours": f"{result.false_alarms_per_40_hours}; "
            f"{result.false_alarms} in total",
            "Owners' time": f"{result.time_trusted}% trusted, {result.time_suspect}% suspect",
            "Intruders' sessions": _format_visits(result.intruders),
        }
    yield from _format_labeled_rows(rows)


def _format_working_day_result(result: WorkingDayResult) -> Iterator[str]:
    yield (
        f"{result.dataset}, simulated days, {result.enrolled}: "
        f"{result.people} people, {result.hours} hours of use"
    )
    owner_text = (
        f"{result.coverage}% trusted, {result.time_suspect}% suspect; {result.false_alarms} false alarms"
    )
    intruder_rows = {
        f"Intruder who {behavior}": f"median {intruder.median_seconds or 'never'} s; "
        f"{_format_visits(intruder.visits)}"
        for behavior, intruder in result.intruders.items()
    }
    yield from _format_labeled_rows({"Owners' time": owner_text, **intruder_rows})


def _format_visits(visits: VisitStatistics) -> str:
    return (
        f"of {visits.count}, untrusted {visits.untrusted}% "
        f"({visits.untrusted_within_a_minute}% in a minute), "
        f"doubted {visits.doubted}%, ever trusted {visits.ever_trusted}%"
    )


def _format_labeled_rows(rows: Mapping[str, object]) -> Iterator[str]:
    """Yields an aligned line for each truthy value in `rows`, and then an empty line."""
    yield from (f"  {label:<34} {text}" for label, text in rows.items() if text)
    yield ""
