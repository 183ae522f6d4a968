"""A plug-in's keyword arguments as settings."""

import pickle
from typing import Annotated, Literal

import jax
import pydantic
import pytest
from toys import EXAMPLES

import halfsight as hs
from halfsight.api.train import resolve_arguments
from halfsight.cli.arguments import parse_arguments
from halfsight.cli.main import main
from halfsight.utils.plugins import Plugin

HAPPO = f"{EXAMPLES}/happo.py:Happo"


class Options(hs.Mixer):
    """A mixer with options of many types.

    Args:
        sizes: The hidden sizes,
            in order.
    """

    received: dict

    def __init__(
        self,
        spec,
        key,
        numHeads=2,
        *,
        sizes: tuple[int, ...] = (4, 4),
        rate: Annotated[float, pydantic.Field(gt=0)] = 0.5,
        limit: "int | None" = None,
        norm: Literal["none", "layer"] = "layer",
        name="a",
        residual=False,
        activation=jax.nn.relu,
    ):
        self.received = {k: x for k, x in locals().items() if k not in ("self", "key")}

    def __call__(self, q, context):
        return q.sum()


REFERENCE = f"{__file__}:Options"


def resolve_command(*flags, method="qmix"):
    arguments = parse_arguments(["train", method, "game/two-step", *flags])[1]
    config, settings = arguments["config"], arguments["settings"]
    return resolve_arguments(method, "game/two-step", config, settings)[0]


def test_command_line_options_reach_the_constructor_with_their_types():
    values = {"numheads": "1e1", "sizes": "8,16", "norm": "none", "name": "12"}
    flags = [f"--method.mixer-options.{k}={x}" for k, x in values.items()]
    settings = resolve_command(
        f"--method.mixer={REFERENCE}", "--method.mixer-options.residual=TRUE", *flags
    ).method
    expected = {"numHeads": 10, "sizes": (8, 16), "rate": 0.5, "limit": None}
    expected |= {"norm": "none", "name": "12", "residual": True}
    received = settings.get_plugin_factory("mixer")(None, None).received
    assert received == expected | {"spec": None, "activation": jax.nn.relu}
    assert settings.mixer_options == expected | {"sizes": [8, 16], "limit": "none"}


def test_flags_override_single_options_of_a_config_file(tmp_path):
    (config := tmp_path / "config.toml").write_text(
        '[method]\nmixer = "other.py:Other"\n'
        "[method.mixer-options]\nrate = 2\nLimit = 7\n"
    )
    flags = (f"--method.mixer={REFERENCE}", "--method.mixer-options.rate=3")
    options = resolve_command(f"--config={config}", *flags).method.mixer_options
    assert (options["rate"], options["limit"]) == (3, 7)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--method.mixer-options.rate=0"], "mixer_options.rate cannot be '0'"),
        (
            ["--method.mixer-options.size=3"],
            "Did you mean 'method.mixer_options.sizes'",
        ),
        (["--method.mixer-options.activation=x"], "Unknown setting"),
        (["--method.network-options.size=3"], "method.network is dense"),
        ([f"--method.network={REFERENCE}"], r"subclass of halfsight\.AgentNetwork"),
        (["--method.channel=top-k"], "For a custom channel, use FILE.py:CLASS"),
        (
            [f"--method.channel={EXAMPLES}/top_k.py:TopK", "--method.slots=1"],
            "method.slots must be 0",
        ),
    ],
)
def test_invalid_option_is_rejected_by_name(flags, message):
    with pytest.raises(hs.UsageError, match=message):
        resolve_command(f"--method.mixer={REFERENCE}", *flags)


@pytest.mark.parametrize("method", ["dial", "commnet", "meta-agent", "maddpg-m"])
def test_method_with_its_own_channel_rejects_a_custom_one(method):
    with pytest.raises(hs.UsageError, match="already has a communication channel"):
        resolve_command(f"--method.channel={EXAMPLES}/top_k.py:TopK", method=method)


def test_help_lists_options_with_their_descriptions(capsys):
    with pytest.raises(SystemExit):
        main(["train", "qmix", "battle/3m", "--method.mixer", REFERENCE, "--help"])
    expected = "--method.mixer-options.sizes [4, 4]\n      The hidden sizes, in order."
    assert expected in capsys.readouterr().out


def test_custom_method_has_its_arguments_and_the_common_settings():
    experiment = resolve_command("--method.clip=0.3", "--method.envs=8", method=HAPPO)
    settings = experiment.method
    assert (settings.clip, settings.gae_lambda, settings.envs) == (0.3, 0.9, 8)
    traced = settings.get_traced_values()
    assert ("clip" in traced, "gae_lambda" in traced) == (True, False)
    with pytest.raises(hs.UsageError, match=r"Unknown setting 'method\.network'"):
        resolve_command("--method.network=dense", method=HAPPO)


def test_imported_plugin_is_pickled_by_its_path():
    plugin = Plugin.load(HAPPO)
    copy = pickle.loads(pickle.dumps(plugin))
    assert (copy, copy.cls) == (plugin, plugin.cls)
