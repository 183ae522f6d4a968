"""Settings shared by all methods, by off-policy ones and by on-policy ones."""

import abc
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator

from halfsight.errors import UsageError
from halfsight.methods.plugin_roles import PLUGIN_KINDS
from halfsight.networks.communication.limits import MAX_SLOTS
from halfsight.utils.imports import is_import_path
from halfsight.utils.plugin_options import parse_options
from halfsight.utils.plugins import OPTIONS_SUFFIX, Plugin, PluginFactory
from halfsight.utils.settings import (
    TRACED,
    FiniteFloat,
    Fraction,
    PositiveFloat,
    PositiveInt,
    Settings,
)

if TYPE_CHECKING:
    from halfsight.core.types import Spec


Width = Annotated[PositiveInt, Field(le=8192)]
BoundedCount = Annotated[PositiveInt, Field(le=65_536)]
NonNegativeFloat = Annotated[FiniteFloat, Field(ge=0)]
MediumTopology = Literal["broadcast", "unicast"]
Slots = Annotated[PositiveInt, Field(le=MAX_SLOTS)]


class MethodSettings(Settings):
    """Settings of every method: data collection, normalisation and optimisation."""

    is_on_policy: ClassVar[bool]
    """Whether updates use only the latest rollout, and no target network."""

    envs: BoundedCount = 32
    """Number of parallel environments."""
    chunk: BoundedCount = 16
    """Steps in each training sequence, which is unrolled from its stored recurrent
    state."""
    width: Width = 64
    """Hidden size of the agent network that is used at execution."""
    normalise: bool = True
    """Standardise observations and the state by their running mean and variance."""
    state_scale: PositiveFloat = 1.0
    """Gain applied to the normalised state. Below 1, networks learn to depend on the
    state more slowly."""
    optimiser: Literal["adam", "soap"] = "adam"
    """adam, or soap: Adam in the eigenbasis of Shampoo's preconditioner, which needs
    fewer updates."""
    learning_rate: Annotated[PositiveFloat, TRACED] = 2e-3
    """Initial learning rate."""
    anneal_to: Annotated[PositiveFloat, Field(le=1), TRACED] = 1.0
    """Final value of every learning rate, as a fraction of its initial value; 1
    disables annealing."""
    anneal_steps: Annotated[PositiveInt, TRACED] = 1_000_000
    """Environment steps over which the learning rates are annealed linearly."""
    max_grad_norm: Annotated[PositiveFloat, TRACED] = 10.0
    """Threshold for gradient clipping by global norm."""
    discount: Annotated[Fraction, TRACED] = 0.99
    """Discount factor γ."""
    quick_start: bool = False
    """Trade a little throughput for a shorter compilation, on a CPU under JAX 0.10."""

    if TYPE_CHECKING:
        # Fields of one subclass, and properties of the other. Declared at run time,
        # they would be config keys of every method.
        whole_episodes: bool = False
        replay: int = 0
        batch: int = 0
        update_every: int = 0
        # Defined only if `is_on_policy` is false.
        target_rate: float = 0.0
        target_period: int = 0
        # Defined only if `is_on_policy` is true.
        minibatches: int = 0

    @model_validator(mode="after")
    def _validate_plugin_options(self) -> "MethodSettings":
        """Check the options of each plug-in that is loaded, and add their defaults."""
        for role, choice in self._get_component_choices().items():
            name = role + OPTIONS_SUFFIX
            options = getattr(self, name)
            if isinstance(choice, Plugin):
                validated = parse_options(choice.cls, options, f"method.{name}")
                vars(self)[name] = validated.model_dump()
            elif options and not is_import_path(choice):
                raise UsageError(
                    f"method.{name}.{next(iter(options))} is set, but method.{role} is "
                    f"{choice}, which is not a plug-in and takes no options"
                )
        return self

    def get_plugin_references(self) -> dict[str, str]:
        """Return the import path of each component that is a plug-in, by role."""
        choices = self._get_component_choices()
        return {role: name for role, name in choices.items() if is_import_path(name)}

    def get_plugin_factory(self, role: str) -> PluginFactory | None:
        """Return the constructor of the component `role`, or None for a built-in."""
        if (plugin := self.get_plugin_references().get(role)) is None:
            return None
        assert isinstance(plugin, Plugin), f"method.{role} has not been imported"
        return PluginFactory.create(role, plugin, getattr(self, role + OPTIONS_SUFFIX))

    def get_traced_values(self) -> dict[str, int | float]:
        """Return the settings that are arguments of the compiled program.

        A setting of 0 stays a constant, so that the term it disables is not computed.
        """
        return {
            name: getattr(self, name)
            for name, field in type(self).model_fields.items()
            if TRACED in field.metadata and getattr(self, name)
        }

    def _get_component_choices(self) -> dict[str, str]:
        fields = type(self).model_fields
        return {
            role: getattr(self, role)
            for role in PLUGIN_KINDS
            if role + OPTIONS_SUFFIX in fields
        }

    @property
    @abc.abstractmethod
    def needs_state(self) -> bool:
        """Whether the learner's actions or updates can depend on `View.state`."""

    def get_sequence_length(self, limit: int) -> int:
        """Return the steps in a stored sequence, given the task's episode `limit`."""
        return limit if self.whole_episodes else self.chunk

    @abc.abstractmethod
    def count_updates_due(self, steps: Any, rollouts: Any) -> Any:
        """Return the total number of updates that should have been made so far.

        Args:
            steps: Environment steps collected since training began.
            rollouts: Rollouts collected since training began.
        """

    @abc.abstractmethod
    def estimate_flops(self, spec: "Spec") -> tuple[int, int]:
        """Estimate the method's floating-point operations, without tracing it.

        A gradient is counted as three forward passes.

        Args:
            spec: The sizes of the task.

        Returns:
            The operations to act once in one environment, and those of one update.
        """


class ReplaySettings(MethodSettings):
    """Settings of off-policy methods, which sample from a replay buffer."""

    is_on_policy: ClassVar[bool] = False

    whole_episodes: bool = False
    """Start each sequence at the start of an episode. The episode limit then replaces
    `chunk` as the sequence length."""
    replay: PositiveInt = 200_000
    """Capacity of the replay buffer, in environment steps. The oldest are overwritten
    first."""
    batch: BoundedCount = 32
    """Batch size: sequences, or single transitions for the DDPG family."""
    update_every: Annotated[PositiveInt, TRACED] = 256
    """Environment steps per gradient update, summed over all environments."""
    target_rate: Annotated[PositiveFloat, Field(le=1), TRACED] = 0.05
    """Polyak averaging coefficient τ of the target networks; 1 is a hard update."""
    target_period: Annotated[PositiveInt, TRACED] = 1
    """Gradient updates between updates of the target networks."""

    def count_updates_due(self, steps: Any, rollouts: Any) -> Any:
        return steps // self.update_every


class OnPolicySettings(MethodSettings):
    """Settings of on-policy methods, which train on each rollout and discard it."""

    is_on_policy: ClassVar[bool] = True

    epochs: Annotated[PositiveInt, Field(le=1000)] = 2
    """Training epochs over each rollout."""
    minibatches: BoundedCount = 2
    """Minibatches per epoch. They partition the environments, so this must divide
    `envs`."""

    @model_validator(mode="after")
    def _check_minibatches_divide_envs(self) -> "OnPolicySettings":
        if self.envs % self.minibatches:
            raise ValueError(
                f"method.minibatches is {self.minibatches}, which does not divide "
                f"method.envs, {self.envs}. Change one of them"
            )
        return self

    # Type checkers use the declarations in `MethodSettings`.
    if not TYPE_CHECKING:

        @property
        def whole_episodes(self) -> bool:
            return False

        @property
        def replay(self) -> int:
            return self.envs * self.chunk

        @property
        def batch(self) -> int:
            return self.envs // self.minibatches

        @property
        def update_every(self) -> int:
            return max(self.batch * self.chunk // self.epochs, 1)

    def count_updates_due(self, steps: Any, rollouts: Any) -> Any:
        return rollouts * self.epochs * self.minibatches


def estimate_network_flops(
    spec: "Spec", width: int, *, recurrent: bool = False, extra_inputs: int = 0
) -> int:
    """Estimate the operations of one forward pass of an agent network, for all agents.

    Args:
        spec: The sizes of the task.
        width: The network's hidden size.
        recurrent: Whether its core is a GRU rather than a dense layer.
        extra_inputs: Input features besides the observation, actions and agent ID.
    """
    input_size = spec.obs_size + 2 * spec.actions + spec.agents + extra_inputs
    return 2 * spec.agents * width * (input_size + (6 if recurrent else 1) * width)
