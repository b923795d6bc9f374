"""Count the decisions that the event trigger saves on `formation`, over equally many episodes."""

from collections.abc import Sequence
from typing import Any

from results import record_row

from rllib_graphmarl.utils.registry import ALGORITHMS

EPISODES = 5000
SEEDS = (1, 2, 3)


def train_and_evaluate(name: str, seed: int) -> tuple[int, dict[str, Any]]:
    """Return the number of decisions during training, and the final evaluation."""
    config = ALGORITHMS.get(name)().environment("formation").debugging(seed=seed)
    algo = config.reporting(min_sample_timesteps_per_iteration=200).build_algo()
    while (runners := algo.train()["env_runners"])["num_episodes_lifetime"] < EPISODES:
        pass
    saved = runners["default_policy"].get("decisions_saved_lifetime", 0)
    evaluation = algo.evaluate()["env_runners"]
    algo.stop()
    return runners["num_agent_steps_sampled_lifetime"]["all"] - saved, evaluation


def format_range(values: Sequence[float]) -> str:
    return f"{min(values):.0f} to {max(values):.0f}"


def record_algorithm(name: str, savings: str, evaluations: Sequence[dict[str, Any]]) -> None:
    completed_count = sum(result["measures"]["completed"] == 1 for result in evaluations)
    lengths = format_range([result["episode_len_mean"] for result in evaluations])
    record_row("formation", f"`{name}`", savings, f"{completed_count} of {len(SEEDS)}", lengths)


if __name__ == "__main__":
    (baseline_counts, baseline_results), (event_counts, event_results) = (
        zip(*(train_and_evaluate(name, seed) for seed in SEEDS), strict=True)
        for name in ("tabular-q", "event-q")
    )
    count_pairs = zip(baseline_counts, event_counts, strict=True)
    savings = [100 * (1 - event / baseline) for baseline, event in count_pairs]
    record_algorithm("tabular-q", "", baseline_results)
    record_algorithm("event-q", f"{format_range(savings)}%", event_results)
