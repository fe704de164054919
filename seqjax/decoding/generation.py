"""Continuing a batch of prompts, one token at a time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from seqjax.decoding.sampling import Sampling, choose
from seqjax.decoding.stepper import Stepper, round_up


class Prompts(NamedTuple):
    """A batch to continue."""

    texts: Sequence[Sequence[int]]
    limits: Sequence[int]
    """The most new tokens for each."""
    capacity: int
    """The tokens that the cache has room for at first. It grows when a text outruns it."""
    sources: Any = None
    """Arrays with a row for each text, for a model with an encoder."""

    def sources_of(self, rows: list[int]) -> Any:
        return jax.tree.map(lambda x: x[rows], self.sources)


def batch_rows(count: int) -> int:
    """Batches have 1, 4, 16... rows: finished rows soon cost nothing, yet shapes stay few."""
    return round_up(count, 1, 4 * count, factor=4)


def fill_batch(active: list[int], slots: Sequence[int] = ()) -> list[int]:
    """The rows in a batch of such a size. The last stands in for the missing ones.

    A batch that has `slots` already shrinks to no fewer than 4, which cost about what one does.
    """
    size = max(batch_rows(len(active)), min(len(slots), 4))
    return active + active[-1:] * (size - len(active))


def mark_seen(texts: Sequence[Sequence[int]], vocab: int) -> np.ndarray:
    """[rows, vocab]: the tokens that a repetition penalty applies to."""
    seen = np.zeros((len(texts), vocab), bool)
    for marks, text in zip(seen, texts, strict=True):
        marks[text] = True
    return seen


class Generation:
    """Call `step` for each new token, and `finish` a row that should get no more."""

    def __init__(
        self,
        stepper: Stepper,
        prompts: Prompts,
        sampling: Sampling,
        seed: int,
        row_numbers: Sequence[int],
        end_id: int | None = None,
    ):
        """The repetition penalty spares `end_id`, which also stands before a text."""
        self._stepper, self._prompts, self._sampling, self._end_id = (
            stepper,
            prompts,
            sampling,
            end_id,
        )
        self.rows = [list(text) for text in prompts.texts]
        self.active = [row for row, limit in enumerate(prompts.limits) if limit]
        self._steps = 0
        self._draws = np.array([(seed, number, 0) for number in row_numbers], np.uint32)
        self._cache: Any = None
        self._slots: list[int] = []  # The row that each row of the cache belongs to.

    def finish(self, row: int) -> None:
        if row in self.active:
            self.active.remove(row)

    def step(self) -> list[int]:
        """Adds a token to each active row, and returns those rows."""
        self._fit_slots()
        texts = [self.rows[row] for row in self._slots]
        logits, seen = self._next_logits(texts), None
        if self._sampling.repetition_penalty != 1:
            seen = mark_seen(texts, logits.shape[1]) & (np.arange(logits.shape[1]) != self._end_id)
        draws = self._draws[self._slots] + np.array([0, 0, self._steps], np.uint32)
        tokens = np.asarray(choose(self._sampling, logits, seen, draws))
        extended = self.active
        for row in extended:
            self.rows[row].append(int(tokens[self._slots.index(row)]))
        self._steps += 1
        self.active = [row for row in extended if self._steps < self._prompts.limits[row]]
        return extended

    def _fit_slots(self) -> None:
        if len(slots := fill_batch(self.active, self._slots)) != len(self._slots):
            if self._cache is not None:
                kept = np.array([self._slots.index(row) for row in slots], np.int32)
                self._cache = self._stepper.keep(self._cache, kept, kept)
            self._slots = slots

    def _next_logits(self, texts: list[list[int]]) -> jax.Array:
        context, prompts = self._stepper.context, self._prompts
        # Past the context the window slides. Every position then changes, so the cache is rebuilt.
        slides = any(len(self.rows[row]) > context for row in self.active)
        if self._cache is None or slides:
            logits, self._cache = self._stepper.read(
                prompts.sources_of(self._slots),
                [text[-context:] for text in texts],
                context if slides else prompts.capacity,
            )
        else:
            last = np.array([text[-1] for text in texts], np.int32)
            positions = np.array([min(len(text), context) - 1 for text in texts], np.int32)
            logits, self._cache = self._stepper.advance(self._cache, last, positions)
        return logits
