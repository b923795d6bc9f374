"""The source of the user's modules, which overrides their local versions in another process."""

import atexit
import re
import shutil
import site
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from pkgutil import iter_modules
from secrets import token_hex
from typing import Any, NamedTuple, Self

PROCESS_ID = token_hex(8)
"""Unlike a pid, this is unique across nodes."""
IMPORT_STATEMENT = re.compile(rb"^[ \t]*(?:from +(\w+)|import +([\w., ]+))", re.MULTILINE)


class ModuleSource(NamedTuple):
    path: str
    content: bytes


class UserModules:
    """A snapshot of the modules that are not installed. Unpickling it makes imports use them.

    It holds the loaded modules, the rest of their packages, and those that their `import`
    statements name, because a function may import one later.
    """

    def __init__(self) -> None:
        self.process_id = PROCESS_ID
        self.sources = _collect_sources()

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self.process_id != PROCESS_ID:
            FINDER.add_sources(self.sources)


class SourceFinder:
    """A `sys.meta_path` finder for the sources that another process sent."""

    def __init__(self) -> None:
        self.sources: dict[str, ModuleSource] = {}

    def add_sources(self, sources: dict[str, ModuleSource]) -> None:
        self.sources |= sources
        for name in sources.keys() & sys.modules.keys():
            loader = getattr(sys.modules[name], "__loader__", None)
            if _read_file(getattr(loader, "path", "")) != sources[name].content:
                del sys.modules[name]
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        if name not in self.sources and not any(n.startswith(f"{name}.") for n in self.sources):
            return None
        specs = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
        local_spec = next(filter(None, specs), None)
        if name not in self.sources:  # A namespace package.
            return local_spec or ModuleSpec(name, None, is_package=True)
        source = self.sources[name]
        # `__file__` is this node's copy, if it has one, so that data files beside it are found.
        location = source_path = (local_spec and local_spec.origin) or source.path
        if _read_file(location) != source.content:
            source_path = str(Path(tempfile.mkdtemp(dir=self._directory), Path(source.path).name))
            Path(source_path).write_bytes(source.content)
        is_package = Path(source.path).stem == "__init__"
        return spec_from_file_location(
            name,
            location,
            loader=SourceFileLoader(name, source_path),
            submodule_search_locations=[str(Path(location).parent)] if is_package else None,
        )

    @cached_property
    def _directory(self) -> str:
        """Tracebacks, `inspect` and Numba's cache need the source in a file."""
        directory = tempfile.mkdtemp(prefix="graphmarl-code-")
        atexit.register(shutil.rmtree, directory, ignore_errors=True)
        return directory


FINDER = SourceFinder()


def _collect_sources() -> dict[str, ModuleSource]:
    installed_prefixes = (
        *site.getsitepackages(),
        site.getusersitepackages(),
        sysconfig.get_path("stdlib"),
        f"{Path(__file__).parents[1]}/",
    )
    sources = dict(FINDER.sources)  # A Tune trial passes the driver's version on to its runners.
    modules = list(sys.modules.items())
    pending = [(name, getattr(module, "__dict__", {}).get("__file__")) for name, module in modules]
    visited_names = set(sys.modules)
    while pending:
        name, path = pending.pop()
        if not (isinstance(path, str) and path.endswith(".py")):
            continue
        if path.startswith(installed_prefixes) or name in sources:
            continue
        if name.startswith("__") or (content := _read_file(path)) is None:
            continue
        sources[name] = ModuleSource(path, content)
        for dependency, search_path in _list_dependencies(name, sources[name]):
            if dependency not in visited_names:
                visited_names.add(dependency)
                spec = PathFinder.find_spec(dependency.rpartition(".")[2], search_path)
                pending.append((dependency, spec and spec.origin))
    return sources


def _list_dependencies(name: str, source: ModuleSource) -> Iterator[tuple[str, list[str] | None]]:
    """Yield the modules that `source` may import, each with its search path."""
    if Path(source.path).stem == "__init__":
        search_path = [str(Path(source.path).parent)]
        yield from ((module.name, search_path) for module in iter_modules(search_path, f"{name}."))
    for package, modules in IMPORT_STATEMENT.findall(source.content):
        for imported in re.findall(r"(?:^|,) *(\w+)", (package or modules).decode()):
            yield imported, None


def _read_file(path: str) -> bytes | None:
    with suppress(OSError):
        return Path(path).read_bytes()
    return None
