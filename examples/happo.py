"""HAPPO (Kuba et al., 2022): PPO whose unshared actors are updated in sequence."""

import jax
import jax.numpy as jnp

import halfsight as hs


def apply_network(network, inputs):
    return jnp.vectorize(network, signature="(input)->(output)")(inputs)


def compute_log_probs(actor, obs, legal):
    return jax.nn.log_softmax(jnp.where(legal, apply_network(actor, obs), -1e9))


class Actors(hs.TeamPolicy):
    normaliser: hs.Normaliser
    actors: hs.Mlp  # One for each agent, stacked along a first axis.

    def __call__(self, obs, legal, carry):
        obs = self.normaliser(obs)
        return jax.vmap(compute_log_probs)(self.actors, obs, legal).argmax(-1), carry


class Happo(hs.Learner):
    is_on_policy = needs_discrete_actions = True
    losses = ("actor_loss", "actor_grad_norm", "critic_loss", "critic_grad_norm")

    def __init__(self, task, settings, clip: hs.TracedFloat = 0.2, gae_lambda=0.9):
        self.spec, self.hidden, self.clip = task.spec, [settings.width] * 2, clip
        self.gae = {"discount": settings.discount, "gae_lambda": gae_lambda}
        self.actor_optimiser = hs.Optimiser("actor", settings.learning_rate, settings)
        self.critic_optimiser = hs.Optimiser("critic", settings.learning_rate, settings)

    def init(self, key):
        spec, keys = self.spec, jax.random.split(key, 1 + self.spec.agents)
        sizes = (spec.obs_size, *self.hidden, spec.actions)
        actors = jax.vmap(lambda key: hs.Mlp(*sizes, key=key))(keys[1:])
        actors = jax.vmap(self.actor_optimiser.init)(actors)
        critic = hs.Mlp(spec.state_size, *self.hidden, 1, key=keys[0])
        normalisers = hs.InputNormalisers.initial_state(spec)
        return normalisers, actors, self.critic_optimiser.init(critic)

    def select_actions(self, state, view, carry, step, key):
        (_, actors, critic), view = state, state[0](view)
        log_probs = jax.vmap(compute_log_probs)(actors.online, view.obs, view.legal)
        actions = jax.random.categorical(key, log_probs)
        return hs.ActorOutput(actions, extras=(log_probs, critic.online(view.state)))

    def update_normaliser(self, state, view, all_reduce_sum):
        return state[0].update_normaliser(view, all_reduce_sum), *state[1:]

    def update(self, state, sampler, all_reduce_sum, key):
        (normalisers, actors, critic), (view, steps, _) = state, sampler.sequences()
        view, (old_log_probs, values) = normalisers(view), steps.extras
        final_value = apply_network(critic.online, view.state[-1:])
        returns = hs.compute_gae_returns(steps, values, final_value, **self.gae)

        def compute_critic_loss(network):
            return ((apply_network(network, view.state[:-1]) - returns) ** 2)[
                ..., 0
            ], None

        def update_actor(advantages, agent):
            inputs = (view.obs[:-1], view.legal[:-1], old_log_probs, steps.actions)
            obs, legal, old, actions = (x[:, :, agent] for x in inputs)

            def compute_loss(network):
                log_ratios = compute_log_probs(network, obs, legal) - old
                ratio = jnp.exp(hs.gather_action_values(log_ratios, actions))
                surrogate = hs.compute_clipped_surrogate(ratio, advantages, self.clip)
                return -surrogate, ratio

            actor = jax.tree.map(lambda x: x[agent], actors)
            actor, losses, _ = self.actor_optimiser.step(
                compute_loss, steps.valid, actor, all_reduce_sum
            )
            # The later agents' advantages are weighted by this agent's new ratio.
            return advantages * compute_loss(actor.online)[1], (actor, losses)

        order = jax.random.permutation(key, self.spec.agents)
        actors, losses = jax.lax.scan(update_actor, (returns - values)[..., 0], order)[
            1
        ]
        actors = jax.tree.map(lambda x: x[order.argsort()], actors)
        critic, critic_losses, _ = self.critic_optimiser.step(
            compute_critic_loss, steps.valid, critic, all_reduce_sum
        )
        losses = jax.tree.map(jnp.mean, losses) | critic_losses
        return (normalisers, actors, critic), losses

    def get_controller(self, state):
        return Actors(state[0].obs, state[1].online)
