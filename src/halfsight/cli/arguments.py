"""Converts a command line to the keyword arguments of a command's `run`.

Values remain strings: the settings classes validate them, for Python callers too.
"""

from collections.abc import Sequence
from importlib import metadata
from types import ModuleType
from typing import Any

from halfsight.cli.commands import COMMANDS
from halfsight.cli.parser import CommandParser
from halfsight.cli.suggestions import make_unknown_flag_error
from halfsight.errors import UsageError, make_unknown_name_error
from halfsight.utils.settings import CommandLineValue

_HELP_FLAGS = {"-h", "--help"}


def parse_arguments(argv: Sequence[str]) -> tuple[ModuleType, dict[str, Any]]:
    """Parse a command line.

    Args:
        argv: The arguments after the program name.

    Returns:
        The command's module, and the keyword arguments of its `run`.

    Raises:
        UsageError: If the command or an argument is unknown, missing or malformed.
        SystemExit: After printing the help or the version.
    """
    root_parser, parsers = _build_parsers()
    if not argv or argv[0].startswith("-"):
        root_parser.parse_args(argv or ["--help"])
    name, *tokens = argv
    if name not in parsers:
        raise make_unknown_name_error("command", name, parsers)
    parser = parsers[name]
    if parser.format_epilog and _HELP_FLAGS & set(tokens):
        tokens = [token for token in tokens if token not in _HELP_FLAGS]
        extracted = _extract_settings(tokens, parser.setting_groups)
        parser.epilog = parser.format_epilog(*extracted)
        parser.parse_args(["--help"])
    tokens, settings = _extract_settings(tokens, parser.setting_groups)
    for token in tokens:
        flag = token.partition("=")[0]
        if flag.startswith("--") and flag not in {"--", *parser.flags, *_HELP_FLAGS}:
            raise make_unknown_flag_error(flag, parser)
    arguments = vars(parser.parse_intermixed_args(tokens))
    return COMMANDS[name], arguments | ({"settings": settings} if settings else {})


def _build_parsers() -> tuple[CommandParser, dict[str, CommandParser]]:
    """Return the root parser, and each command's parser by name."""
    root_parser = CommandParser(
        prog="halfsight",
        description="Cooperative multi-agent reinforcement learning "
        "under partial observability.",
        epilog="Example: halfsight train elp battle/3m",
    )
    version = metadata.version("halfsight")
    root_parser.add_flag("--version", action="version", version=version)
    subparsers = root_parser.add_subparsers(required=True, metavar="COMMAND")
    parsers = {}
    for name, command in COMMANDS.items():
        summary = command.SUMMARY
        parsers[name] = subparsers.add_parser(name, help=summary, description=summary)
        command.add_arguments(parsers[name])
    return root_parser, parsers


def _extract_settings(
    tokens: Sequence[str], groups: Sequence[str]
) -> tuple[list[str], dict[str, dict[str, str]]]:
    """Return the tokens that are not `--GROUP.NAME VALUE`, and the values by group."""
    settings: dict[str, dict[str, str]] = {group: {} for group in groups}
    other_tokens, pending = [], list(tokens)
    while pending:
        token = pending.pop(0)
        flag, separator, value = token.partition("=")
        group, _, name = flag.removeprefix("--").partition(".")
        if not (flag.startswith("--") and name and group in settings):
            other_tokens.append(token)
            continue
        if not separator:
            if not pending or pending[0].startswith("--"):
                raise UsageError(
                    f"{flag} needs a value. A boolean setting takes true or false."
                )
            value = pending.pop(0)
        settings[group][name.replace("-", "_")] = CommandLineValue(value)
    return other_tokens, settings
