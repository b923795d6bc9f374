"""Access to libsumo and SUMO's programs, and the generated crossroads network."""

import subprocess
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from functools import cache
from importlib import import_module
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType

import numpy as np
import sumo
import sumolib

from rllib_graphmarl.envs.canvas import LIGHT_GRAY, Canvas
from rllib_graphmarl.utils.errors import UserError

QUIET_ARGUMENTS = ["--no-warnings", "--no-step-log", "--xml-validation", "never"]
ARM_LENGTH = 80.0
"""Metres from the center of the crossroads to the end of each road."""
SPEED_LIMIT = 13.89
LOAD_SCRIPT = """
import sys, traci, libsumo
try:
    libsumo.start(sys.argv[1:])
except Exception as error:
    sys.exit(str(error))
libsumo.close()
"""


@cache
def import_libsumo() -> ModuleType:
    """Import libsumo. traci is not used: it is slower, and listens on every interface."""
    try:
        with redirect_stdout(StringIO()):  # Hides a warning about pyarrow, which is unused here.
            import_module("traci")  # First: with LIBSUMO_AS_TRACI set, each imports the other.
            return import_module("libsumo")
    except ImportError as error:
        raise UserError(
            f"SUMO cannot be loaded: {error}. On Debian or Ubuntu: "
            "apt install libatomic1 libgl1 libx11-6 libxext6 libxrender1"
        ) from error


def run_program(program: str, *arguments: object) -> str:
    """Return a SUMO program's stdout, or raise `ValueError` with its error message."""
    return _run_command([Path(sumo.SUMO_HOME, "bin", program), *arguments])


def check_arguments(arguments: Sequence[str]) -> None:
    """Load a simulation in a subprocess without stepping it; raise `ValueError` if that fails."""
    import_libsumo()
    _run_command([sys.executable, "-P", "-c", LOAD_SCRIPT, "sumo", *arguments])


def _run_command(command: Sequence[object]) -> str:
    process = subprocess.run(list(map(str, command)), capture_output=True, errors="replace")
    if process.returncode:
        message = process.stderr.replace("Error: ", "").replace("Quitting (on error).", "")
        message = " ".join(message.replace("Process Error", "").split())[:500]
        raise ValueError(message or f"SUMO exited with status {process.returncode}")
    return process.stdout


@cache
def get_temporary_directory() -> TemporaryDirectory[str]:
    """Return a directory that is deleted when this process exits."""
    return TemporaryDirectory(prefix="graphmarl-sumo-")


@cache
def build_crossroads_network(junction_type: str) -> str:
    """Return the path of a crossroads with two lanes each way, no U-turns, and center `A0` at 0."""
    path = str(Path(get_temporary_directory().name, f"{junction_type}.net.xml"))
    grid = ["--grid", "--grid.number", 1, "--grid.attach-length", ARM_LENGTH, "--no-turnarounds"]
    roads = ["--default.lanenumber", 2, "--default.speed", SPEED_LIMIT]
    center = [
        "--offset.disable-normalization",
        "--offset.x",
        -ARM_LENGTH,
        "--offset.y",
        -ARM_LENGTH,
    ]
    center += ["--default.junctions.type", junction_type]
    run_program("netgenerate", *grid, *roads, *center, "-o", path)
    return path


def get_crossroads_routes() -> list[tuple[str, str]]:
    """Return the entry and exit edge of each route: right, straight and left for each arm."""
    arms = ["bottom0", "right0", "top0", "left0"]
    return [(f"{arms[i]}A0", f"A0{arms[(i + turn) % 4]}") for i in range(4) for turn in (1, 2, 3)]


def draw_network(path: str) -> Canvas:
    lanes = _read_lane_shapes(path)
    canvas = Canvas.from_points(np.concatenate(lanes), margin=0.02)
    for shape in lanes:
        canvas.draw_line(shape, LIGHT_GRAY, 3.0)
    return canvas


@cache
def _read_lane_shapes(path: str) -> list[np.ndarray]:
    edges = sumolib.net.readNet(path, withInternal=True).getEdges()
    return [np.array(lane.getShape()) for edge in edges for lane in edge.getLanes()]
