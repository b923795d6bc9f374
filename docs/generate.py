"""Regenerate the manual's tables and API reference from the code and `benchmarks/results.json`.

A generated block lies between `<!-- KIND: ARGUMENTS -->` and `<!-- end -->`. `RENDERERS` maps each
kind to its function.
"""

import ast
import inspect
import json
import re
import textwrap
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import rllib_graphmarl
from rllib_graphmarl.algorithms.adaptive_defaults import AdaptiveDefault
from rllib_graphmarl.algorithms.algorithm_config import TeamConfig
from rllib_graphmarl.algorithms.recipes import get_recipe_entry
from rllib_graphmarl.core.prometheus import GAUGES
from rllib_graphmarl.tuning.search_file import SearchOptions
from rllib_graphmarl.tuning.study_file import StudyOptions
from rllib_graphmarl.utils.imports import import_reference
from rllib_graphmarl.utils.options import Options
from rllib_graphmarl.utils.registry import ALGORITHMS, ENVIRONMENTS

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"(<!-- ([a-z-]+):(.*?) -->\n).*?(<!-- end -->)", re.DOTALL)
LINE_WIDTH = 120

HEADLINE_SCORES = (("lbf-10x10-3p-3f", "qmix"), ("rware-tiny-4ag", "mappo"), ("smax-2s3z", "mappo"))
HEADLINES = {
    "Graph Q-learning with 100 agents, DGN's settings": "dgn-surviving",
    "PPO with 100 agents": "rllib-ppo",
    "QMIX on Spread, EPyMARL's settings": "epymarl-qmix",
    "QMIX on Spread, BenchMARL's settings": "benchmarl-qmix",
    "QMIX on Spread, JaxMARL's settings, excluding its compile time": "jaxmarl-qmix",
}
"""The workloads that the README shows, by label."""
COMPONENT_OPTIONS = {
    "bound_mixer_state": ("mixer", "monotonic"),
    "mixer_residual": ("mixer", "monotonic"),
    "dilated_activation": ("communication", "dilated"),
}
"""Options that have an effect only if another option selects a component."""


def render_blocks(text: str) -> str:
    def render_block(match: re.Match[str]) -> str:
        return match[1] + RENDERERS[match[2]](*match[3].split()) + match[4]

    return BLOCK.sub(render_block, text)


def list_pages() -> list[Path]:
    return [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def render_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "".join(f"| {' | '.join(cell.replace('|', r'\|') for cell in row)} |\n" for row in lines)


def render_columns(columns: dict[str, Sequence[str]]) -> str:
    """Render a table of the columns that are not empty."""
    columns = {name: cells for name, cells in columns.items() if any(cells)}
    return render_table(list(columns), zip(*columns.values(), strict=True))


def wrap_paragraph(text: str) -> str:
    text = textwrap.fill(text, LINE_WIDTH, break_long_words=False, break_on_hyphens=False)
    # Markdown would read a line that starts with an operator as a list item or a quotation.
    return re.sub(r"\n([-+*>]|\d+\.) ", r" \1\n", text) + "\n"


# Options and metrics


def render_common_options() -> str:
    return render_option_table({"": TeamConfig}, TeamConfig.get_option_types())


def render_family_options(*names: str) -> str:
    """Render the options specific to the algorithms `names`, and the defaults they override."""
    configs = {name: ALGORITHMS.get(name) for name in names}
    options = {
        option: None
        for config in configs.values()
        for option in config.get_option_types()
        if option not in TeamConfig.get_option_types()
        or getattr(config, option) != getattr(TeamConfig, option)
    }
    return render_option_table(configs, options)


def render_search_options() -> str:
    return render_option_table({"": SearchOptions}, SearchOptions.get_option_types())


def render_study_options() -> str:
    return render_option_table({"": StudyOptions}, StudyOptions.get_option_types())


def render_env_options(name: str) -> str:
    env_class = ENVIRONMENTS.get(name)
    return render_option_table({name: env_class}, env_class.get_option_types())


def render_option_table(classes: dict[str, Any], options: Iterable[str]) -> str:
    rows = []
    for option in options:
        owners = {name: cls for name, cls in classes.items() if option in cls.get_option_types()}
        defaults = {name: getattr(cls, option) for name, cls in owners.items()}
        bases = [base for base in next(iter(owners.values())).__mro__ if issubclass(base, Options)]
        description = next(filter(None, (get_field_docstrings(base).get(option) for base in bases)))
        rows.append((f"`{option}`", render_values(defaults, len(classes)), description))
    return render_table(("Option", "Default", "Meaning"), rows)


def render_values(values: dict[str, Any], name_count: int) -> str:
    """Render each distinct value with the names that have it, unless all `name_count` do."""
    return "; ".join(
        text if len(names) == name_count else f"{text} ({', '.join(names)})"
        for text, names in group_names({n: render_value(v) for n, v in values.items()}).items()
    )


def render_value(value: object) -> str:
    return value.description if isinstance(value, AdaptiveDefault) else f"`{json.dumps(value)}`"


def group_names(texts: dict[str, str]) -> dict[str, list[str]]:
    """Return the keys of `texts` by their value."""
    return {text: [name for name in texts if texts[name] == text] for text in texts.values()}


def render_paper_recipes(*names: str) -> str:
    """Render the sources of `recipe=paper` for `names`, and where their defaults differ from it."""
    entries = {name: get_recipe_entry("paper", name) for name in names}
    sources = group_names({f"`{name}`": entry["source"] for name, entry in entries.items()})
    items = (wrap_paragraph(f"- {', '.join(keys)}: {text}") for text, keys in sources.items())
    rows = []
    for option in sorted({option for entry in entries.values() for option in entry}):
        selector, component = COMPONENT_OPTIONS.get(option, (option, ""))
        defaults = {
            name: getattr(config, option)
            for name, entry in entries.items()
            if option in (config := ALGORITHMS.get(name)).get_option_types()
            and getattr(config, option) != entry[option]
            and component in str(entry[selector])
        }
        if defaults:
            columns = defaults, {name: entries[name][option] for name in defaults}
            rows.append((f"`{option}`", *(render_values(values, len(names)) for values in columns)))
    return f"{''.join(items)}\n{render_table(('Option', 'Default', '`recipe=paper`'), rows)}"


def render_gauges() -> str:
    return render_table(("Name", "Meaning"), ((f"`{name}`", text) for name, text in GAUGES.items()))


def render_metrics(*names: str) -> str:
    objectives = (ALGORITHMS.get(name).objective_class for name in names)
    metrics = {f"`{key}`": text for cls in objectives for key, text in cls.metrics.items()}
    return render_table(("Metric", "Meaning"), metrics.items())


def render_algorithms() -> str:
    def make_row(name: str, config: Any) -> Sequence[str]:
        features = ("mixer" in config.get_option_types(), config.supports_ensemble)
        summary = " ".join((inspect.getdoc(config) or "").split("\n\n")[0].split())
        marks = ("yes" if is_supported else "" for is_supported in features)
        return f"`{name}`", ", ".join(config.action_kinds), *marks, summary

    rows = (make_row(name, ALGORITHMS.get(name)) for name in ALGORITHMS.built_in)
    return render_table(("Name", "Actions", "`mixer`", "Ensemble", "Description"), rows)


# API reference. It reads the source, where annotations appear as they were written.


@cache
def parse_definition(definition: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(definition))).body[0]


@cache
def get_field_docstrings(cls: type) -> dict[str, str]:
    """Return the docstring below each annotated attribute of `cls`."""
    docstrings = {}
    for pair in pairwise(parse_definition(cls).body):
        match pair:
            case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                docstrings[name] = " ".join(text.split())
    return docstrings


def render_docstring(node: Any) -> str:
    """Convert a Google-style docstring to Markdown, with its sections as lists."""
    paragraphs = []
    for paragraph in filter(None, (ast.get_docstring(node) or "").split("\n\n")):
        title, _, body = paragraph.partition("\n")
        if title in ("Args:", "Attributes:", "Raises:"):
            entries = (e.partition(":") for e in re.split(r"\n(?=\S)", textwrap.dedent(body)))
            items = (f"- `{name}`: {' '.join(text.split())}\n" for name, _, text in entries)
            paragraphs.append(f"{title}\n\n{''.join(items)}")
        else:
            paragraphs.append(wrap_paragraph(" ".join(paragraph.split())))
    return "\n".join(paragraphs)


def render_function(node: ast.FunctionDef, heading: str) -> str:
    decorators = "".join(f"@{ast.unparse(decorator)}\n" for decorator in node.decorator_list)
    parameters = re.sub(r"(: [^,=]+)=", r"\1 = ", ast.unparse(node.args))
    returns = f" -> {ast.unparse(node.returns)}" if node.returns else ""
    signature = f"```text\n{decorators}{node.name}({parameters}){returns}\n```\n"
    return "\n".join(filter(None, (f"{heading}\n", signature, render_docstring(node))))


def render_api(reference: str, *member_names: str) -> str:
    """Render a function or class.

    Args:
        reference: An export of the package, or `module:name` relative to the package.
        member_names: The members to show, inherited ones included; `fields` stands for all
            annotated attributes, and `base_fields` for those of the first base class. Default: the
            public members that the class itself defines.
    """
    if ":" in reference:
        definition = import_reference(f"rllib_graphmarl.{reference}")
    else:
        definition = getattr(rllib_graphmarl, reference)
    node, name = parse_definition(definition), definition.__name__
    heading = f"### `{name}`"
    if isinstance(node, ast.FunctionDef):
        return render_function(node, heading)

    bases = [c for c in definition.__mro__ if c.__module__.startswith("rllib_graphmarl.")]
    fields, methods, owner = [], {}, bases[1] if "base_fields" in member_names else definition
    for cls in bases if member_names else [definition]:
        for member in parse_definition(cls).body:
            match member:
                case ast.AnnAssign(target=ast.Name(field)) if cls is owner and field[0] != "_":
                    default = f"`{ast.unparse(member.value)}`" if member.value else ""
                    description = get_field_docstrings(cls).get(field, "")
                    annotation = f"`{ast.unparse(member.annotation)}`"
                    fields.append((f"`{field}`", annotation, default, description))
                case ast.FunctionDef():
                    methods.setdefault(member.name, member)
    member_names = member_names or (
        "fields",
        *(m for m in methods if not re.match("_(?!_init)", m)),
    )

    path = Path(inspect.getfile(definition)).relative_to(ROOT).as_posix()
    module = "rllib_graphmarl" if name in rllib_graphmarl.__all__ else definition.__module__
    parts = [f"{heading}\n", f"`from {module} import {name}` ([source](../{path}))\n"]
    parts.append(render_docstring(node))
    for member_name in member_names:
        if member_name not in ("fields", "base_fields"):
            parts.append(render_function(methods[member_name], f"#### `{name}.{member_name}`"))
        elif fields:
            header = ("Attribute", "Type", "Default", "Meaning")
            parts.append(render_columns(dict(zip(header, zip(*fields, strict=True), strict=True))))
    return "\n".join(filter(None, parts))


def render_algorithm_classes() -> str:
    configs = {name: ALGORITHMS.get(name) for name in ALGORITHMS.built_in}
    rows = (
        (f"`{name}`", f"`{config.__name__}`", f"`{config.get_algorithm_class().__name__}`")
        for name, config in configs.items()
    )
    return render_table(("Name", "Config class", "Algorithm class"), rows)


# Measurements


def read_result_table(name: str) -> dict[str, Any]:
    return json.loads((ROOT / "benchmarks" / "results.json").read_text("utf-8"))[name]


def render_measurements(columns: Sequence[str], rows: Sequence[dict[str, Any]], method: str) -> str:
    """Render `method` and a table of the non-empty columns.

    The version and the hardware follow the method if all rows agree, and are columns otherwise.
    """
    if not rows:
        return wrap_paragraph(f"{method} No table has been recorded.")
    cells = {name: [row["cells"][index] for row in rows] for index, name in enumerate(columns)}
    for key in ("version", "hardware"):
        values = [row[key] for row in rows]
        if len(set(values)) == 1:
            method += f" {key.capitalize()}: {values[0]}."
        else:
            cells[key.capitalize()] = values
    return f"{wrap_paragraph(method)}\n{render_columns(cells)}"


def render_results(name: str) -> str:
    table = read_result_table(name)
    text = render_measurements(table["columns"], table["rows"], table["method"])
    return f"{text}\n{wrap_paragraph(table['notes'])}" if "notes" in table else text


def find_result(table_name: str, *key: str) -> dict[str, Any]:
    """Return the row that starts with `key`, with its cells by column and without their ranges."""
    table = read_result_table(table_name)
    row = next(row for row in table["rows"] if tuple(row["cells"][: len(key)]) == key)
    cells = (re.sub(r" \(.* to .*\)$", "", cell) for cell in row["cells"])
    return row | dict(zip(table["columns"], cells, strict=True))


def render_headlines() -> str:
    def make_row(label: str, row: dict[str, Any], ours: str, reference: str) -> Sequence[str]:
        return label, ours, reference, row["version"]

    rows = []
    for label, workload in HEADLINES.items():
        ours, peer = (find_result(table, f"`{workload}`") for table in ("workloads", "peers"))
        rates = f"{ours['Steps/s']} steps/s", f"{peer['Peer']}: {peer['Steps/s']}"
        rows.append(make_row(label, ours, *rates))
    for task, algorithm in HEADLINE_SCORES:
        row = find_result("benchmarks", task, f"`{algorithm}`")
        ours = f"{row['Score']} at {row['Steps']} steps, in {row['Seconds']} s"
        label, reference = f"`{algorithm}` on {task}, by default", f"Published: {row['Published']}"
        rows.append(make_row(label, row, ours, reference))
    ours, baseline = (find_result("surviving", key) for key in ("`gcrl-eda`", "Random"))
    label, column = "`gcrl-eda` on Surviving, per agent", "Return per agent"
    score = f"{ours[column]} at {ours['Steps']} steps, in {ours['Seconds']} s"
    rows.append(make_row(label, ours, score, f"Random: {baseline[column]}"))
    row = find_result("driving-batched", "`idqn intersection-batched`", "`intersection`")
    score = f"{row['Crashes']} crash and {row['Arrivals']} arrive, in {row['Time']}"
    rows.append(make_row("`idqn` at highway-env's intersection", row, score, ""))
    return render_table(("Benchmark", "Ours", "Reference", "Version"), rows)


RENDERERS = {
    "algorithm-classes": render_algorithm_classes,
    "algorithms": render_algorithms,
    "api": render_api,
    "common-options": render_common_options,
    "env-options": render_env_options,
    "gauges": render_gauges,
    "headlines": render_headlines,
    "metrics": render_metrics,
    "options": render_family_options,
    "recipes": render_paper_recipes,
    "results": render_results,
    "search-options": render_search_options,
    "study-options": render_study_options,
}

if __name__ == "__main__":
    for page in list_pages():
        text = page.read_text("utf-8")
        if (regenerated_text := render_blocks(text)) != text:
            page.write_text(regenerated_text, "utf-8")
