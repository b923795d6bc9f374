"""Kernel functions that the particle tasks share. The physics are equal to mpe2's."""

import math
from typing import Any, NamedTuple

import numpy as np

from rllib_graphmarl.kernels.pcg64 import draw_uniform
from rllib_graphmarl.kernels.threads import get_thread_index, synchronize_threads, thread_range

DT = 0.1
DAMPING = 0.25
CONTACT_FORCE = 100.0
CONTACT_MARGIN = 1e-3
CONTACT_RANGE = 80 * CONTACT_MARGIN
"""Across a larger gap between two bodies, the force is under 1e-35."""
NUM_MOVES = 5
"""No move, left, right, down and up. A continuous action holds a weight for each."""
RADIUS, COLLIDES, ACCELERATION, MAX_SPEED = range(4)
"""The columns of `ParticleWorld.bodies`."""


class ParticleWorld(NamedTuple):
    """The arrays and options of a particle task. Agents precede landmarks among the bodies."""

    position: np.ndarray
    """`[num_envs, bodies, 2]`."""
    velocity: np.ndarray
    """`[num_envs, N, 2]`."""
    bodies: np.ndarray
    """`[bodies, 4]` physical constants."""
    scratch: np.ndarray
    """`[num_envs, N, 2]` intermediate results of one step."""
    landmark_range: float
    task: tuple[Any, ...]
    """The task's own arrays and options."""


def scatter_bodies(env_index: int, world: ParticleWorld, rng: np.ndarray) -> None:
    """Draw all positions, and set the velocities to zero."""
    xy, velocity = world.position[env_index], world.velocity[env_index]
    if get_thread_index() == 0:
        for body in range(len(xy)):
            scale = 1.0 if body < len(velocity) else world.landmark_range
            for axis in range(2):
                xy[body, axis] = (2 * draw_uniform(rng) - 1) * scale
    for agent in thread_range(len(velocity)):
        velocity[agent, 0] = velocity[agent, 1] = 0


def get_action_weight(actions: np.ndarray, agent: int, index: int) -> float:
    """Return the agent's weight in [0, 1] for action `index`: one-hot if actions are discrete."""
    if actions.shape[1] == 1:
        return 1.0 if actions[agent, 0] == index else 0.0
    weight = (actions[agent, index] + np.float32(1)) / np.float32(2)
    return 0.0 if weight < 0 else 1.0 if weight > 1 else weight  # NaN is preserved.


def move_agents(env_index: int, world: ParticleWorld, actions: np.ndarray) -> None:
    """Apply control and contact forces and integrate. All threads then see the new positions."""
    xy, velocity = world.position[env_index], world.velocity[env_index]
    bodies, force = world.bodies, world.scratch[env_index]
    for agent in thread_range(len(velocity)):
        force[agent, 0], force[agent, 1] = _compute_force(xy, bodies, actions, agent)
    synchronize_threads()
    for agent in thread_range(len(velocity)):
        if bodies[agent, ACCELERATION] == 0:
            continue
        for axis in range(2):
            xy[agent, axis] += velocity[agent, axis] * DT
            velocity[agent, axis] = velocity[agent, axis] * (1 - DAMPING) + force[agent, axis] * DT
        speed = compute_norm(velocity[agent, 0], velocity[agent, 1])
        if speed > bodies[agent, MAX_SPEED]:
            for axis in range(2):
                velocity[agent, axis] = velocity[agent, axis] / speed * bodies[agent, MAX_SPEED]
    synchronize_threads()


def _compute_force(
    xy: np.ndarray, bodies: np.ndarray, actions: np.ndarray, agent: int
) -> tuple[float, float]:
    force_x = get_action_weight(actions, agent, 2) - get_action_weight(actions, agent, 1)
    force_y = get_action_weight(actions, agent, 4) - get_action_weight(actions, agent, 3)
    force_x, force_y = force_x * bodies[agent, ACCELERATION], force_y * bodies[agent, ACCELERATION]
    for other in range(len(bodies) if bodies[agent, COLLIDES] else 0):
        if not bodies[other, COLLIDES]:
            continue
        dx, dy = xy[agent, 0] - xy[other, 0], xy[agent, 1] - xy[other, 1]
        min_distance = bodies[agent, RADIUS] + bodies[other, RADIUS]
        max_distance = min_distance + CONTACT_RANGE
        if 0 < dx * dx + dy * dy < max_distance * max_distance:
            distance = compute_norm(dx, dy)
            overlap = -(distance - min_distance) / CONTACT_MARGIN
            depth = (max(overlap, 0.0) + math.log1p(math.exp(-abs(overlap)))) * CONTACT_MARGIN
            force_x += CONTACT_FORCE * dx / distance * depth
            force_y += CONTACT_FORCE * dy / distance * depth
    return force_x, force_y


def compute_norm(x: float, y: float) -> float:
    """Return the length of a vector, rounded as in mpe2 and unlike `math.hypot`."""
    return math.sqrt(x * x + y * y)


def compute_distance(xy: np.ndarray, a: int, b: int) -> float:
    """Return the distance between rows `a` and `b` of the `[bodies, 2]` positions `xy`."""
    return compute_norm(xy[a, 0] - xy[b, 0], xy[a, 1] - xy[b, 1])


def append_row(obs: np.ndarray, size: int, vectors: np.ndarray, row: int) -> int:
    """Write the 2D `vectors[row]` after `size` values of `obs`, and return the new size."""
    obs[size], obs[size + 1] = vectors[row, 0], vectors[row, 1]
    return size + 2


def append_offset(obs: np.ndarray, size: int, xy: np.ndarray, agent: int, body: int) -> int:
    """Write the offset from `agent` to `body` after `size` values, and return the new size."""
    obs[size], obs[size + 1] = xy[body, 0] - xy[agent, 0], xy[body, 1] - xy[agent, 1]
    return size + 2


def append_all_offsets(
    obs: np.ndarray, size: int, xy: np.ndarray, agent: int, num_agents: int
) -> int:
    """Like `append_offset`, for all landmarks and then all other agents."""
    for landmark in range(num_agents, len(xy)):
        size = append_offset(obs, size, xy, agent, landmark)
    for other in range(num_agents):
        if other != agent:
            size = append_offset(obs, size, xy, agent, other)
    return size
