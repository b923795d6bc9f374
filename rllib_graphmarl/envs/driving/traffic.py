"""The state and the trip accounting that the kernels of both driving tasks share."""

from typing import Any, NamedTuple

import numpy as np

from rllib_graphmarl.envs.driving.vehicle_model import AGENT, CRASHED, NO_AGENT, clip_value
from rllib_graphmarl.envs.vehicles import SPEED, X, Y

CRASH_COUNT, ARRIVAL_COUNT, STEP_COUNT, SPEED_SUM = range(4)


class DrivingOptions(NamedTuple):
    """The options of `DrivingTask` that kernels use."""

    frames_per_step: int
    dt: float
    continuous_actions: bool
    max_acceleration: float
    speed_range: tuple[float, float]
    high_speed_reward: float
    collision_reward: float


class Traffic(NamedTuple):
    """The `World` of a driving task. V is the maximum number of vehicles."""

    vehicles: np.ndarray
    """`[num_envs, V, COLUMN_COUNT]`, in the order of their creation."""
    vehicle_count: np.ndarray
    order: np.ndarray
    """`[num_envs, V]` the vehicles' indices, sorted by x."""
    vehicle_index: np.ndarray
    """`[num_envs, N]` the index of each agent's vehicle."""
    is_driving: np.ndarray
    """`[num_envs, N]` the agent has neither crashed nor arrived."""
    position: np.ndarray
    """`[num_envs, N, 2]`."""
    statistics: np.ndarray
    """`[num_envs, 4]` the episode's `CRASH_COUNT`, `ARRIVAL_COUNT`, `STEP_COUNT`, `SPEED_SUM`."""
    options: DrivingOptions
    task: Any
    """A named tuple of the task's own options and arrays."""


def is_agent_driving(env_index: int, agent: int, traffic: Traffic) -> bool:
    return traffic.is_driving[env_index, agent]


def compute_speed_reward(speed: float, options: DrivingOptions) -> float:
    low, high = options.speed_range
    return options.high_speed_reward * clip_value((speed - low) / (high - low), 0.0, 1.0)


def start_trips(env_index: int, traffic: Traffic) -> None:
    for agent in range(traffic.is_driving.shape[1]):
        traffic.is_driving[env_index, agent] = True
    for column in range(traffic.statistics.shape[1]):
        traffic.statistics[env_index, column] = 0


def index_vehicles(env_index: int, traffic: Traffic) -> None:
    """Reset `order`, and update each agent's `vehicle_index` and `position`."""
    for index in range(traffic.vehicle_count[env_index]):
        vehicle, traffic.order[env_index, index] = traffic.vehicles[env_index, index], index
        if vehicle[AGENT] != NO_AGENT:
            agent = int(vehicle[AGENT])
            traffic.vehicle_index[env_index, agent] = index
            traffic.position[env_index, agent, 0] = vehicle[X]
            traffic.position[env_index, agent, 1] = vehicle[Y]


def record_step(
    env_index: int, traffic: Traffic, car: np.ndarray, is_on_road: bool, is_at_exit: bool
) -> None:
    """Count a step of the controlled `car`, and end its trip if it has crashed or arrived."""
    statistics = traffic.statistics[env_index]
    if not is_on_road:
        car[CRASHED] = 1
    if car[CRASHED] or is_at_exit:
        statistics[CRASH_COUNT if car[CRASHED] else ARRIVAL_COUNT] += 1
        traffic.is_driving[env_index, int(car[AGENT])] = False
    statistics[STEP_COUNT] += 1
    statistics[SPEED_SUM] += car[SPEED]


def is_every_trip_over(env_index: int, traffic: Traffic) -> bool:
    statistics = traffic.statistics[env_index]
    return statistics[CRASH_COUNT] + statistics[ARRIVAL_COUNT] == traffic.is_driving.shape[1]


def write_measures(env_index: int, traffic: Traffic, measures: np.ndarray) -> None:
    """Write the crash rate, the arrival rate if there are three measures, and the mean speed."""
    statistics, trip_count = traffic.statistics[env_index], traffic.is_driving.shape[1]
    measures[0] = statistics[CRASH_COUNT] / trip_count
    measures[1] = statistics[ARRIVAL_COUNT] / trip_count
    measures[len(measures) - 1] = statistics[SPEED_SUM] / max(statistics[STEP_COUNT], 1.0)
