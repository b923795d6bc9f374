"""Records one episode as a video, with the agents' communication as an overlay."""

from collections import Counter
from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack, closing
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

from rllib_graphmarl.data.time_step import TimeStep
from rllib_graphmarl.env_runners.collector import Collector
from rllib_graphmarl.env_runners.rollout_policy import ActorRolloutPolicy, RolloutPolicy
from rllib_graphmarl.envs.base import TeamEnv
from rllib_graphmarl.envs.canvas import BLACK, BLUE, GREEN, LIGHT_GRAY, MAX_SIDE_PIXELS, RED, Canvas
from rllib_graphmarl.envs.wrappers.pettingzoo_vector_env import PettingZooVectorEnv
from rllib_graphmarl.models.communication.base import Communication, Messages
from rllib_graphmarl.utils.errors import UserError
from rllib_graphmarl.utils.filesystem import Location, write_file
from rllib_graphmarl.utils.imports import import_reference

FRAMES_PER_SECOND = 10
MAX_FRAMES = 1000
GROUP_COLORS = (BLUE, RED, GREEN, BLACK)
type BlockOutputs = list[tuple[str, Messages]]
"""The group and the output of each communication block that ran in one step."""
NO_IMAGE_MESSAGE = (
    "The environment renders no image. It needs a `render()` that returns an array when it is "
    "made with render_mode='rgb_array', or a `position` in each agent's info."
)


def check_video_name(name: str) -> None:
    if not name.lower().endswith((".mp4", ".gif")):
        raise UserError(f"--video must end in .mp4 or .gif, but is {name}.")
    if name.lower().endswith(".mp4"):
        import_reference("imageio_ffmpeg:write_frames")


def write_video(collector: Collector, seed: np.random.SeedSequence, file: Location) -> None:
    """Write one episode, reset with `seed`, to `file`. `collector` has one sub-environment."""
    with TemporaryDirectory() as directory, closing(_iterate_frames(collector, seed)) as all_frames:
        path, first_frame = Path(directory, f"video{file.name[-4:].lower()}"), next(all_frames)
        frames = (frame.resize(first_frame.size) for frame in islice(all_frames, MAX_FRAMES - 1))
        if path.suffix == ".gif":
            duration = 1000 // FRAMES_PER_SECOND
            first_frame.save(path, save_all=True, append_images=frames, duration=duration, loop=0)
        else:
            write_frames = import_reference("imageio_ffmpeg:write_frames")
            encoder = write_frames(path, first_frame.size, fps=FRAMES_PER_SECOND)
            with closing(encoder):
                encoder.send(None)
                for frame in chain([first_frame], frames):
                    encoder.send(frame.tobytes())
        write_file(file.parent, file.name, path.read_bytes())


def _iterate_frames(collector: Collector, seed: np.random.SeedSequence) -> Generator[Image.Image]:
    """Yield each state, rendered before the step, with the messages sent during that step."""
    outputs: BlockOutputs = []
    bounds: list[np.ndarray] = []
    env = collector.env
    with ExitStack() as hooks:
        for group, block in _iterate_blocks(collector.policies):
            hook = block.register_forward_hook(lambda *call, g=group: outputs.append((g, call[2])))
            hooks.callback(hook.remove)
        collector.reset([seed])
        done = has_content = False
        while not done:
            step = collector.step.slice_fields(0)
            image, canvas, position = _render_scene(env, step, bounds)
            outputs.clear()
            if not (done := bool(step.done)):
                collector.run_step(restart=False)
            if canvas and position is not None:
                _draw_messages(canvas, env, position, step, outputs)
            overlay = canvas.to_array() if canvas else None
            frame = _concatenate_images([part for part in (image, overlay) if part is not None])
            has_content |= frame.getbbox() is not None
            if (done or env.clock[0] >= MAX_FRAMES) and not has_content:
                raise UserError("The environment's frames are all black.")
            yield frame


def _iterate_blocks(policies: Mapping[str, RolloutPolicy]) -> Iterator[tuple[str, Communication]]:
    for group, policy in policies.items():
        if isinstance(policy, ActorRolloutPolicy):
            yield from ((group, m) for m in policy.actor.modules() if isinstance(m, Communication))


def _render_scene(
    env: TeamEnv, step: TimeStep[np.ndarray], bounds: list[np.ndarray]
) -> tuple[np.ndarray | None, Canvas | None, np.ndarray | None]:
    """Return the env's image, a canvas and the agents' positions on it.

    The coordinates of a user's `render()` are unknown, so the graph gets a separate panel.
    """
    position = step.position[:, :2] if env.spec.position_size > 1 else None
    if type(env).draw is not TeamEnv.draw:
        return None, env.draw(0), position
    image = _render_env(env)
    if position is None and image is None:
        raise UserError(NO_IMAGE_MESSAGE)
    if position is None:
        if not step.neighbors.size:
            return image, None, None
        angles = np.linspace(0, 2 * np.pi, len(step.alive_mask), endpoint=False)
        position = np.column_stack([np.cos(angles), np.sin(angles)])
    positions = np.concatenate([*bounds, position[step.alive_mask]])
    bounds[:] = [np.array([positions.min(0), positions.max(0)])]
    canvas = Canvas.from_points(np.concatenate([bounds[0], bounds[0][:1] + 1e-3]), margin=0.1)
    radius = max(np.ptp(bounds[0], axis=0).max(), 1e-3) / 70
    for agent in np.flatnonzero(step.alive_mask):
        canvas.draw_circle(position[agent], radius, GROUP_COLORS[env.spec.group_ids[agent] % 4])
    return image, canvas, position


def _render_env(env: TeamEnv) -> np.ndarray | None:
    if not isinstance(env, PettingZooVectorEnv):
        return None
    try:
        image = np.asarray(env.envs[0].render())
    except NotImplementedError:
        return None
    except Exception as error:
        raise UserError(f"The environment failed to render: {error!r}") from error
    if image.ndim not in (2, 3):
        return None
    image = np.atleast_3d(image)
    if image.shape[2] > 4:
        image = image.transpose(1, 2, 0)
    if image.dtype.kind in "fb" and image.max() <= 1:
        image = image * 255
    return np.broadcast_to(image[..., :3], (*image.shape[:2], 3)).astype(np.uint8)


def _draw_messages(
    canvas: Canvas, env: TeamEnv, position: np.ndarray, step: TimeStep, outputs: BlockOutputs
) -> None:
    """Draw clusters and the last layer's attention, averaged over heads, views and ensemble."""
    if any(messages.attention or messages.cluster_mask is not None for _, messages in outputs):
        canvas.draw_graph(position, step.neighbors, LIGHT_GRAY)
    else:
        canvas.draw_graph(position, step.neighbors)
    weights: Counter[tuple[int, int]] = Counter()
    ensemble_sizes = Counter(group for group, _ in outputs)
    for group, messages in outputs:
        agents = np.array(env.spec.groups[group])
        if messages.cluster_mask is not None:
            canvas.draw_clusters(position[agents], messages.cluster_mask[0, 0].numpy())
        if attention := messages.attention:
            neighbors, slot_weights = (x[0, 0].numpy() for x in attention)
            slots = np.nonzero(neighbors >= 0)
            edge_indices = agents[slots[0]].tolist(), agents[neighbors[slots]].tolist()
            edge_weights = slot_weights[slots].mean(1) / neighbors.shape[1] / ensemble_sizes[group]
            for target, source, weight in zip(*edge_indices, edge_weights.tolist(), strict=True):
                weights[target, source] += weight
    canvas.draw_attention(position, {edge: w for edge, w in weights.items() if edge[0] != edge[1]})


def _concatenate_images(images: list[np.ndarray]) -> Image.Image:
    """Concatenate horizontally. Video encoders require dimensions that are multiples of 16."""
    height = images[-1].shape[0]
    height = min(max(height, MAX_SIDE_PIXELS // 4), MAX_SIDE_PIXELS) // 16 * 16
    resized_images = []
    for image in images:
        width = max(1, round(image.shape[1] * height / image.shape[0] / 16)) * 16
        resized_images.append(np.asarray(Image.fromarray(image).resize((width, height))))
    return Image.fromarray(np.hstack(resized_images))
