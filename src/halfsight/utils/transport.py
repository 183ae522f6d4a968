"""Message passing between a parent and a Python module that runs in a subprocess.

The parent holds a `ChildProcess`, and the module calls `serve_parent`. Messages are
length-prefixed pickles, sent through the child's standard input and output.
"""

import contextlib
import faulthandler
import io
import os
import pickle
import select
import signal
import struct
import subprocess
import sys
from collections.abc import Callable, Mapping
from typing import Any, cast

_SIZE_HEADER = struct.Struct("<Q")
_POLL_MILLISECONDS = 200
# Seconds to wait for the exit status of a child that has closed its output.
_EXIT_TIMEOUT = 5.0
_TRACEBACK_TIMEOUT = 0.5


class ChildExitError(Exception):
    """The child process exited without sending a message.

    Args:
        status: Its exit status, or minus the number of the signal that killed it.
    """

    def __init__(self, status: int) -> None:
        super().__init__(f"The child process exited with status {status}.")
        self.status = status


class Connection:
    """One end of a pair of pipes that carry picklable messages.

    Args:
        reader: The incoming pipe. It is unbuffered, so that `poll` on its descriptor
            detects every unread message.
        writer: The outgoing pipe.
    """

    def __init__(self, reader: io.RawIOBase, writer: io.BufferedIOBase) -> None:
        self._reader, self._writer = reader, writer

    def send(self, message: object) -> None:
        """Send `message`, or raise `BrokenPipeError` if the other end is closed."""
        # Protocol 5 saves a copy of each NumPy array, at both ends.
        payload = pickle.dumps(message, protocol=5)
        # A single write holds the buffer's lock, so threads cannot interleave messages.
        self._writer.write(_SIZE_HEADER.pack(len(payload)) + payload)
        self._writer.flush()

    def receive(self) -> Any:
        """Wait for the next message, or raise `EOFError` if the other end is closed."""
        (size,) = _SIZE_HEADER.unpack(self._read_exactly(_SIZE_HEADER.size))
        return pickle.loads(self._read_exactly(size))

    def _read_exactly(self, size: int) -> bytearray:
        buffer, offset = bytearray(size), 0
        while offset < size:
            if not (count := self._reader.readinto(memoryview(buffer)[offset:])):
                raise EOFError
            offset += count
        return buffer


class ChildProcess:
    """A module that runs in a new interpreter, with this process's `sys.path`.

    The child leads a new session, so it does not receive the terminal's Ctrl-C.

    Args:
        module: The full name of a module that calls `serve_parent`.
        variables: Environment variables to set, in addition to this process's.
        stderr: The file for all that the child prints; by default, this process's
            standard error.
        orphan_timeout: Seconds after this process ends at which the child's process
            group is killed. With None, the child only reads EOF, and may take any time
            to exit. Otherwise the caller must eventually call `kill`.
    """

    def __init__(
        self,
        module: str,
        variables: Mapping[str, str],
        *,
        stderr: io.IOBase | None = None,
        orphan_timeout: float | None = None,
    ) -> None:
        python_path = os.pathsep.join(map(os.path.abspath, sys.path))
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if stderr is None else stderr.fileno(),
            env={**os.environ, "PYTHONPATH": python_path, **variables},
            start_new_session=True,
        )
        self.pid: int = self._process.pid
        self._guard = None
        if orphan_timeout is not None:
            self._guard = _start_orphan_guard(self.pid, orphan_timeout)
        self._is_killed = False
        self._input = cast("io.BufferedWriter", self._process.stdin)
        self._output = cast("io.BufferedReader", self._process.stdout)
        self._connection = Connection(
            cast("io.RawIOBase", self._output.raw), self._input
        )
        self._poller = select.poll()
        self._poller.register(self._output, select.POLLIN)

    def send(self, message: object) -> None:
        """Send `message`. If the child has exited, the next `receive` reports it."""
        with contextlib.suppress(BrokenPipeError, ValueError):
            self._connection.send(message)

    def receive(self) -> Any:
        """Return the child's next message, or None if the poll interval passes first.

        Raises:
            ChildExitError: If the child has exited and no message is left.
        """
        is_readable = bool(self._poller.poll(_POLL_MILLISECONDS))
        if not is_readable:
            # EOF alone is not enough: a process that the child forked shares the pipe.
            if self._process.poll() is None:
                return None
            is_readable = bool(self._poller.poll(0))
        if is_readable:
            # ValueError means that another thread has called `close`.
            with contextlib.suppress(EOFError, ValueError):
                return self._connection.receive()
            if not self.wait_for_exit(_EXIT_TIMEOUT):
                return None
        raise ChildExitError(self._process.returncode)

    def close_input(self) -> None:
        """Request an exit: the child reads EOF, and can still send messages."""
        with contextlib.suppress(BrokenPipeError):
            self._input.close()

    def close(self) -> None:
        """Close both pipes, which also unblocks a child that is sending."""
        self._output.close()
        self.close_input()

    def wait_for_exit(self, timeout: float | None = None) -> bool:
        """Wait up to `timeout` seconds, and return whether the child has exited."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout)
        return self._process.returncode is not None

    def kill(self) -> None:
        """Kill the child's process group, which includes its own subprocesses."""
        if self._is_killed:
            return
        # On SIGUSR1, a child that is still running prints its traceback and exits.
        self._process.send_signal(signal.SIGUSR1)
        self.wait_for_exit(_TRACEBACK_TIMEOUT)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self._process.wait()
        if self._guard is not None:
            with self._guard:
                self._guard.kill()
        self._is_killed = True


def serve_parent(handler: Callable[[Connection], None]) -> None:
    """Run `handler` in a `ChildProcess`, until it returns or the parent disconnects.

    Standard input is redirected to the null device, and standard output to standard
    error, so that user code cannot corrupt the messages.

    Args:
        handler: Called with the connection to the parent.
    """
    reader, writer = os.fdopen(os.dup(0), "rb", buffering=0), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    faulthandler.register(signal.SIGUSR1, all_threads=False, chain=True)
    # Either error means that the parent has closed the pipes or has died.
    with contextlib.suppress(EOFError, BrokenPipeError):
        handler(Connection(reader, writer))


def _start_orphan_guard(process_group: int, timeout: float) -> subprocess.Popen[bytes]:
    """Start a process that kills `process_group` `timeout` seconds after this one ends.

    The guard reads EOF however this process ends. A thread in the group could not do
    this while native code there holds the GIL. To cancel, kill the guard.
    """
    script = 'trap "" TERM USR2; read -r line; sleep "$1"; kill -s KILL -- "-$2"'
    return subprocess.Popen(
        ["/bin/sh", "-c", script, "halfsight-guard", str(timeout), str(process_group)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
