"""`halfsight list`."""

import json

from halfsight.api.controllers import SCRIPTS
from halfsight.cli.parser import CommandParser, add_json_flag
from halfsight.methods.registry import METHODS
from halfsight.studies import registry as studies
from halfsight.tasks import registry as tasks

SUMMARY = "List the methods, tasks, studies and scripted policies."


def add_arguments(parser: CommandParser) -> None:
    add_json_flag(parser)


def run(as_json: bool) -> str:
    """Return every registered name with its description."""
    sections = {
        "methods": {name: method.summary for name, method in METHODS.items()},
        "tasks": tasks.get_descriptions(),
        "studies": studies.get_descriptions(),
        "policies": SCRIPTS,
    }
    if as_json:
        return json.dumps(sections)
    width = max(len(name) for entries in sections.values() for name in entries)
    return "\n".join(
        f"{heading}:"
        + "".join(f"\n  {name:<{width}}  {text}" for name, text in entries.items())
        for heading, entries in sections.items()
    )
