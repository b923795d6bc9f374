"""The dynamics of the highway, as kernel functions. Lane i is centered on y = -i * LANE_WIDTH."""

import math
from typing import NamedTuple

import numpy as np

from rllib_graphmarl.envs.driving.collisions import detect_collisions, sort_vehicles
from rllib_graphmarl.envs.driving.observations import write_highway_observation
from rllib_graphmarl.envs.driving.traffic import (
    Traffic,
    compute_speed_reward,
    index_vehicles,
    is_agent_driving,
    is_every_trip_over,
    record_step,
    start_trips,
    write_measures,
)
from rllib_graphmarl.envs.driving.vehicle_model import (
    ACCELERATION,
    AGENT,
    COS_HEADING,
    CRASHED,
    IDM_EXPONENT,
    LANE,
    LANE_CHANGE_TIMER,
    LANE_WIDTH,
    NO_AGENT,
    RANK,
    SIN_SLIP,
    TARGET_LANE,
    TARGET_SPEED,
    IdmParameters,
    apply_idm,
    clip_value,
    compute_braking,
    compute_desired_gap,
    compute_free_acceleration,
    compute_sin_slip,
    draw_between,
    draw_idm_exponent,
    initialize_vehicle,
    is_on_lane,
    move_vehicle,
    shift_target_speed,
    steer_to_lane,
    track_target_speed,
)
from rllib_graphmarl.envs.simulator import Simulator
from rllib_graphmarl.envs.vehicles import SPEED, VEHICLE_LENGTH, X, Y
from rllib_graphmarl.kernels.pcg64 import draw_integer
from rllib_graphmarl.kernels.threads import get_thread_index, synchronize_threads, thread_range

LANE_LEFT, IDLE, LANE_RIGHT, FASTER, SLOWER = range(5)
ROAD_LENGTH = 10_000.0
SPEED_LEVEL_COUNT = 4
MAX_STEERING = 0.03
"""Radians: enough to change lanes in two seconds at full speed."""
IDM = IdmParameters(jam_distance=10.0, acceleration=3.0, deceleration=5.0, speed_limit=30.0)
LANE_CHANGE_INTERVAL, MIN_ACCELERATION_GAIN, MAX_IMPOSED_BRAKING = 1.0, 0.2, 2.0


class HighwayOptions(NamedTuple):
    """The options of `HighwayTask` that kernels use."""

    lanes_count: int
    vehicles_density: float
    on_road_reward: float
    policy_frequency: int


def _start_episode(env_index: int, traffic: Traffic, rng: np.ndarray) -> None:
    """Create the agents' cars and then the other vehicles, each ahead of the previous one."""
    if get_thread_index() != 0:
        return
    vehicles, task, x = traffic.vehicles[env_index], traffic.task, 0.0
    for index in range(len(vehicles)):
        vehicle, is_agent = vehicles[index], index < traffic.is_driving.shape[1]
        lane = draw_integer(rng, task.lanes_count)
        if is_agent:
            speed, density = traffic.options.speed_range[1], 1.0
        else:
            speed = draw_between(rng, 0.7 * IDM.speed_limit, 0.8 * IDM.speed_limit)
            density = task.vehicles_density
        spacing = (12 + speed) * math.exp(-task.lanes_count / 8) / density
        x += spacing * (draw_between(rng, 0.9, 1.1) + (3 if index == 0 else 0))
        initialize_vehicle(vehicle, (x, -lane * LANE_WIDTH, 0.0), speed, lane)
        if is_agent:
            vehicle[AGENT] = index
            if traffic.options.continuous_actions:  # MOBIL then never merges in front of the car.
                vehicle[TARGET_SPEED] = 0
        else:
            vehicle[IDM_EXPONENT] = draw_idm_exponent(rng)
            vehicle[LANE_CHANGE_TIMER] = (x - vehicle[Y]) * math.pi % LANE_CHANGE_INTERVAL
    traffic.vehicle_count[env_index] = len(vehicles)
    start_trips(env_index, traffic)
    index_vehicles(env_index, traffic)


def _advance_episode(
    env_index: int,
    traffic: Traffic,
    rng: np.ndarray,
    actions: np.ndarray,
    reward: np.ndarray,
    respawned: np.ndarray,
) -> bool:
    vehicles, order, options = (
        traffic.vehicles[env_index],
        traffic.order[env_index],
        traffic.options,
    )
    for agent in thread_range(len(actions)):
        if traffic.is_driving[env_index, agent]:
            _apply_action(vehicles[agent], actions[agent], traffic)
    sort_vehicles(vehicles, order)
    for _ in range(options.frames_per_step):
        _simulate_frame(vehicles, order, traffic)
    if get_thread_index() == 0:
        for agent in range(len(actions)):
            if traffic.is_driving[env_index, agent]:
                car = vehicles[agent]
                is_on_road = is_on_lane(car[X], _get_offset(car, car[LANE]), ROAD_LENGTH, 0.0)
                record_step(env_index, traffic, car, is_on_road, False)
                speed_reward = compute_speed_reward(car[SPEED] * car[COS_HEADING], options)
                driving_reward = traffic.task.on_road_reward + speed_reward
                reward[agent] = options.collision_reward if car[CRASHED] else driving_reward
        index_vehicles(env_index, traffic)
    synchronize_threads()
    return is_every_trip_over(env_index, traffic)


def _apply_action(car: np.ndarray, action: np.ndarray, traffic: Traffic) -> None:
    options, task = traffic.options, traffic.task
    if options.continuous_actions:
        low = (options.speed_range[0] - car[SPEED]) * task.policy_frequency
        high = (options.speed_range[1] - car[SPEED]) * task.policy_frequency
        acceleration = clip_value(action[0], -1.0, 1.0) * options.max_acceleration
        car[ACCELERATION] = clip_value(acceleration, low, high)
        car[SIN_SLIP] = compute_sin_slip(-clip_value(action[1], -1.0, 1.0) * MAX_STEERING)
    elif action[0] >= FASTER:
        shift = 1 if action[0] == FASTER else -1
        shift_target_speed(car, shift, options.speed_range, SPEED_LEVEL_COUNT)
    elif _can_reach_lane(car, car[TARGET_LANE] + action[0] - IDLE, task.lanes_count):
        car[TARGET_LANE] += action[0] - IDLE


def _simulate_frame(vehicles: np.ndarray, order: np.ndarray, traffic: Traffic) -> None:
    options, lane_count = traffic.options, traffic.task.lanes_count
    if get_thread_index() == 0:  # Each decision depends on the previous vehicles' target lanes.
        for index in range(traffic.is_driving.shape[1], len(vehicles)):
            if not vehicles[index, CRASHED]:
                _select_lane(vehicles, order, vehicles[index], lane_count)
    synchronize_threads()
    for index in thread_range(len(vehicles)):
        vehicle = vehicles[index]
        if vehicle[AGENT] == NO_AGENT:
            braking = _compute_lane_braking(vehicles, order, vehicle, vehicle[LANE])
            if vehicle[TARGET_LANE] != vehicle[LANE]:
                lane = vehicle[TARGET_LANE]
                braking = max(braking, _compute_lane_braking(vehicles, order, vehicle, lane))
            apply_idm(vehicle, braking, IDM)
        elif options.continuous_actions:
            continue
        else:
            track_target_speed(vehicle)
        steer_to_lane(vehicle, _get_offset(vehicle, vehicle[TARGET_LANE]), 0.0)
    synchronize_threads()
    for index in thread_range(len(vehicles)):
        vehicle = vehicles[index]
        move_vehicle(vehicle, options.dt)
        vehicle[LANE] = clip_value(math.floor(0.5 - vehicle[Y] / LANE_WIDTH), 0.0, lane_count - 1.0)
        vehicle[LANE_CHANGE_TIMER] += options.dt
        if options.continuous_actions and vehicle[AGENT] != NO_AGENT:
            vehicle[TARGET_LANE] = vehicle[LANE]
    detect_collisions(vehicles, order, options.dt)


def _select_lane(
    vehicles: np.ndarray, order: np.ndarray, vehicle: np.ndarray, lane_count: int
) -> None:
    """Abort a lane change that conflicts with another, or periodically consider a new one."""
    if vehicle[TARGET_LANE] != vehicle[LANE]:
        for rank in range(int(vehicle[RANK]) + 1, len(vehicles)):
            other = vehicles[order[rank]]
            is_merging = other[LANE] != other[TARGET_LANE] == vehicle[TARGET_LANE]
            if is_merging and other[X] - vehicle[X] < compute_desired_gap(vehicle, other, IDM):
                vehicle[TARGET_LANE] = vehicle[LANE]
                return
    elif vehicle[LANE_CHANGE_TIMER] > LANE_CHANGE_INTERVAL:
        vehicle[LANE_CHANGE_TIMER] = 0
        for shift in range(-1, 2, 2):
            lane = vehicle[LANE] + shift
            is_possible = abs(vehicle[SPEED]) >= 1 and _can_reach_lane(vehicle, lane, lane_count)
            if is_possible and _is_lane_change_accepted(vehicles, order, vehicle, lane):
                vehicle[TARGET_LANE] = lane


def _is_lane_change_accepted(
    vehicles: np.ndarray, order: np.ndarray, vehicle: np.ndarray, lane: float
) -> bool:
    """Apply the incentive and safety criteria of MOBIL (Kesting et al., 2007), at politeness 0."""
    braking = _compute_lane_braking(vehicles, order, vehicle, vehicle[LANE])
    if braking - _compute_lane_braking(vehicles, order, vehicle, lane) < MIN_ACCELERATION_GAIN:
        return False
    follower_index = _find_neighbor(vehicles, order, vehicle, lane, -1)
    if follower_index < 0:
        return True
    follower = vehicles[follower_index]
    imposed_braking = compute_braking(follower, vehicle, vehicle[X] - follower[X], IDM)
    free_acceleration = compute_free_acceleration(follower, vehicle[IDM_EXPONENT], IDM)
    return imposed_braking - free_acceleration <= MAX_IMPOSED_BRAKING


def _compute_lane_braking(
    vehicles: np.ndarray, order: np.ndarray, vehicle: np.ndarray, lane: float
) -> float:
    """Return IDM's braking for the next vehicle in `lane`."""
    leader = _find_neighbor(vehicles, order, vehicle, lane, 1)
    if leader < 0:
        return 0.0
    return compute_braking(vehicle, vehicles[leader], vehicles[leader, X] - vehicle[X], IDM)


def _find_neighbor(
    vehicles: np.ndarray, order: np.ndarray, vehicle: np.ndarray, lane: float, direction: int
) -> int:
    """Return the index of the next vehicle in `lane`, ahead (`direction` 1) or behind, or -1."""
    rank = int(vehicle[RANK]) + direction
    while 0 <= rank < len(vehicles):
        other = vehicles[order[rank]]
        if is_on_lane(other[X], _get_offset(other, lane), ROAD_LENGTH, 1.0):
            return order[rank]
        rank += direction
    return -1


def _get_offset(vehicle: np.ndarray, lane: float) -> float:
    """Return the distance to the left of the center of `lane`."""
    return vehicle[Y] + lane * LANE_WIDTH


def _can_reach_lane(vehicle: np.ndarray, lane: float, lane_count: int) -> bool:
    is_near = abs(_get_offset(vehicle, lane)) <= 2 * LANE_WIDTH
    return is_near and 0 <= lane < lane_count and vehicle[X] < ROAD_LENGTH + VEHICLE_LENGTH


def _write_observation(env_index: int, agent: int, traffic: Traffic, obs: np.ndarray) -> int:
    vehicles, lane_count = traffic.vehicles[env_index], traffic.task.lanes_count
    lane, target_lane = vehicles[agent, LANE], vehicles[agent, TARGET_LANE]
    write_highway_observation(vehicles, agent, lane, target_lane, lane_count, obs)
    return len(obs)


SIMULATOR = Simulator(
    _start_episode,
    _advance_episode,
    _write_observation,
    measure=write_measures,
    is_agent_alive=is_agent_driving,
)
