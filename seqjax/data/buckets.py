"""Batches of examples of similar length, under a budget of token slots."""

import functools

import numpy as np

from seqjax.data.plans import Selection, Shape, SinglePass, epoch_rng

_LENGTH_UNIT = 8
_MOST_CANDIDATES = 128


def choose_bounds(lengths: np.ndarray, budget: int, longest: int, most: int) -> list[int]:
    """At most `most` row lengths, chosen so that an epoch takes the fewest batches."""
    rounded = np.minimum(lengths + -lengths % _LENGTH_UNIT, longest)
    counts = np.bincount(rounded)
    candidates = np.flatnonzero(counts)
    candidates = candidates[::-1][:: -(-len(candidates) // _MOST_CANDIDATES)][::-1]
    up_to = np.cumsum(counts)[candidates].tolist()  # Examples no longer than each candidate.

    def batches(examples: int, bound: int) -> int:
        return -(-examples // (budget // bound))

    # best[j] covers the examples up to candidate j: (batches, number of bounds, bounds).
    alone = [
        (batches(n, bound), 1, [bound]) for n, bound in zip(up_to, candidates.tolist(), strict=True)
    ]
    best = alone
    for _ in range(most - 1):
        best = [
            min(
                [
                    (cost + batches(up_to[j] - up_to[i], top[0]), count + 1, bounds + top)
                    for i, (cost, count, bounds) in enumerate(best[:j])
                ]
                + [alone[j]]
            )
            for j, (_, _, top) in enumerate(alone)
        ]
    return best[-1][2]


def _buckets(
    items: np.ndarray, lengths: np.ndarray, budget: int, longest: int, most: int
) -> list[Selection]:
    bounds = choose_bounds(lengths, budget, longest, most)
    bucket_of = np.searchsorted(bounds, lengths)
    groups = [(items[bucket_of == index], bound) for index, bound in enumerate(bounds)]
    return [Selection(group, _evened(len(group), budget, bound)) for group, bound in groups]


def single_pass(
    items: np.ndarray, lengths: np.ndarray, budget: int, longest: int, most: int
) -> SinglePass:
    """Each item once, for evaluation."""
    return SinglePass(_buckets(items, lengths, budget, longest, most))


def _evened(count: int, budget: int, length: int) -> Shape:
    """Spreads a bucket over its batches. A nearly empty one would cost as much as a full one."""
    batches = -(-count // (budget // length))
    return Shape(-(-count // batches), length)


class BucketPlan:
    """Each item once per epoch, with new company and in a new order."""

    always_full = False

    def __init__(
        self,
        items: np.ndarray,
        lengths: np.ndarray,
        budget: int,
        longest: int,
        most: int,
        seed: int,
    ):
        self._buckets = _buckets(items, lengths, budget, longest, most)
        self._seed = seed
        self.shapes = [shape for _, shape in self._buckets]
        self._batches = [
            (bucket, first)
            for bucket, (group, shape) in enumerate(self._buckets)
            for first in range(0, len(group), shape.rows)
        ]
        self.epoch_steps = len(self._batches)
        self.real_share = lengths.sum() / (self.epoch_steps * budget)
        """Real tokens as a share of the budget."""
        self._epoch = functools.lru_cache(maxsize=1)(self._draw_epoch)

    def __getitem__(self, step: int) -> Selection:
        epoch, index = divmod(step, self.epoch_steps)
        batch_order, item_orders = self._epoch(epoch)
        bucket, first = self._batches[batch_order[index]]
        group, shape = self._buckets[bucket]
        return Selection(group[item_orders[bucket][first : first + shape.rows]], shape)

    def _draw_epoch(self, epoch: int) -> tuple[np.ndarray, list[np.ndarray]]:
        rng = epoch_rng(self._seed, epoch)
        return rng.permutation(self.epoch_steps), [
            rng.permutation(len(b.items)) for b in self._buckets
        ]
