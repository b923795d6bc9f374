"""Imports the objects that `package.module:name` and `file.py:name` references name."""

import importlib.util
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from pkgutil import iter_modules
from types import ModuleType
from typing import Any
from zlib import crc32

from rllib_graphmarl.utils.errors import MIN_SIMILARITY, UserError, make_unknown_name_error

FILE_MODULE_PREFIX = "_graphmarl_file_"

EXTRAS = {
    "mpe2": "mpe",
    "highway_env": "highway",
    "imageio_ffmpeg": "video",
    "vmas": "vmas",
    **dict.fromkeys(("jax", "jaxmarl"), "jaxmarl"),
    **dict.fromkeys(("onnx", "onnxscript"), "onnx"),
    **dict.fromkeys(("sumo", "libsumo", "sumolib", "sumo_rl"), "sumo"),
}
"""The extra that installs each optional module."""

_IS_CODE_TRUSTED = ContextVar("is_code_trusted", default=True)


class UntrustedCodeError(UserError):
    """A stored file names code that is neither built in nor an installed entry point."""

    def __init__(self, reference: str) -> None:
        super().__init__(
            f"{reference} is neither built in nor an entry point, so it is not imported. "
            "If you trust the run, pass --trust-code."
        )


@contextmanager
def set_code_trust(is_trusted: bool) -> Iterator[None]:
    """Unless `is_trusted`, `import_reference` raises and registries accept only their names."""
    token = _IS_CODE_TRUSTED.set(is_trusted)
    try:
        yield
    finally:
        _IS_CODE_TRUSTED.reset(token)


def is_code_trusted() -> bool:
    """Return the value of the innermost `set_code_trust` context; True outside one."""
    return _IS_CODE_TRUSTED.get()


def disable_rllib_jax_import() -> None:
    """Keep `import ray.rllib` from importing an installed JAX, which takes 0.7 s and 120 MB."""
    if importlib.util.find_spec("flax"):
        os.environ.setdefault("RLLIB_TEST_NO_JAX_IMPORT", "1")
        logger = logging.getLogger("ray.rllib.utils.framework")
        logger.addFilter(lambda record: "Not importing JAX" not in record.getMessage())


def import_reference(reference: str) -> Any:
    """Import `package.module:name` or `file.py:name`. The name may be a Gymnasium id."""
    if not is_code_trusted():
        raise UntrustedCodeError(reference)
    source, _, name = reference.rpartition(":")
    try:
        module = _import_file(source) if source.endswith(".py") else importlib.import_module(source)
    except ModuleNotFoundError as error:
        package, _, missing = source.rpartition(".")
        if error.name == source and (path := getattr(sys.modules.get(package), "__path__", None)):
            choices = [submodule.name for submodule in iter_modules(path)]
            raise make_unknown_name_error(f"module in {package}:", missing, choices) from error
        hint = ""
        if extra := EXTRAS.get(str(error.name).partition(".")[0]):
            hint = f' Install it from the project directory: pip install ".[{extra}]"'
        raise UserError(f"Cannot load {reference}: {error}.{hint}") from error
    except (TypeError, ValueError) as error:
        raise UserError(f"Cannot load {reference}: {error}") from error
    if hasattr(module, name):
        return getattr(module, name)
    import gymnasium

    if name in gymnasium.registry:
        return partial(_make_gymnasium_env, name)
    ids = [key for key, spec in gymnasium.registry.items() if source in str(spec.entry_point)]
    public = {k: v for k, v in vars(module).items() if callable(v) and not k.startswith("_")}
    names = [key for key, value in public.items() if not _is_imported(module, key, value)]
    names += get_close_matches(name, public.keys() - names, 1, MIN_SIMILARITY)
    raise make_unknown_name_error(f"name in {source}:", name, ids + names)


def _is_imported(module: ModuleType, name: str, value: object) -> bool:
    """Return whether `value` is defined as `name` outside the top-level package of `module`."""
    origin = str(getattr(value, "__module__", ""))
    is_external = origin.partition(".")[0] != module.__name__.partition(".")[0]
    return is_external and getattr(sys.modules.get(origin), name, None) is value


def _make_gymnasium_env(name: str, /, **options: Any) -> object:
    import gymnasium

    # Gymnasium's checker expects a scalar reward.
    return gymnasium.make(name, disable_env_checker=True, **options)


def find_imported_class(reference: str) -> type | None:
    """Return the class that `reference` names if its module is loaded, otherwise None.

    A file that was moved matches the one loaded file with the same name.
    """
    source, _, name = reference.rpartition(":")
    matches = set()
    for module_name, module in list(sys.modules.items()):
        attributes = getattr(module, "__dict__", {})  # `getattr(module, name)` may import.
        if isinstance(attributes.get(name), type):
            if source in (module_name, file := attributes.get("__file__")):
                return attributes[name]
            if source.endswith(".py") and Path(str(file)).name == Path(source).name:
                matches.add(attributes[name])
    return matches.pop() if len(matches) == 1 else None


def is_built_in(definition: Any) -> bool:
    """Return whether this package defines the class or function `definition`."""
    return str(definition.__module__).startswith("rllib_graphmarl.")


def get_file_modules() -> list[ModuleType]:
    """Return the modules of `file.py:name` references, which other processes cannot import."""
    return [module for name, module in sys.modules.items() if name.startswith(FILE_MODULE_PREFIX)]


def _import_file(filename: str) -> ModuleType:
    path = Path(filename).expanduser().resolve()
    name = f"{FILE_MODULE_PREFIX}{crc32(bytes(path)):08x}"
    if name not in sys.modules:
        spec = importlib.util.find_spec(name)  # On a worker, `UserModules` provides the driver's.
        if not (spec or path.is_file()):
            raise UserError(f"there is no file {path}")
        spec = spec or importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        assert spec.loader is not None
        # As for a script, the file may import its siblings. They take precedence over those in
        # the working directory, which may be another copy of the project.
        ends_with_cwd = sys.path[-1:] == [str(Path.cwd())]  # The command line appends it.
        sys.path.insert(len(sys.path) - ends_with_cwd, str(path.parent))
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
