"""`check` on plug-ins that are correct, and on those with one fault each."""

import inspect

import pytest
import toy_plugins
from toys import EXAMPLES, Cue, trace_programs

import halfsight as hs

SOURCE = inspect.getsource(toy_plugins)
CLASS_NAMES = {
    "network": "Recurrent",
    "channel": "Broadcast",
    "auxiliary_loss": "PredictReward",
    "mixer": "Weighted",
}
SMALL = {"envs": 4, "batch": 4, "chunk": 4, "update_every": 8, "width": 4}


def write_edited(directory, source, old, new):
    assert old in source
    (file := directory / "edited.py").write_text(source.replace(old, new))
    return file


def test_correct_plugins_are_described_by_role():
    classes = {role: getattr(toy_plugins, name) for role, name in CLASS_NAMES.items()}
    settings = SMALL | classes | {"teacher_network": toy_plugins.FeedForward}
    properties = hs.check(Cue(), method="elp", settings={"method": settings}).properties
    assert properties["mixer"].endswith(
        "2 parameters, all with finite gradients; monotone"
    )
    assert properties["channel"].startswith("Broadcast: 6 parameters")
    # Layers of (2 + 3 + 1) x 4, 4 x 5 and 5 x 2 weights, with their biases.
    assert properties["teacher network"].startswith("FeedForward: 65 parameters")


@pytest.mark.parametrize(
    ("role", "old", "new", "message"),
    [
        (
            "network",
            "return outputs, features, {",
            "return outputs[:1], features, {",
            r"Recurrent.__call__ must return outputs as float32\[2\], not float32\[1\]",
        ),
        (
            "network",
            "return outputs, features, {",
            "return outputs, {",
            r"must return \(outputs, features, carry\)",
        ),
        (
            "network",
            "return outputs, features, {",
            "return outputs, None, {",
            r"must return features as float32\[size\]",
        ),
        (
            "network",
            "count + 1,",
            "count[None],",
            r"carry as .*int32\[\].*not .*int32\[1\]",
        ),
        (
            "network",
            "jnp.full(self.mlp.in_size - 1, 0.1)",
            "self.head.bias[:2]",
            "initial_carry, which cannot depend on parameter values",
        ),
        (
            "network",
            "spec.obs_size + 1",
            "spec.obs_size + 2",
            r"Recurrent.__call__ raised TypeError: .*\n.*edited.py, line \d+: trace",
        ),
        (
            "network",
            "spec, output_size, key, *,",
            "spec, key, *,",
            r"__init__ must take \(spec, output_size, key\)",
        ),
        (
            "channel",
            "jnp.tile(total, (len(obs), 1))",
            "total",
            r"Broadcast.__call__ must return float32\[2, size\].* not float32\[1, 2\]",
        ),
        (
            "auxiliary_loss",
            "(self.head(features.mean(0))[0] - context.reward) ** 2",
            "features",
            r"the loss as float32\[\] or float32\[2\], not float32\[2, 8\]",
        ),
        ("mixer", "jnp.ones(spec.agents), bias", "jnp.arange(2), bias", "dtype int32"),
    ],
)
def test_wrong_shape_names_the_method_and_the_expected_shape(
    role, old, new, message, tmp_path
):
    reference = f"{write_edited(tmp_path, SOURCE, old, new)}:{CLASS_NAMES[role]}"
    with pytest.raises(hs.UsageError, match=message):
        trace_programs("qmix", Cue(), **{role: reference})


@pytest.mark.parametrize(
    ("role", "old", "new", "message"),
    [
        (
            "channel",
            "jnp.tile(total, (len(obs), 1))",
            "jnp.tile(total > 0, (len(obs), 1)).astype(float)",
            "No gradient reaches .* of Broadcast: encoder.weight, encoder.bias",
        ),
        (
            "mixer",
            "@ q + self.bias",
            "@ q + jnp.linalg.norm(0 * q)",
            "td_grad_norm is NaN.*\nWith .*Weighted",
        ),
        (
            "mixer",
            "jnp.abs(self.weights)",
            "self.weights",
            "Weighted.__call__ is not monotone.* after its parameters were perturbed",
        ),
    ],
)
def test_check_finds_a_fault_that_only_gradients_show(
    role, old, new, message, tmp_path
):
    reference = f"{write_edited(tmp_path, SOURCE, old, new)}:{CLASS_NAMES[role]}"
    settings = SMALL | {role: reference, "recurrent": False}
    with pytest.raises(hs.UsageError, match=message):
        hs.check(Cue(), method="vdn", episodes=1, settings={"method": settings})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("is_on_policy = needs", "needs", "must set the class attribute is_on_policy"),
        (
            "ActorOutput(actions,",
            "ActorOutput(actions[:1],",
            r"Happo.select_actions must return actions as int32\[2\], not int32\[1\]",
        ),
        (" | critic_losses", "", "Happo.update must return losses as .*critic_loss"),
        (
            "return (normalisers, actors, critic), losses",
            "return (normalisers, critic, actors), losses",
            r"Happo.update must return learner_state\[1\].* as float32\[2, 2, 8\]",
        ),
        ("Actors(state[0].obs, state[1].online)", "state", r"halfsight\.TeamPolicy"),
    ],
)
def test_wrong_custom_method_is_named(old, new, message, tmp_path):
    file = write_edited(tmp_path, (EXAMPLES / "happo.py").read_text(), old, new)
    with pytest.raises(hs.UsageError, match=message):
        trace_programs(f"{file}:Happo", Cue())
