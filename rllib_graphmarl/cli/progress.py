"""Training progress output: a live bar on a terminal, and plain lines otherwise."""

import shlex
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from datetime import timedelta
from statistics import fmean
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from rllib_graphmarl.algorithms.algorithm import TeamAlgorithm
from rllib_graphmarl.buffers.replay_buffer import ReplayBuffer
from rllib_graphmarl.cli.tables import format_outcomes, format_with_margin
from rllib_graphmarl.data.episode_statistics import average_outcomes, is_competitive
from rllib_graphmarl.experiment.scheduling import can_use_threads, save_runs, train_runs
from rllib_graphmarl.experiment.seed_runs import close_runs_on_exit
from rllib_graphmarl.experiment.signals import StopSignalHandler
from rllib_graphmarl.experiment.statistics import compute_mean_interval
from rllib_graphmarl.experiment.training_run import TrainingRun
from rllib_graphmarl.utils.errors import UserError

BAR_INTERVAL_S, LINE_INTERVAL_S = 0.2, 5.0


def run_with_progress(*runs: TrainingRun, notes: Sequence[str] = ()) -> int | None:
    """Train and close `runs`, and print their progress. Return the signal that stopped them early.

    A single run's exception is raised. Those of several runs are printed, and stay in `error`.
    `notes` are further lines of the header.
    """
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    location = runs[0].run_directory.location
    location = location.parent if len(runs) > 1 else location
    live, next_print_time = Live(console=console, auto_refresh=False, transient=True), 0.0
    healthy_runs = list(runs)

    def print_failures() -> None:
        for run in [run for run in healthy_runs if run.error]:
            if len(runs) == 1 and run.error:
                raise run.error
            healthy_runs.remove(run)
            print(f"{run.name} failed: {_format_error(run.error)}", file=sys.stderr)

    def print_progress() -> None:
        nonlocal next_print_time
        if (now := time.monotonic()) < next_print_time:
            return
        print_failures()
        algos = [run.algo for run in healthy_runs]
        if all(algo.is_budget_exhausted for algo in algos):
            return
        next_print_time = now + (BAR_INTERVAL_S if console.is_terminal else LINE_INTERVAL_S)
        if console.is_terminal:
            bar = ProgressBar(1, _get_budget_fraction(algos), width=60)
            live.update(Group(bar, Text(), Text(_format_status(algos))), refresh=True)
        else:
            console.print(_format_status(algos))

    display = live if console.is_terminal else nullcontext()
    with close_runs_on_exit(runs), StopSignalHandler() as signal_handler, display:
        console.print(*_describe_runs(runs), *notes, f"Writing to {location}", sep="\n")
        train_runs(runs, on_progress=print_progress)
        save_runs(runs)
    print_failures()
    if not (algos := [run.algo for run in healthy_runs]):
        return signal_handler.signal
    console.print(_format_status(algos))
    for group in algos[0].buffers:
        if not any(algo.training_metrics.get_update_count(group) for algo in algos):
            console.print(f"{group} is untrained: the run ended before its first update.")
            if algos[0].config.off_policy:
                console.print("Train longer, or lower num_steps_sampled_before_learning_starts.")
    returns = [s["team_return_mean"] for s in _summarize_returns(algos) if not s["is_competitive"]]
    if len(runs) > 1 and returns:
        mean = format_with_margin(fmean(returns), compute_mean_interval(returns))
        console.print(f"Mean training return of {len(returns)} seeds, ± 95%: {mean}")
    argument = shlex.quote(str(location))
    if all(algo.is_budget_exhausted for algo in algos):
        console.print(f"Done. Next: graphmarl evaluate {argument}")
        return None
    console.print(f"Stopped early and saved. To resume: graphmarl resume {argument}")
    return signal_handler.signal


def _format_error(error: Exception | None) -> str:
    if isinstance(error, UserError):
        return str(error)
    return "\n" + "".join(traceback.format_exception(error))


def _describe_runs(runs: Sequence[TrainingRun]) -> Iterator[str]:
    algo = min((run.algo for run in runs), key=lambda algo: algo.training_progress.steps)
    config, multi_agent_spec = algo.config, algo.multi_agent_spec
    budgets = [f"{config.budget_steps:,} steps"] if config.budget_steps else []
    if config.budget_seconds:
        elapsed_s = algo.training_metrics.seconds
        remaining_s = round(max(0, config.budget_seconds - elapsed_s), 1)
        budgets.append(f"{remaining_s:,g} s{' more' * bool(elapsed_s)}")
    task = f"{config.get_algorithm_name()} on {config.env}"
    seeds = f"seed {config.seed}"
    if len(runs) > 1:
        seeds = f"{len(runs)} seeds from {runs[0].algo.seed} to {runs[-1].algo.seed}"
    yield f"Training {task} for {' or '.join(budgets)}, {seeds}"
    yield algo.device_description
    if steps := [run.steps for run in runs if run.steps]:
        first, last = algo.training_progress.steps, max(steps)
        yield f"Resuming from step {first:,}" + (f" to {last:,}" if last > first else "")
    groups = multi_agent_spec.spec.groups
    for group, agents in groups.items():
        details = [f"{len(agents)} agent{'s' * (len(agents) > 1)}"]
        if group in multi_agent_spec.fixed_policies:
            details.append(_describe_opponent(algo, group))
        elif len(groups) > 1:
            algorithm = multi_agent_spec.group_configs[group].get_algorithm_name()
            details.append(f"trained by {algorithm}")
        if isinstance(buffer := algo.buffers.get(group), ReplayBuffer):
            size = f"{buffer.full_bytes / 1e6:,.0f} MB when full"
            details.append(f"replay buffer of {buffer.storage.capacity:,} steps ({size})")
        yield f"{f'Group {group}' if len(groups) > 1 else 'Team'}: {', '.join(details)}"
    if not multi_agent_spec.grouping.is_inferred:  # The algorithm logs an inferred grouping.
        yield f"Grouping: {multi_agent_spec.grouping.reason}"


def _describe_opponent(algo: TeamAlgorithm, group: str) -> str:
    config, spec = algo.config, algo.multi_agent_spec
    entry = config.groups[group]["policy"]
    if not isinstance(spec.fixed_policies[group], list):
        return f"fixed policy {entry}"
    details = [f"policy {entry}"]
    if source := dict(spec.snapshot_sources).get(group):
        count, interval = config.snapshots_kept, config.snapshot_interval_steps
        details.append(f"the last {count} snapshots of {source}, taken every {interval:,} steps")
    if any(group in groups for groups in spec.swap_sets):
        details.append("sides swapped at random")
    return ", ".join(details)


def _get_budget_fraction(algos: Sequence[TeamAlgorithm]) -> float:
    return fmean(algo.training_progress.budget_fraction for algo in algos)


def _summarize_returns(algos: Sequence[TeamAlgorithm]) -> list[dict[str, Any]]:
    """Summarize the recent episodes of each run that has any. Its thread may be adding more."""
    copies = ((a.training_metrics, list(a.training_metrics.recent_episodes)) for a in algos)
    return [
        metrics.summarize_episodes(episodes) | {"is_competitive": is_competitive(episodes)}
        for metrics, episodes in copies
        if episodes
    ]


def _format_status(algos: Sequence[TeamAlgorithm]) -> str:
    """Steps and their rate are summed over `algos`, and returns are averaged."""
    summaries = _summarize_returns(algos)
    by_group = [summary["module_episode_returns_mean"] for summary in summaries]
    if not summaries:
        returns = "no episode has ended yet"
    elif all(summary["is_competitive"] for summary in summaries):
        returns = ", ".join(map(" ".join, format_outcomes(average_outcomes(summaries)).items()))
    elif len(by_group[0]) > 1:
        means = (f"{name} {fmean(run[name] for run in by_group):.1f}" for name in by_group[0])
        returns = f"returns {', '.join(means)}"
    else:
        team, agent = (fmean(s[f"{k}_return_mean"] for s in summaries) for k in ("team", "agent"))
        returns = f"team return {team:.1f} (per agent {agent:.1f})"
    steps = sum(algo.training_metrics.steps for algo in algos)
    durations = [algo.training_metrics.seconds for algo in algos]
    seconds = max(durations) if can_use_threads(algos) else sum(durations)
    progress = _get_budget_fraction(algos)
    remaining = timedelta(seconds=round(seconds * (1 - progress) / max(progress, 1e-9)))
    rate = steps / max(seconds, 1e-9)
    return f"{steps:,} steps | {rate:,.0f} steps/s | {returns} | {remaining} left"
