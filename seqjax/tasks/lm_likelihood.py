"""The log-probability of given tokens, for scoring texts and for benchmarks."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from seqjax import console
from seqjax.data.buckets import single_pass
from seqjax.data.loader import DeviceBatch, load
from seqjax.data.plans import Batch, Batches, Shape
from seqjax.decoding.stepper import round_up
from seqjax.models.writer import LanguageModel
from seqjax.parallel.layout import BatchLayout
from seqjax.parallel.mesh import replicated
from seqjax.tasks.lm_batches import windows
from seqjax.tasks.task import Params

_SHAPES = 6


class Query(NamedTuple):
    """How likely is `target` after `context`? The context has at least one token."""

    context: Sequence[int]
    target: Sequence[int]


class Likelihood(NamedTuple):
    log_probability: float
    is_greedy: bool
    """Whether each target token was the model's first choice."""
    per_token: Sequence[float] = ()


class LikelihoodScorer:
    def __init__(self, model: LanguageModel, mesh: Mesh, length: int, batch_tokens: int):
        self._model, self._mesh, self._length, self._budget = model, mesh, length, batch_tokens
        self._score = jax.jit(self._score_batch, out_shardings=replicated(mesh))

    def __call__(self, params: Params, queries: Sequence[Query]) -> list[Likelihood]:
        parts = [
            (owner, *part) for owner, query in enumerate(queries) for part in self._rows(query)
        ]
        scores, greedy = [np.zeros(0)] * len(parts), np.ones(len(queries), bool)
        if parts:
            owners, texts, counts = zip(*parts, strict=True)
            lengths = np.array([len(text) - 1 for text in texts])
            plan = single_pass(np.arange(len(parts)), lengths, self._budget, self._length, _SHAPES)
            most = round_up(max(counts), 1, self._length)
            batches = Batches(plan, functools.partial(_fill, texts, counts, most))
            steps = range(plan.epoch_steps)
            with (
                jax.set_mesh(self._mesh),
                load(batches, steps, BatchLayout(self._mesh, 1)) as loaded,
                console.progress("scoring", len(steps)) as show,
            ):
                for step, batch in enumerate(loaded):
                    results = zip(
                        plan[step].items, *jax.device_get(self._score(params, batch)), strict=False
                    )
                    for item, found, is_greedy in results:  # Rows past the items are padding.
                        scores[item] = found[: counts[item]]
                        greedy[owners[item]] &= is_greedy
                    show(step + 1, "")
        each: list[list[float]] = [[] for _ in queries]
        for (owner, *_), found in zip(parts, scores, strict=True):
            each[owner] += found.tolist()
        return [
            Likelihood(sum(own, 0.0), bool(g), own) for own, g in zip(each, greedy, strict=True)
        ]

    def _rows(self, query: Query) -> list[tuple[list[int], int]]:
        """Each row's tokens, and how many at its end are scored. It reads all the past it can."""
        text, rows = [*query.context, *query.target], []
        if query.target:
            bounds = np.array([len(query.context)]), np.array([len(text)])
            for _, first, stop in windows(*bounds, self._length, self._length).tolist():
                rows.append((text[max(0, stop - self._length - 1) : stop], stop - first))
        return rows

    def _score_batch(self, params: Params, batch: DeviceBatch) -> Any:
        model, batch = self._model, jax.tree.map(lambda x: x[0], batch)
        hidden, _ = model.forward(params, batch["inputs"])
        # Only the scored positions go through the output layer, the costliest product.
        hidden = jnp.take_along_axis(hidden, batch["positions"][..., None], axis=1)
        tables = model.head_tables(params)
        log_probs, is_best = model.head().token_scores(tables, hidden, batch["targets"])
        return log_probs, (is_best | ~batch["scored"]).all(1)


def _fill(
    texts: Sequence[list[int]], counts: Sequence[int], most: int, items: np.ndarray, shape: Shape
) -> Batch:
    length = shape.length
    inputs = np.zeros((len(items), length), np.int32)
    positions, targets, scored = np.zeros((3, len(items), min(length, most)), np.int32)
    for row, item in enumerate(items):
        text, count = texts[item], counts[item]
        inputs[row, : len(text) - 1] = text[:-1]
        positions[row, :count] = range(len(text) - 1 - count, len(text) - 1)
        targets[row, :count], scored[row, :count] = text[-count:], 1
    return {"inputs": inputs, "positions": positions, "targets": targets, "scored": scored > 0}
