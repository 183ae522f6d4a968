"""Warnings about calls that have not returned."""

import contextlib
import logging
import sys
import threading
import traceback
from collections.abc import Iterator

STALL_WARNING_SECONDS = 30.0
"""The delay before the first warning. Later ones follow as the elapsed time doubles."""
_FRAME_COUNT = 3


def format_location(thread: threading.Thread) -> str:
    """Format the innermost frames of the running `thread`, as in a traceback."""
    frame = sys._current_frames().get(thread.ident or 0)
    return "".join(traceback.format_stack(frame, _FRAME_COUNT)).rstrip()


@contextlib.contextmanager
def report_stall(activity: str) -> Iterator[None]:
    """Log the calling thread's stack, at doubling intervals, until the context ends.

    Args:
        activity: The subject of the warning, such as "Closing the environment".
    """
    thread, finished = threading.current_thread(), threading.Event()

    def log_warnings() -> None:
        elapsed = 0.0
        while not finished.wait(interval := elapsed or STALL_WARNING_SECONDS):
            elapsed += interval
            logging.getLogger("halfsight").warning(
                "%s has not finished after %.0f s. It is at:\n%s",
                *(activity, elapsed, format_location(thread)),
            )

    threading.Thread(target=log_warnings, daemon=True).start()
    try:
        yield
    finally:
        finished.set()
