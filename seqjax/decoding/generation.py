"""Continuing a batch of prompts, one token at a time."""

from collections.abc import Sequence
from typing import Any, Protocol

import jax
import numpy as np

from seqjax.decoding.sampling import Sampling, choose


class Stepper(Protocol):
    """A model as decoding sees it. Reading gives next-token logits [batch, vocab] and a cache."""

    @property
    def context(self) -> int: ...

    def read(self, tokens: np.ndarray, lengths: np.ndarray, capacity: int) -> tuple[jax.Array, Any]:
        """Reads tokens [batch, length], padded on the right, into a cache of size `capacity`."""

    def advance(
        self, cache: Any, tokens: np.ndarray, positions: np.ndarray
    ) -> tuple[jax.Array, Any]:
        """Adds one token per row. The old cache is used up."""

    def keep(self, cache: Any, rows: np.ndarray) -> Any:
        """The cache of only these rows."""


def round_up(size: int, least: int, most: int) -> int:
    """The next power of two within the bounds, so that few shapes are compiled."""
    return min(most, max(least, 1 << (size - 1).bit_length()))


def batch_rows(count: int) -> int:
    """Batches have 1, 4, 16... rows: finished rows soon cost nothing, yet shapes stay few."""
    return 4 ** (((count - 1).bit_length() + 1) // 2)


class Generation:
    """Call `step` for each new token, and `finish` a row that should get no more."""

    def __init__(
        self,
        stepper: Stepper,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int,
        sampling: Sampling,
        seed: int,
        row_numbers: Sequence[int],
    ):
        self._stepper, self._sampling = stepper, sampling
        self.rows = [list(prompt) for prompt in prompts]
        self.active = list(range(len(prompts))) if max_new_tokens else []
        self._steps, self._max_steps = 0, max_new_tokens
        self._draws = np.array([(seed, number, 0) for number in row_numbers], np.uint32)
        self._capacity = round_up(max(map(len, prompts)) + max_new_tokens, 64, stepper.context)
        self._cache: Any = None
        self._slots: list[int] = []  # The row that each row of the cache belongs to.

    def finish(self, row: int) -> None:
        if row in self.active:
            self.active.remove(row)

    def step(self) -> list[int]:
        """Adds a token to each active row, and returns those rows."""
        self._fit_slots()
        texts = [self.rows[row] for row in self._slots]
        logits = self._next_logits(texts)
        draws = self._draws[self._slots] + np.array([0, 0, self._steps], np.uint32)
        tokens = np.asarray(choose(self._sampling, logits, self._seen(texts, logits.shape), draws))
        extended = list(self.active)
        for row in extended:
            self.rows[row].append(int(tokens[self._slots.index(row)]))
        self._steps += 1
        if self._steps == self._max_steps:
            self.active = []
        return extended

    def _fit_slots(self) -> None:
        size = batch_rows(len(self.active))
        if size != len(self._slots):
            slots = self.active + self.active[-1:] * (size - len(self.active))
            if self._cache is not None:
                kept = np.array([self._slots.index(row) for row in slots], np.int32)
                self._cache = self._stepper.keep(self._cache, kept)
            self._slots = slots

    def _next_logits(self, texts: list[list[int]]) -> jax.Array:
        context = self._stepper.context
        lengths = np.array([min(len(text), context) for text in texts], np.int32)
        # Past the context the window slides. Every position then changes, so the cache is rebuilt.
        if self._cache is None or any(len(self.rows[row]) > context for row in self.active):
            width = round_up(int(lengths.max()), 16, self._capacity)
            tokens = np.zeros((len(texts), width), np.int32)
            for padded, text, length in zip(tokens, texts, lengths, strict=True):
                padded[:length] = text[-length:]
            logits, self._cache = self._stepper.read(tokens, lengths, self._capacity)
        else:
            last = np.array([text[-1] for text in texts], np.int32)
            logits, self._cache = self._stepper.advance(self._cache, last, lengths - 1)
        return logits

    def _seen(self, texts: list[list[int]], shape: tuple[int, ...]) -> np.ndarray | None:
        if self._sampling.repetition_penalty == 1:
            return None
        seen = np.zeros(shape, bool)
        for marks, text in zip(seen, texts, strict=True):
            marks[text] = True
        return seen
