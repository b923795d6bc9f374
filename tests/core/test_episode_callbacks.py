import pytest
from helpers import make_config
from tasks import VariableTeam

from rllib_graphmarl.envs.factory import make_env


class TurnoverEnv(VariableTeam):
    """Truncated at step 6. Each agent that acted or arrives is rewarded with the timestep."""

    possible_agents = ["stays", "dies", "returns", "late", "last"]
    lives = {
        "stays": [(0, 6)],
        "dies": [(0, 2)],
        "returns": [(0, 1), (4, 6)],
        "late": [(3, 6)],
        "last": [],
    }

    def step(self, actions):
        observations, _, terminations, truncations, _ = super().step(actions)
        rewards = dict.fromkeys(observations, float(self.time))
        if self.time == 6:
            terminations, truncations = truncations, terminations
            rewards["last"] = 100.0
        infos = {agent: {"time": self.time} for agent in observations}
        return observations, rewards, terminations, truncations, infos


def collect_episodes(env, env_config=None, episode_count=1):
    """Return the episodes that `on_episode_end` received, and the runner's statistics."""
    episodes = []
    config = make_config("idqn", env, env_config, quick=True, num_envs_per_env_runner=1)
    config.callbacks(on_episode_end=lambda episode, **_: episodes.append(episode))
    algorithm = config.build_algo()
    try:
        return episodes, algorithm.env_runner.sample(num_episodes=episode_count)
    finally:
        algorithm.stop()


def test_callback_episode_records_deaths_arrivals_and_infos():
    (episode,), (statistics,) = collect_episodes(TurnoverEnv)
    agents = episode.agent_episodes
    returns = {agent: agent_episode.get_return() for agent, agent_episode in agents.items()}
    assert returns == {"stays": 21, "dies": 3, "returns": 16, "late": 18}
    assert episode.get_return() == statistics.team_return == 158
    assert (episode.is_truncated, episode.is_terminated) == (True, False)
    assert (agents["dies"].is_truncated, agents["dies"].is_terminated) == (False, True)
    assert [info["time"] for info in agents["late"].get_infos()] == [3, 4, 5, 6]
    assert agents["dies"].get_infos(-1) == {"time": 2}
    assert episode.get_infos(-1)["stays"] == {"time": 6}


@pytest.mark.parametrize(
    ("env", "env_config"),
    [
        pytest.param("highway-fast", {"duration": 15}, marks=pytest.mark.extended),
        ("pettingzoo.classic.tictactoe_v3:env", {}),
    ],
)
def test_callback_episode_return_equals_the_team_return(env, env_config):
    episodes, statistics = collect_episodes(env, env_config, episode_count=5)
    for episode, expected in zip(episodes, statistics, strict=True):
        agent_returns = [agent.get_return() for agent in episode.agent_episodes.values()]
        assert sum(agent_returns) == pytest.approx(expected.team_return, abs=1e-4)


def test_callback_infos_include_the_shared_info_of_a_gymnasium_env():
    def create_env():
        env = make_env("lbforaging:Foraging-8x8-2p-1f-v3", max_episode_steps=2)
        step = env.step
        env.step = lambda actions: (*step(actions)[:4], {"score": 3})
        return env

    (episode,), _ = collect_episodes(create_env)
    assert episode.get_infos(-1) == {0: {"score": 3}, 1: {"score": 3}}
