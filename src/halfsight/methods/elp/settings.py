"""Settings of ELP, ELP-plus and ELP-PPO."""

from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field, model_validator

from halfsight.methods.base_settings import (
    NonNegativeFloat,
    Width,
    estimate_network_flops,
)
from halfsight.methods.component_settings import ComponentSettings
from halfsight.methods.plugin_roles import (
    NONE,
    AuxiliaryLossName,
    NetworkName,
    Options,
)
from halfsight.methods.ppo.settings import PpoSettings
from halfsight.methods.q_learning.settings import JOINT_MIXERS, ValueSettings
from halfsight.networks.registry import DENSE
from halfsight.utils.settings import TRACED, PositiveFloat

if TYPE_CHECKING:
    from halfsight.core.types import Spec


class TeacherSettings(ComponentSettings):
    """The parts of the network that is conditioned on the state."""

    teacher_network: NetworkName = DENSE
    """The agent network of the teacher, or of ELP-PPO's guide. See `network`."""
    teacher_network_options: Options = Field(default_factory=dict)
    """Keyword arguments of a custom teacher network."""
    teacher_auxiliary_loss: AuxiliaryLossName = NONE
    """A custom loss on the teacher's features: FILE.py:CLASS."""
    teacher_auxiliary_loss_options: Options = Field(default_factory=dict)
    """Keyword arguments of the teacher's auxiliary loss."""


class ElpSettings(TeacherSettings, ValueSettings):
    """Settings of ELP. The TD learning settings apply to the teacher."""

    teacher_sees_state: bool = True
    """Condition the teacher's agent network on the state as well as the observation."""
    teacher_width: Width = 64
    """Hidden size of the teacher's agent network."""
    teacher_recurrent: bool = False
    """Use a GRU in the teacher, which it needs if its inputs are not Markov."""
    temperature: Annotated[PositiveFloat, TRACED] = 0.3
    """Temperature T of the teacher's policy, softmax(Q / T)."""
    student_loss: Literal["kl", "regression"] = "kl"
    """The distillation loss: the paper's reverse KL (kl), or the squared error between
    the logits and Q / T, both centred over the legal actions (regression)."""
    student_learning_rate: Annotated[PositiveFloat, TRACED] = 2e-3
    """Initial learning rate of the student."""
    collector: Literal["student", "teacher", "mixed"] = "student"
    """Behaviour policy: student, teacher, or mixed (either, with probability 0.5 per
    episode)."""
    collector_samples: bool = False
    """Softmax exploration: sample the behaviour policy's action instead of taking its
    argmax."""

    @property
    def needs_state(self) -> bool:
        has_auxiliary_loss = self.teacher_auxiliary_loss != NONE
        return self.teacher_sees_state or has_auxiliary_loss or super().needs_state

    def _estimate_loss_flops(self, spec: "Spec", agent_flops: int) -> int:
        teacher_flops = estimate_network_flops(
            spec, self.teacher_width, recurrent=self.teacher_recurrent
        )
        return super()._estimate_loss_flops(spec, teacher_flops) + 3 * agent_flops


class ElpPlusSettings(ElpSettings):
    """Settings of ELP-plus, whose teacher evaluates the student's policy."""

    joint_teacher: bool = True
    """Add an unrestricted function of the joint action to the teacher's mixed
    Q-value."""

    @model_validator(mode="after")
    def _check_collector_and_mixer(self) -> "ElpPlusSettings":
        if self.collector != "student":
            raise ValueError(
                f"method.collector must be student, got {self.collector}: ELP-plus's "
                "teacher evaluates the student's policy, and defines no policy itself"
            )
        if self.joint_teacher and self.mixer in JOINT_MIXERS:
            raise ValueError(
                f"method.mixer {self.mixer} already has a joint Q-network. Choose "
                "another mixer, or add --method.joint-teacher false"
            )
        return self


class ElpPpoSettings(TeacherSettings, PpoSettings):
    """Settings of ELP-PPO. The PPO settings apply to the actor."""

    guide_width: Width = 64
    """Hidden size of the guide, the policy that is conditioned on the state."""
    guide_learning_rate: Annotated[PositiveFloat, TRACED] = 2e-3
    """Initial learning rate of the guide."""
    guide_clip: Annotated[PositiveFloat, TRACED] = 1.0
    """PPO's clipping range ε for the guide."""
    guide_penalty: Annotated[PositiveFloat, TRACED] = 0.3
    """Coefficient β of KL(guide ‖ behaviour policy) in the guide's loss."""
    kl_weight: Annotated[NonNegativeFloat, TRACED] = 0.3
    """Coefficient α of KL(actor ‖ guide) in the actor's loss."""

    @property
    def needs_state(self) -> bool:
        return True

    def _estimate_loss_flops(self, spec: "Spec", actor_flops: int) -> int:
        guide_flops = estimate_network_flops(spec, self.guide_width)
        return super()._estimate_loss_flops(spec, actor_flops) + 3 * guide_flops
