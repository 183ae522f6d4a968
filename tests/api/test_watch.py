import jax
import numpy as np
import pytest
from PIL import Image, ImageSequence
from python_envs import ScriptedEnv
from toys import KEY, Clock, count_pixels, init_learner_state, make_learner

import halfsight as hs
from halfsight.api.watch import _render_frames


def test_external_environment_frames_come_from_its_render_method(tmp_path):
    class BrightnessByTime(ScriptedEnv):
        def render(self):
            assert self.render_mode == "rgb_array"
            return np.full((4, 4, 3), 50 * self.time, np.uint8)

    gif = Image.open(hs.watch("random", BrightnessByTime, out=tmp_path / "new/x.gif"))
    grey_levels = [
        frame.convert("L").getpixel((9, 9)) for frame in ImageSequence.Iterator(gif)
    ]
    assert grey_levels == pytest.approx([0, 50, 100, 150, 200], abs=2)


@pytest.mark.parametrize(
    ("task", "out", "message"),
    [
        (Clock(), "x.gif", "cannot be rendered"),
        (ScriptedEnv, "x.gif", "cannot be rendered"),
        (ScriptedEnv, "x.mp4", "ends in .gif"),
    ],
)
def test_unrenderable_task_or_wrong_suffix_is_rejected(task, out, message, tmp_path):
    with pytest.raises(hs.UsageError, match=message):
        hs.watch("random", task, out=tmp_path / out)
    assert not any(tmp_path.iterdir())


def test_spread_draws_false_landmarks_and_communication_links():
    task = hs.make_task("spread/broadcast-fixed")
    env_state, no_links = task.start(KEY), np.zeros((3, 3), bool)
    unlinked_image = task.draw(env_state, env_state, no_links)
    noiseless = env_state._replace(
        noise=env_state.noise._replace(
            false_landmarks=np.stack([env_state.landmarks] * 3)
        )
    )
    blue, orange = "#0072b2", "#d55e00"
    assert (
        count_pixels(unlinked_image, orange)
        > count_pixels(task.draw(noiseless, noiseless, no_links), orange) + 20
    )
    linked_image = task.draw(env_state, env_state, np.eye(3, dtype=bool)[[0, 0, 0]])
    assert count_pixels(linked_image, blue) > count_pixels(unlinked_image, blue) + 50


def test_value_method_links_are_those_of_the_previous_view(tmp_path):
    class LinkRecorder(Clock):
        def observe(self, time):
            view = super().observe(time)
            return view._replace(obs=jax.nn.one_hot(time.astype(int), 3)[:, None])

        def draw(self, previous_state, env_state, links):
            drawn_links.append(links.tolist())
            return np.zeros((4, 4, 3), np.uint8)

    # Only agent t is present on step t, so it alone sends and receives.
    drawn_links, task = [], LinkRecorder(limit=2, agents=3)
    learner = make_learner("vdn", task, slots=1)
    list(_render_frames(task, learner.get_controller(init_learner_state(learner)), 0))
    assert drawn_links == [
        np.diag(np.arange(3) == step).tolist() for step in (-1, 0, 1)
    ]
