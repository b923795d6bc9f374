import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

from rllib_graphmarl import (
    MSDA,
    ClusterActor,
    COMACritic,
    GCRLEDAEnsemble,
    QMIXMixer,
    TeamAsOneAgent,
    UserError,
)


@pytest.fixture(scope="module")
def spaces_and_obs():
    """Return Spread's spaces, and observations with the leading axes `[B, T] = [2, 4]`."""
    env = TeamAsOneAgent({"env": "spread"})
    env.action_space.seed(0)
    steps = []
    for seed in range(2):
        steps += [env.reset(seed=seed)[0]] + [
            env.step(env.action_space.sample())[0] for _ in range(3)
        ]
    obs = {k: torch.tensor(np.array([s[k] for s in steps])).unflatten(0, (2, 4)) for k in steps[0]}
    return (env.observation_space, env.action_space), obs


@pytest.mark.parametrize(
    ("network_class", "shape"), [(ClusterActor, (15,)), (GCRLEDAEnsemble, (3, 5, 2))]
)
def test_unrolled_sequence_equals_single_steps(spaces_and_obs, network_class, shape):
    spaces, obs = spaces_and_obs
    network = network_class(*spaces, use_gru=True, observe_last_action=True)
    values, final_state = network(obs)
    assert values.shape == (2, 4, *shape)
    state = {k: v.expand(2, -1, -1) for k, v in network.get_initial_state().items()}
    for time in range(4):
        step_values, state = network({k: v[:, time] for k, v in obs.items()}, state)
        torch.testing.assert_close(step_values, values[:, time])
    torch.testing.assert_close(state, final_state)


def test_coma_critic_conditions_on_only_the_other_agents_actions(spaces_and_obs):
    spaces, obs = spaces_and_obs
    critic, actions = COMACritic(*spaces), torch.zeros(2, 4, 3, dtype=torch.long)
    q, changed_q = critic(obs, actions), critic(obs, actions + torch.tensor([1, 0, 0]))
    assert ((q - changed_q).abs().amax((0, 1, 3)) > 1e-5).tolist() == [False, True, True]
    advantages = critic.compute_advantages(obs, actions, torch.full_like(q, 0.2))
    torch.testing.assert_close(advantages, q[..., 0] - q.mean(-1))
    advantages.sum().backward()
    assert all(parameter.grad is not None for parameter in critic.parameters())


def test_msda_attends_to_the_neighbors_at_its_dilation():
    x, neighbors = torch.randn(4, 8, requires_grad=True), torch.full((4, 3), -1)
    neighbors[0] = torch.tensor([1, 2, 3])
    MSDA(8, comm_layers=1, dilations=[2])(x, neighbors)[0].sum().backward()
    assert x.grad.any(-1).tolist() == [True, False, True, False]


def test_qmix_mixer_is_monotonic():
    values = torch.randn(16, 3, requires_grad=True)
    mixed = QMIXMixer(3, 5, mixer_dim=4)(values, torch.randn(16, 5))
    mixed.sum().backward()
    assert mixed.shape == (16, 1)
    assert (values.grad > 0).all()


def test_network_rejects_the_spaces_of_a_single_agent():
    with pytest.raises(UserError, match="TeamAsOneAgent"):
        ClusterActor(Box(0, 1, (3,)), Discrete(2))
