"""Traffic signal control."""

from collections.abc import Mapping
from typing import Annotated, Literal, override

import numpy as np
from gymnasium.spaces import Box, Discrete
from pydantic import BeforeValidator, Field

from rllib_graphmarl.data.graph import GraphOptions, make_empty_neighbors
from rllib_graphmarl.data.specs import DEFAULT_GROUP, TeamSpec
from rllib_graphmarl.data.time_step import TimeStep
from rllib_graphmarl.envs.canvas import BLACK, BLUE, RED, Canvas
from rllib_graphmarl.envs.hooks import Baseline, ScriptedPolicy, make_constant_policy
from rllib_graphmarl.envs.sumo import demand, tools
from rllib_graphmarl.envs.sumo.phase_observer import NUM_PHASE_FEATURES
from rllib_graphmarl.envs.sumo.road_network import build_signal_graph
from rllib_graphmarl.envs.sumo.scenario import (
    Scenario,
    check_scenario,
    get_bundled_scenario,
    read_config_file,
)
from rllib_graphmarl.envs.sumo.signal_rewards import RewardOption, load_reward_function
from rllib_graphmarl.envs.sumo.signal_simulation import SignalSimulation
from rllib_graphmarl.envs.sumo.sumo_env import SumoEnv
from rllib_graphmarl.envs.sumo.traffic_signal import KEEP_PROGRAM, SignalTiming
from rllib_graphmarl.utils.errors import UserError
from rllib_graphmarl.utils.options import File, NonNegativeInt, PositiveFloat, PositiveInt


def _convert_to_strings(value: object) -> list[str]:
    """Accept one item for a list, and integers, which is how YAML parses numeric signal ids."""
    return list(map(str, value if isinstance(value, list | tuple) else [value]))


Files = Annotated[list[File], BeforeValidator(_convert_to_strings)]
SignalIds = Annotated[list[str], Field(min_length=1), BeforeValidator(_convert_to_strings)]


class Signals(SumoEnv):
    """Each junction chooses its next green phase, to keep its queues short."""

    network: str = "grid4x4"
    """One of sumo-rl's networks."""
    config_file: File | None = None
    """A `.sumocfg`, instead of `network`."""
    net_file: File | None = None
    """A `.net.xml` that replaces the scenario's."""
    route_file: Files | None = None
    """One or more route files that replace the scenario's."""
    additional_files: Files | None = None
    """One or more additional files, loaded after those of `config_file`."""
    begin_time: NonNegativeInt | None = None
    """The second at which an episode begins. None: the scenario's, or its first departure."""
    num_seconds: PositiveInt | None = None
    """Seconds in an episode. None: until the `end` of `config_file`, or else 3600."""
    delta_time: Annotated[int, Field(ge=2)] = 5
    """Seconds between decisions."""
    yellow_time: PositiveInt = 2
    """Seconds of yellow between two phases."""
    min_green: NonNegativeInt = 5
    """Seconds before a phase may change."""
    observation: Literal["lanes", "phases"] = "lanes"
    """`phases` has the same spaces on every network: one row of features for each action."""
    max_phases: Annotated[int, Field(ge=2, le=64)] = 8
    """The number of rows and of actions with `observation=phases`. Unused ones are masked."""
    reward_fn: RewardOption = "queue"
    """`queue`, `delay`, `diff-waiting-time`, `pressure`, `average-speed`, or your function."""
    road_reach: PositiveFloat = 1000.0
    """Metres of road within which the next signal is a neighbor."""
    controlled_signals: SignalIds | None = None
    """The ids of the signals that are agents; the others run their own programs. None: all."""
    fixed_time: bool = False
    """Ignore the actions, and run the scenario's own signal programs."""

    evaluation_episodes = 3
    measure_names = ("waiting_time", "travel_time", "depart_delay", "arrived", "delay")
    baselines = {
        "fixed time": Baseline(["fixed-time"], {"fixed_time": True}),
        "max pressure": Baseline(["max-pressure"], {"observation": "lanes"}),
    }

    def setup(self) -> TeamSpec:
        if self.delta_time <= self.yellow_time:
            raise UserError("delta_time must be longer than yellow_time.")
        self.reward_function = load_reward_function(self.reward_fn)
        self.scenario, self.episode_seconds = self._load_scenario()
        try:
            agents, phase_counts, obs_size = self.get_host(0).submit_call("get_layout")()
        except BaseException:
            self.close()  # The traceback references `self`, which would keep libsumo reserved.
            raise
        nodes = build_signal_graph(self.scenario.net_file, agents, self.road_reach).values()
        self.signal_positions = np.array([node.position for node in nodes], np.float32)
        self.adjacency = [list(map(agents.index, node.neighbors)) for node in nodes]
        obs_shape: tuple[int, ...] = (obs_size,)
        if self.observation == "phases":
            obs_shape = (self.max_phases, NUM_PHASE_FEATURES)
            phase_counts = [self.max_phases] * len(agents)
        return TeamSpec(
            agents=list(agents),
            observation_spaces=[Box(-np.inf, np.inf, obs_shape)] * len(agents),
            action_spaces=[Discrete(count) for count in phase_counts],
            position_size=2,
            groups={DEFAULT_GROUP: range(len(agents))},
        )

    def get_simulation_arguments(self) -> tuple[type, *tuple[object, ...]]:
        timing = SignalTiming(self.delta_time, self.yellow_time, self.min_green)
        arguments = (self.controlled_signals, timing, self.reward_function, self.fixed_time)
        phase_rows = self.max_phases if self.observation == "phases" else None
        return SignalSimulation, self.scenario, *arguments, phase_rows

    def time_limit(self) -> float:
        return self.episode_seconds / self.delta_time

    @override
    def graph(
        self, alive_mask: np.ndarray, senders: np.ndarray, options: GraphOptions
    ) -> tuple[np.ndarray, np.ndarray]:
        neighbors = make_empty_neighbors(alive_mask, options.max_neighbors)
        groups = self.spec.group_ids
        for agent, adjacent in enumerate(self.adjacency):
            sources = [i for i in adjacent if groups[i] == groups[agent]][: options.max_neighbors]
            neighbors[:, agent, : len(sources)] = sources
        return neighbors, np.tile(self.signal_positions, (self.copies, 1, 1))

    @override
    def scripts(self) -> Mapping[str, ScriptedPolicy]:
        scripts = {"fixed-time": make_constant_policy(KEEP_PROGRAM)}
        if self.observation == "lanes":
            scripts["max-pressure"] = self._select_max_pressure
        return scripts

    def draw(self, env_index: int) -> Canvas:
        canvas = tools.draw_network(self.scenario.net_file)
        pixel = 2 / canvas.scale
        for position in self.signal_positions:
            canvas.draw_circle(position, 4 * pixel, BLACK)
        for x, y, speed in self.get_host(env_index).submit_call("get_vehicles")():
            canvas.draw_circle((x, y), max(1.5, 1.8 * pixel), BLUE if speed > 0.1 else RED)
        return canvas

    def _load_scenario(self) -> tuple[Scenario, int]:
        """Return the validated scenario and the episode's duration in seconds."""
        scenario = self._combine_files()
        user_files = (self.config_file, self.net_file, self.route_file, self.additional_files)
        departures = demand.read_departures(scenario) if any(user_files) else []
        begin_time: float | None = self.begin_time
        if begin_time is None:
            begin_time = demand.find_begin_time(scenario, departures)
        seconds = self.num_seconds or demand.get_episode_seconds(scenario, begin_time)
        scenario = scenario.override_options({"begin": begin_time})
        if 0 <= scenario.get_time("end", -1) < begin_time + seconds:
            scenario = scenario.override_options({"end": begin_time + seconds})
        if any(user_files):
            check_scenario(scenario)
            demand.check_departures(departures, begin_time, begin_time + seconds)
        return scenario, seconds

    def _combine_files(self) -> Scenario:
        """Return `config_file` or `network`, with the file options applied."""
        if self.config_file:
            scenario = read_config_file(self.config_file)
        else:
            if self.net_file and not (self.route_file or self.additional_files):
                raise UserError("net_file needs a route_file, or additional_files with routes.")
            scenario = Scenario({}) if self.net_file else get_bundled_scenario(self.network)
            scenario = scenario.override_options({"time-to-teleport": -1})
            if self.route_file:
                scenario = scenario.override_options({"begin": None})
        if self.net_file:
            scenario = scenario.override_options({"net-file": self.net_file})
        if self.route_file:
            paths = list(map(str, self.route_file))
            scenario = scenario.override_options({"route-files": ",".join(paths)})
        if self.additional_files:
            paths = [*scenario.get_files(["additional-files"]), *map(str, self.additional_files)]
            scenario = scenario.override_options({"additional-files": ",".join(paths)})
        if "net-file" not in scenario.options:
            raise UserError(f"The config_file {self.config_file} has no net-file option.")
        return scenario

    def _select_max_pressure(
        self, step: TimeStep[np.ndarray], rng: np.random.Generator
    ) -> np.ndarray:
        """Return the phase with the highest pressure; on a tie, the current phase."""
        max_phases, group_phases = max(self.spec.action_sizes), slice(step.action_mask.shape[-1])
        score = step.obs[..., -max_phases:][..., group_phases] + 1e-3 * step.obs[..., group_phases]
        return np.where(step.action_mask, score, -np.inf).argmax(-1)
