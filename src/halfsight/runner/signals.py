"""Stopping a run: SIGINT and SIGTERM as one exception, and a flag for host loops."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

from halfsight.errors import Interrupted
from halfsight.utils.interrupts import (
    exit_when_blocked,
    has_default_handler,
    raise_on_signals,
)


class StopRequest:
    """Asks one host loop to stop, from any thread.

    Attributes:
        is_requested: Whether the loop must stop.
        has_progress: Whether the loop trained before the request. Only then does the
            scheduler wait for its checkpoints: compilation cannot be interrupted.
    """

    def __init__(self) -> None:
        self.is_requested = False
        self.has_progress = False
        self._lock = threading.Lock()

    @property
    def is_abandoned(self) -> bool:
        """Whether the loop must write nothing more, as its runs may be unlocked."""
        return self.is_requested and not self.has_progress

    def request(self) -> None:
        """Set `is_requested`. From then on, `has_progress` is constant."""
        with self._lock:
            self.is_requested = True

    def record_progress(self) -> None:
        """Set `has_progress`, unless a stop has already been requested."""
        with self._lock:
            self.has_progress |= not self.is_requested


@contextlib.contextmanager
def handle_stop_signals(format_hint: Callable[[], str]) -> Iterator[None]:
    """Convert SIGINT and SIGTERM to `Interrupted`, unless the program handles them.

    Args:
        format_hint: Returns the instructions for resuming, for the error message.

    Raises:
        Interrupted: A signal or a `KeyboardInterrupt` ended the context.
    """
    numbers = list(filter(has_default_handler, (signal.SIGINT, signal.SIGTERM)))
    try:
        with contextlib.ExitStack() as stack:
            # SIGTERM would have ended the process, whereas a notebook survives SIGINT.
            if signal.SIGTERM in numbers:
                stack.enter_context(exit_when_blocked(signal.SIGTERM))
            stack.enter_context(raise_on_signals(*numbers))
            yield
    except KeyboardInterrupt as interrupt:
        number = getattr(interrupt, "signal", signal.SIGINT)
        raise Interrupted(f"Stopped. {format_hint()}", number) from None
