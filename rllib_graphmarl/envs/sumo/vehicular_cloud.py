"""A roadside unit shares the computing power of passing vehicles among their requests."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Annotated, override

import numpy as np
from gymnasium.spaces import Box, Discrete
from pydantic import Field

from rllib_graphmarl.data.graph import GraphOptions
from rllib_graphmarl.data.specs import TeamSpec
from rllib_graphmarl.data.time_step import TimeStep
from rllib_graphmarl.envs.base import TeamEnv
from rllib_graphmarl.envs.canvas import AMBER, BLUE, GRAY, GREEN, Canvas
from rllib_graphmarl.envs.hooks import Baseline, Outcome, ScriptedPolicy
from rllib_graphmarl.envs.sumo import cloud_model as model
from rllib_graphmarl.envs.sumo import tools
from rllib_graphmarl.envs.sumo.traces import COVERAGE_RADIUS, SLOT_SECONDS, record_trace
from rllib_graphmarl.utils.options import Fraction, NonNegativeFloat, PositiveFloat, PositiveInt

ROADSIDE_UNITS = 4
"""The RUs that the roadside unit contributes to the pool."""
MAX_UNITS = 6
OBS_SIZE, GLOBAL_SIZE = 17, 3


class VehicularCloud(TeamEnv):
    """Each request is an agent, which requests resource units from a pool of passing vehicles."""

    arrival_rate: Annotated[float, Field(ge=0.05, le=4)] = 1.0
    """Vehicles per second."""
    alpha: PositiveFloat = 1.0
    """A vehicle of type k adds alpha * k resource units (RUs) to the pool."""
    timescales: Annotated[int, Field(ge=1, le=2)] = 1
    """2 adds the group `adjuster`, which changes running requests. The SRA algorithms set it."""
    interval: PositiveInt = 1
    """Slots between two adjustments."""
    adjustment: Annotated[int, Field(ge=1, lt=MAX_UNITS)] = 1
    """RUs (s) that an adjustment adds or removes."""
    max_requests: Annotated[int, Field(ge=1, le=1000)] = 10
    """Maximum number of concurrent requests. Further ones are rejected to the edge server."""
    request_probability: Fraction = 0.07
    """Probability of a new request, per vehicle and slot."""
    eta: NonNegativeFloat = 0.1
    """Cost of each RU held, on average, by a request that is on time."""
    beta: NonNegativeFloat = 1.0
    """Penalty for a request that is rejected or too late."""
    rho: PositiveFloat = 0.5
    """Fraction of its deadline by which a request may be late before it is dropped."""
    trace_seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    """Seed of the recorded traffic. Each episode starts at a random time in it."""
    max_cycles: Annotated[int, Field(ge=1, le=5000)] = 200
    """Slots of 0.1 s in an episode."""

    measure_names = ("completion_rate", "rejection_rate", "utility_per_request")
    baselines = {"best fixed": Baseline([f"fixed-{n}" for n in range(1, MAX_UNITS + 1)])}

    def setup(self) -> TeamSpec:
        self.trace = record_trace(self.arrival_rate, self.trace_seed)
        vehicle_units = self.alpha * self.trace.vehicle_type.sum(1)
        self.pools = ROADSIDE_UNITS + vehicle_units.astype(int)
        constants = (self.request_probability, self.eta, self.beta, self.rho)
        self.params = model.Parameters(MAX_UNITS, self.adjustment, *constants)
        self.requests = np.zeros((self.copies, self.max_requests), model.REQUEST_DTYPE)
        self.slot = np.zeros(self.copies, int)
        self.counts, self.utility = np.zeros((self.copies, 5), int), np.zeros(self.copies)
        roles = [("allocator", 1 + MAX_UNITS), ("adjuster", 3)][: self.timescales]
        slots = range(self.max_requests)
        return TeamSpec(
            agents=[f"{role}_{i}" for role, _ in roles for i in slots],
            observation_spaces=[Box(-np.inf, np.inf, (OBS_SIZE,))] * len(roles) * len(slots),
            action_spaces=[Discrete(count) for _, count in roles for _ in slots],
            state_size=GLOBAL_SIZE + 2 * len(model.TASKS),
            position_size=2,
        )

    def time_limit(self) -> float:
        return self.max_cycles

    def start(self, env_index: int, rng: np.random.Generator) -> None:
        self.requests[env_index] = self.counts[env_index] = self.utility[env_index] = 0
        self.slot[env_index] = rng.integers(len(self.pools) - self.max_cycles)

    def advance(self, actions: np.ndarray, running: np.ndarray) -> Outcome:
        reward, previous_status = np.zeros(self.requests.shape), self.requests["status"].copy()
        allocations = actions[:, : self.max_requests]
        adjustments = np.full_like(allocations, model.KEEP)
        if self.timescales == 2:
            np.copyto(adjustments, actions[:, self.max_requests :], where=self._can_adjust())
        uniforms = np.zeros((self.copies, self.trace.vehicle_type.shape[1], 3))
        for env_index in np.flatnonzero(running).tolist():
            self.rngs[env_index].random(out=uniforms[env_index])
        state = (self.requests, self.slot, self.counts, reward)
        inputs = (allocations, adjustments, uniforms, running)
        model.step_clouds(*state, *inputs, self.trace, self.pools, self.params)
        self.utility += reward.sum(1)
        status = self.requests["status"]
        spawned = (status != model.RUNNING) & (previous_status + status > 0)
        spawned = np.tile(spawned, self.timescales)
        # Both timescales contribute to a request's utility, so they share it.
        return Outcome(np.tile(reward, self.timescales) / self.timescales, spawned, joined=spawned)

    def observe(self, alive_mask: np.ndarray) -> np.ndarray:
        requests, status = self.requests, self.requests["status"]
        size, deadline, zeta = np.moveaxis(model.TASKS[requests["task"]], -1, 0)
        time_left = (deadline - requests["delay"] - requests["age"] * SLOT_SECONDS).clip(-1)
        seconds_on_one_unit = (1 - requests["done"]) / model.TASKS_PER_RU_SECOND
        required_units = seconds_on_one_unit / time_left.clip(SLOT_SECONDS)
        mean_units = requests["unit_slots"] / requests["age"].clip(1)
        columns = [status == model.NEW, status == model.RUNNING, size, deadline, zeta]
        columns += [requests[name] for name in ("kind", "speed", "x", "y", "units", "done")]
        columns += [time_left, required_units.clip(max=2 * MAX_UNITS), mean_units]
        global_features = self._get_global_features()[:, None].repeat(self.max_requests, axis=1)
        obs = np.concatenate([np.stack(columns, axis=-1), global_features], axis=-1)
        obs *= (status != model.FREE)[..., None]
        return np.tile(obs.astype(np.float32), (1, self.timescales, 1))

    def state(self, obs: np.ndarray) -> np.ndarray:
        """Return the global features, then the number of requests and of RUs by task type."""
        requests, busy = self.requests, self.requests["status"] != model.FREE
        task_mask = np.eye(len(model.TASKS))[requests["task"]] * busy[..., None]
        totals = (task_mask.sum(1), (task_mask * requests["units"][..., None]).sum(1))
        return np.concatenate([self._get_global_features(), *totals], axis=-1, dtype=np.float32)

    def action_mask(self) -> np.ndarray:
        requests, free = self.requests, self._get_global_features()[:, :1]
        mask = np.zeros((self.copies, self.timescales, self.max_requests, 1 + MAX_UNITS), bool)
        max_units = np.where(requests["status"] == model.NEW, free, 0)
        mask[:, 0] = np.arange(1 + MAX_UNITS) <= max_units[..., None]
        if self.timescales == 2:
            adjustable, units = self._can_adjust(), requests["units"]
            headroom = np.minimum(free, MAX_UNITS - units)
            mask[:, 1, :, model.KEEP] = True
            mask[:, 1, :, model.DECREASE] = adjustable & (units > self.adjustment)
            mask[:, 1, :, model.INCREASE] = adjustable & (headroom >= self.adjustment)
        return mask.reshape(self.copies, -1, 1 + MAX_UNITS)

    def positions(self) -> np.ndarray:
        positions = np.stack([self.requests["x"], self.requests["y"]], axis=-1, dtype=np.float32)
        return np.tile(positions, (1, self.timescales, 1))

    @override
    def graph(
        self, alive_mask: np.ndarray, senders: np.ndarray, options: GraphOptions
    ) -> tuple[np.ndarray, np.ndarray]:
        busy = np.tile(self.requests["status"] != model.FREE, self.timescales)
        return super().graph(alive_mask & busy, senders & busy, options)

    def measures(self, env_index: int) -> Sequence[float]:
        counts = self.counts[env_index]
        num_ended = counts[model.ON_TIME :].sum() or np.nan
        totals = (counts[model.ON_TIME], counts[model.REJECTED], self.utility[env_index])
        return [float(total / num_ended) for total in totals]

    @override
    def scripts(self) -> Mapping[str, ScriptedPolicy]:
        return {f"fixed-{n}": partial(_select_fixed_units, n) for n in range(1, MAX_UNITS + 1)}

    def draw(self, env_index: int) -> Canvas:
        canvas = tools.draw_network(tools.build_crossroads_network("unregulated"))
        slot, requests = self.slot[env_index], self.requests[env_index]
        angles = np.linspace(0, 2 * np.pi, 64)
        canvas.draw_line(COVERAGE_RADIUS * np.column_stack([np.cos(angles), np.sin(angles)]), GREEN)
        types, motion = self.trace.vehicle_type[slot], self.trace.motion[slot]
        for vehicle_type, (x, y, _) in zip(types, motion, strict=True):
            canvas.draw_circle((x, y), 1.1 * np.sqrt(vehicle_type), GRAY)
        for request in requests[requests["status"] != model.FREE]:
            color = AMBER if request["status"] == model.NEW else BLUE
            canvas.draw_circle((request["x"], request["y"]), np.sqrt(1 + request["units"]), color)
        label = f"{requests['units'].sum()} of {self.pools[slot]} RUs in use"
        canvas.draw_text((-45, 70), label, 5)
        return canvas

    def _get_global_features(self) -> np.ndarray:
        """Return `[num_envs, GLOBAL_SIZE]`: free RUs, pool size and number of new requests."""
        pool, num_new = self.pools[self.slot], (self.requests["status"] == model.NEW).sum(1)
        return np.column_stack([pool - self.requests["units"].sum(1), pool, num_new])

    def _can_adjust(self) -> np.ndarray:
        is_due = self.clock % self.interval == 0
        return (self.requests["status"] == model.RUNNING) & is_due[:, None]


def _select_fixed_units(
    units: int, step: TimeStep[np.ndarray], rng: np.random.Generator
) -> np.ndarray:
    """Request `units` RUs, or all free RUs if there are fewer. An adjuster always keeps."""
    if step.action_mask.shape[-1] <= MAX_UNITS:
        return np.zeros_like(step.action)
    return np.minimum(units, step.action_mask.sum(-1) - 1)
