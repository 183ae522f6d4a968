import math

import pytest

from halfsight.studies.job import get_cancellation_file, get_error_file
from halfsight.tuning import running


class SimulatedRunner:
    """Replaces `run_locally`. A run's return is a known function of its settings.

    It grows linearly to 10 - 4 log10(learning_rate / 0.002)², plus seed - 100.
    """

    def __init__(self):
        self.job_names = []
        self.error_by_job_name = {}
        self.interruption = None

    def __call__(self, jobs, observer, log_directory, *, create_jobs, **options):
        while jobs:
            for job in jobs:
                self.job_names.append(job.name)
                get_error_file(job.run).unlink(missing_ok=True)
                if error := self.error_by_job_name.get(job.name):
                    get_error_file(job.run).write_text(error)
                else:
                    self._train(job, observer)
                observer.record_result(job, error)
            jobs = create_jobs()

    def _train(self, job, observer):
        experiment = job.cell.experiment
        distance = math.log10(experiment.method.learning_rate / 0.002)
        final_return = 10 - 4 * distance**2 + job.seed - 100
        for index in range(len(job.run.metrics), 11):
            if get_cancellation_file(job.run).exists():
                return
            if (job.name, index) == self.interruption:
                raise KeyboardInterrupt
            step = experiment.train_settings.steps * index // 10
            row = {"step": step, "return": final_return * index / 10}
            job.run.log(row)
            observer.record_rows(job, [row])


@pytest.fixture
def simulated_runner(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(running, "run_locally", runner := SimulatedRunner())
    return runner
