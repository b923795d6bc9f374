"""One time slot of the vehicular cloud: allocation of resource units (RUs), and its rewards."""

from typing import NamedTuple

import numpy as np

from rllib_graphmarl.envs.sumo.traces import SLOT_SECONDS, Trace
from rllib_graphmarl.kernels.jit import compile_kernel

TASKS = np.array([[1.0, 1.0, 4.0], [3.0, 2.0, 1.0], [6.0, 4.0, 0.25]])
"""Size in Mbit, deadline in seconds and weight (zeta) of each type of task."""
TASK_CDF = np.cumsum([0.4, 0.35, 0.25])
TASKS_PER_RU_SECOND = 0.5
BANDWIDTH_MHZ, POWER_W, NOISE_W, FADING, PATH_LOSS = 10.0, 0.2, 1e-13, 1e-4, 3
MAX_LOAD = 0.9
"""The queueing formula diverges at a load of 1, so the load is clipped."""
KEEP, DECREASE, INCREASE = range(3)

FREE, NEW, RUNNING = range(3)
REQUEST_DTYPE = np.dtype(
    [
        *((field, np.int64) for field in ("status", "task", "vehicle", "kind", "units", "age")),
        *((field, np.float64) for field in ("delay", "done", "unit_slots", "x", "y", "speed")),
    ]
)
"""`delay` is the upload and queueing time in seconds, `done` the executed fraction of the task,
`kind` the vehicle's type, and `unit_slots` the sum of the RUs held in each slot."""
ARRIVED, ON_TIME, LATE, DROPPED, REJECTED = range(5)
"""Columns of the counts. Each request that has arrived ends in one of the other four."""


class Parameters(NamedTuple):
    """The options of `VehicularCloud` that the kernels read."""

    max_units: int
    adjustment: int
    request_probability: float
    eta: float
    beta: float
    rho: float


@compile_kernel()
def step_clouds(
    requests: np.ndarray,
    slot: np.ndarray,
    counts: np.ndarray,
    reward: np.ndarray,
    allocations: np.ndarray,
    adjustments: np.ndarray,
    uniforms: np.ndarray,
    running: np.ndarray,
    trace: Trace,
    pools: np.ndarray,
    params: Parameters,
) -> None:
    """Advance each running sub-environment by one slot, in place.

    `trace` and `pools` are indexed by time slot, and the other arrays by sub-environment.
    """
    for i in np.flatnonzero(running):
        cloud, pool = requests[i], pools[slot[i]]
        process_requests(cloud, allocations[i], adjustments[i], pool, params, counts[i], reward[i])
        slot[i] = time = slot[i] + 1
        rejected = create_requests(cloud, trace, time, pools[time], uniforms[i], params, counts[i])
        reward[i] -= rejected * params.beta / len(cloud)


@compile_kernel()
def compute_utility(request: np.void, seconds: float, params: Parameters) -> float:
    """Return the utility of a request that completes `seconds` after its arrival."""
    _, deadline, zeta = TASKS[request["task"]]
    slack = deadline - seconds
    if slack >= 0:
        return zeta * slack - params.eta * request["unit_slots"] / request["age"]
    return params.beta * max(slack / (params.rho * deadline), -1)


@compile_kernel()
def process_requests(
    requests: np.ndarray,
    allocations: np.ndarray,
    adjustments: np.ndarray,
    pool: int,
    params: Parameters,
    counts: np.ndarray,
    reward: np.ndarray,
) -> None:
    """Apply decreases, new allocations and increases in that order, then execute for one slot.

    The entry of a request that ends becomes `FREE`.
    """
    free = pool - requests["units"].sum()
    for request, adjustment in zip(requests, adjustments):  # noqa: B905
        if adjustment == DECREASE and request["units"] > params.adjustment:
            request["units"] -= params.adjustment
            free += params.adjustment
    for i, request in enumerate(requests):
        if request["status"] == NEW:
            request["units"] = min(allocations[i], free)
            request["status"], free = RUNNING if request["units"] else FREE, free - request["units"]
            if not request["units"]:
                reward[i], counts[REJECTED] = -params.beta, counts[REJECTED] + 1
    for i, request in enumerate(requests):
        if request["status"] != RUNNING:
            continue
        headroom = min(free, params.max_units - request["units"])
        if adjustments[i] == INCREASE and headroom >= params.adjustment:
            request["units"] += params.adjustment
            free -= params.adjustment
        progress = request["units"] * TASKS_PER_RU_SECOND * SLOT_SECONDS
        request["age"] += 1
        request["unit_slots"] += request["units"]
        request["done"] += progress
        seconds = request["delay"] + request["age"] * SLOT_SECONDS
        deadline = TASKS[request["task"], 1]
        if request["done"] >= 1 - 1e-9:
            seconds -= (request["done"] - 1) / progress * SLOT_SECONDS
        elif seconds < (1 + params.rho) * deadline:
            continue
        reward[i] = compute_utility(request, seconds, params)
        too_late = seconds >= (1 + params.rho) * deadline
        counts[ON_TIME if seconds <= deadline else DROPPED if too_late else LATE] += 1
        request["status"], request["units"] = FREE, 0


@compile_kernel()
def create_requests(
    requests: np.ndarray,
    trace: Trace,
    slot: int,
    pool: int,
    uniforms: np.ndarray,
    params: Parameters,
    counts: np.ndarray,
) -> int:
    """Create the requests of `slot` from three uniforms per vehicle. Return the number rejected."""
    vehicle_type, vehicle_id = trace.vehicle_type[slot], trace.vehicle_id[slot]
    motion = trace.motion[slot]
    for _ in range(requests["units"].sum() - pool):  # A vehicle has left with its units.
        requests[requests["units"].argmax()]["units"] -= 1
    num_vehicles, num_rejected = np.count_nonzero(vehicle_type), 0
    service_rate = pool * TASKS_PER_RU_SECOND
    request_rate = num_vehicles * params.request_probability / SLOT_SECONDS
    load = min(request_rate / service_rate, MAX_LOAD)
    for vehicle in range(num_vehicles):
        if uniforms[vehicle, 0] < params.request_probability:
            counts[ARRIVED] += 1
            request = requests[requests["status"].argmin()]
            if request["status"] != FREE:
                num_rejected += 1
                continue
            request["status"] = NEW
            request["vehicle"], request["kind"] = vehicle_id[vehicle], vehicle_type[vehicle]
            request["task"] = np.searchsorted(TASK_CDF[:-1], uniforms[vehicle, 1])
            request["age"], request["done"], request["unit_slots"] = 0, 0, 0
            distance = max(np.hypot(motion[vehicle, 0], motion[vehicle, 1]), 1)
            megabits, gain = TASKS[request["task"], 0], -np.log1p(-uniforms[vehicle, 2])
            upload = compute_upload_seconds(megabits, distance, gain)
            request["delay"] = upload + load / (service_rate * (1 - load))
    for request in requests:
        for vehicle in range(num_vehicles):
            if request["vehicle"] == vehicle_id[vehicle]:
                request["x"], request["y"], request["speed"] = motion[vehicle]
    counts[REJECTED] += num_rejected
    return num_rejected


@compile_kernel()
def compute_upload_seconds(megabits: float, distance: float, gain: float) -> float:
    """Return the upload time at the Shannon rate, clipped to 60 s. `distance` is in metres."""
    snr = POWER_W * FADING * gain / (NOISE_W * distance**PATH_LOSS)
    return megabits / max(BANDWIDTH_MHZ * np.log2(1 + snr), megabits / 60)
