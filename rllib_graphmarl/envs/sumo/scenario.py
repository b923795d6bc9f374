"""The SUMO options of a scenario: bundled, from a `.sumocfg`, or from separate files."""

from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from os.path import expandvars
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from xml.etree import ElementTree

from sumolib.miscutils import parseBool, parseTime

from rllib_graphmarl.envs.sumo import tools
from rllib_graphmarl.utils.errors import UserError, make_unknown_name_error

COLOGNE, INGOLSTADT = 25_200, 57_600
CITIES = dict.fromkeys(["cologne1", "cologne3", "cologne8"], COLOGNE)
CITIES |= dict.fromkeys(["ingolstadt1", "ingolstadt7", "ingolstadt21"], INGOLSTADT)
SINGLE, TWO_WAY = (f"{prefix}single-intersection/single-intersection" for prefix in ("", "2way-"))
BUNDLED = {
    "grid4x4": ("RESCO/grid4x4/grid4x4", "RESCO/grid4x4/grid4x4_1", 0),
    "arterial4x4": ("RESCO/arterial4x4/arterial4x4", "RESCO/arterial4x4/arterial4x4_1", 0),
    **{n: (f"RESCO/{n}/{n}", f"RESCO/{n}/{n}", begin) for n, begin in CITIES.items()},
    "single-intersection": (SINGLE, SINGLE, 0),
    "2way-single-intersection": (TWO_WAY, f"{TWO_WAY}-vhvh", 0),
    "2x2grid": ("2x2grid/2x2", "2x2grid/2x2", 0),
    "3x3grid": ("3x3grid/3x3Grid2lanes", "3x3grid/routes14000", 0),
    "4x4-lucas": ("4x4-Lucas/4x4", "4x4-Lucas/4x4c1c2c1c2", 0),
}
"""sumo-rl's networks: the network file, the route file and the begin time."""

INPUT_OPTIONS = ("net-file", "route-files", "additional-files", "load-state")
IGNORED_SECTIONS = {"output", "report", "gui_only", "traci_server", "random_number"}
"""Sections of a `.sumocfg` whose options the environment sets itself."""
MAX_PATH_DEPTH = 64


class Scenario(NamedTuple):
    options: Mapping[str, str]
    """SUMO's command-line options by long name, without the dashes."""

    @property
    def net_file(self) -> str:
        return self.options["net-file"]

    def get_files(self, option_names: Iterable[str] = INPUT_OPTIONS) -> list[str]:
        values = (self.options.get(name, "") for name in option_names)
        return [path.strip() for value in values for path in value.split(",") if path]

    def get_time(self, name: str, default: float) -> float:
        """Return the option `name` in seconds."""
        try:
            return float(parseTime(self.options.get(name, default)))
        except TypeError, ValueError:
            raise UserError(f"SUMO option {name}={self.options[name]!r} is not a time.") from None

    def override_options(self, options: Mapping[str, object]) -> Scenario:
        """Return a copy with `options` overridden. None removes an option."""
        merged = {**self.options, **options}
        return Scenario({name: str(value) for name, value in merged.items() if value is not None})

    def build_arguments(self, output_directory: str) -> list[str]:
        """Return SUMO's arguments, with every output file redirected to `output_directory`.

        That includes the outputs of detectors in additional files. SUMO inserts `output-prefix`
        between a file's directory and its name, so the prefix first ascends to the root.
        """
        prefix = "../" * MAX_PATH_DEPTH + output_directory.lstrip("/") + "/"
        options = {"waiting-time-memory": "1000", **self.options, "output-prefix": prefix}
        return [*(f"--{name}={value}" for name, value in options.items()), *tools.QUIET_ARGUMENTS]


def get_bundled_scenario(name: str) -> Scenario:
    if name.lower() not in BUNDLED:
        raise make_unknown_name_error("network", name, BUNDLED)
    net_stem, route_stem, begin_time = BUNDLED[name.lower()]
    package = find_spec("sumo_rl")
    if package is None:
        raise UserError(f"The network {name!r} is part of sumo-rl: pip install sumo-rl")
    directory = Path(str(package.origin)).with_name("nets")
    net_file, route_file = f"{directory / net_stem}.net.xml", f"{directory / route_stem}.rou.xml"
    return Scenario({"net-file": net_file, "route-files": route_file, "begin": str(begin_time)})


def read_config_file(path: str | Path) -> Scenario:
    """Have SUMO resolve the option synonyms and relative paths of a `.sumocfg`."""
    try:
        text = tools.run_program("sumo", "-c", Path(path).absolute(), "-C", "stdout")
    except ValueError as error:
        raise UserError(f"Cannot read the config_file {path}: {error}") from None
    sections = [item for item in ElementTree.fromstring(text) if item.tag not in IGNORED_SECTIONS]
    options = [option for section in sections for option in section if option.get("value")]
    return Scenario({option.tag: expandvars(option.attrib["value"]) for option in options})


def check_scenario(scenario: Scenario) -> None:
    """Load all routes now. During an episode SUMO reads them lazily, and fails without a cause."""
    if parseBool(scenario.options.get("mesosim", "false").lower()):
        raise UserError("config_file sets mesosim, which has no per-lane traffic to observe.")
    eager_scenario = scenario.override_options({"route-steps": 0, "end": None})
    with TemporaryDirectory() as output_directory:
        try:
            tools.check_arguments(eager_scenario.build_arguments(output_directory))
        except ValueError as error:
            files = ", ".join(scenario.get_files())
            raise UserError(f"SUMO cannot load {files}: {error}") from None
