"""The grain pipeline: from a plan to batches on the devices."""

import contextlib
from collections.abc import Iterable, Iterator

import grain
import jax
import numpy as np

from seqjax.data.batching.plans import Batch, Batches, Selection, Shape
from seqjax.data.batching.read_ahead import reading_ahead
from seqjax.data.shards import Read
from seqjax.parallel.layout import BatchLayout

DeviceBatch = dict[str, jax.Array]
"""Arrays of shape [micro-batches, sequences, ...], sharded along the sequences."""

_PREFETCH = 2


def host_batch(batches: Batches, selection: Selection, layout: BatchLayout) -> Batch:
    """This host's sequences of a batch. The other hosts' sequences are never read."""
    items, shape = selection
    numbers = layout.local_sequences(shape.sequences)
    has_item = numbers < len(items)
    batch = {}
    for name, array in batches.fill(items[numbers[has_item]], shape).items():
        batch[name] = np.zeros(numbers.shape + array.shape[1:], array.dtype)
        batch[name][has_item] = array
    return batch


def abstract_batch(
    batches: Batches, shape: Shape, layout: BatchLayout
) -> dict[str, jax.ShapeDtypeStruct]:
    """What a batch of `shape` looks like, for compiling ahead of time."""
    empty = batches.fill(batches.plan[0].items[:0], shape)
    return {
        name: jax.ShapeDtypeStruct(
            layout.cut(shape.sequences) + array.shape[1:], array.dtype, sharding=layout.sharding
        )
        for name, array in empty.items()
    }


@contextlib.contextmanager
def load(batches: Batches, steps: range, layout: BatchLayout) -> Iterator[Iterator[DeviceBatch]]:
    """The batches of `steps`, read and copied to the devices in the background."""

    def host_reads(step: int) -> Iterable[Read]:
        items, shape = batches.plan[step]
        numbers = layout.local_sequences(shape.sequences)
        return batches.reads(items[numbers[numbers < len(items)]])

    def device_batch(step: int) -> DeviceBatch:
        reach(step)
        selection = batches.plan[step]
        whole = layout.cut(selection.shape.sequences)
        return {
            name: jax.make_array_from_process_local_data(layout.sharding, x, whole + x.shape[2:])
            for name, x in host_batch(batches, selection, layout).items()
        }

    dataset = (
        grain.MapDataset.source(steps)
        .map(device_batch)
        # One thread: grain's default pool spends its time contending for the interpreter.
        .to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    )
    prefetched = grain.experimental.ThreadPrefetchIterDataset(
        dataset, prefetch_buffer_size=_PREFETCH
    )
    sequences = max((shape.sequences for shape in batches.plan.shapes), default=1)
    with (
        reading_ahead(host_reads, steps, sequences) as reach,
        contextlib.closing(iter(prefetched)) as iterator,
    ):
        yield iterator
