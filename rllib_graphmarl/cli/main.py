"""The commands. Each imports what it needs when it runs, which keeps `--help` instant."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option, Typer

from rllib_graphmarl.utils.errors import UserError
from rllib_graphmarl.utils.filesystem import resolve_location, write_file
from rllib_graphmarl.utils.imports import set_code_trust

if TYPE_CHECKING:
    from rllib_graphmarl.experiment.training_run import TrainingRun

app = Typer(
    help="Train teams of agents with Ray RLlib.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
AsJson = Annotated[bool, Option("--json", help="Print only JSON.")]
Steps = Annotated[str | None, Option(metavar="N", help="Total environment steps of the run.")]
Seconds = Annotated[float | None, Option(help="Training time of this command, in seconds.")]
Deterministic = Annotated[
    bool, Option("--deterministic", help="Take the most likely action instead of sampling.")
]
TrustCode = Annotated[
    bool, Option("--trust-code", help="Import the files and modules that a run names.")
]
ResumableOut = Annotated[
    str | None, Option(metavar="DIR", help="A directory or URI. Resumes if it is unfinished.")
]
Runners = Annotated[
    str | None,
    Option(
        metavar="auto|N",
        help="Number of env runners (Ray actors). auto, the default of a new run, measures "
        "whether they are faster.",
    ),
]
Device = Annotated[
    str | None,
    Option(metavar="auto|cpu|cuda", help="Where to train. auto selects the CPU."),
]
Out = Annotated[str | None, Option(metavar="DIR", help="A new directory or URI.")]


@app.command()
def train(
    arguments: Annotated[
        list[str] | None,
        Argument(
            metavar="[ALGO ENV] [KEY=VALUE]...",
            help="An algorithm, an environment and options. env.KEY sets an environment option. "
            "A custom environment is package.module:factory or file.py:factory.",
        ),
    ] = None,
    config: Annotated[
        str | None, Option(metavar="FILE", help="A YAML file, such as a run's config.yaml.")
    ] = None,
    steps: Steps = None,
    seconds: Seconds = None,
    seed: Annotated[int | None, Option(help="Seed of every random stream.")] = None,
    seeds: Annotated[
        int | None,
        Option(metavar="N", help="Train N runs with consecutive seeds, as seed-S under --out."),
    ] = None,
    init_from: Annotated[
        str | None,
        Option(metavar="RUN", help="Start from the weights of a run, checkpoint or policy."),
    ] = None,
    device: Device = None,
    runners: Runners = None,
    out: Out = None,
) -> None:
    """Train a team, and write its results, checkpoints and policy to a run directory."""
    from rllib_graphmarl.cli.arguments import (
        parse_flag_settings,
        parse_runner_count,
        parse_training_settings,
    )
    from rllib_graphmarl.experiment.run_directory import require_unused_directory

    flags = parse_flag_settings(
        steps,
        budget_seconds=seconds,
        seed=seed,
        init_from=init_from,
        device=device,
        num_env_runners=parse_runner_count(runners),
    )
    settings = parse_training_settings(arguments or [], config, flags)
    if output_directory := resolve_location(out) if out else None:
        require_unused_directory(output_directory)

    from rllib_graphmarl.experiment.seed_runs import start_seed_runs
    from rllib_graphmarl.experiment.training_run import TrainingRun

    options, notes = _resolve_runners({"num_env_runners": "auto"} | settings, seeds or 1)
    if seeds is None:
        _run_training([TrainingRun.start(settings | options, output_directory)], notes)
    else:
        _run_training(start_seed_runs(settings | options, seeds, output_directory), notes)


@app.command()
def resume(
    run: Annotated[str, Argument(metavar="DIR", help="A run, or the --out of --seeds.")],
    arguments: Annotated[
        list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Options to override.")
    ] = None,
    steps: Steps = None,
    seconds: Seconds = None,
    device: Device = None,
    runners: Runners = None,
) -> None:
    """Resume a run from its newest intact checkpoint, with its stored budget or a new one."""
    from rllib_graphmarl.cli.arguments import parse_flag_settings, parse_runner_count
    from rllib_graphmarl.experiment.run_directory import CONFIG, list_seed_runs
    from rllib_graphmarl.experiment.seed_runs import close_runs_on_exit, resume_seed_runs
    from rllib_graphmarl.experiment.settings import apply_overrides, parse_overrides, read_settings
    from rllib_graphmarl.experiment.training_run import TrainingRun

    flags = parse_flag_settings(steps, device=device, num_env_runners=parse_runner_count(runners))
    overrides = parse_overrides(arguments or []) | flags
    if "init_from" in overrides:
        raise UserError("init_from applies to a new run: use `graphmarl train --init-from RUN`.")
    seed_directories, notes = list_seed_runs(directory := resolve_location(run)), list[str]()
    if overrides.get("num_env_runners") == "auto":
        stored = read_settings((seed_directories or [directory])[0] / CONFIG)
        settings = apply_overrides(
            stored, overrides | parse_flag_settings(None, budget_seconds=seconds)
        )
        options, notes = _resolve_runners(settings, len(seed_directories) or 1)
        overrides |= options
    if seed_directories:
        runs = resume_seed_runs(seed_directories, overrides, seconds)
    else:
        runs = [TrainingRun.resume(directory, overrides, extra_seconds=seconds)]
    if arguments and all(training.algo.is_budget_exhausted for training in runs):
        with close_runs_on_exit(runs):
            raise UserError(
                "The budget is exhausted. To apply overrides, add --steps or --seconds."
            )
    _run_training(runs, notes)


@app.command()
def migrate(
    run: Annotated[str, Argument(metavar="DIR", help="A run or checkpoint directory.")],
) -> None:
    """Rewrite an old run in the current format. Its checkpoints then hold no pickled state."""
    from rllib_graphmarl.experiment.migration import migrate_directory

    paths = migrate_directory(resolve_location(run))
    print(*(f"Migrated {path}" for path in paths), f"{run} has the current format.", sep="\n")


@app.command()
def tune(
    file: Annotated[Path, Argument(help="A search: a config file with a `search` section.")],
    out: ResumableOut = None,
) -> None:
    """Search hyperparameters with Ray Tune, and validate the best config on fresh seeds."""
    from rllib_graphmarl.cli.searching import run_search_command

    _exit_on_signal(run_search_command(file.expanduser(), resolve_location(out) if out else None))


@app.command()
def evaluate(
    run: Annotated[
        str, Argument(metavar="DIR", help="A run, checkpoint or policy, or the --out of --seeds.")
    ],
    arguments: Annotated[
        list[str] | None,
        Argument(
            metavar="[KEY=VALUE]...",
            help="env.KEY=VALUE, env=ENV for another environment, or groups.NAME.policy=POLICY.",
        ),
    ] = None,
    episodes: Annotated[
        int | None,
        Option(min=1, max=1_000_000, help="Episode count. Default: 100, less on slow tasks."),
    ] = None,
    seed: Annotated[int, Option(min=0, help="Seed of resets and action sampling.")] = 0,
    deterministic: Deterministic = False,
    max_episode_steps: Annotated[
        int | None,
        Option(
            min=1,
            help="Truncate episodes that have no time limit. "
            "Default: the run's evaluation_max_episode_steps.",
        ),
    ] = None,
    video: Annotated[
        str | None, Option(metavar="FILE", help="Record the first episode: .mp4 or .gif.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Evaluate a trained policy, a random policy and the environment's baselines."""
    from rllib_graphmarl.cli.tables import print_evaluation, print_seed_evaluation
    from rllib_graphmarl.experiment import scores
    from rllib_graphmarl.experiment.evaluation import PolicyEvaluator, summarize_seeds
    from rllib_graphmarl.experiment.run_directory import list_seed_runs
    from rllib_graphmarl.experiment.settings import parse_overrides
    from rllib_graphmarl.experiment.video import check_video_name

    root, overrides = resolve_location(run), parse_overrides(arguments or [])
    seed_directories = list_seed_runs(root)
    if video:
        check_video_name(resolve_location(video).name)
        if seed_directories:
            raise UserError(f"--video needs a single run, such as {seed_directories[0]}.")
    saved_directories = [path for path in seed_directories if scores.get_policy_steps(path)]
    if seed_directories and not saved_directories:
        raise UserError(f"No run in {root} has a trained policy.")
    for path in seed_directories:
        if path not in saved_directories:
            print(f"Skipping {path}, which has no trained policy.", file=sys.stderr)
    is_standard = not (overrides or deterministic or max_episode_steps)
    results: dict[str, dict[str, Any]] = {}
    baselines: dict[str, Any] = {}
    with redirect_stdout(sys.stderr):  # Keep the environment's output out of the JSON.
        for directory in saved_directories or [root]:
            steps = scores.get_policy_steps(directory)
            evaluator = PolicyEvaluator(
                directory,
                overrides,
                seed,
                deterministic=deterministic,
                max_episode_steps=max_episode_steps,
            )
            if video:
                evaluator.record_video(resolve_location(video))
            score = results[directory.name] = evaluator.evaluate_policy(episodes)
            baselines = baselines or evaluator.evaluate_baselines(episodes)
            if steps and evaluator.needs_user_code and is_standard:
                scores.update_evaluation(directory, steps, score, baselines, seed)
    if seed_directories:
        (_print_json if as_json else print_seed_evaluation)(summarize_seeds(results) | baselines)
    else:
        (_print_json if as_json else print_evaluation)(score | baselines)


@app.command()
def check(
    env: Annotated[str, Argument(metavar="ENV", help="A name, or file.py:factory.")],
    arguments: Annotated[
        list[str] | None,
        Argument(metavar="[KEY=VALUE]...", help="env.KEY, groups.NAME.KEY or group_by."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Describe an environment and detect its faults, from episodes of random actions."""
    from rllib_graphmarl.cli.arguments import parse_check_settings
    from rllib_graphmarl.cli.tables import print_check_report
    from rllib_graphmarl.experiment.env_checker import check_env

    with redirect_stdout(sys.stderr):
        check_report = check_env(env, parse_check_settings(arguments or []))
    (_print_json if as_json else print_check_report)(check_report)
    raise Exit(1 if check_report["faults"] else 0)


@app.command()
def export(
    run: Annotated[str, Argument(metavar="DIR", help="A run, checkpoint or policy.")],
    onnx: Annotated[str, Option(metavar="FILE", help="The output file.")],
    deterministic: Deterministic = False,
    details: Annotated[bool, Option(help="Also output Q-values and attention weights.")] = False,
    trust_code: TrustCode = False,
) -> None:
    """Write a trained policy as an ONNX model."""
    from rllib_graphmarl.experiment.run_reader import read_run
    from rllib_graphmarl.inference.onnx import export_onnx_model

    with set_code_trust(trust_code):
        _, spec, actors = read_run(resolve_location(run), import_without_config=True)
    model = export_onnx_model(spec, actors, deterministic=deterministic, details=details)
    _write_output(onnx, model)


@app.command()
def report(
    directories: Annotated[
        list[str], Argument(metavar="DIR...", help="Runs, searches, Tune trials, or their parents.")
    ],
    out: Annotated[str, Option(metavar="FILE.html", help="The output file.")],
    evaluate: Annotated[
        bool, Option(help="Evaluate the final policies that have no stored score.")
    ] = True,
    trust_code: TrustCode = False,
    figures: Annotated[
        str | None, Option(metavar="DIR", help="Also write the figures there, as PDF and SVG.")
    ] = None,
) -> None:
    """Compare runs on one self-contained page."""
    from rllib_graphmarl.experiment.reports.page import Report

    if not out.lower().endswith((".html", ".htm")):
        raise UserError(f"--out must end in .html, but is {out}.")
    locations = list(map(resolve_location, directories))
    comparison = Report(locations, evaluate=evaluate, trust_code=trust_code)
    _write_output(out, comparison.render_page().encode())
    if figures:
        comparison.write_figures(resolve_location(figures))
        print(f"Wrote {figures}")


@app.command()
def reproduce(
    study: Annotated[str, Argument(help="A study name from `graphmarl list`, or FILE.yaml.")],
    arguments: Annotated[
        list[str] | None,
        Argument(metavar="[KEY=VALUE]...", help="Options that replace the study's in every run."),
    ] = None,
    quick: Annotated[bool, Option("--quick", help="Run a brief smoke test.")] = False,
    share: Annotated[float, Option(min=1e-4, help="Fraction of the full budget.")] = 1.0,
    seeds: Annotated[int | None, Option(min=1, max=100, help="Runs per variant.")] = None,
    only: Annotated[
        list[str] | None,
        Option(metavar="TASK", help="Run only this TASK[/VARIANT] pattern. Repeatable."),
    ] = None,
    device: Device = None,
    out: ResumableOut = None,
) -> None:
    """Run a paper's comparison, or your own, with Ray Tune, and write its report and figures."""
    from rllib_graphmarl.cli.arguments import parse_flag_settings
    from rllib_graphmarl.cli.searching import run_study_command
    from rllib_graphmarl.experiment.settings import parse_overrides
    from rllib_graphmarl.tuning.studies import Study

    overrides = parse_overrides(arguments or []) | parse_flag_settings(None, device=device)
    selected_study = Study(study, quick, share, seeds, only or (), overrides)
    _exit_on_signal(run_study_command(selected_study, resolve_location(out) if out else None))


@app.command("list")
def list_command(as_json: AsJson = False) -> None:
    """List the algorithms, environments, mixers, communication blocks and studies."""
    from rllib_graphmarl.cli.tables import print_listing
    from rllib_graphmarl.experiment.listing import list_components

    (_print_json if as_json else print_listing)(list_components())


def _resolve_runners(settings: dict[str, Any], run_count: int) -> tuple[dict[str, Any], list[str]]:
    """Return the options that replace `num_env_runners=auto`, and the lines that explain them."""
    from rllib_graphmarl.experiment.auto_runners import select_runners

    if settings["num_env_runners"] != "auto":
        return {}, []
    choice = select_runners(settings, max(1, run_count))
    return choice.options, [choice.format_line()]


def _run_training(runs: list[TrainingRun], notes: list[str]) -> None:
    """Train, then store each final score that a report could not compute without user code."""
    from rllib_graphmarl.cli.progress import run_with_progress
    from rllib_graphmarl.experiment import scores
    from rllib_graphmarl.experiment.run_reader import needs_user_code

    _exit_on_signal(run_with_progress(*runs, notes=notes))
    for run in runs:
        directory, metrics = run.run_directory.location, run.algo.training_metrics
        if run.error or not needs_user_code(directory):
            continue
        if not scores.read_evaluation(directory, metrics.steps):
            scores.store_final_evaluation(directory, metrics.steps, metrics.seconds)
    if failed_names := [run.name for run in runs if run.error]:
        raise UserError(
            f"{len(failed_names)} of {len(runs)} runs failed: {', '.join(failed_names)}."
        )


def _print_json(result: dict[str, Any]) -> None:
    from rllib_graphmarl.experiment.result_logger import to_json_compatible

    print(json.dumps(to_json_compatible(result)))


def _write_output(name: str, content: bytes) -> None:
    file = resolve_location(name)
    write_file(file.parent, file.name, content)
    print(f"Wrote {file}")


def _exit_on_signal(signal: int | None) -> None:
    if signal:
        raise Exit(128 + signal)


def main() -> None:
    sys.path.append(str(Path.cwd()))  # Resolve `package.module:factory` in the working directory.
    try:
        app()
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
