"""Stop signals as exceptions, and a watchdog for a process that does not unwind."""

import contextlib
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType

from halfsight.errors import Interrupted
from halfsight.utils.stalls import format_location

SIGNAL_STATUS_OFFSET = 128
"""A process that signal N stops exits with this status plus N."""
_EXIT_TIMEOUT = 10.0

# Signal handlers are global to the process, so nested contexts share this state.
_received_signals: list[int] = []
_suspended_until = 0.0


def has_default_handler(signal_number: int) -> bool:
    """Return whether this thread can install a handler without replacing the user's."""
    defaults = (signal.SIG_DFL, signal.default_int_handler)
    is_main_thread = threading.current_thread() is threading.main_thread()
    return is_main_thread and signal.getsignal(signal_number) in defaults


@contextlib.contextmanager
def raise_on_signals(*signal_numbers: int) -> Iterator[list[int]]:
    """Raise `Interrupted` on the first of `signal_numbers` that arrives.

    Schedulers send several signals, so later ones are ignored and cannot interrupt the
    save. The exception is a repeated SIGINT, with which the user abandons the save.

    Yields:
        The list of signals received, which grows as more arrive.
    """
    if not signal_numbers:
        yield []
        return
    is_outermost = _handle_signal not in map(signal.getsignal, signal.valid_signals())
    previous_handlers = {
        number: signal.signal(number, _handle_signal) for number in signal_numbers
    }
    try:
        yield _received_signals
    except RuntimeError as error:
        # JAX turns an exception inside a host callback into a JaxRuntimeError.
        if _received_signals and Interrupted.__name__ in str(error):
            raise Interrupted("", _received_signals[0]) from None
        raise
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
        if is_outermost:
            _received_signals.clear()


def _handle_signal(signal_number: int, frame: FrameType | None) -> None:
    is_repeated_sigint = (
        signal_number == signal.SIGINT and signal_number in _received_signals
    )
    _received_signals.append(signal_number)
    if len(_received_signals) == 1 or is_repeated_sigint:
        raise Interrupted("", signal_number)


@contextlib.contextmanager
def exit_when_blocked(*signal_numbers: int) -> Iterator[None]:
    """Exit the process if the context is still open `_EXIT_TIMEOUT` s after a signal.

    Python runs no handler while the main thread is in native code, and an
    environment's `close` can block or catch the exception. The watchdog thread reads
    the wakeup descriptor, which is written in either case. Call on the main thread.

    Args:
        *signal_numbers: The signals that start the timeout.
    """
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    finished = threading.Event()
    previous_descriptor = signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    if previous_descriptor != -1:
        # An outer context or an event loop owns the process's only wakeup descriptor.
        signal.set_wakeup_fd(previous_descriptor)
    arguments = (reader, signal_numbers, finished)
    threading.Thread(target=_run_watchdog, args=arguments, daemon=True).start()
    try:
        yield
    finally:
        finished.set()
        signal.set_wakeup_fd(previous_descriptor)
        os.close(writer)


@contextlib.contextmanager
def suspend_watchdog() -> Iterator[None]:
    """Allow a save to take any time. The timeout restarts when the context ends."""
    global _suspended_until
    _suspended_until = math.inf
    try:
        yield
    finally:
        _suspended_until = time.monotonic()


def _run_watchdog(
    reader: int, signal_numbers: tuple[int, ...], finished: threading.Event
) -> None:
    with os.fdopen(reader, "rb", buffering=0) as pipe:
        while (byte := pipe.read(1)) and byte[0] not in signal_numbers:
            pass
        signal_time = time.monotonic()
        while byte and not finished.wait(0.2):
            if time.monotonic() > max(signal_time, _suspended_until) + _EXIT_TIMEOUT:
                _force_exit(signal.Signals(byte[0]))


def _force_exit(signal_number: signal.Signals) -> None:
    try:
        print(
            f"halfsight: Stopped. Still blocked {_EXIT_TIMEOUT:g} s after "
            f"{signal_number.name}, at:\n{format_location(threading.main_thread())}",
            file=sys.stderr,
            flush=True,
        )
    finally:
        os._exit(SIGNAL_STATUS_OFFSET + signal_number)
