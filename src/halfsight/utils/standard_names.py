"""The names that other libraries give to Halfsight's settings."""

from collections.abc import Iterable

STANDARD_NAMES: dict[str, tuple[str, ...]] = {
    "steps": ("total_timesteps", "t_max"),
    "every": ("test_interval", "eval_interval"),
    "episodes": ("test_nepisode", "num_eval_episodes"),
    "envs": ("num_envs", "n_envs"),
    "chunk": ("sequence_length", "num_steps", "rollout_length"),
    "batch": ("batch_size",),
    "replay": ("buffer_size",),
    "update_every": ("train_freq",),
    "discount": ("gamma",),
    "learning_rate": ("lr",),
    "actor_learning_rate": ("actor_lr",),
    "critic_learning_rate": ("critic_lr",),
    "optimiser": ("optimizer",),
    "normalise": ("normalize_obs",),
    "scale_rewards": ("standardise_rewards",),
    "width": ("hidden_size", "hidden_dim"),
    "recurrent": ("use_rnn",),
    "share_weights": ("parameter_sharing",),
    "target_rate": ("tau",),
    "target_period": ("target_update_interval",),
    "max_grad_norm": ("grad_norm_clip",),
    "anneal_to": ("final_lr_fraction",),
    "state_scale": ("state_gain",),
    "epsilon_end": ("epsilon_finish",),
    "epsilon_steps": ("epsilon_anneal_time",),
    "mixer_width": ("mixing_embed_dim",),
    "hyper_width": ("hypernet_embed",),
    "low_weight": ("alpha",),
    "shortfall_weight": ("nopt_min_loss",),
    "collector": ("behaviour_policy",),
    "collector_samples": ("softmax_exploration",),
    "epochs": ("update_epochs", "n_epochs"),
    "minibatches": ("num_minibatches",),
    "clip": ("clip_eps",),
    "entropy_weight": ("ent_coef",),
    "hold": ("communication_interval",),
    "slots": ("messages_per_agent",),
    "medium": ("topology",),
    "exchanges": ("communication_rounds",),
    "step_limit": ("episode_limit",),
}
"""By setting name, without its group. They are suggestions, not aliases."""


def find_setting_by_standard_name(name: str, known_names: Iterable[str]) -> str | None:
    """Return the entry of `known_names` that has the standard name `name`, if any."""
    name = name.lower().replace("-", "_")
    matches = (known for known in known_names if name in STANDARD_NAMES.get(known, ()))
    return next(matches, None)
