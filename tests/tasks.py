"""Small PettingZoo environments with known optimal policies."""

import time
from pathlib import Path

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from pettingzoo import ParallelEnv


class Task(ParallelEnv):
    """Two agents, `length` steps, then termination. Subclasses override the hooks."""

    metadata = {"name": "task"}
    possible_agents = ["a", "b"]
    length = 1
    truncates = False
    obs_space = Box(-10, 10, (1,))
    act_space = Discrete(3)

    def __init__(self, **attributes):
        vars(self).update(attributes)

    def observation_space(self, agent):
        return self.obs_space

    def action_space(self, agent):
        return self.act_space

    def begin(self):
        pass

    def observe(self, agent):
        return np.ones(1, np.float32)

    def get_info(self, agent):
        return {}

    def reward(self, agent, actions):
        return 1.0

    def reset(self, seed=None, options=None):
        self.rng, self.time = np.random.default_rng(seed), 0
        self.agents = list(self.possible_agents)
        self.begin()
        return self.map_agents(self.observe), self.map_agents(self.get_info)

    def step(self, actions):
        assert set(actions) == set(self.agents)
        for agent, action in actions.items():
            assert self.action_space(agent).contains(action), (agent, action)
        rewards = self.map_agents(lambda agent: self.reward(agent, actions))
        self.time += 1
        is_done = self.time >= self.length
        terminated = self.map_agents(lambda _: is_done and not self.truncates)
        truncated = self.map_agents(lambda _: is_done and self.truncates)
        observations, infos = self.map_agents(self.observe), self.map_agents(self.get_info)
        self.agents = [] if is_done else self.agents
        return observations, rewards, terminated, truncated, infos

    def map_agents(self, function):
        return {agent: function(agent) for agent in self.agents}


class OneRewardedAction(Task):
    """Three actions, of which the last is rewarded. The optimal team return is 10."""

    length = 5

    def reward(self, agent, actions):
        return float(actions[agent] == 2)


class Echo(Task):
    """An agent gets 1 if its action equals its random cue. A random policy gets 1/3."""

    obs_space = Discrete(3)

    def begin(self):
        self.cues = self.map_agents(lambda _: int(self.rng.integers(3)))

    def observe(self, agent):
        return self.cues[agent]

    def reward(self, agent, actions):
        return float(actions[agent] == self.cues[agent])


class RowCue(Echo):
    """The observation has a row for each action, and the cue's row differs from the others."""

    obs_space = Box(0, 1, (3, 2))

    def observe(self, agent):
        return np.eye(2, dtype=np.float32)[1 * (np.arange(3) == self.cues[agent])]


class ImageCue(Echo):
    """The cue is the color of a patch at a random position in an image."""

    shape = (16, 16, 3)

    def observation_space(self, agent):
        return Dict(extra=Tuple([Discrete(2)]), image=Box(0, 255, self.shape, np.uint8))

    def observe(self, agent):
        image = np.zeros((16, 16, 3), np.uint8)
        x, y = self.rng.integers(13, size=2)
        image[x : x + 4, y : y + 4, self.cues[agent]] = 255
        return {"extra": (0,), "image": image if self.shape[2] == 3 else image.transpose(2, 0, 1)}


class ContinuousEcho(Echo):
    """Echo with a continuous action, whose reward is 1 at the cue and 0 at distance 0.5."""

    act_space = Box(-0.5, 2.5, (1,))

    def reward(self, agent, actions):
        return 1 - 2 * abs(float(actions[agent][0]) - self.cues[agent])


class ComponentEcho(Echo):
    """Echo in 8 components of 5 values, and 2 bits. A random policy gets 0.26 per agent."""

    act_space = Dict(bits=MultiBinary(2), levels=MultiDiscrete([5] * 8))

    def reward(self, agent, actions):
        cue, action = self.cues[agent], actions[agent]
        matches = [*(action["bits"] == cue % 2), *(action["levels"] == (cue + np.arange(8)) % 5)]
        return float(np.mean(matches))


class HybridEcho(Echo):
    """Echo in a discrete part and a continuous part, each worth 0.5."""

    act_space = Tuple([ContinuousEcho.act_space, Discrete(3)])

    def reward(self, agent, actions):
        (value,), index = actions[agent]
        return 0.5 - abs(float(value) - self.cues[agent]) + 0.5 * (index == self.cues[agent])


class MixedKinds(Echo):
    """Three roles with different kinds of action. A masked action fails the step."""

    possible_agents = ["signal_0", "signal_1", "car_0", "drone_0", "drone_1"]
    length = 4
    spaces = {
        "signal": Discrete(3, start=1),
        "car": Box(-np.inf, np.inf, (2,)),
        "drone": Dict(
            gear=Box(-1, 2, (2,), np.int32),
            load=Box(0, 1000, (), np.int64),
            mode=Tuple([Discrete(5), MultiBinary(2)]),
            power=Box(0, np.inf, (1,)),
        ),
    }

    def action_space(self, agent):
        return self.spaces[agent[:-2]]

    def get_info(self, agent):
        masks = {"signal": [1, 0, 1], "drone": {"mode": ([0, 1, 1, 0, 1], [False, True])}}
        return {"action_mask": masks.get(agent[:-2])}

    def reward(self, agent, actions):
        assert actions["signal_0"] != 2
        mode, bits = actions["drone_1"]["mode"]
        assert mode in (1, 2, 4)
        assert bits[0] == 0
        return float(self.rng.random())


class Relay(Echo):
    """An agent gets 1 if its action equals the cue that only its one neighbor observes."""

    possible_agents = ["a", "b", "c", "d"]

    def begin(self):
        super().begin()
        a, b, c, d = self.rng.permutation(self.agents).tolist()
        self.partner = {a: b, b: a, c: d, d: c}

    def get_info(self, agent):
        return {"neighbors": [self.partner[agent]]}

    def reward(self, agent, actions):
        return float(actions[agent] == self.cues[self.partner[agent]])


class Recall(Echo):
    """The cue is observed in the first step, and the matching action rewarded in the third."""

    length = 3
    obs_space = Discrete(4)

    def observe(self, agent):
        return self.cues[agent] if self.time == 0 else 3

    def reward(self, agent, actions):
        return super().reward(agent, actions) * (self.time == 2)


class VariableTeam(Task):
    """Agents are alive during `lives`, as [first, last) steps. Observations are the time."""

    possible_agents = ["stays", "dies", "late"]
    lives = {"stays": [(0, 6)], "dies": [(0, 2), (4, 6)], "late": [(3, 5)]}
    vanish = False
    """Omit a terminated agent from every result except the rewards."""

    def get_alive_agents(self):
        return [a for a, spans in self.lives.items() if any(i <= self.time < j for i, j in spans)]

    def begin(self):
        self.agents = self.get_alive_agents()

    def observe(self, agent):
        return np.array([self.time], np.float32)

    def step(self, actions):
        assert set(actions) == set(self.agents)
        previous_agents, self.time = self.agents, self.time + 1
        self.agents = self.get_alive_agents()
        reported = self.agents if self.vanish else {*previous_agents, *self.agents}
        return (
            {agent: self.observe(agent) for agent in reported},
            {agent: float(self.time) for agent in previous_agents},
            {agent: agent not in self.agents for agent in reported},
            dict.fromkeys(reported, False),
            {agent: {} for agent in reported},
        )


class Faulty(Task):
    """After `healthy` steps of one instance, agent `b` gets NaN in `field`, or `step` raises."""

    length = 5
    field = "reward"
    healthy = 3
    step_count = 0

    def reward(self, agent, actions):
        self.step_count += agent == "a"
        if self.field == "code" and self.step_count > self.healthy:
            raise KeyError("the user's own bug")
        return np.nan if self.is_corrupted(agent, "reward") else 1.0

    def observe(self, agent):
        return np.full(1, np.nan if self.is_corrupted(agent, "observation") else 0, np.float32)

    def is_corrupted(self, agent, field):
        return agent == "b" and field == self.field and self.step_count > self.healthy


class Flaky(Task):
    """Each instance raises ConnectionError in its `lifetime`-th step."""

    length = 2
    lifetime = 1001
    step_count = 0

    def step(self, actions):
        self.step_count += 1
        if self.step_count == self.lifetime:
            raise ConnectionError("the simulator hung up")
        return super().step(actions)


class Gated(OneRewardedAction):
    """On the runner with index 1, a step waits until the file `gate` exists."""

    def __init__(self, config):
        self.gate = Path(config["gate"]) if config.worker_index == 1 else None

    def step(self, actions):
        while self.gate and not self.gate.exists():
            time.sleep(0.05)
        return super().step(actions)
