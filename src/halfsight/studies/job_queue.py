"""The order in which a local study's workers take jobs."""

import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence

from halfsight.storage.run_directory import read_device_count
from halfsight.studies.job import Job

_PROCESS_STARTUP_SECONDS = 8

ProgramKey = tuple[str, int | None]
"""An experiment's `program_key` and a device count. Such runs share their programs."""


class JobQueue:
    """A thread-safe queue that yields the longest jobs first, within a memory limit.

    Args:
        jobs: The jobs to run. Their config files must exist.
        memory_bytes: The limit on the total memory of concurrent jobs. A job that
            exceeds it runs alone.
        create_jobs: Called when a worker is free and no job is pending. It returns
            further jobs, or an empty list.
    """

    def __init__(
        self,
        jobs: Sequence[Job],
        memory_bytes: int,
        create_jobs: Callable[[], Sequence[Job]] = list,
    ) -> None:
        self._pending: dict[ProgramKey, deque[Job]] = defaultdict(deque)
        self._add_jobs(jobs)
        self._create_jobs = create_jobs
        self._memory_bytes = memory_bytes
        self._reservations: dict[int, tuple[ProgramKey, int]] = {}
        """The program and memory of each worker that has a process."""
        self._start_times: dict[int, float] = {}
        self._expected_end_times: dict[int, float] = {}
        """When each worker's job will end, if it takes as long as the previous one."""
        self._condition = threading.Condition()

    def take_first_job(self, worker_index: int) -> Job | None:
        """Release the worker's memory, and wait for a job to start a new process with.

        Returns:
            A job that fits in memory, or None once the queue is empty.
        """
        with self._condition:
            self._reservations.pop(worker_index, None)
            self._condition.notify_all()
            while self._refill():
                reservations = self._reservations.values()
                free_bytes = self._memory_bytes - sum(size for _, size in reservations)
                active_keys = {key for key, _ in reservations}
                # Active programs come last, since they would be compiled a second time.
                for key in sorted(self._pending, key=active_keys.__contains__):
                    required_bytes = self._pending[key][0].memory_bytes
                    can_start = required_bytes <= free_bytes or not active_keys
                    if can_start and not self._has_enough_workers(key):
                        self._reservations[worker_index] = key, required_bytes
                        self._start_times[worker_index] = time.monotonic()
                        self._expected_end_times[worker_index] = math.inf
                        return self._pop_job(key)
                self._condition.wait()
        return None

    def take_next_job(self, worker_index: int) -> Job | None:
        """Return another job for the program that the worker has compiled, if any."""
        with self._condition:
            now = time.monotonic()
            duration = now - self._start_times[worker_index]
            self._expected_end_times[worker_index] = now + duration
            self._start_times[worker_index] = now
            self._condition.notify_all()
            self._refill()
            return self._pop_job(self._reservations[worker_index][0])

    def clear(self) -> None:
        """Discard the pending jobs, create no more, and wake the waiting workers."""
        with self._condition:
            self._pending.clear()
            self._create_jobs = list
            self._condition.notify_all()

    def _add_jobs(self, jobs: Sequence[Job]) -> None:
        for job in sorted(jobs, key=lambda job: -job.remaining_seconds):
            key = (job.cell.experiment.program_key, read_device_count(job.run))
            self._pending[key].append(job)

    def _refill(self) -> bool:
        """Create jobs if none is pending, and return whether one is then pending."""
        if not self._pending:
            self._add_jobs(self._create_jobs())
        return bool(self._pending)

    def _has_enough_workers(self, key: ProgramKey) -> bool:
        """Whether active workers will take all such jobs before a new process could."""
        ready_time = time.monotonic() + _PROCESS_STARTUP_SECONDS
        worker_count = sum(
            active_key == key and self._expected_end_times[index] < ready_time
            for index, (active_key, _) in self._reservations.items()
        )
        return worker_count >= len(self._pending[key])

    def _pop_job(self, key: ProgramKey) -> Job | None:
        if key not in self._pending:
            return None
        job = self._pending[key].popleft()
        if not self._pending[key]:
            del self._pending[key]
        return job
