"""DIAL and RIAL (Foerster et al., 2016): the TD learner with a channel of bits."""

from typing import cast

from jaxtyping import PRNGKeyArray

from halfsight.core.learner import Transitions
from halfsight.core.task import Task
from halfsight.core.types import View
from halfsight.methods.q_learning.factorisations import (
    MixerLoss,
    PerStepLoss,
    UnrollOutput,
)
from halfsight.methods.q_learning.learner import TdLearner
from halfsight.methods.q_learning.settings import DialSettings, RialSettings
from halfsight.networks.communication.bit_channels import DialChannel, RialChannel
from halfsight.networks.communication.channel import Channel
from halfsight.networks.mixers import IqlMixer


class DialLearner(TdLearner):
    """Differentiable inter-agent learning.

    Messages have no loss of their own: the gradient of the receivers' TD loss reaches
    the senders through the channel.
    """

    def __init__(self, task: Task, settings: DialSettings) -> None:
        super().__init__(task, settings)
        self._bit_count, self._noise_std = settings.bits, settings.message_noise

    def _make_channel(self, key: PRNGKeyArray) -> Channel:
        width = self.settings.width
        return DialChannel(self.spec, width, self._bit_count, self._noise_std, key=key)


class RialLearner(TdLearner):
    """Reinforced inter-agent learning.

    Each agent's message is a second action, whose Q values are fitted to the shared
    return by independent Q-learning.
    """

    def __init__(self, task: Task, settings: RialSettings) -> None:
        super().__init__(task, settings)
        self._bit_count = settings.bits
        iql_settings = settings.model_copy(update={"mixer": "iql"})
        self._message_loss = MixerLoss(task.spec, iql_settings)

    def _make_channel(self, key: PRNGKeyArray) -> Channel:
        return RialChannel(self.spec, self.settings.width, self._bit_count, key=key)

    def _compute_loss_from_outputs(
        self,
        online: UnrollOutput,
        target: UnrollOutput,
        view: View,
        transitions: Transitions,
    ) -> PerStepLoss:
        action_loss = super()._compute_loss_from_outputs(
            online, target, view, transitions
        )
        message_loss = self._message_loss.compute_loss(
            _compute_message_values(online),
            _compute_message_values(target),
            view._replace(legal=_get_channel(online).get_message_mask(view.alive)),
            transitions._replace(actions=transitions.extras),
        )
        return action_loss + message_loss


def _get_channel(unrolled: UnrollOutput) -> RialChannel:
    return cast(RialChannel, unrolled.model.network.channel)


def _compute_message_values(unrolled: UnrollOutput) -> UnrollOutput:
    """Replace the action Q values with the message Q values, and remove the mixer."""
    q_values = _get_channel(unrolled).apply_message_head(unrolled.agent_output.features)
    agent_output = unrolled.agent_output._replace(outputs=q_values)
    return UnrollOutput(unrolled.model._replace(mixer=IqlMixer()), agent_output)
