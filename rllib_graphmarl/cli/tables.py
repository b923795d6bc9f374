"""The tables that the command line prints."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

MAX_AGENTS_SHOWN = 8
UNLIMITED_WIDTH = 10_000


def print_evaluation(result: dict[str, Any]) -> None:
    scores = {"trained": result} | _label_baselines(result)
    shows_outcomes = _is_competitive(scores.values())
    columns = [_format_score(score, shows_outcomes) for score in scores.values()]
    rows = [(name, *(column.get(name, "") for column in columns)) for name in columns[0]]
    count = result["episodes"]
    title = f"Means over {count} episodes, ± 95%" if count > 1 else "One episode"
    title = title.removesuffix(", ± 95%" * shows_outcomes)
    print_table(title, ("", *scores), rows, numeric=True)


def print_seed_evaluation(result: dict[str, Any]) -> None:
    count = len(result["seeds"])
    scores = result["seeds"] | {f"mean of {count} seeds": result} | _label_baselines(result)
    shows_outcomes = _is_competitive(scores.values())
    format_row = format_outcomes if shows_outcomes else _format_returns
    rows = [(name, *format_row(score).values()) for name, score in scores.items()]
    margin_note = "" if shows_outcomes else ", ± 95% (for the mean, over seeds)"
    title = f"{result['episodes']} episodes each{margin_note}"
    print_table(title, ("", *format_row(result)), rows, numeric=True)


def print_check_report(report: dict[str, Any]) -> None:
    rows = [("interface", report["kind"]), ("agents", f"{report['agents']:,}")]
    for name, group in report["groups"].items():
        agents = group["agents"]
        agent_names = ", ".join(agents if len(agents) <= 4 else [*agents[:2], "...", agents[-1]])
        rows += [
            (f"group {name}" if len(report["groups"]) > 1 else "one group", agent_names),
            ("  observations", "\n".join(group["observation_spaces"][:MAX_AGENTS_SHOWN])),
            ("  actions", "\n".join(group["action_spaces"][:MAX_AGENTS_SHOWN])),
        ]
    rows.append(("grouping", report["grouping"]))
    lengths = ", ".join(map(str, report["episode_lengths"])) or "none ended"
    masked_fraction = report["masked_share"]
    rows += [
        ("episode lengths", lengths),
        ("deaths, arrivals", "{deaths:,} and {arrivals:,} in mid-episode".format_map(report)),
        ("masks", f"exclude {masked_fraction:.0%} of actions" if masked_fraction else "none seen"),
        ("state", "{state}, {state_size:,} values".format_map(report)),
        ("graph", report["graph"]),
        ("neighbors", "{mean:.1f} on average, {min:g} to {max:g}".format_map(report["degree"])),
        ("reward", "{mean:.3g} ± {std:.3g}, {min:.3g} to {max:.3g}".format_map(report["reward"])),
        ("speed", f"{report['steps_per_second']:,.0f} steps/s in one environment"),
        ("replay", f"{report['replay_bytes_per_step']:,} bytes per step, with state and graph"),
        ("algorithms", " ".join(report["algorithms"])),
    ]
    print_table(f"{report['steps']:,} steps with random actions", (), rows)
    for label, key in (("Note", "notes"), ("Fault", "faults")):
        for text in report[key]:
            print(f"{label}: {text}")
    if not report["faults"]:
        print("No faults found.")


def print_listing(listing: dict[str, Any]) -> None:
    for key in ("algorithms", "environments"):
        rows = [(name, ", ".join(c["actions"]), c["summary"]) for name, c in listing[key].items()]
        print_table(key.capitalize(), ("name", "actions", "description"), rows)
    header = ("name", "description")
    print_table("Blocks for communication=", header, listing["communication"].items())
    print_table("Mixers for mixer=", header, listing["mixers"].items())
    print_table("Studies for reproduce", header, listing["studies"].items())
    print("An algorithm supports every environment that has one of its action types.")


def format_with_margin(mean: float, interval: Sequence[float] | None) -> str:
    return f"{mean:.2f}" + (f" ± {interval[1] - mean:.2f}" if interval else "")


def format_outcomes(score: dict[str, Any]) -> dict[str, str]:
    """Return the win rates and the draw rate as percentages, by label."""
    rates = {f"{name} wins": rate for name, rate in score["win_rate"].items()}
    return {label: f"{rate:.1%}" for label, rate in (rates | {"draws": score["draw_rate"]}).items()}


def _is_competitive(scores: Iterable[dict[str, Any]]) -> bool:
    return all(score.get("is_competitive") for score in scores)


def _label_baselines(result: dict[str, Any]) -> dict[str, dict[str, Any]]:
    scores = {"random": result["random"]}
    for name, score in result["baselines"].items():
        shows_script = score["script"] != name.replace(" ", "-")
        scores[f"{name} ({score['script']})" if shows_script else name] = score
    return scores


def _format_returns(score: dict[str, Any]) -> dict[str, str]:
    return {
        label: format_with_margin(score[f"{key}_mean"], score[f"{key}_ci95"])
        for label, key in (("team return", "team_return"), ("return per agent", "agent_return"))
    }


def _format_score(score: dict[str, Any], shows_outcomes: bool) -> dict[str, str]:
    groups = score["group_return_mean"] if len(score["group_return_mean"]) > 1 else {}
    agents = score["return_by_agent"] if len(score["return_by_agent"]) <= MAX_AGENTS_SHOWN else {}
    prefix = "return of " if shows_outcomes else "  "
    return {
        **(format_outcomes(score) if shows_outcomes else _format_returns(score)),
        **{prefix + agent: f"{value:.2f}" for agent, value in agents.items()},
        **{f"return of {group}": f"{value:.2f}" for group, value in groups.items()},
        "episode length": f"{score['episode_len_mean']:.1f}",
        **{name: f"{value:.3g}" for name, value in score["measures"].items()},
    }


def print_table(
    title: str, header: Sequence[str], rows: Iterable[Sequence[str]], *, numeric: bool = False
) -> None:
    table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, show_header=bool(header))
    for index, name in enumerate(header or ("", "")):
        table.add_column(name, justify="right" if numeric and index else "left", no_wrap=not index)
    for row in rows:
        table.add_row(*row)
    # Rich wraps text to the terminal's width, but would truncate numbers.
    width = UNLIMITED_WIDTH if numeric else None
    Console(markup=False, highlight=False, emoji=False, width=width).print(table)
