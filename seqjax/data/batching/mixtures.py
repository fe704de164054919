"""Several data sets in one stream of batches, each with a fixed share."""

import functools
from collections.abc import Iterator, Sequence

import grain
import numpy as np

from seqjax.data.batching.plans import Batch, Batches, Plan, Selection, Shape
from seqjax.data.shards import Read

_ENDLESS = 2**48


def mix(datasets: Sequence[Batches], weights: Sequence[float]) -> Batches:
    def fill(items: np.ndarray, shape: Shape) -> Batch:
        sources = items[:, 0]
        pieces = [
            dataset.fill(items[sources == n, 1:], shape) for n, dataset in enumerate(datasets)
        ]
        back_in_order = np.argsort(np.argsort(sources, kind="stable"))
        return {
            name: np.concatenate([p[name] for p in pieces])[back_in_order] for name in pieces[0]
        }

    def reads(items: np.ndarray) -> Iterator[Read]:
        for number, dataset in enumerate(datasets):
            yield from dataset.reads(items[items[:, 0] == number, 1:])

    return Batches(_MixedPlan([dataset.plan for dataset in datasets], weights), fill, reads)


class _MixedPlan:
    """Interleaves the plans of several data sets, each of which goes through its own epochs.

    An item is the number of a data set, followed by that set's own item. If the batches of all sets
    are full and have one shape, the sets are mixed within each batch, sequence by sequence.
    Otherwise the sets take turns, a whole batch at a time.
    """

    def __init__(self, plans: Sequence[Plan], weights: Sequence[float]):
        self._batch = functools.lru_cache(4 * len(plans))(lambda source, step: plans[source][step])
        self.shapes = sorted({shape for plan in plans for shape in plan.shapes})
        self.epoch_steps = sum(plan.epoch_steps for plan in plans)
        sizes = [plan.tokens_per_step for plan in plans]
        self.tokens_per_step = float(np.average(sizes, weights=weights))
        self.always_full = len(self.shapes) == 1 and all(plan.always_full for plan in plans)
        counters = [
            grain.MapDataset.range(_ENDLESS).map(lambda count, source=source: (source, count))
            for source in range(len(plans))
        ]
        self._turns = grain.MapDataset.mix(counters, list(weights))

    def __getitem__(self, step: int) -> Selection:
        if not self.always_full:
            source, count = self._turn(step)
            items, shape = self._batch(source, count)
            return Selection(np.insert(items, 0, source, axis=1), shape)
        size = self.shapes[0].sequences
        turns = map(self._turn, range(step * size, (step + 1) * size))
        mixed = [(source, *self._batch(source, n // size).items[n % size]) for source, n in turns]
        return Selection(np.array(mixed), self.shapes[0])

    def _turn(self, number: int) -> tuple[int, int]:
        """The data set that takes turn `number`, and how many turns it has had before."""
        turn = self._turns[number]
        assert turn is not None
        return turn
