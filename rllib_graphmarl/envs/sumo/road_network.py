"""The graph of the signals in a SUMO network."""

from functools import cache
from typing import NamedTuple

import networkx as nx
import sumolib


class SignalNode(NamedTuple):
    position: tuple[float, float]
    neighbors: list[str]
    """The signals that a road links to this one, nearest first."""


@cache
def build_signal_graph(
    net_file: str, signal_ids: tuple[str, ...], max_distance: float
) -> dict[str, SignalNode]:
    """Link the signals that a road of at most `max_distance` metres connects.

    A road may pass any junction whose signal is not in `signal_ids`.
    """
    net = sumolib.net.readNet(net_file)
    signal_edges = {signal_id: net.getTLS(signal_id).getEdges() for signal_id in signal_ids}
    signal_by_edge = {edge: key for key, edges in signal_edges.items() for edge in edges}
    roads = nx.DiGraph()
    roads.add_nodes_from(signal_ids)
    positions = {}
    for edge in net.getEdges():
        if edge in signal_by_edge:
            positions[signal_by_edge[edge]] = edge.getToNode().getCoord()
        for successor in edge.getOutgoing():
            # The successors of a signal's edge start at the signal's node, so paths end at signals.
            roads.add_edge(signal_by_edge.get(edge, edge), successor, weight=successor.getLength())
    distances: dict[str, dict[str, float]] = {signal_id: {} for signal_id in signal_ids}
    for source in signal_ids:
        reachable = nx.single_source_dijkstra_path_length(roads, source, max_distance)
        for edge, distance in reachable.items():
            if (target := signal_by_edge.get(edge, source)) != source:
                shortest = min(distance, distances[source].get(target, distance))
                distances[source][target] = distances[target][source] = shortest
    return {
        source: SignalNode(positions[source], sorted(row, key=lambda key: (row[key], key)))
        for source, row in distances.items()
    }
