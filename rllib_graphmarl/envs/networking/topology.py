"""Router topologies, generated from a seed or read from a file.

Each node has a `position`, and each link a `length` in steps.
"""

import csv
import re
from math import dist, floor
from pathlib import Path
from unicodedata import normalize
from xml.etree.ElementTree import ParseError

import networkx as nx
import numpy as np

from rllib_graphmarl.utils.errors import UserError

DEGREE = 3
MAX_ROUTERS, MAX_DEGREE, MAX_LENGTH, MAX_FILE_BYTES = 256, 64, 1000, 10_000_000
HEADERS = (("source", "from", "src"), ("target", "to", "dst"), ("length",))


Link = tuple[str, str, str, str]
"""The location in the file (for error messages), the two routers and the unparsed length."""


def generate_topology(num_routers: int, seed: int) -> nx.Graph:
    """Return a connected graph of random points in the unit square, each with three near links."""
    if num_routers % 2:
        raise UserError(f"num_routers must be even ({DEGREE} links each), not {num_routers}.")
    rng = np.random.default_rng(seed)
    while True:
        positions, graph = rng.random((num_routers, 2)), nx.empty_graph(num_routers)
        for router, position in enumerate(positions):
            graph.nodes[router]["position"] = position
            for other in np.square(positions - position).sum(1).argsort()[1:].tolist():
                if max(graph.degree[router], graph.degree[other]) < DEGREE:
                    length = floor(10 * dist(position, positions[other])) // 2 + 1
                    graph.add_edge(router, other, length=length)
        if graph.size() * 2 == DEGREE * num_routers and nx.is_connected(graph):
            return graph


def read_topology(path: Path) -> nx.Graph:
    """Read GraphML, or lines of `router router [length]`. Routers are numbered in file order."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_FILE_BYTES:,} bytes")
        graph = nx.Graph()
        read_links = _read_graphml_links if path.suffix.lower() == ".graphml" else _read_text_links
        for link in read_links(path):
            _add_link(graph, *link)
        _check_spellings(graph)
        if not 2 <= len(graph) <= MAX_ROUTERS:
            raise ValueError(f"it must have 2 to {MAX_ROUTERS} routers, not {len(graph)}")
        if max(degree for _, degree in graph.degree) > MAX_DEGREE:
            raise ValueError(f"a router has more than {MAX_DEGREE} links")
        if not nx.is_connected(graph):
            source, target, *_ = (min(component) for component in nx.connected_components(graph))
            raise ValueError(f"no path leads from {source!r} to {target!r}")
    except (OSError, ValueError, csv.Error, ParseError, nx.NetworkXError) as error:
        raise UserError(f"Cannot use the graph file {path}: {error}.") from None
    nx.set_node_attributes(graph, nx.spring_layout(graph, seed=0), "position")
    return nx.convert_node_labels_to_integers(graph)


def _read_graphml_links(path: Path) -> list[Link]:
    edges = nx.read_graphml(path).edges(data="length", default=1)
    return [(f"the link {a} to {b}", a, b, length) for a, b, length in edges]


def _read_text_links(path: Path) -> list[Link]:
    rows = {}
    text = normalize("NFKC", path.read_text("utf-8-sig"))
    for line_number, line in enumerate(text.splitlines(), 1):
        line = re.sub(r"(^|\s)#.*", "", line).strip(" ")
        delimiter = next((candidate for candidate in "\t;," if candidate in line), " ")
        fields = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        if any(field.strip("-= ") for field in fields):
            rows[f"line {line_number}"] = [field.strip() for field in fields]
    header = [field.lower() for field in next(iter(rows.values()), [])]
    columns = [next((header.index(n) for n in names if n in header), None) for names in HEADERS]
    has_header = None not in columns[:2]
    if has_header and columns[2] is None and len(header) > 2:
        raise ValueError("its header has more than two columns, but none is named `length`")
    columns, links = columns if has_header else [0, 1, 2], []
    for location, fields in list(rows.items())[has_header:]:
        cells: dict[int | None, str] = dict(enumerate(fields))
        source, target, length = (cells.get(i, "") for i in columns)
        if not (source and target) or any(fields[len(header) if has_header else 3 :]):
            raise ValueError(f"{location} is not `router router [length]`")
        links.append((location, source, target, length or "1"))
    return links


def _check_spellings(graph: nx.Graph) -> None:
    spellings: dict[str, str] = {}
    for name in graph:
        if (other := spellings.setdefault(name.casefold().rstrip("."), name)) != name:
            raise ValueError(f"{other!r} and {name!r} differ only in case or a final period")


def _add_link(graph: nx.Graph, location: str, source: str, target: str, text: str) -> None:
    try:
        length = float(text)
    except ValueError:
        length = 0.0
    if not (1 <= length <= MAX_LENGTH and length.is_integer()):
        raise ValueError(f"the length in {location} is {text!r}, not an integer in 1..{MAX_LENGTH}")
    if source == target:
        raise ValueError(f"{location} links {source!r} to itself")
    if graph.get_edge_data(source, target, {"length": length})["length"] != length:
        raise ValueError(f"{location} gives a second length for one link")
    graph.add_edge(source, target, length=int(length))
