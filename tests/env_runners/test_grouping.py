from functools import partial

import numpy as np
import pytest
import yaml
from gymnasium.spaces import Box, Discrete
from helpers import make_config
from tasks import Task

from rllib_graphmarl import Outcome, TeamAsOneAgent, TeamEnv, TeamSpec
from rllib_graphmarl.env_runners.grouping import make_grouped_env
from rllib_graphmarl.env_runners.multi_agent_spec import MultiAgentSpec
from rllib_graphmarl.envs.factory import make_team_env

MERGED, SEPARATE = ["default_policy"], ["drone", "cart"]


class DeliveryEnv(Task):
    length, truncates = 5, True

    def __init__(self, cart_count=1, rewards="shared", has_edges=False, roles=(), **attributes):
        super().__init__(rewards=rewards, has_edges=has_edges, **attributes)
        carts = [f"cart_{index}" for index in range(cart_count)]
        self.possible_agents = ["drone_0", *carts, *(f"{role}_0" for role in roles)]

    def get_info(self, agent):
        return {"neighbors": ["drone_0"] * (self.has_edges and agent != "drone_0")}

    def reward(self, agent, actions):
        if agent.startswith("thief"):
            return -float(actions["drone_0"])
        is_capture = self.time == 0 and set(actions.values()) == {0}
        return {
            "shared": float(actions["drone_0"]),
            "individual": float(actions[agent]),
            "opposed": actions["drone_0"] * (2.0 if agent == "drone_0" else -1.0),
            "transfer": 3.0 * (sum(actions.values()) - actions[agent]) - actions[agent],
            "capture": (10.0 if agent == "drone_0" else -10.0) * is_capture + self.rng.random(),
            "zero": 0.0,
            "constant": -0.01,
            "timestep": -0.01 * self.time,
        }[self.rewards]


class BatchedDeliveryEnv(TeamEnv):
    has_shared_reward: bool = False
    has_edges: bool = False

    def setup(self):
        return TeamSpec(["drone_0", "cart_0"], [Box(0, 1, (1,))] * 2, [Discrete(2)] * 2)

    def time_limit(self):
        return 5

    def start(self, copy, rng):
        pass

    def advance(self, actions, running):
        return Outcome(actions[:, :1] if self.has_shared_reward else actions)

    def observe(self, present):
        return np.zeros((self.copies, 2, 1), np.float32)

    def graph(self, present, senders, options):
        neighbors, position = super().graph(present, senders, options)
        if self.has_edges:
            neighbors[:, :, 0] = [1, 0]
        return neighbors, position


def resolve_groups(source, env_config, settings=None, group_by="auto"):
    create_env = partial(make_team_env, source, env_config)
    env, grouping = make_grouped_env(create_env, settings or {}, group_by)
    env.close()
    return list(env.spec.groups), grouping


@pytest.mark.parametrize(
    ("source", "env_config", "expected", "reason"),
    [
        (DeliveryEnv, {}, MERGED, "equal rewards"),
        (DeliveryEnv, {"rewards": "individual", "has_edges": True}, MERGED, "graph edges"),
        (DeliveryEnv, {"rewards": "individual"}, SEPARATE, "no cooperation"),
        (DeliveryEnv, {"rewards": "opposed", "has_edges": True}, SEPARATE, "opposed"),
        (DeliveryEnv, {"rewards": "capture", "has_edges": True}, SEPARATE, "opposed"),
        (DeliveryEnv, {"rewards": "transfer", "has_edges": True}, MERGED, "graph edges"),
        (DeliveryEnv, {"rewards": "zero"}, SEPARATE, "no cooperation"),
        (DeliveryEnv, {"rewards": "constant"}, SEPARATE, "no cooperation"),
        (DeliveryEnv, {"rewards": "timestep"}, SEPARATE, "no cooperation"),
        (DeliveryEnv, {"roles": ["thief"], "has_edges": True}, ["drone_cart", "thief"], "opposed"),
        (DeliveryEnv, {"groups": {"x": ["drone_0"], "y": ["cart_0"]}}, ["x", "y"], "environment"),
        (DeliveryEnv, {"rewards": "raises"}, SEPARATE, "ended by KeyError"),
        (BatchedDeliveryEnv, {}, SEPARATE, "no cooperation"),
        (BatchedDeliveryEnv, {"has_shared_reward": True}, MERGED, "equal rewards"),
        (BatchedDeliveryEnv, {"has_edges": True}, MERGED, "graph edges"),
        ("mpe2.simple_tag_v4:parallel_env", {}, ["adversary", "agent"], "separate"),
        ("mpe2.simple_adversary_v3:parallel_env", {}, ["adversary", "agent"], "separate"),
        ("tag", {}, ["adversary", "agent"], "defined by the environment"),
    ],
)
def test_grouping_follows_the_evidence(source, env_config, expected, reason):
    groups, grouping = resolve_groups(source, env_config)
    assert groups == expected
    assert reason in grouping.reason


@pytest.mark.parametrize(
    ("settings", "group_by"),
    [
        ({}, "role"),
        ({"cart": {"policy": "random"}}, "auto"),
        ({"cart": {"algorithm": "ippo"}}, "auto"),
        ({"cart": {"lr": 0.1}}, "auto"),
        ({"cart": {"agents": "cart_*"}}, "auto"),
    ],
)
def test_settings_take_precedence_over_inference(settings, group_by):
    groups, grouping = resolve_groups(DeliveryEnv, {}, settings, group_by)
    assert (groups, grouping.is_inferred) == (SEPARATE, False)


def test_spec_reports_and_reuses_grouping():
    spec = MultiAgentSpec(make_config("idqn", DeliveryEnv), 0)
    assert "roles drone, cart share a group" in spec.get_warnings()[0]
    assert list(spec.make_env(2).spec.groups) == MERGED
    config = make_config("idqn", DeliveryEnv, {"rewards": "zero", "cart_count": 3})
    assert list(MultiAgentSpec(config, 0, spec.grouping).spec.groups) == MERGED


def test_team_as_one_agent_accepts_cooperating_roles():
    assert TeamAsOneAgent({"env": DeliveryEnv}).action_space.shape == (2,)


def test_stored_grouping_holds_for_resume_and_a_larger_team(run, tmp_path, caplog):
    options = "observe_agent_id=false num_envs_per_env_runner=2 --steps 20 --out out"
    code, _, _ = run(f"train idqn {__file__}:DeliveryEnv {options}")
    assert (code, "Grouping: roles drone, cart share a group" in caplog.text) == (0, True)
    stored = yaml.safe_load((tmp_path / "out/config.yaml").read_text())
    assert stored["groups"] == {"default_policy": {"agents": ["drone_[0-9]*", "cart_[0-9]*"]}}
    assert run("resume out env.rewards=zero --steps 40")[0] == 0
    assert run("evaluate out env.cart_count=12 --episodes 2")[0] == 0
