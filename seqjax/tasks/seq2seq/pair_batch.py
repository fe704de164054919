"""Pairs as the encoder-decoder's arrays."""

from collections.abc import Sequence

import numpy as np

from seqjax.data.batching.plans import Batch, Shape
from seqjax.data.records import Metadata
from seqjax.tasks.examples import pad, sizes
from seqjax.tokenizers.base import Ids


def target_lead(metadata: Metadata, end_id: int) -> list[int]:
    """The tokens before every target. The first is only read, and any others are predicted too."""
    return metadata.get("target_lead", [end_id])


def pair_batch(
    sources: Sequence[Ids], targets: Sequence[Ids], lead: Sequence[int], end_id: int, shape: Shape
) -> Batch:
    """A batch of pairs. Sources come with their special tokens, and targets without.

    A target stands between `lead` and the end token. A truncated target has no end token, so that
    the model does not learn to stop there.
    """
    length = shape.length - shape.source
    texts = [np.concatenate([lead, ids, [end_id]])[: length + 1] for ids in targets]
    text, scored = pad(texts, length + 1), sizes(texts) - 1
    return {
        "source": pad(sources, shape.source),
        "source_lengths": sizes(sources),
        "inputs": text[:, :-1],
        "targets": text[:, 1:],
        "weights": (np.arange(length) < scored[:, None]).astype(np.float32),
        "lengths": sizes(sources) + scored,
    }
