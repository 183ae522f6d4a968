"""The migration table: the fields that each stored class had in format 1.

A class is listed if a field was renamed, or if it holds trained parameters, whose
format 1 optimiser state follows the order of the fields.
"""

# Each class's fields in their format 1 order, as NAME or as OLD_NAME:CURRENT_NAME.
_TABLE = {
    "core.learner.Transitions": (
        "actions reward terminated truncated acted:valid restarts notes:extras"
    ),
    "methods.ddpg.learner.DdpgState": (
        "scaling:normalisers pair:actor_critic rewards:reward_normaliser"
    ),
    "methods.ddpg.maddpg_m.MaddpgMCarry": (
        "heard:medium action_drift:action_noise_state route_drift:route_noise_state"
    ),
    "methods.ddpg.maddpg_m.MaddpgMExtras": "heard:medium bids:route_action",
    "methods.ddpg.maddpg_m.MaddpgMState": "acting:action_level routing:route_level",
    "methods.elp.learner.ElpCarry": "teacher student teacher_plays:teacher_acts",
    "methods.optimisers.optimiser.TrainState": (
        "online target moments:opt_state updates"
    ),
    "methods.ppo.state.Actor": "utilities:network policy:distribution",
    "methods.ppo.state.PpoExtras": "sample log_chance:log_prob value scores:outputs",
    "methods.ppo.state.PpoState": (
        "scaling:normalisers returns:return_normaliser actor critic guide"
    ),
    "methods.q_learning.factorisations.ValueModel": "utilities:network mixer joint",
    "methods.q_learning.learner.TdState": (
        "scaling:normalisers model rewards:reward_normaliser"
    ),
    "methods.q_learning.weighted_qmix.CentralQ": "utilities:network mixer",
    "networks.agent_mlp.AgentMlp": "mlp pooling",
    "networks.agent_state.AgentState": "hidden last_action mail:messages",
    "networks.dense_agent.DenseAgentNetwork": "encoder core head aiming:target_head",
    "networks.communication.bit_channels.DialChannel": (
        "writer:message_head reader:inbox_encoder"
    ),
    "networks.communication.bit_channels.RialChannel": (
        "writer:message_head reader:inbox_encoder"
    ),
    "networks.communication.gumbel_medium.GumbelMedium": (
        "willingness:sender_logits reader:inbox_encoder"
    ),
    "networks.communication.observation_channels.LearnedMedium": (
        "normaliser willingness:sender_logits"
    ),
    "networks.communication.observation_channels.MediumState": "inbox senders age",
    "networks.controllers.ddpg.DdpgController": "normaliser actor channel",
    "networks.controllers.greedy.GreedyController": "normaliser agent talk:channel",
    "networks.critics.CentralCritic": "net:network",
    "networks.critics.LocalCritic": "net:network",
    "networks.critics.RouteCritic": "net:network",
    "networks.distributions.Gaussian": "log_spread:log_std",
    "networks.joint_values.CentralMixer": "joint state_value",
    "networks.joint_values.JointActionResidual": (
        "gains action_codes:action_embeddings readout"
    ),
    "networks.joint_values.QtranJointQ": "encoder joint state_value",
    "networks.layers.Dense": "weight bias",
    "networks.layers.Gru": "from_input from_hidden",
    "networks.mixers.QattenMixer": "queries keys head_weights constant",
    "networks.mixers.QmixMixer": "first_weights first_bias second_weights second_bias",
    "networks.mixers.QplexMixer": (
        "weights biases head_weights agent_gates action_gates"
    ),
    "networks.multi_agent.MultiAgentNetwork": "agent state_encoder talk:channel",
    "networks.normalisation.InputNormalisers": "obs state",
    "networks.normalisation.Normaliser": "mean variance count",
    "networks.pooling.SetPooling": "item_weights from_context:context_layer",
    "networks.target_head.TargetHead": "tastes:query",
    "tasks.adapters.jaxmarl.task.JaxMarlState": "inner time seen:obs alive",
    "tasks.battle.battle_state.Attacks": "target age flight:flight_ticks",
    "tasks.battle.battle_state.BattleState": (
        "x y health cooldown target swerve:deflection action goal_x goal_y "
        "next_scan:ticks_to_scan steps:step_count shield "
        "unhurt_for:ticks_since_damage energy pace:speed shots:attacks "
        "primed:can_explode"
    ),
    "tasks.spread.task.ObservationNoise": (
        "wrong:false_landmarks drawn_roles:sampled_roles"
    ),
    "training.rollout.CollectorState": (
        "worlds:env_states memory:carry closing:awaiting_final_obs"
    ),
    "training.rollout.Rollout": "snapshots moves:transitions memory:carry",
    "training.state.TrainingProgress": "steps rollouts updates fault:first_non_finite",
    "training.state.TrainingState": (
        "learnt:learner_state playing:collector_state replay progress loss_sums "
        "key_data"
    ),
}

FORMAT_1_FIELDS = {
    f"halfsight.{class_path}": {
        field.split(":")[-1]: field.split(":")[0] for field in fields.split()
    }
    for class_path, fields in _TABLE.items()
}
"""By class: each field's format 1 name by its current name, in format 1 order."""
