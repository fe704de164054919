"""A run's reference scores: computed before its first step, and kept for when it resumes."""

import functools
import io

import numpy as np

from seqjax import checksums, files
from seqjax.parallel import hosts
from seqjax.storage.checkpointing import restore
from seqjax.storage.checkpoints import BASE, FORMAT_VERSION, SCORES_FILE, require_base
from seqjax.tasks.base import Params
from seqjax.tasks.reference import wanted_by
from seqjax.training.datasets import Datasets
from seqjax.training.trainer import Trainer


def supply_reference_scores(
    trainer: Trainer, datasets: Datasets, run: files.Path, steps: int, first_params: Params | None
) -> None:
    """`first_params` are the run's weights, if it has not taken a step yet."""
    task, folder = trainer.task, run / BASE
    stored = dict(hosts.on_leader(lambda: _stored(folder)))
    earlier = set(stored)  # The same on every host.

    @functools.cache
    def reference() -> Params:
        abstract = {"params": trainer.abstract.params}
        return first_params or restore(require_base(run), abstract)["params"]

    def keep(name: str, values: np.ndarray) -> None:
        np.save(payload := io.BytesIO(), values)
        files.write_whole(folder / name, payload.getvalue())
        stored.update(checksums.of_folder(folder, (name,)))
        record = {"format_version": FORMAT_VERSION, "files": stored}
        checksums.write_sealed(folder / SCORES_FILE, record)

    for scores in wanted_by(list(datasets.train.values())):
        scores.limit_to(steps)
    for splits, accumulate in ((datasets.train, trainer.layout.accumulate), (datasets.valid, 1)):
        for scores in wanted_by(list(splits.values())):
            name = f"{scores.name(task)}.npy"
            if name in earlier:
                checksums.require_intact(folder, checksums.among(stored, [name]))
                scores.values = np.load(io.BytesIO(files.read_whole(folder / name)))
            else:
                scores.compute(task, reference(), trainer.mesh, accumulate)
                hosts.on_leader(functools.partial(keep, name, scores.values))


def _stored(folder: files.Path) -> checksums.Checksums:
    if not files.exists(folder / SCORES_FILE):
        return {}
    return checksums.read_sealed(folder / SCORES_FILE, FORMAT_VERSION)["files"]
