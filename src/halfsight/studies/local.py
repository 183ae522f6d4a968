"""Runs jobs on this machine, with one worker process for each core or GPU."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

from halfsight.studies.job import Job, is_divergence
from halfsight.studies.job_queue import JobQueue
from halfsight.studies.observer import JobObserver
from halfsight.utils import processes
from halfsight.utils.interrupts import suspend_watchdog
from halfsight.utils.transport import ChildExitError, ChildProcess


class WorkerResources(NamedTuple):
    """The cores and the GPU that are assigned to one worker."""

    core_ids: list[int]
    gpu_id: str | None


def allocate_resources(
    max_workers: int, core_ids: Sequence[int], gpu_ids: Sequence[str]
) -> list[WorkerResources]:
    """Divide the cores evenly among workers: one for each GPU, or else for each core.

    Args:
        max_workers: The maximum number of workers. With fewer, each has more cores.
        core_ids: The available cores. Workers overlap if there are fewer than GPUs.
        gpu_ids: The available GPUs, as values of CUDA_VISIBLE_DEVICES.
    """
    worker_count = min(max_workers, len(gpu_ids) or len(core_ids))
    size = max(len(core_ids) // worker_count, 1)
    return [
        WorkerResources(
            [core_ids[(i * size + j) % len(core_ids)] for j in range(size)],
            gpu_ids[i] if gpu_ids else None,
        )
        for i in range(worker_count)
    ]


def run_locally(
    jobs: Sequence[Job],
    observer: JobObserver,
    log_directory: Path,
    *,
    max_workers: int,
    create_jobs: Callable[[], Sequence[Job]] = list,
    use_one_core_each: bool = False,
) -> None:
    """Run jobs in worker processes. On an exception, wait for active runs to save.

    Args:
        jobs: The unfinished jobs.
        observer: Receives their progress and results.
        log_directory: Receives each worker's output, in `slot-N.log`.
        max_workers: The maximum number of concurrent jobs.
        create_jobs: Returns further jobs, when a worker has none to take.
        use_one_core_each: Whether to leave cores idle rather than give a worker
            several, so that its speed does not depend on `max_workers`.
    """
    gpu_ids, core_count = _list_gpu_ids(), processes.count_usable_cores()
    max_workers = min(max_workers, len(gpu_ids) or core_count)
    # Under a CPU quota, each worker is pinned to more cores than it may keep busy.
    allocations = allocate_resources(max_workers, processes.list_core_ids(), gpu_ids)
    cores_per_worker = max(core_count // len(allocations), 1)
    if use_one_core_each and not gpu_ids:
        allocations = [x._replace(core_ids=x.core_ids[:1]) for x in allocations]
        cores_per_worker = 1
    queue = JobQueue(jobs, processes.get_available_memory(), create_jobs)
    pool = WorkerPool(queue, observer, log_directory)
    executor = ThreadPoolExecutor(len(allocations))
    try:
        futures = [
            executor.submit(pool.run_worker, index, resources, cores_per_worker)
            for index, resources in enumerate(allocations)
        ]
        for future in as_completed(futures):
            future.result()
    finally:
        # Each worker process has its own watchdog.
        with suspend_watchdog():
            pool.stop()
            executor.shutdown()


class WorkerPool:
    """Worker processes that take jobs from `queue` and report to `observer`."""

    def __init__(
        self, queue: JobQueue, observer: JobObserver, log_directory: Path
    ) -> None:
        self._queue, self._observer, self._log_directory = (
            queue,
            observer,
            log_directory,
        )
        self._processes: dict[int, ChildProcess] = {}
        self._is_stopped = False

    def run_worker(
        self, index: int, resources: WorkerResources, core_count: int
    ) -> None:
        """Run jobs as worker `index`, on the calling thread, until none is pending.

        A process is reused while its jobs use the same compiled programs, and none
        fails except by divergence. It keeps at most `core_count` of its cores busy.
        """
        variables = {
            processes.CORE_IDS_VARIABLE: ",".join(map(str, resources.core_ids)),
            processes.CORE_COUNT_VARIABLE: str(core_count),
        }
        if resources.gpu_id is not None:
            variables["CUDA_VISIBLE_DEVICES"] = resources.gpu_id
        log_file = self._log_directory / f"slot-{index}.log"
        while job := self._queue.take_first_job(index):
            # There is no orphan timeout, because saving a run may take any time.
            with log_file.open("ab") as log:
                process = ChildProcess(f"{__package__}.worker", variables, stderr=log)
            try:
                self._processes[index] = process
                while job and not self._is_stopped:
                    if not self._dispatch_job(job, process, log_file):
                        break
                    job = self._queue.take_next_job(index)
            finally:
                process.close()
                process.wait_for_exit()

    def stop(self) -> None:
        """Discard the pending jobs, and make each process save its run and exit."""
        self._is_stopped = True
        self._queue.clear()
        for process in list(self._processes.values()):
            process.close_input()

    def _dispatch_job(self, job: Job, process: ChildProcess, log_file: Path) -> bool:
        """Run `job` in `process`, and return whether the process can be reused."""
        process.send(job.make_request())
        try:
            while True:
                match process.receive():
                    case "steps", steps:
                        self._observer.record_steps(job, steps)
                    case "row", row:
                        self._observer.record_rows(job, [row])
                    case "warning", message:
                        self._observer.report_status(f"{job.name}: {message}")
                    case "result", error:
                        self._observer.record_result(job, error)
                        return error is None or is_divergence(error)
        except ChildExitError as error:
            if not self._is_stopped:
                self._observer.record_result(
                    job,
                    f"The worker process ended with status {error.status}. "
                    f"See {log_file}.",
                )
            return False


def _list_gpu_ids() -> list[str]:
    import jax

    count = sum(device.platform == "gpu" for device in jax.local_devices())
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else list(map(str, range(count)))
