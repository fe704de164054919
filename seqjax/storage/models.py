"""Opening a MODEL argument: a run, one of its checkpoints, an export, or a Hugging Face model."""

import dataclasses
import operator
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from seqjax import console, files
from seqjax.config import values
from seqjax.config.registry import TASKS
from seqjax.errors import UserError
from seqjax.layers import lora
from seqjax.ops.kernels import Kernels
from seqjax.parallel.mesh import with_shardings
from seqjax.storage import passes
from seqjax.storage.checkpointing import restore
from seqjax.storage.checkpoints import (
    Checkpoint,
    best_or_latest,
    list_checkpoints,
    named_checkpoint,
)
from seqjax.storage.exports import check_hugging_face_export, open_export
from seqjax.storage.huggingface import importing
from seqjax.storage.huggingface.configs import read_config as read_their_config
from seqjax.storage.run_folder import (
    EXPORT_FILE,
    RUN_FILE,
    Description,
    check_plugins,
    read_config,
    run_of,
)
from seqjax.storage.tensors import INDEX_FILE
from seqjax.tokenizers import hub


class StoredModel(NamedTuple):
    description: Description
    read_params: Callable[[Any], Any]
    """From ShapeDtypeStructs with shardings to the arrays."""
    origin: str
    """Where the weights are, for the user."""


def open_model(spec: files.PathLike) -> StoredModel:
    name, folder = os.fspath(spec), files.resolve(spec)
    if run_of(folder):
        return open_checkpoint(named_checkpoint(folder))
    if not files.exists(folder):
        if not hub.is_hub_id(name):
            raise UserError(
                f"{name} does not exist, and is no hub id (owner/name). Check the path."
            )
        folder = _download(name, "model*.safetensors", INDEX_FILE)
    if folder.is_dir():
        if (folder / passes.ONLINE_FILE).exists():
            if not (last := passes.last_trained(passes.read_passes(folder))):
                raise UserError(f"{folder} has finished no pass yet.")
            return open_model(folder / last)
        if (folder / RUN_FILE).exists():
            if not (checkpoints := list_checkpoints(folder)):
                raise UserError(f"{folder} has no checkpoint yet. Let its training reach one.")
            return open_checkpoint(best_or_latest(checkpoints))
        if (folder / EXPORT_FILE).exists():
            return StoredModel(*open_export(folder), name)
        if (folder / "config.json").exists():
            check_hugging_face_export(folder)
            return StoredModel(*importing.open_folder(folder), name)
    raise UserError(f"{name} is not a run folder, an export or a Hugging Face folder.")


def describe_model(spec: str) -> Description:
    """Like `open_model`, but it downloads no weights."""
    if files.exists(files.resolve(spec)) or not hub.is_hub_id(spec):
        return open_model(spec).description
    return importing.describe_folder(_download(spec))


def _download(hub_id: str, *weights: str) -> files.Path:
    # The config comes first, so that nothing more is fetched for a model that would be refused.
    read_their_config(hub.download(hub_id, ["config.json"]) / "config.json")
    return hub.download(hub_id, [*importing.DESCRIBING_FILES, *weights])


def open_average(spec: files.PathLike, count: int) -> StoredModel:
    """The mean of the weights of a run's last `count` checkpoints."""
    folder = files.resolve(spec)
    kept = list_checkpoints(folder) if (folder / RUN_FILE).exists() else []
    if len(kept) < count:
        raise UserError(
            f"--average {count} needs a run with as many checkpoints, but {folder} has "
            f"{len(kept)}.\n"
            "train.keep says how many a run keeps."
        )
    models = [open_checkpoint(checkpoint) for checkpoint in kept[-count:]]
    keep = read_config(folder).train.keep
    if count > keep:
        console.notice(f"the run keeps its last {keep}, so the mean takes in older ones too.")

    def read_params(abstract: Any) -> Any:
        total = models[0].read_params(abstract)
        for model in models[1:]:
            total = jax.tree.map(operator.add, total, model.read_params(abstract))
        return jax.tree.map(lambda x: x / count, total)

    steps = ", ".join(str(checkpoint.step) for checkpoint in kept[-count:])
    return StoredModel(
        models[-1].description, read_params, f"the mean of steps {steps} of {folder}"
    )


def open_checkpoint(checkpoint: Checkpoint) -> StoredModel:
    """LoRA adapters are merged on the way, so what comes back is always a plain model."""
    check_plugins(checkpoint.run, RUN_FILE)
    run = Description.read(checkpoint.run, RUN_FILE)
    if checkpoint.tokenizer != run.tokenizer.fingerprint:
        raise UserError(f"{checkpoint.folder} was saved by a run with another tokenizer.")
    model = run.config.model

    def read_params(abstract: Any) -> Any:
        if not model.lora_rank:
            return restore(checkpoint, {"params": abstract})["params"]
        task = TASKS[run.config.task](run.config, run.tokenizer.size, run.metadata, Kernels())
        mesh = jax.tree.leaves(abstract)[0].sharding.mesh
        adapted = restore(checkpoint, {"params": with_shardings(task.declared_params, mesh)})
        return lora.merge(adapted["params"], model.lora_scale, abstract)

    plain = dataclasses.replace(run, config=values.update(run.config, {"model.lora_rank": 0}))
    return StoredModel(plain, read_params, str(checkpoint.folder))
