"""Batch plans: which examples make up step n. A plan knows nothing of hosts or devices."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from grain.experimental import index_shuffle

from seqjax.data.shards import Read

Batch = dict[str, np.ndarray]


class Shape(NamedTuple):
    """The shape of a batch: a number of `sequences`, each padded to `length` tokens."""

    sequences: int
    length: int
    source: int = 0
    """In a batch of pairs, how much of `length` is for the source. The target has the rest."""

    @property
    def tokens(self) -> int:
        """The number of tokens in the batch, padding included."""
        return self.sequences * self.length

    def __str__(self) -> str:
        sides = f"({self.source}+{self.length - self.source})" if self.source else self.length
        return f"{self.sequences}×{sides}"


class Selection(NamedTuple):
    """One batch: an item for each sequence that is not padding. Tasks turn items into tokens."""

    items: np.ndarray
    shape: Shape


class Plan(Protocol):
    @property
    def shapes(self) -> Sequence[Shape]:
        """Every shape that occurs; each is compiled once."""

    @property
    def epoch_steps(self) -> float:
        """Batches in one pass over the data."""

    @property
    def tokens_per_step(self) -> float:
        """The mean number of tokens in a batch, without padding."""

    @property
    def always_full(self) -> bool:
        """Whether every batch has an item for each of its sequences."""

    def __getitem__(self, step: int) -> Selection: ...


@dataclass(frozen=True)
class Batches:
    plan: Plan
    fill: Callable[[np.ndarray, Shape], Batch]
    """Turns items and a shape into arrays of shape [items, ...].

    An all-zero sequence is padding.
    """
    reads: Callable[[np.ndarray], Iterable[Read]] = lambda items: ()
    """What `fill` reads for those items, so that remote data can be fetched ahead."""


def epoch_rng(seed: int, epoch: int) -> np.random.RandomState:
    # NumPy promises that RandomState's streams never change; it does not for Generator.
    return np.random.RandomState([seed, epoch])


class WindowPlan:
    """Fixed-length windows over a circular stream of tokens.

    An item is three positions: the window's start, its first scored token, and its end. Each epoch
    shifts the windows by a new offset and visits them in a new order. The order is computed index
    by index, so neither time nor memory grows with the data.
    """

    # Below this many windows, grain's shuffle retries so often that a stored permutation is much
    # faster.
    _STORED_ORDER_LIMIT = 1 << 16
    always_full = True

    def __init__(self, tokens: int, shape: Shape, seed: int):
        self._tokens, self._shape, self._seed = tokens, shape, seed
        self._windows = -(-tokens // shape.length)
        self.shapes = [shape]
        self.epoch_steps = self._windows / shape.sequences
        self.tokens_per_step = shape.sequences * min(shape.length, tokens)
        self._epoch = functools.lru_cache(maxsize=4)(self._draw_epoch)

    def __getitem__(self, step: int) -> Selection:
        first = step * self._shape.sequences
        starts = [self.start(number) for number in range(first, first + self._shape.sequences)]
        span = np.array([0, 0, min(self._shape.length, self._tokens)])
        return Selection(np.array(starts, np.int64)[:, None] + span, self._shape)

    def start(self, number: int) -> int:
        """Where the run's window `number` starts."""
        epoch, index = divmod(number, self._windows)
        offset, order = self._epoch(epoch)
        return (offset + int(order(index)) * self._shape.length) % self._tokens

    def _draw_epoch(self, epoch: int) -> tuple[int, Callable[[int], int]]:
        rng = epoch_rng(self._seed, epoch)
        offset = int(rng.randint(self._shape.length))
        if self._windows <= self._STORED_ORDER_LIMIT:
            return offset, rng.permutation(self._windows).__getitem__
        key = int(rng.randint(2**31))
        # grain's shuffle is not a permutation if the last index is a power of two. In that case the
        # last window keeps its place, and only the others are shuffled.
        last = self._windows - 1 - ((self._windows - 1).bit_count() == 1)
        return offset, lambda i: i if i > last else index_shuffle(i, last, seed=key, rounds=4)


class SinglePass:
    """Each item once, in order: the plan of an evaluation."""

    always_full = False

    def __init__(self, groups: Sequence[Selection]):
        self._batches = [
            Selection(items[first : first + shape.sequences], shape)
            for items, shape in groups
            for first in range(0, len(items), shape.sequences)
        ]
        self.shapes = sorted({batch.shape for batch in self._batches})
        self.epoch_steps = len(self._batches)
        self.tokens_per_step = max((shape.tokens for shape in self.shapes), default=0)

    def __getitem__(self, step: int) -> Selection:
        return self._batches[step]
