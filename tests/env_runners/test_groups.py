import numpy as np
import pytest
from helpers import assert_weights_equal, build_algorithm, get_weights, make_config, train_algorithm
from tasks import Task

from rllib_graphmarl import UserError, load_policy


class TwoGroups(Task):
    """Red agents are rewarded for action 0, and the blue agent for action 2."""

    possible_agents = ["red_0", "red_1", "blue_0"]

    def reward(self, agent, actions):
        return float(actions[agent] == (0 if agent.startswith("red") else 2))


def evaluate_group_returns(algo):
    return algo.evaluate()["env_runners"]["module_episode_returns_mean"]


def test_groups_train_with_different_algorithms_and_report_separate_returns():
    groups = {"blue": {"algorithm": "ippo", "train_batch_size": 64}}
    with train_algorithm("qmix", TwoGroups, 1000, quick=True, lr=0.01, groups=groups) as algo:
        assert evaluate_group_returns(algo) == {"red": 2, "blue": 1}
        learners = algo.train()["learners"]
        assert "td_loss" in learners["red"]
        assert "vf_loss" in learners["blue"]


def test_group_uses_scripted_policy():
    groups = {"blue": {"policy": lambda step, rng: np.full_like(step.action, 1)}}
    with train_algorithm("vdn", TwoGroups, 1000, quick=True, lr=0.01, groups=groups) as algo:
        assert evaluate_group_returns(algo) == {"red": 2, "blue": 0}
        assert "blue" not in algo.train()["learners"]


def test_group_uses_saved_policy_without_training_it(tmp_path):
    with train_algorithm("idqn", TwoGroups, 1000, quick=True, lr=0.01) as algo:
        algo.save_policy(tmp_path / "first")
    with build_algorithm(
        "mappo", TwoGroups, quick=True, groups={"blue": {"policy": tmp_path / "first"}}
    ) as algo:
        assert algo.train()["env_runners"]["module_episode_returns_mean"]["blue"] == 1
        assert {key.partition("/")[0] for key in get_weights(algo)} == {"red"}
        algo.save_policy(tmp_path / "second")
    assert_weights_equal(
        *(load_policy(tmp_path / n).actors["blue"].state_dict() for n in ("first", "second"))
    )


def test_agents_can_be_regrouped():
    with build_algorithm("vdn", TwoGroups, quick=True, groups={"all": {"agents": "*"}}) as algo:
        assert list(evaluate_group_returns(algo)) == ["all"]


def test_separate_parameters_distinguish_agents_without_ids():
    options = {"groups": {"all": {"agents": "*"}}, "observe_agent_id": False, "lr": 0.01}
    for is_shared, expected in ((True, 2), (False, 3)):
        with train_algorithm(
            "idqn", TwoGroups, 1500, quick=True, share_parameters=is_shared, **options
        ) as algo:
            assert evaluate_group_returns(algo) == {"all": expected}


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ({"bleu": {"policy": "random"}}, "Did you mean 'blue'"),
        ({"blue": {"policy": "clever"}}, "neither a directory nor a scripted policy: random"),
        ({"blue": {"seed": 1}}, "applies to the whole run"),
        ({"blue": {"gama": 1}}, "Did you mean 'gamma'"),
        ({"green": {"agents": "green_*"}}, "No agent matches"),
        ({"red": {"policy": "random"}, "blue": {"policy": "random"}}, "nothing to train"),
    ],
)
def test_invalid_group_setting_raises(groups, message):
    with pytest.raises(UserError, match=message):
        make_config("vdn", TwoGroups, groups=groups).build_algo()


def test_scripted_policy_raises_on_illegal_action():
    groups = {"blue": {"policy": lambda step, rng: np.full_like(step.action, -1)}}
    with (
        build_algorithm("vdn", TwoGroups, groups=groups) as algo,
        pytest.raises(UserError, match="action -1"),
    ):
        algo.train()


def test_ids_with_several_numbers_have_one_role():
    with build_algorithm("vdn", Task, {"possible_agents": ["light_0_0", "light_1_0"]}) as algo:
        assert list(algo.buffers) == ["default_policy"]
