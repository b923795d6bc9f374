"""Record a row in `results.json`, from which `make docs` generates the manual's measurements.

The benchmarks call `record_row`. For any other measurement, pass one argument per column:

    python benchmarks/results.py TABLE CELL [CELL ...]
"""

import json
import os
import platform
import re
import sys
from configparser import ConfigParser
from pathlib import Path
from typing import Any

RESULTS_PATH = Path(__file__).with_name("results.json")


def read_tables() -> dict[str, Any]:
    return json.loads(RESULTS_PATH.read_text("utf-8"))


def write_tables(tables: dict[str, Any]) -> None:
    """Write `tables` with each list of cells on one line, which keeps diffs readable."""
    text = json.dumps(tables, indent=2, ensure_ascii=False)
    text = re.sub(r'\[\n\s*(".*(?:\n\s*".*)*)\n\s*\]', join_list_lines, text)
    RESULTS_PATH.write_text(text + "\n", "utf-8")


def join_list_lines(match: re.Match[str]) -> str:
    return "[" + re.sub(r"\n\s*", " ", match[1]) + "]"


def get_product_version() -> str:
    metadata = ConfigParser()
    metadata.read(Path(__file__).parents[1] / "setup.cfg", "utf-8")
    return metadata["metadata"]["version"]


def describe_hardware() -> str:
    cpu_info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpu_info.read_text() if cpu_info.exists() else "")
    return f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores"


def record_row(table_name: str, *cells: str, hardware: str | None = None) -> None:
    """Print a row and store it with the product version and the hardware.

    Args:
        table_name: A table of `results.json`.
        cells: One per column. The row replaces the one whose first `key_column_count` cells are
            equal, or is appended.
        hardware: None: this machine's CPU.
    """
    tables = read_tables()
    if table_name not in tables:
        raise ValueError(f"Unknown table {table_name!r}; expected one of {', '.join(tables)}.")
    table = tables[table_name]
    if len(cells) != len(table["columns"]):
        raise ValueError(f"Expected one cell for each of {table['columns']}, got {len(cells)}.")
    key_length = table["key_column_count"]
    rows = {tuple(row["cells"][:key_length]): row for row in table["rows"]}
    rows[cells[:key_length]] = {
        "cells": cells,
        "version": get_product_version(),
        "hardware": hardware or describe_hardware(),
    }
    table["rows"] = list(rows.values())
    write_tables(tables)
    labeled_cells = zip(table["columns"], cells, strict=True)
    print(" | ".join(f"{column}: {cell}" for column, cell in labeled_cells if cell), flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    try:
        record_row(*sys.argv[1:])
    except ValueError as error:
        sys.exit(str(error))
