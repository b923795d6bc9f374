import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from helpers import build_objective, compute_first_loss, make_transition_batch
from tasks import Task

from rllib_graphmarl.data.space_options import SpaceOptions
from rllib_graphmarl.envs.factory import make_team_env
from rllib_graphmarl.envs.hooks import VectorEnvConfig


@pytest.mark.parametrize(("name", "count"), [("qmix", 1), ("mappo", 1), ("coma", 1), ("qtran", 2)])
def test_every_state_consumer_trains_convolutions_on_an_image_state(name, count):
    space = Dict(clock=Discrete(2), map=Box(0, 1, (16, 16, 3)))
    options = {"state_space": space, "state": space.sample, "act_space": Discrete(2)}
    config = VectorEnvConfig(spaces=SpaceOptions(encode_state_images=True))
    dims = make_team_env(Task, options, config).spec.get_dims("default_policy")
    objective, batch = build_objective(name, dims), make_transition_batch([0, 1], [1.0, 0.0])
    batch.steps = batch.steps._replace(state=torch.rand(2, 1, dims.state))
    compute_first_loss(objective, batch)[0].backward()
    kernels = [p for p in objective.parameters() if p.requires_grad and p.shape[1:] == (3, 3, 3)]
    assert [bool(kernel.grad.any()) for kernel in kernels] == [True] * count
