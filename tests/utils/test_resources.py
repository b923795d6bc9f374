import pytest
from helpers import make_config

from rllib_graphmarl import VDN, UserError
from rllib_graphmarl.algorithms.algorithm import TeamAlgorithm
from rllib_graphmarl.tuning.trial import get_trial_resources
from rllib_graphmarl.utils.resources import can_place_bundles, get_actor_bundles, split_resources


@pytest.mark.parametrize(
    ("bundles", "expected"),
    [
        ([{"CPU": 1}] * 5, True),
        ([{"CPU": 1}] * 6, False),
        ([{"CPU": 4}], False),  # No single node has that many.
        ([{"CPU": 0.1, "GPU": 0}] * 50, True),
        ([{"CPU": 2}, {"CPU": 1}, {"CPU": 2, "GPU": 1}], True),
        ([{"simulator": 1}], False),
    ],
)
def test_bundles_must_fit_node_by_node(bundles, expected):
    assert can_place_bundles(bundles, [{"CPU": 2, "GPU": 1}, {"CPU": 3}]) == expected


@pytest.mark.parametrize(
    "options",
    [{}, {"num_gpus_per_learner": 1}, {"num_cpus_per_learner": 3, "num_gpus_per_env_runner": 0.5}],
)
def test_actor_bundles_match_rllib_resource_request(options):
    counts = {"num_env_runners": 2, "evaluation_num_env_runners": 1, "num_learners": 2}
    config = make_config("vdn", "two-step", evaluation_interval=1, **counts, **options)
    config.env_runners(custom_resources_per_env_runner={"simulator": 1})
    bundles = get_actor_bundles(config, config.get_evaluation_config_object())
    request = super(TeamAlgorithm, VDN).default_resource_request(config.to_dict())
    assert [{k: v for k, v in bundle.items() if v} for bundle in bundles] == request.bundles[1:]


@pytest.mark.parametrize(("num_learners", "learner_gpus", "trial_gpus"), [(1, 0.25, 1), (2, 1, 8)])
def test_seeds_share_a_gpu_unless_learners_use_nccl(num_learners, learner_gpus, trial_gpus):
    options = {"num_learners": num_learners, "num_gpus_per_learner": 1}
    split_options = options | split_resources(make_config("vdn", "two-step", **options), 4)
    assert split_options["num_gpus_per_learner"] == learner_gpus
    request = get_trial_resources({"algorithm": "vdn", "env": "two-step", **options}, 4)
    assert request.required_resources["GPU"] == trial_gpus


def test_learners_that_could_share_a_gpu_are_rejected():
    options = {"num_learners": 2, "num_gpus_per_learner": 0.5}
    with pytest.raises(UserError, match="NCCL"):
        make_config("vdn", "two-step", **options).build_algo()
    with pytest.raises(UserError, match="NCCL"):
        get_trial_resources({"algorithm": "vdn", "env": "two-step", **options}, 1)
