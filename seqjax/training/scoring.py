"""Scoring a split: for validation during a run, and for evaluation after it."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from seqjax.config.schema import Config
from seqjax.data.loader import DeviceBatch, load
from seqjax.parallel.layout import BatchLayout
from seqjax.parallel.mesh import replicated, shard_count
from seqjax.tasks.task import Params, Scope, Scoring, Task


def validation_scope(config: Config, mesh: Mesh) -> Scope:
    """Batches no larger than a micro-batch, in only two shapes: compiling delays the run."""
    batch = config.batch
    micro_batch = batch.tokens // max(batch.accumulate, 1)
    budget = min(micro_batch, batch.device_tokens * shard_count(mesh, "batch"))
    return Scope(max(budget, config.row_length), shapes=2, most_tokens=config.train.eval_tokens)


class Scorer:
    def __init__(self, task: Task, scoring: Scoring, mesh: Mesh):
        self._scoring, self._mesh, self._layout = scoring, mesh, BatchLayout(mesh, 1)
        self.batches = int(scoring.batches.plan.epoch_steps)

        def sums(params: Params, batch: DeviceBatch) -> Any:
            batch = jax.tree.map(lambda x: x[0], batch)
            return task.losses(params, batch, None), task.weights(batch)

        self._sums = jax.jit(sums, out_shardings=replicated(mesh))

    def __call__(
        self, params: Params, on_batch: Callable[[int], None] = lambda done: None
    ) -> dict[str, float]:
        """Every host gets the same metrics."""
        parts: list[Any] = []
        loading = load(self._scoring.batches, range(self.batches), self._layout)
        with jax.set_mesh(self._mesh), loading as batches:
            for batch in batches:
                newest = self._sums(params, batch)
                parts[-1:] = [*jax.device_get(parts[-1:]), newest]  # Stays one batch ahead.
                on_batch(len(parts) - 1)
        totals = jax.tree.map(lambda *x: float(np.sum(x, dtype=np.float64)), *jax.device_get(parts))
        return self._scoring.metrics(*totals)
