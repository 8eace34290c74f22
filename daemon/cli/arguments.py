"""Assembles the argument parser from the command groups, and implements `stillme completion`."""

from argparse import ArgumentParser, Namespace
from importlib import import_module

from .. import __version__
from .options import Subparsers, add_command

# The modules that have an `add_commands` function, in the order of `--help`, and the commands of each.
COMMAND_GROUPS = {
    "setup": ("setup", "doctor", "allow"),
    "service": ("run", "service", "demo", "dashboard"),
    "monitoring": ("status", "check", "follow", "watch", "history"),
    "control": ("pause", "resume", "guest", "readiness", "arm", "disarm", "confirm", "recover", "answer"),
    "settings": ("sensors", "config", "pair", "unpair"),
    "enrollment": ("enroll", "challenge", "profiles", "rollback"),
    "data": ("data", "forget", "export", "import", "record", "replay", "compare"),
    "outputs": ("outputs", "fleet"),
    "training": ("train", "evaluate"),
}


def build_parser(command: str | None = None) -> ArgumentParser:
    """Builds the parser. If `command` is in COMMAND_GROUPS, only its group is imported and added."""
    parser = ArgumentParser(
        prog="stillme",
        description="Keeps checking that the person at this computer is still its owner.",
        epilog="Exit status: 0 success, 1 an expectation failed, 2 bad usage or input, or a refusal.",
    )
    parser.add_argument("--version", action="version", version=f"stillme {__version__}")
    parser.set_defaults(json=False)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    selected_groups = [group for group, names in COMMAND_GROUPS.items() if command in names]
    for group in selected_groups or COMMAND_GROUPS:
        import_module(f".{group}", __package__).add_commands(commands)
    if not selected_groups:
        _add_completion_parser(commands)
    return parser


def _add_completion_parser(commands: Subparsers) -> None:
    parser = add_command(
        commands, "completion", _print_completion, "print a shell completion script", has_json=False
    )
    parser.add_argument("shell", choices=("bash", "zsh", "tcsh"))


def _print_completion(arguments: Namespace) -> None:
    import shtab

    print(shtab.complete(build_parser(), arguments.shell))
