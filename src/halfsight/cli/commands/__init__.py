"""One module for each command.

A module defines `SUMMARY`, its line in the help; `add_arguments(parser)`; and `run`,
which takes the parsed arguments as keywords and returns the text to print. Importing
it must not import JAX.
"""

import importlib

COMMANDS = {
    name: importlib.import_module(f"{__name__}.{name}")
    for name in (
        "list",
        "train",
        "resume",
        "eval",
        "watch",
        "export",
        "check",
        "tune",
        "study",
        "report",
    )
}
"""Each command's module by name, in the order of the help."""
