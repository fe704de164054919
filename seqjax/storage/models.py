"""Opening a MODEL argument."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

from seqjax import files
from seqjax.errors import UserError
from seqjax.storage.checkpoints import Checkpoint, best_or_latest, list_checkpoints
from seqjax.storage.run_folder import RUN_FILE, Description


class StoredModel(NamedTuple):
    description: Description
    origin: str
    """Where the weights are, for the user."""
    read_params: Callable[[Any], Any]
    """From ShapeDtypeStructs with shardings to the arrays."""


def open_model(spec: files.PathLike) -> StoredModel:
    folder = files.resolve(spec)
    if folder.is_dir() and (folder / RUN_FILE).exists():
        if not (checkpoints := list_checkpoints(folder)):
            raise UserError(f"{folder} has no checkpoint yet. Let its training reach one.")
        return open_checkpoint(best_or_latest(checkpoints))
    if folder.parent.name == "checkpoints" and (folder.parent.parent / RUN_FILE).exists():
        kept = {
            checkpoint.folder.name: checkpoint
            for checkpoint in list_checkpoints(folder.parent.parent)
        }
        if folder.name not in kept:
            raise UserError(f"there is no checkpoint {folder}. The run keeps: {', '.join(kept)}.")
        return open_checkpoint(kept[folder.name])
    problem = "is not a run folder" if folder.exists() else "does not exist"
    raise UserError(f"{os.fspath(spec)} {problem}. Give the --out of a `seqjax train`.")


def open_checkpoint(checkpoint: Checkpoint) -> StoredModel:
    description = Description.read(checkpoint.folder.parent.parent, RUN_FILE)
    return StoredModel(
        description, str(checkpoint.folder), lambda placed: checkpoint.restore("params", placed)
    )
