"""The dynamics of the intersection, as kernel functions."""

import math
from typing import NamedTuple

import numpy as np

from rllib_graphmarl.envs.driving.collisions import detect_collisions
from rllib_graphmarl.envs.driving.intersection_lanes import (
    ARM_COUNT,
    ARM_LENGTH,
    LANES,
    LANES_PER_ARM,
    LENGTH,
    compute_lane_heading,
    compute_lane_pose,
    find_closest_lane,
    get_next_lane,
    is_exit,
    project_onto_lane,
)
from rllib_graphmarl.envs.driving.observations import write_intersection_observation
from rllib_graphmarl.envs.driving.right_of_way import enforce_right_of_way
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
    COLUMN_COUNT,
    CRASHED,
    IDM_EXPONENT,
    LANE,
    LANE_WIDTH,
    NO_AGENT,
    SPEED_GAIN,
    TARGET_LANE,
    TARGET_SPEED,
    THROTTLE,
    TURN,
    IdmParameters,
    apply_idm,
    clip_value,
    compute_braking,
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
from rllib_graphmarl.kernels.pcg64 import draw_integer, draw_normal, draw_sample, draw_uniform
from rllib_graphmarl.kernels.threads import get_thread_index, synchronize_threads, thread_range

IDLE = 1
TOP_SPEED, SPEED_LEVEL_COUNT = 9.0, 3
IDM = IdmParameters(jam_distance=7.0, acceleration=6.0, deceleration=3.0, speed_limit=10.0)
PURSUIT_TIME = 0.1
"""Seconds ahead at which a vehicle reads the heading of its lane."""
WARM_UP_SECONDS, INITIAL_SPAWN_PROBABILITY = 3, 0.6
SPAWN_CLEARANCE, AGENT_CLEARANCE = 15.0, 20.0
ARRIVAL_DISTANCE, REMOVAL_DISTANCE = 25.0, ARM_LENGTH - 4 * VEHICLE_LENGTH
"""Metres along an exit at which an agent arrives, and at which another vehicle is removed."""


class IntersectionState(NamedTuple):
    """The arrays and options of `BatchedIntersection` that are not in `Traffic`."""

    frame_count: np.ndarray
    """`[num_envs]` simulation steps since the start of the warm-up."""
    paths: np.ndarray
    """`[num_envs, V, PREDICTION_COUNT, 3]` scratch space for `enforce_right_of_way`."""
    route: np.ndarray
    """`[num_envs, 2]` scratch space for the entry and exit arm of a new vehicle."""
    simulation_frequency: int
    initial_vehicle_count: int
    spawn_probability: float
    arrived_reward: float


def _start_episode(env_index: int, traffic: Traffic, rng: np.ndarray) -> None:
    """Spawn traffic along the approaches and simulate it, then add the agents' cars."""
    task = traffic.task
    if get_thread_index() == 0:
        traffic.vehicle_count[env_index] = task.frame_count[env_index] = 0
        start_trips(env_index, traffic)
        for attempt in range(task.initial_vehicle_count - 1):
            distance = 80 * attempt / (task.initial_vehicle_count - 1)
            _spawn_vehicle(env_index, traffic, rng, distance, INITIAL_SPAWN_PROBABILITY, False)
        index_vehicles(env_index, traffic)
    _simulate_frames(env_index, traffic, WARM_UP_SECONDS * task.simulation_frequency)
    if get_thread_index() == 0:
        _spawn_vehicle(env_index, traffic, rng, 60.0, 1.0, True)
        _add_cars(env_index, traffic, rng)


def _add_cars(env_index: int, traffic: Traffic, rng: np.ndarray) -> None:
    """Add a car on each agent's arm, in place of the traffic near it."""
    vehicles, agent_count = traffic.vehicles[env_index], traffic.is_driving.shape[1]
    for agent in range(agent_count):
        lane, count = agent * LANES_PER_ARM, 0
        pose = compute_lane_pose(lane, 65 + 5 * draw_normal(rng))
        for index in range(traffic.vehicle_count[env_index]):
            vehicle = vehicles[index]
            if vehicle[AGENT] != NO_AGENT or not _is_near(vehicle, pose, AGENT_CLEARANCE):
                count = _append_vehicle(vehicles, count, vehicle)
        initialize_vehicle(vehicles[count], pose, IDM.speed_limit, lane)
        vehicles[count, AGENT], vehicles[count, TARGET_SPEED] = agent, TOP_SPEED
        traffic.vehicle_count[env_index] = count + 1
    index_vehicles(env_index, traffic)
    for agent in range(agent_count):
        turn = 1 + draw_integer(rng, ARM_COUNT - 1)
        vehicles[traffic.vehicle_index[env_index, agent], TURN] = turn


def _spawn_vehicle(
    env_index: int,
    traffic: Traffic,
    rng: np.ndarray,
    distance: float,
    probability: float,
    is_challenger: bool,
) -> None:
    """Try to add a vehicle on a random approach. The challenger goes straight, at 8 m/s."""
    if draw_uniform(rng) > probability:
        return
    route = traffic.task.route[env_index]
    draw_sample(rng, ARM_COUNT, route)
    arm, exit_arm = route[0], route[1]
    distance += 5 + draw_normal(rng) * (0.1 if is_challenger else 1.0)
    speed = 8 + draw_normal(rng) * (0.0 if is_challenger else 1.0)
    vehicles, count = traffic.vehicles[env_index], traffic.vehicle_count[env_index]
    pose = compute_lane_pose(arm * LANES_PER_ARM, distance)
    for index in range(count):
        if _is_near(vehicles[index], pose, SPAWN_CLEARANCE):
            return
    if count < len(vehicles):
        initialize_vehicle(vehicles[count], pose, speed, arm * LANES_PER_ARM)
        vehicles[count, TURN] = 2 if is_challenger else (exit_arm - arm) % ARM_COUNT
        vehicles[count, IDM_EXPONENT] = draw_idm_exponent(rng)
        traffic.vehicle_count[env_index] = count + 1


def _is_near(vehicle: np.ndarray, pose: tuple[float, float, float], radius: float) -> bool:
    return (vehicle[X] - pose[0]) ** 2 + (vehicle[Y] - pose[1]) ** 2 < radius**2


def _append_vehicle(vehicles: np.ndarray, count: int, vehicle: np.ndarray) -> int:
    """Copy `vehicle` to row `count`, and return the new count."""
    for column in range(COLUMN_COUNT):
        vehicles[count, column] = vehicle[column]
    return count + 1


def _advance_episode(
    env_index: int,
    traffic: Traffic,
    rng: np.ndarray,
    actions: np.ndarray,
    reward: np.ndarray,
    respawned: np.ndarray,
) -> bool:
    options = traffic.options
    for agent in thread_range(len(actions)):
        if traffic.is_driving[env_index, agent]:
            car = traffic.vehicles[env_index, traffic.vehicle_index[env_index, agent]]
            action = clip_value(actions[agent, 0], -1.0, 1.0 if options.continuous_actions else 2.0)
            if options.continuous_actions:
                car[THROTTLE] = action * options.max_acceleration
            elif action != IDLE:
                shift_target_speed(car, int(action) - IDLE, (0.0, TOP_SPEED), SPEED_LEVEL_COUNT)
    _simulate_frames(env_index, traffic, options.frames_per_step)
    if get_thread_index() == 0:
        _end_step(env_index, traffic, reward)
        _spawn_vehicle(env_index, traffic, rng, 0.0, traffic.task.spawn_probability, False)
        index_vehicles(env_index, traffic)
    synchronize_threads()
    return is_every_trip_over(env_index, traffic)


def _end_step(env_index: int, traffic: Traffic, reward: np.ndarray) -> None:
    """Reward the agents, and remove the cars that have arrived and the traffic that has left."""
    index_vehicles(env_index, traffic)  # Records the final positions of the cars that arrive.
    vehicles = traffic.vehicles[env_index, : traffic.vehicle_count[env_index]]
    options, count = traffic.options, 0
    for index in range(len(vehicles)):
        vehicle = vehicles[index]
        agent, lane = int(vehicle[AGENT]), int(vehicle[LANE])
        distance, offset = project_onto_lane(vehicle, lane, math.inf)
        is_removed = agent == NO_AGENT and is_exit(lane) and distance >= REMOVAL_DISTANCE
        if agent != NO_AGENT and traffic.is_driving[env_index, agent]:
            is_on_road = is_on_lane(distance, offset, LANES[lane, LENGTH], 0.0)
            is_at_exit = is_exit(lane) and distance >= ARRIVAL_DISTANCE
            record_step(env_index, traffic, vehicle, is_on_road, is_at_exit)
            if vehicle[CRASHED]:
                reward[agent] = options.collision_reward
            elif is_at_exit:
                reward[agent], is_removed = traffic.task.arrived_reward, True
            else:
                reward[agent] = compute_speed_reward(vehicle[SPEED], options)
        if not is_removed:
            count = _append_vehicle(vehicles, count, vehicle)
    traffic.vehicle_count[env_index] = count


def _simulate_frames(env_index: int, traffic: Traffic, frame_count: int) -> None:
    synchronize_threads()
    vehicles = traffic.vehicles[env_index, : traffic.vehicle_count[env_index]]
    options, task = traffic.options, traffic.task
    first_frame = task.frame_count[env_index] + 1
    for frame in range(first_frame, first_frame + frame_count):
        for index in thread_range(len(vehicles)):
            _control_vehicle(vehicles, index, options.continuous_actions)
        if frame % (task.simulation_frequency // 2) == 0:
            enforce_right_of_way(vehicles, task.paths[env_index], IDM.speed_limit)
        synchronize_threads()
        for index in thread_range(len(vehicles)):
            move_vehicle(vehicles[index], options.dt)
            vehicles[index, LANE] = find_closest_lane(vehicles[index])
        detect_collisions(vehicles, traffic.order[env_index], options.dt)
    if get_thread_index() == 0:
        task.frame_count[env_index] += frame_count


def _control_vehicle(vehicles: np.ndarray, index: int, continuous_actions: bool) -> None:
    """Follow the route, and set the acceleration."""
    vehicle = vehicles[index]
    if vehicle[CRASHED] and vehicle[AGENT] == NO_AGENT:
        return
    lane = int(vehicle[TARGET_LANE])
    distance, offset = project_onto_lane(vehicle, lane, math.inf)
    if distance > LANES[lane, LENGTH] - VEHICLE_LENGTH / 2 and not is_exit(lane):
        vehicle[TARGET_LANE] = lane = get_next_lane(lane, int(vehicle[TURN]))
        distance, offset = project_onto_lane(vehicle, lane, math.inf)
    speed = vehicle[SPEED]
    steer_to_lane(vehicle, offset, compute_lane_heading(lane, distance + speed * PURSUIT_TIME))
    if vehicle[AGENT] == NO_AGENT:
        braking = _compute_lane_braking(vehicles, index, lane)
        if lane != vehicle[LANE]:
            braking = max(braking, _compute_lane_braking(vehicles, index, int(vehicle[LANE])))
        apply_idm(vehicle, braking, IDM)
    elif continuous_actions:
        low, high = -SPEED_GAIN * speed, SPEED_GAIN * (TOP_SPEED - speed)
        vehicle[ACCELERATION] = clip_value(vehicle[THROTTLE], low, high)
    else:
        track_target_speed(vehicle)


def _compute_lane_braking(vehicles: np.ndarray, index: int, lane: int) -> float:
    """Return IDM's braking for the next vehicle in `lane`. The gap is along the closest lane."""
    vehicle, leader, leader_distance = vehicles[index], -1, math.inf
    own_distance, _ = project_onto_lane(vehicle, lane, math.inf)
    for other in range(len(vehicles)):
        distance, offset = project_onto_lane(vehicles[other], lane, LANE_WIDTH)
        is_ahead = other != index and own_distance <= distance <= leader_distance
        if is_on_lane(distance, offset, LANES[lane, LENGTH], 1.0) and is_ahead:
            leader, leader_distance = other, distance
    if leader < 0:
        return 0.0
    if lane != vehicle[LANE]:
        own_distance, _ = project_onto_lane(vehicle, int(vehicle[LANE]), math.inf)
        leader_distance, _ = project_onto_lane(vehicles[leader], int(vehicle[LANE]), math.inf)
    return compute_braking(vehicle, vehicles[leader], leader_distance - own_distance, IDM)


def _write_observation(env_index: int, agent: int, traffic: Traffic, obs: np.ndarray) -> int:
    vehicles = traffic.vehicles[env_index, : traffic.vehicle_count[env_index]]
    index = traffic.vehicle_index[env_index, agent]
    target_speed, turn = vehicles[index, TARGET_SPEED], vehicles[index, TURN]
    write_intersection_observation(vehicles, index, target_speed, agent, turn, obs)
    return len(obs)


SIMULATOR = Simulator(
    _start_episode,
    _advance_episode,
    _write_observation,
    measure=write_measures,
    is_agent_alive=is_agent_driving,
)
