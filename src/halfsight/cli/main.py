"""The console entry point, `halfsight`."""

import contextlib
import gc
import os
import signal
import sys
from collections.abc import Sequence

from halfsight.cli.arguments import parse_arguments
from halfsight.errors import TrainingError, UsageError
from halfsight.utils.interrupts import (
    SIGNAL_STATUS_OFFSET,
    exit_when_blocked,
    has_default_handler,
    raise_on_signals,
)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and print its output or its error.

    Args:
        argv: The arguments after the program name. None selects `sys.argv` and makes
            this the process's entry point, which tunes the garbage collector, starts
            the watchdog, and exits the process directly after a stop signal.

    Returns:
        The exit status: 0 on success, 1 for a training or I/O error, 2 for a usage
        error, and 128 + N after signal N.
    """
    with contextlib.ExitStack() as stack:
        if is_entry_point := argv is None:
            # Imports and tracing allocate millions of objects, and few become garbage.
            gc.set_threshold(50_000)
            stack.enter_context(exit_when_blocked(signal.SIGINT, signal.SIGTERM))
        try:
            command, arguments = parse_arguments(sys.argv[1:] if argv is None else argv)
            # Keep anything that a user's environment prints out of standard output.
            with (
                contextlib.redirect_stdout(sys.stderr),
                raise_on_signals(*filter(has_default_handler, [signal.SIGINT])),
            ):
                output = command.run(**arguments)
            print(output)
            return 0
        except (UsageError, TrainingError, OSError) as error:
            print(f"halfsight: {error}", file=sys.stderr)
            return 2 if isinstance(error, UsageError) else 1
        except KeyboardInterrupt as interrupt:
            print(f"halfsight: {str(interrupt) or 'Stopped.'}", file=sys.stderr)
            status = SIGNAL_STATUS_OFFSET + getattr(interrupt, "signal", signal.SIGINT)
    if is_entry_point:
        # The state is saved, and a normal exit would join any compilation thread.
        sys.stderr.flush()
        os._exit(status)
    return status
