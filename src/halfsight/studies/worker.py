"""The worker process of a local study, which runs the jobs that its parent sends.

For each `JobRequest`, it sends any number of `("steps", int)`, `("row", dict)` and
`("warning", str)` messages, and then `("result", error)`. On success, `error` is None.
"""

import contextlib
import logging
import os
import queue
import signal
import threading

from halfsight.storage.run_directory import TrainingStatus
from halfsight.studies.job import JobRequest
from halfsight.studies.job_runner import JobRunner
from halfsight.utils.processes import set_cpu_affinity
from halfsight.utils.transport import Connection, serve_parent


def _handle_requests(connection: Connection) -> None:
    requests: queue.SimpleQueue[JobRequest] = queue.SimpleQueue()

    def receive_requests() -> None:
        with contextlib.suppress(EOFError):
            while True:
                requests.put(connection.receive())
        # The study has finished, stopped or died. SIGTERM makes an active run save.
        os.kill(os.getpid(), signal.SIGTERM)

    def send_message(tag: str, value: object) -> None:
        # The run must still be saved if the parent has gone.
        with contextlib.suppress(BrokenPipeError):
            connection.send((tag, value))

    def send_progress(status: TrainingStatus) -> None:
        send_message("steps", status.steps)
        if status.row:
            send_message("row", dict(status.row))

    def forward_warning(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            send_message("warning", record.getMessage())
        return True

    logging.getLogger("halfsight").addFilter(forward_warning)
    threading.Thread(target=receive_requests, daemon=True).start()
    runner = JobRunner(send_progress)
    try:
        while True:
            send_message("result", runner.run_job(requests.get()))
    except KeyboardInterrupt:
        os._exit(0)


def main() -> None:
    """Run jobs on the assigned cores until the parent disconnects."""
    set_cpu_affinity()
    serve_parent(_handle_requests)


if __name__ == "__main__":
    main()
