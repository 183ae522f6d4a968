"""The interface between the training loop and a method."""

import abc
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, Protocol, TypeAlias, runtime_checkable

from jaxtyping import Array, Bool, Float, Int, Num, PRNGKeyArray, Scalar

from halfsight.core.types import Carry, Controller, View

LearnerState: TypeAlias = Any
"""A method's own pytree: parameters, target networks, optimiser states, normalisers."""
Losses: TypeAlias = dict[str, Scalar]
AllReduce: TypeAlias = Callable[[Any], Any]
"""Sums a pytree over the devices that share a batch."""


class ActorOutput(NamedTuple):
    """The result of `Learner.select_actions` in one environment."""

    actions: Num[Array, " agent ..."]
    """The actions, as int32 [agent] or float32 [agent, action]."""
    carry: Carry = None
    """The recurrent state for the next step."""
    extras: Any = None
    """A pytree that is stored with the transition, such as log probabilities."""


class Transitions(NamedTuple):
    """Consecutive steps of a batch of environments, with episodes packed end to end.

    Where an episode's final observation is needed, as it is to bootstrap from a
    truncation, it takes a time step of its own, in which `valid` is false.
    """

    actions: Num[Array, "time batch agent ..."]
    reward: Float[Array, "time batch"]
    terminated: Bool[Array, "time batch"]
    truncated: Bool[Array, "time batch"]
    valid: Bool[Array, "time batch"]
    restarts: Bool[Array, "time batch"]
    """Whether the next time step is the first of a new episode."""
    extras: Any = None
    """The `ActorOutput.extras` of each step."""
    alive: Bool[Array, "time batch agent"] | None = None
    """The task's `View.alive`, if a learner has replaced that with a channel's mask."""


class SequenceBatch(NamedTuple):
    """A batch of sequences. `view` has one more time step than `transitions`."""

    view: View
    transitions: Transitions
    carry: Carry
    """The recurrent state that the learner had at the first time step."""


@runtime_checkable
class Sampler(Protocol):
    """Samples this device's shard of a batch from replay. Each call samples anew."""

    def sequences(self) -> SequenceBatch:
        """Sample whole stored sequences."""
        ...

    def windows(
        self,
        span: int,
        starts: Callable[[Transitions], Bool[Array, "time batch"]],
        thinning: int = 1,
    ) -> SequenceBatch:
        """Sample subsequences of `span` steps that begin where `starts` is true.

        They have no carry, and steps past a sequence's end have `valid` false. The
        batch is `thinning` times smaller than usual.
        """
        ...

    def sample_gumbel(
        self, key: PRNGKeyArray, shape: tuple[int, ...]
    ) -> Float[Array, "batch ..."]:
        """Gumbel noise of `shape` for each of this device's samples, unthinned.

        A sample's noise does not depend on the device count.
        """
        ...


class Learner(abc.ABC):
    """The base class of methods. Pass a subclass as the METHOD of `halfsight train`.

    A learner is a set of pure functions of a learner state, which is any pytree of
    arrays. The library compiles them into its training loop, and shards, evaluates,
    saves and resumes the result.

    It is constructed as `CLASS(task, settings, **options)`. `settings` holds those
    that are common to all methods, and each keyword argument is a setting
    `method.NAME` too. The constructor and `init` may read only `task.spec`, because a
    policy is loaded without its task.
    """

    positional_parameters: ClassVar[tuple[str, ...]] = ("task", "settings")

    is_on_policy: bool
    """Whether each rollout is trained on by the policy that collected it, and then
    discarded. If false, updates sample from a replay buffer."""
    losses: tuple[str, ...]
    """The keys of the losses that `update` returns."""
    needs_discrete_actions: ClassVar[bool] = False
    """Whether a task with continuous actions is refused."""
    needs_state: ClassVar[bool] = True
    """Whether `View.state` is read. If not, replay does not store it."""
    needs_final_obs: bool = False
    """Whether to store the observation after a termination too."""

    @abc.abstractmethod
    def init(self, key: PRNGKeyArray) -> LearnerState:
        """Return the initial learner state."""

    def reset(self) -> Carry:
        """Return the carry at the start of a training episode; None by default."""
        return None

    @abc.abstractmethod
    def select_actions(
        self,
        learner_state: LearnerState,
        view: View,
        carry: Carry,
        step: Int[Array, ""],
        key: PRNGKeyArray,
    ) -> ActorOutput:
        """Act with exploration in one environment, at environment step `step`."""

    def update_normaliser(
        self, learner_state: LearnerState, view: View, all_reduce_sum: AllReduce
    ) -> LearnerState:
        """Add a rollout's views, [time, batch, ...], to any input statistics."""
        return learner_state

    @abc.abstractmethod
    def update(
        self,
        learner_state: LearnerState,
        sampler: Sampler,
        all_reduce_sum: AllReduce,
        key: PRNGKeyArray,
    ) -> tuple[LearnerState, Losses]:
        """Update on this device's shard of a batch.

        The result must be equal on all devices, so any statistic of the batch has to
        pass through `all_reduce_sum`. `Optimiser.step` does so for gradients.

        Args:
            learner_state: The current learner state.
            sampler: The source of the batch.
            all_reduce_sum: Sums a pytree of floats over the devices.
            key: A random key, which is equal on all devices.

        Returns:
            The next learner state, and a scalar for each name in `losses`.
        """

    @abc.abstractmethod
    def get_controller(self, learner_state: LearnerState) -> Any:
        """Return the decentralised policy: for a custom method, a `TeamPolicy`."""

    def get_reference_controllers(
        self, learner_state: LearnerState
    ) -> Mapping[str, Controller]:
        """Return other controllers to evaluate, such as a teacher, by name."""
        return {}
