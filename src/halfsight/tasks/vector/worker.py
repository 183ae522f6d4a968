"""The worker process, which resets and steps one shard of a `Pool`'s environments."""

import contextlib
import pickle
import random
import signal

import numpy as np

from halfsight.errors import TrainingError, UsageError
from halfsight.tasks.adapters.common.episode_runner import EnvInfo, EpisodeRunner
from halfsight.tasks.adapters.common.user_errors import wrap_user_errors
from halfsight.utils.transport import Connection, serve_parent

RESET, STEP = range(2)
SKIP_RESET = -1
"""The seed that makes `RESET` skip an environment."""


class _EnvShard:
    """A worker's environments. Each writes its results into its row of `rows`."""

    def __init__(self, pickled_factory: bytes, shape: EnvInfo, env_count: int) -> None:
        # Unpickling the factory runs imports, which must not block the parent's write.
        self._factory = pickle.loads(pickled_factory)
        self._shape = shape
        self.rows = np.zeros((env_count, shape.row_layout.width), np.float32)
        self._envs: dict[int, EpisodeRunner] = {}

    def step(self, actions: np.ndarray) -> None:
        for index, env in self._envs.items():
            env.step(actions[index])

    def reset(self, seeds: np.ndarray) -> None:
        for index, seed in enumerate(seeds.tolist()):
            if seed == SKIP_RESET:
                continue
            # Many environments ignore their seed and use the global generators.
            random.seed(seed)
            np.random.seed(seed)
            if index not in self._envs:
                adapter = self._factory(seed)
                self._envs[index] = EpisodeRunner(
                    adapter, self._shape, self.rows[index]
                )
            self._envs[index].reset(seed)

    def close(self) -> None:
        for env in self._envs.values():
            env.adapter.close()


def _handle_commands(connection: Connection) -> None:
    """Reply to each command with the shard's rows, or once with an error message."""
    with contextlib.ExitStack() as stack:
        try:
            arguments = connection.receive()
            with wrap_user_errors():
                shard = stack.enter_context(contextlib.closing(_EnvShard(*arguments)))
            methods = {RESET: shard.reset, STEP: shard.step}
            while True:
                command, inputs = connection.receive()
                with wrap_user_errors():
                    methods[command](inputs)
                connection.send(shard.rows)
        except (UsageError, TrainingError) as error:
            connection.send(str(error))


def main() -> None:
    """Serve the parent's `Pool` until it disconnects, ignoring stop signals."""
    # A scheduler signals every process, and the trainer needs this one until it saves.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: None)
    # Unlike a handler, SIG_IGN is inherited by the environment's subprocesses, which
    # must survive Slurm's warning of the time limit.
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    serve_parent(_handle_commands)


if __name__ == "__main__":
    main()
