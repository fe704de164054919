"""Running a compiled function over texts of any number and length, in few shapes."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from seqjax.decoding.stepper import round_up
from seqjax.parallel.mesh import shard_count


def run_rows(
    run: Callable[[np.ndarray, int], Any],
    lengths: np.ndarray,
    budget: int,
    longest: int,
    mesh: Mesh,
) -> list[Any]:
    """Each text's row of what `run(numbers, length)` returns for a batch of texts, in their order.

    Every host runs every batch. `numbers` repeats its last to fill the batch's shape.
    """
    results: list[Any] = [None] * len(lengths)
    waiting, shards = np.argsort(-lengths, kind="stable"), shard_count(mesh, "batch")
    with jax.set_mesh(mesh):
        while len(waiting):
            length = round_up(int(lengths[waiting[0]]), 16, longest)
            rows = round_up(len(lengths), 1, max(1, budget // length), factor=8)
            rows += -rows % shards
            numbers, waiting = waiting[:rows], waiting[rows:]
            found = jax.device_get(run(np.pad(numbers, (0, rows - len(numbers)), "edge"), length))
            for number, row in zip(numbers, found, strict=False):
                results[number] = row
    return results
