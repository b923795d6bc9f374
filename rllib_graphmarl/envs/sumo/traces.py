"""Vehicle trajectories through a junction, recorded once and replayed in every episode."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rllib_graphmarl.envs.sumo import tools

SLOT_SECONDS = 0.1
TRACE_SECONDS, WARM_UP_SECONDS = 600, 30
COVERAGE_RADIUS = 60.0
"""Metres around the roadside unit, which is at the center."""
NUM_VEHICLE_TYPES = 3


class Trace(NamedTuple):
    """The covered vehicles of each time slot, in zero-padded `[slots, max_vehicles]` arrays."""

    vehicle_type: np.ndarray
    """1 to 3."""
    vehicle_id: np.ndarray
    motion: np.ndarray
    """`[slots, max_vehicles, 3]` x, y and speed."""


@cache
def record_trace(arrival_rate: float, seed: int) -> Trace:
    """Simulate Poisson traffic of `arrival_rate` vehicles per second, and return its trace."""
    directory, routes = Path(tools.get_temporary_directory().name), tools.get_crossroads_routes()
    flow = f'end="{TRACE_SECONDS}" period="exp({arrival_rate / len(routes)})" departLane="best"'
    flows = "".join(
        f'<flow id="{i}" from="{start}" to="{end}" {flow} departSpeed="max"/>'
        for i, (start, end) in enumerate(routes)
    )
    (directory / "trace.rou.xml").write_text(f"<routes>{flows}</routes>")
    files = ["-n", tools.build_crossroads_network("unregulated"), "-r", directory / "trace.rou.xml"]
    output = ["--fcd-output", directory / "trace.csv", "--fcd-output.attributes", "x,y,speed"]
    output += ["--fcd-output.skip-empty"]
    timing = ["--step-length", SLOT_SECONDS, "--end", TRACE_SECONDS, "--seed", seed]
    tools.run_program("sumo", *files, *output, *timing, *tools.QUIET_ARGUMENTS)
    columns = np.loadtxt(directory / "trace.csv", str, delimiter=";", skiprows=1, ndmin=2).T
    time, motion = columns[0].astype(float), columns[2:].astype(float).T
    slot = np.rint(time / SLOT_SECONDS).astype(int) - round(WARM_UP_SECONDS / SLOT_SECONDS)
    vehicle_id = np.unique(columns[1], return_inverse=True)[1]
    types = np.random.default_rng(seed).integers(1, NUM_VEHICLE_TYPES + 1, vehicle_id.max() + 1)

    covered = (slot >= 0) & (np.hypot(motion[:, 0], motion[:, 1]) <= COVERAGE_RADIUS)
    slot, vehicle_id, motion = slot[covered], vehicle_id[covered], motion[covered]
    column = np.arange(len(slot)) - np.searchsorted(slot, slot)
    shape = (round((TRACE_SECONDS - WARM_UP_SECONDS) / SLOT_SECONDS), column.max(initial=0) + 1)
    trace = Trace(np.zeros(shape, int), np.zeros(shape, int), np.zeros((*shape, 3)))
    for field, values in zip(trace, (types[vehicle_id], vehicle_id + 1, motion), strict=True):
        field[slot, column] = values
    return trace
