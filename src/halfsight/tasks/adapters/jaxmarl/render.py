"""Renders JaxMARL's environments, for `watch`."""

import contextlib
import io
from typing import Any

import numpy as np
from jaxtyping import UInt8
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from halfsight.tasks.adapters.jaxmarl.rules import is_library_instance
from halfsight.tasks.adapters.jaxmarl.wrappers import WrapperChain


def render_frame(chain: WrapperChain, state: Any) -> Any:
    """Return an image or text for the outermost `state`, or None with no renderer."""
    if owner := chain.find_owner("render"):
        return _capture_render(owner, chain.get_layer_state(owner, state))
    if is_library_instance(chain.base, "SimpleMPE"):
        return _render_mpe(chain.base, chain.get_layer_state(chain.base, state))
    return None


def _render_mpe(env: Any, state: Any) -> UInt8[np.ndarray, "height width channel"]:
    from jaxmarl.environments.mpe.mpe_visualizer import MPEVisualizer
    from matplotlib import pyplot as plt

    with contextlib.redirect_stdout(io.StringIO()):
        figure = MPEVisualizer(env, [state]).fig
    plt.close(figure)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.array(canvas.buffer_rgba())


def render_smax(
    env: Any, battle_state: Any, step_index: Any
) -> UInt8[np.ndarray, "height width channel"]:
    """Return an RGBA image of a SMAX state, with its latest attacks."""
    figure = Figure(figsize=(5, 5))
    FigureCanvasAgg(figure)
    actions = dict(zip(env.all_agents, battle_state.prev_attack_actions, strict=True))
    substep = env.world_steps_per_env_step // 2
    transition = (None, battle_state, actions)
    image = env.init_render(figure.add_subplot(), transition, substep, step_index)
    return np.asarray(image.get_array())


def _capture_render(env: Any, state: Any) -> Any:
    """Return the result of `env.render`, or else the text that it prints, or None."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        frame = env.render(state)
    return output.getvalue() or None if frame is None else frame
