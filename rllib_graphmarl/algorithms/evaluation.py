"""Runs evaluation episodes on an env runner group."""

from functools import partial

from ray.rllib.utils.typing import ResultDict

from rllib_graphmarl.core.metrics import EPISODES, STEPS, TrainingMetrics
from rllib_graphmarl.data.episode_statistics import EpisodeStatistics
from rllib_graphmarl.env_runners.env_runner import TeamEnvRunner
from rllib_graphmarl.env_runners.env_runner_group import TeamEnvRunnerGroup
from rllib_graphmarl.utils.seeds import SeedStream, make_seed_sequence
from rllib_graphmarl.utils.state_dicts import StateDict


def run_evaluation_episodes(
    group: TeamEnvRunnerGroup, state: StateDict, count: int, seed: int, metrics: TrainingMetrics
) -> tuple[list[EpisodeStatistics], list[ResultDict]]:
    """Return the statistics of `count` new episodes, and the metrics that callbacks logged.

    Args:
        group: The evaluation env runners.
        state: The env runner state, with the weights to evaluate.
        count: The number of episodes.
        seed: The run's seed.
        metrics: Counts the evaluations, so that each one has different episode seeds.
    """
    episodes: list[EpisodeStatistics] = []
    logs = []
    while len(episodes) < count:  # Repeats only if a runner died.
        metrics.lifetime["evaluations"] += 1
        root = make_seed_sequence(seed, SeedStream.EVALUATION, metrics.lifetime["evaluations"])
        seeds = root.spawn(count - len(episodes))
        group.restore_env_runners()
        indices = group.healthy_worker_ids() or [0]
        shards = {index: seeds[i :: len(indices)] for i, index in enumerate(indices)}
        for shard_episodes, log in group.run_with_state(state, partial(_run_shard, shards)):
            episodes += shard_episodes
            logs.append(log)
    return episodes, logs


def summarize_evaluation(episodes: list[EpisodeStatistics], metrics: TrainingMetrics) -> ResultDict:
    """Return an evaluation's `env_runners` results."""
    metrics.add_info_names(name for episode in episodes for name in episode.info_measures)
    counts = {EPISODES: len(episodes), STEPS: sum(episode.length for episode in episodes)}
    return metrics.summarize_episodes(episodes) | counts


def _run_shard(shards: dict[int, list], runner: TeamEnvRunner) -> tuple[list, ResultDict]:
    """Run one episode per seed in the runner's shard."""
    return runner.sample(seeds=shards.get(runner.worker_index, [])), runner.get_metrics()
