"""Renders a spread task: agents, true and false landmarks, and communication links."""

import numpy as np
from jaxtyping import Bool, Float
from PIL.Image import Image

from halfsight.tasks.canvas import Canvas
from halfsight.tasks.spread.physics import COLLISION_DISTANCE

_AGENT_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_FOREGROUND, _BACKGROUND = "#1d2229", "#f7f5ef"
_EXTENT = 1.5
_PIXELS_PER_UNIT = 140
_MARKER_RADIUS = 0.05
_AGENT_RADIUS = COLLISION_DISTANCE / 2


def render_frame(
    positions: Float[np.ndarray, "agent 2"],
    landmarks: Float[np.ndarray, "landmark 2"],
    observed_landmarks: Float[np.ndarray, "agent landmark 2"],
    links: Bool[np.ndarray, "receiver sender"],
    goals: Float[np.ndarray, "agent 2"] | None,
) -> Image:
    """Return an image of one environment state.

    Args:
        positions: The agents' positions.
        landmarks: The true landmarks.
        observed_landmarks: The landmarks in each agent's observation.
        links: Which agent receives which agent's message.
        goals: Each agent's goal, or None if any agent may cover any landmark.
    """
    bounds = (-_EXTENT, _EXTENT, -_EXTENT, _EXTENT)
    canvas = Canvas(bounds, _PIXELS_PER_UNIT, _BACKGROUND)
    colours = [_AGENT_COLOURS[i % len(_AGENT_COLOURS)] for i in range(len(positions))]
    is_false = np.linalg.norm(observed_landmarks - landmarks[None], axis=-1) > 1e-3
    cross_radius = _MARKER_RADIUS * 0.7
    for agent, landmark in np.argwhere(is_false):
        x, y = observed_landmarks[agent, landmark]
        for dy in (-cross_radius, cross_radius):
            endpoints = (x - cross_radius, y - dy), (x + cross_radius, y + dy)
            canvas.draw_line(*endpoints, colours[agent], 2)
    for position, colour in zip(positions, colours, strict=True):
        canvas.draw_circle(position, _AGENT_RADIUS, colour + "70", colour)
    for position in landmarks:
        canvas.draw_circle(position, _MARKER_RADIUS, _FOREGROUND, _FOREGROUND)
    if goals is not None:
        for position, colour in zip(goals, colours, strict=True):
            canvas.draw_circle(position, _MARKER_RADIUS, colour, _FOREGROUND)
    for receiver, sender in np.argwhere(links):
        if receiver == sender:
            canvas.draw_circle(
                positions[sender], _AGENT_RADIUS * 1.25, None, colours[sender]
            )
        else:
            endpoints = positions[sender], positions[receiver]
            canvas.draw_arrow(*endpoints, colours[sender], _AGENT_RADIUS * 1.1)
    has_separate_goals = goals is not None and not np.allclose(goals, landmarks)
    legend = ["dot: landmark, goal" if has_separate_goals else "dot: true landmark"]
    legend += ["cross: false"] * bool(is_false.any())
    legend += ["arrow: speaks to"] * bool(links.any())
    origin = (0.05 - _EXTENT, 0.08 - _EXTENT)
    canvas.draw_text(origin, "    ".join(legend), _FOREGROUND, 12, "lm")
    return canvas.to_image()
