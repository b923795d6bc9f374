"""Rewrites an old run or checkpoint in the current format."""

import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rllib_graphmarl.checkpoints import checkpoint_files, migrations
from rllib_graphmarl.checkpoints.checkpoint_files import FORMAT, FORMAT_KEY, METADATA
from rllib_graphmarl.experiment.run_directory import CHECKPOINTS, CONFIG, lock_directory
from rllib_graphmarl.experiment.settings import Settings, read_settings
from rllib_graphmarl.utils.errors import UserError
from rllib_graphmarl.utils.filesystem import (
    Location,
    RemotePath,
    delete_directory,
    wrap_storage_errors,
    write_directory,
)

OLD_CHECKPOINT_FILES = ("algorithm_state.pkl", "learner_group", "feeds", METADATA, "manifest.json")


def migrate_directory(directory: Location) -> Iterator[Path]:
    """Migrate every checkpoint in or below `directory`, and yield those that were old.

    A checkpoint is replaced only once its new form has been written and read back equal. Configs
    and policies hold no pickle and are migrated as they are read, so they stay unchanged.
    """
    if isinstance(directory, RemotePath):
        raise UserError(f"{directory} cannot be replaced atomically. Migrate a local copy of it.")
    checkpoints = sorted(file.parent for file in directory.absolute().rglob(METADATA))
    if not (checkpoints := [path for path in checkpoints if not path.name.startswith(".")]):
        raise UserError(f"There is no checkpoint in {directory}.")
    for checkpoint in checkpoints:
        if checkpoint_files.read_metadata(checkpoint)[FORMAT_KEY] == FORMAT:
            continue
        run = checkpoint.parents[1] if checkpoint.parent.name == CHECKPOINTS else checkpoint
        settings = read_settings(run / CONFIG) if (run / CONFIG).is_file() else {}
        with lock_directory(run), wrap_storage_errors(f"Cannot migrate {checkpoint}"):
            # `resume` accepts either name, so a kill at any point leaves a whole checkpoint.
            converted = checkpoint.with_name(f"{checkpoint.name}-migrated")
            write_directory(converted, partial(_convert_checkpoint, checkpoint, settings))
            delete_directory(checkpoint)
            converted.rename(checkpoint)
        yield checkpoint


def _convert_checkpoint(source: Path, run_settings: Settings, target: Path) -> None:
    state = checkpoint_files.read_checkpoint_state(source)
    config = migrations.read_checkpoint_config(source, trust_code=False, run_settings=run_settings)
    old_names = {path.name for pattern in OLD_CHECKPOINT_FILES for path in source.glob(pattern)}

    def list_old_files(parent: str, _: list[str]) -> set[str]:
        return old_names if Path(parent) == source else set()

    shutil.copytree(source, target, ignore=list_old_files, dirs_exist_ok=True)
    checkpoint_files.write_checkpoint(target, config, state)
    if not _is_equal(checkpoint_files.read_checkpoint_state(target), state):
        raise UserError(f"{source} holds objects that format {FORMAT} lacks, so it is unchanged.")


def _is_equal(actual: Any, expected: Any) -> bool:
    if isinstance(expected, dict):
        return actual.keys() == expected.keys() and all(
            _is_equal(actual[key], expected[key]) for key in expected
        )
    if isinstance(actual, list | tuple):
        return len(actual) == len(expected) and all(map(_is_equal, actual, expected, strict=True))
    return np.array_equal(actual, expected, equal_nan=np.asarray(actual).dtype.kind == "f")
