import json

import numpy as np
import pytest
from gymnasium.spaces import Box
from tasks import Echo, Task

from rllib_graphmarl.experiment.env_checker import check_env


def test_check_describes_a_built_in_environment(run):
    code, output, _ = run("check surviving env.num_agents=30 env.max_cycles=20 --json")
    report = json.loads(output)
    assert (code, report["agents"], report["episode_lengths"]) == (0, 30, [20] * 5)
    assert (report["state"], report["state_size"]) == ("joined observations", 30 * 29)
    assert report["reward"]["min"] == pytest.approx(-0.2)
    assert "qmix" in report["algorithms"]
    assert "No faults found." in run("check spread")[1]
    assert "qmix" not in run("check spread env.continuous_actions=true")[1]
    assert "begin with `env.`" in run("check spread N=3")[2]


def test_check_counts_deaths_arrivals_masks_and_neighbors():
    report = check_env("tasks:VariableTeam", {})
    assert (report["deaths"], report["arrivals"]) == (5 * 2, 5 * 2)
    assert (report["degree"]["min"], report["degree"]["max"], report["graph"]) == (
        0,
        2,
        "all teammates",
    )
    assert check_env("tasks:Relay", {})["graph"] == "listed by the environment"
    report = check_env("pettingzoo.classic.tictactoe_v3:env", {})
    assert (report["faults"], 0.2 < report["masked_share"] < 0.5) == ([], True)
    assert any("agents compete" in note for note in report["notes"])


class OutOfBoundsEnv(Task):
    length, truncates = 4, True

    def observe(self, agent):
        return np.array([11.0 if (agent, self.time) == ("b", 2) else 0])


class UnseededEnv(Echo):
    length, truncates = 20, True

    def observe(self, agent):
        return int(np.random.randint(3)) if agent == "b" else 0


@pytest.mark.parametrize(
    ("env", "options", "fault"),
    [
        (OutOfBoundsEnv, {}, "Episode 1, step 2: the observation of agent 'b' holds 11 at index 0"),
        (
            Task,
            {"obs_space": Box(0, 1, (1,), np.uint8), "observe": lambda _: [0.5]},
            "contains 0.5, but its space has dtype uint8",
        ),
        ("tasks:Faulty", {"truncates": True}, "Episode 1, step 4: The reward of agent 'b' is nan"),
        (UnseededEnv, {}, "agent 'b' receives different values for the same seed"),
        (Task, {"length": 9}, "Step 9: 5 episodes end here"),
    ],
)
def test_check_names_the_agent_and_step_of_a_fault(env, options, fault):
    (message,) = check_env(env, {"env_config": options})["faults"]
    assert fault in message


def test_check_exits_with_status_1_on_a_fault(run):
    code, output, _ = run("check tasks:Task env.length=9")
    assert (code, "Fault: Step 9" in output) == (1, True)


def test_check_shows_the_grouping_and_takes_group_options(run):
    def get_grouping(arguments):
        command = f"check mpe2.simple_speaker_listener_v4:parallel_env --json {arguments}"
        result = json.loads(run(command)[1])
        return list(result["groups"]), result["grouping"]

    groups, reason = get_grouping("")
    assert (groups, "equal rewards" in reason) == (["default_policy"], True)
    assert get_grouping("group_by=role")[0] == ["speaker", "listener"]
    assert get_grouping("groups.team.agents=[s*,l*]") == (["team"], "set by groups.team.agents")
    assert "Did you mean 'agent'" in run("check tag groups.agnet.policy=random")[2]
    assert "Bad value 'roles' for group_by" in run("check tag group_by=roles")[2]
