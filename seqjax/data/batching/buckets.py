"""Batches of examples of similar length, under a budget of padded tokens."""

import functools

import numpy as np

from seqjax.data.batching.bounds import choose_bounds, choose_boxes
from seqjax.data.batching.plans import Selection, Shape, SinglePass, epoch_rng


def _buckets(
    items: np.ndarray, lengths: np.ndarray, budget: int, longest: int, most: int
) -> list[Selection]:
    """`lengths` is [items], or [items, 2] for sources and targets. `longest` bounds each side."""
    if lengths.ndim == 1:
        bounds = choose_bounds(lengths, budget, longest, most)
        bucket_of, sizes = np.searchsorted(bounds, lengths), [(bound, 0) for bound in bounds]
    else:
        bucket_of, boxes = choose_boxes(lengths, budget, longest, most)
        sizes = [(source + target, source) for source, target in boxes]
    groups = [(items[bucket_of == index], *size) for index, size in enumerate(sizes)]
    return [
        Selection(group, Shape(_evened(len(group), budget // length), length, source))
        for group, length, source in groups
    ]


def single_pass(
    items: np.ndarray, lengths: np.ndarray, budget: int, longest: int, most: int
) -> SinglePass:
    """Each item once, for evaluation."""
    return SinglePass(_buckets(items, lengths, budget, longest, most))


def _evened(count: int, max_batch_size: int) -> int:
    """The batch size that spreads `count` examples evenly over the fewest batches.

    This avoids a nearly empty last batch, which would cost as much as a full one.
    """
    batches = -(-count // max_batch_size)
    return -(-count // batches)


class BucketPlan:
    """Each item once per epoch. Every epoch regroups the items and shuffles the batches."""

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
            for first in range(0, len(group), shape.sequences)
        ]
        self.epoch_steps = len(self._batches)
        self.tokens_per_step = float(lengths.sum() / self.epoch_steps)
        self.padding_share = 1 - self.tokens_per_step / budget
        """The share of the token budget that is padding."""
        self._epoch = functools.lru_cache(maxsize=2)(self._draw_epoch)

    def __getitem__(self, step: int) -> Selection:
        epoch, index = divmod(step, self.epoch_steps)
        batch_order, item_orders = self._epoch(epoch)
        bucket, first = self._batches[batch_order[index]]
        group, shape = self._buckets[bucket]
        return Selection(group[item_orders[bucket][first : first + shape.sequences]], shape)

    def _draw_epoch(self, epoch: int) -> tuple[np.ndarray, list[np.ndarray]]:
        rng = epoch_rng(self._seed, epoch)
        batch_order = rng.permutation(self.epoch_steps)
        item_orders = [rng.permutation(len(bucket.items)) for bucket in self._buckets]
        return batch_order, item_orders
