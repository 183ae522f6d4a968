"""CommNet: PPO with a mean-pooling communication channel."""

from jaxtyping import PRNGKeyArray

from halfsight.core.task import Task
from halfsight.methods.ppo.learner import PpoLearner
from halfsight.methods.ppo.settings import CommNetSettings
from halfsight.networks.communication.channel import Channel
from halfsight.networks.communication.commnet import CommNetChannel


class CommNetLearner(PpoLearner):
    """CommNet (Sukhbaatar et al., 2016), trained by PPO instead of REINFORCE.

    In each communication round, an agent receives the mean of the others' embeddings.
    """

    def __init__(self, task: Task, settings: CommNetSettings) -> None:
        super().__init__(task, settings)
        self._round_count, self._is_silent = settings.exchanges, settings.silent

    def _make_channel(self, key: PRNGKeyArray) -> Channel:
        width = self.settings.width
        return CommNetChannel(width, self._round_count, silent=self._is_silent, key=key)
