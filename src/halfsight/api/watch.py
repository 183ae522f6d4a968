"""`watch`: renders one episode as a GIF."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from halfsight.api.controllers import load_controller_and_task
from halfsight.api.evaluate import EvaluateOptions
from halfsight.errors import UsageError
from halfsight.utils.files import PathLike, atomic_write, prepare_output_file
from halfsight.utils.formatting import format_number

if TYPE_CHECKING:
    import PIL.Image

    from halfsight.core.task import Task
    from halfsight.core.types import Controller

_MAX_STEPS = 1000
_FRAME_MS = 160
_LAST_FRAME_MS = 1500
_TARGET_DURATION_MS = 30_000
_CAPTION_HEIGHT = 22
_MIN_IMAGE_WIDTH = 240


def watch(
    policy: PathLike,
    task: Any = None,
    *,
    out: PathLike = "episode.gif",
    seed: int | str | None = None,
    best: bool = False,
    task_options: Mapping[str, Any] | None = None,
    method: str | type | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Path:
    """Render one episode, or its first 1,000 steps, as a GIF.

    Args:
        policy: A run directory, or the name of a scripted policy.
        task: A task name, an environment factory or a `Task`. None selects the run's.
        out: The path of the GIF.
        seed: The episode's seed. None selects 0.
        best: Whether to load the run's best policy instead of its last.
        task_options: Settings of the task, which override the run's.
        method: As for `load_policy`.
        settings: As for `load_policy`.

    Returns:
        The path of the GIF.

    Raises:
        UsageError: If the task cannot be rendered, the policy does not fit the task, or
            `out` does not end in `.gif`.
    """
    options = EvaluateOptions.from_arguments(seed=seed)
    controller, task = load_controller_and_task(
        "watch", policy, task, best, task_options or {}, method, settings
    )
    path = prepare_output_file(out, ".gif")
    with contextlib.closing(task if task.pure else task.with_rendering()) as task:
        frames = _render_frames(task, controller, options.seed)
        first_frame, *step_frames = itertools.islice(frames, _MAX_STEPS + 1)
    # GIF durations are multiples of 10 ms, and browsers lengthen any below 20 ms.
    step_count = len(step_frames)
    frame_ms = min(_FRAME_MS, 10 * math.ceil(_TARGET_DURATION_MS / step_count / 10))
    with atomic_write(path) as temporary_path:
        first_frame.save(
            temporary_path,
            "GIF",
            save_all=True,
            append_images=step_frames,
            duration=[frame_ms] * step_count + [_LAST_FRAME_MS],
            loop=0,
        )
    return path


def _render_frames(
    task: "Task", controller: "Controller", seed: int
) -> Iterator["PIL.Image.Image"]:
    import jax
    import numpy as np

    from halfsight.core.capabilities import SupportsDraw
    from halfsight.networks.controllers.base import get_routing
    from halfsight.training.episode import EpisodeStepper

    get_step_routing = jax.jit(functools.partial(get_routing, controller))
    links = np.zeros((task.spec.agents, task.spec.agents), bool)
    previous_state, episode_return = None, 0.0
    episode = EpisodeStepper(task, controller).run_episode(jax.random.key(seed))
    for index, (env_state, step, carry, previous_view) in enumerate(episode):
        env_state, step = jax.device_get((env_state, step))
        if previous_view is None:
            previous_state = env_state
        else:
            links = np.array(get_step_routing(previous_view, carry).links)
        rendering = None
        if isinstance(task, SupportsDraw):
            rendering = task.draw(previous_state, env_state, links)
        if rendering is None:
            raise UsageError(
                "This task cannot be rendered. An environment needs a render() that "
                'returns an image in the mode "rgb_array"; a halfsight.Task needs a '
                "draw()."
            )
        previous_state = env_state
        episode_return += float(step.reward)
        caption = f"step {index}   return {format_number(episode_return)}"
        if step.won:
            caption += "   won"
        yield _add_caption(_to_image(rendering), caption)


def _to_image(rendering: object) -> "PIL.Image.Image":
    """Convert the result of `draw`: an image, an array of pixels, or text."""
    import numpy as np
    from PIL import Image

    if isinstance(rendering, str):
        return _render_text(rendering)
    pixels = np.asarray(rendering)
    if pixels.dtype.kind == "f" and pixels.max() <= 1:
        pixels = pixels * 255
    image = Image.fromarray(pixels.astype(np.uint8))
    # A grid world may render one pixel for each cell.
    scale = math.ceil(_MIN_IMAGE_WIDTH / image.width)
    size = (image.width * scale, image.height * scale)
    return image.resize(size, Image.Resampling.NEAREST)


def _render_text(text: str) -> "PIL.Image.Image":
    from matplotlib.font_manager import findfont
    from PIL import Image, ImageDraw, ImageFont

    font = ImageFont.truetype(findfont("DejaVu Sans Mono"), 14)
    image = Image.new("RGB", (720, 540), "white")
    ImageDraw.Draw(image).multiline_text((8, 8), text, "black", font)
    return image


def _add_caption(image: "PIL.Image.Image", caption: str) -> "PIL.Image.Image":
    from PIL import Image, ImageDraw, ImageFont

    frame = Image.new("RGB", (image.width, image.height + _CAPTION_HEIGHT), "#1d2229")
    frame.paste(image.convert("RGB"))
    position = (8, image.height + _CAPTION_HEIGHT / 2)
    font = ImageFont.load_default(13)
    ImageDraw.Draw(frame).text(position, caption, "white", font, "lm")
    return frame.quantize(dither=Image.Dither.NONE)
