"""`halfsight eval`."""

import json
from typing import Any

import halfsight as hs
from halfsight.cli.parser import CommandParser, add_json_flag, add_policy_arguments
from halfsight.cli.scores import format_scores

SUMMARY = "Evaluate a run's policy, or a scripted policy."


def add_arguments(parser: CommandParser) -> None:
    add_policy_arguments(parser)
    parser.add_flag("--episodes", metavar="N", help="default: 500")
    add_json_flag(parser)


def run(as_json: bool, settings: dict[str, dict[str, str]], **arguments: Any) -> str:
    """Call `halfsight.evaluate`, and return the scores."""
    task_options = settings.pop("task")
    scores = hs.evaluate(**arguments, task_options=task_options, settings=settings)
    if as_json:
        return json.dumps(scores)
    return f"{scores['episodes']:,} episodes: {format_scores(scores)}"
