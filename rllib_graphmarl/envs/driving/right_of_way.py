"""The intersection's priority rules: a vehicle yields if its predicted path has a conflict."""

import math

import numpy as np

from rllib_graphmarl.envs.driving.intersection_lanes import (
    LANES,
    LENGTH,
    PRIORITY,
    compute_lane_pose,
    get_next_lane,
    is_exit,
    project_onto_lane,
)
from rllib_graphmarl.envs.driving.vehicle_model import (
    AGENT,
    COS_HEADING,
    LANE,
    NO_AGENT,
    SIN_HEADING,
    TARGET_LANE,
    TARGET_SPEED,
    TURN,
)
from rllib_graphmarl.envs.vehicles import HEADING, SPEED, VEHICLE_LENGTH, VEHICLE_WIDTH, X, Y
from rllib_graphmarl.kernels.threads import synchronize_threads, thread_range

PREDICTION_COUNT, PREDICTION_INTERVAL = 11, 0.25
HALF_LENGTH, HALF_WIDTH = 1.5 * VEHICLE_LENGTH / 2, 0.9 * VEHICLE_WIDTH / 2
"""Of the rectangle that is reserved around a predicted pose."""
TIE_TOLERANCE = 1e-9
"""Metres. Vehicles with opposite headings are equally far ahead of each other."""


def enforce_right_of_way(vehicles: np.ndarray, paths: np.ndarray, speed_limit: float) -> None:
    """Set the target speed of uncontrolled vehicles to 0 while they yield, then to `speed_limit`.

    `paths` is `[V, PREDICTION_COUNT, 3]` scratch space.
    """
    for index in thread_range(len(vehicles)):
        _predict_path(vehicles[index], paths[index])
    synchronize_threads()
    for index in thread_range(len(vehicles)):
        vehicle = vehicles[index]
        if vehicle[AGENT] != NO_AGENT:
            continue
        if vehicle[TARGET_SPEED] == 0:
            vehicle[TARGET_SPEED] = speed_limit
        for other in range(len(vehicles)):
            must_yield = other != index and _has_priority(vehicles[other], vehicle, other < index)
            if must_yield and _has_path_conflict(paths[index], paths[other]):
                vehicle[TARGET_SPEED] = 0
                break


def _predict_path(vehicle: np.ndarray, path: np.ndarray) -> None:
    """Write the poses along the route, at constant speed.

    As in highway-env, the distance along the closest lane is applied to the target lane.
    """
    start_distance, _ = project_onto_lane(vehicle, int(vehicle[LANE]), math.inf)
    for step in range(PREDICTION_COUNT):
        distance = start_distance + vehicle[SPEED] * (step + 1) * PREDICTION_INTERVAL
        lane = int(vehicle[TARGET_LANE])
        while distance > LANES[lane, LENGTH] and not is_exit(lane):
            distance, lane = distance - LANES[lane, LENGTH], get_next_lane(lane, int(vehicle[TURN]))
        path[step, X], path[step, Y], path[step, HEADING] = compute_lane_pose(lane, distance)


def _has_priority(vehicle: np.ndarray, other: np.ndarray, wins_tie: bool) -> bool:
    """Return True if `vehicle` has the higher lane priority, or an equal one and is ahead."""
    lead = LANES[int(vehicle[LANE]), PRIORITY] - LANES[int(other[LANE]), PRIORITY]
    if lead == 0:
        lead = (vehicle[X] - other[X]) * (vehicle[COS_HEADING] + other[COS_HEADING])
        lead += (vehicle[Y] - other[Y]) * (vehicle[SIN_HEADING] + other[SIN_HEADING])
    return wins_tie if abs(lead) < TIE_TOLERANCE else lead > 0


def _has_path_conflict(path: np.ndarray, other_path: np.ndarray) -> bool:
    for step in range(PREDICTION_COUNT):
        dx, dy = path[step, X] - other_path[step, X], path[step, Y] - other_path[step, Y]
        if dx * dx + dy * dy <= VEHICLE_LENGTH * VEHICLE_LENGTH:
            heading, other_heading = path[step, HEADING], other_path[step, HEADING]
            if _has_point_inside(dx, dy, heading, other_heading):
                return True
            if _has_point_inside(-dx, -dy, other_heading, heading):
                return True
    return False


def _has_point_inside(dx: float, dy: float, heading: float, other_heading: float) -> bool:
    """Test a 3 x 3 grid on the rectangle at (`dx`, `dy`) against the rectangle at the origin.

    As in highway-env, points are rotated by `other_heading`, not by its inverse.
    """
    cos, sin = math.cos(heading), math.sin(heading)
    other_cos, other_sin = math.cos(other_heading), math.sin(other_heading)
    for row in range(-1, 2):
        for column in range(-1, 2):
            x = dx + row * HALF_LENGTH * cos - column * HALF_WIDTH * sin
            y = dy + row * HALF_LENGTH * sin + column * HALF_WIDTH * cos
            along, across = x * other_cos - y * other_sin, x * other_sin + y * other_cos
            if abs(along) <= HALF_LENGTH and abs(across) <= HALF_WIDTH:
                return True
    return False
