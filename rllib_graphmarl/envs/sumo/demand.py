"""Departure times in a scenario's files, and the episode interval that they imply."""

import gzip
import zlib
from collections.abc import Iterator
from math import ceil, floor, inf
from pathlib import Path
from xml.etree import ElementTree

from sumolib.miscutils import parseTime

from rllib_graphmarl.envs.sumo.scenario import Scenario
from rllib_graphmarl.utils.errors import UserError

GZIP_MAGIC = b"\x1f\x8b"
TRAVELER_TAGS = {"vehicle", "trip", "person", "container"}
FLOW_TAGS = {"flow", "personFlow", "containerFlow"}
DEFAULT_EPISODE_SECONDS = 3600
MAX_IDLE_SECONDS = 60
"""If the first departure is more than this after `begin`, the episode starts at that departure."""

Interval = tuple[float, float]


def read_departures(scenario: Scenario) -> list[Interval]:
    """Return the departure intervals of all input files."""
    return [item for path in scenario.get_files() for item in _read_departures(Path(path))]


def find_begin_time(scenario: Scenario, departures: list[Interval]) -> float:
    """Return the scenario's `begin`, or its first departure if the network is idle until then."""
    begin_time = scenario.get_time("begin", 0)
    for state_file in scenario.get_files(["load-state"]):
        begin_time = max([begin_time, *(time for time, _ in _read_departures(Path(state_file)))])
    first_departure = min((first for first, last in departures if last >= begin_time), default=0)
    is_late = first_departure > begin_time + MAX_IDLE_SECONDS
    return floor(first_departure) if is_late else begin_time


def get_episode_seconds(scenario: Scenario, begin_time: float) -> int:
    """Return the seconds from `begin_time` to the scenario's `end`, if it has one."""
    end_time = scenario.get_time("end", -1)
    if end_time < 0:
        return DEFAULT_EPISODE_SECONDS
    if end_time <= begin_time:
        raise UserError(
            f"The episode begins at second {begin_time:g}, but config_file ends at second "
            f"{end_time:g}. Set begin_time or num_seconds."
        )
    return ceil(end_time - begin_time)


def check_departures(departures: list[Interval], begin_time: float, end_time: float) -> None:
    """Raise `UserError` if the network would be empty during the whole episode."""
    if not departures:
        raise UserError("The route and additional files define no vehicle, trip or flow.")
    if not any(first < end_time and last >= begin_time for first, last in departures):
        first_times, last_times = zip(*departures, strict=True)
        raise UserError(
            f"Nothing departs between seconds {begin_time:g} and {end_time:g}: departures range "
            f"from {min(first_times):g} to {max(last_times):g}. Set begin_time or num_seconds."
        )


def _read_departures(path: Path) -> list[Interval]:
    """Return the first and last departure time of each vehicle, person and flow in `path`.

    Parses the whole file, so this also rejects malformed XML, on which SUMO may crash.
    """
    try:
        return list(_iterate_departures(path))
    except (OSError, EOFError, ValueError, zlib.error, ElementTree.ParseError) as error:
        raise UserError(f"Cannot read {path}: {error}") from None


def _iterate_departures(path: Path) -> Iterator[Interval]:
    flow_defaults: dict[str, str] = {}
    with path.open("rb") as file:
        stream = gzip.GzipFile(fileobj=file) if file.peek().startswith(GZIP_MAGIC) else file
        for event, element in ElementTree.iterparse(stream, ("start", "end")):
            if element.tag == "interval":
                flow_defaults = dict(element.attrib) if event == "start" else {}
            if event == "end":
                element.clear()
            elif element.tag == "include":
                yield from _read_departures(path.parent / element.get("href", ""))
            elif element.tag == "snapshot":  # A saved state: its vehicles are already running.
                time = parseTime(element.get("time", 0))
                yield time, time
                return
            elif element.tag in FLOW_TAGS:
                attributes = flow_defaults | element.attrib
                begin, end = attributes.get("begin", 0), attributes.get("end", inf)
                yield parseTime(begin) or 0, parseTime(end)
            elif element.tag in TRAVELER_TAGS and (depart := element.get("depart")):
                if depart in ("begin", "now"):
                    yield 0, inf
                elif (time := parseTime(depart)) is not None:  # None: triggered by another one.
                    yield time, time
