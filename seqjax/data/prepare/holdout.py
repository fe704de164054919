"""The seeded validation split."""

import bisect
import random
from collections.abc import Iterable, Iterator

import numpy as np

from seqjax import console
from seqjax.data.prepare.corpus_statistics import CorpusStatistics
from seqjax.data.records import TEXT, Record
from seqjax.data.shards import Encoded

_USUAL_SHARE = 0.05
_MOST_CHARACTERS = 20_000_000  # On OpenWebText this is 0.05%, the share that nanoGPT holds out.
_FEWEST_CHARACTERS = 1000


class HoldOut:
    def __init__(self, stats: CorpusStatistics, share: float, seed: int):
        """A negative `share` asks for the default: 5% of the text, up to 20 million characters."""
        if share < 0:
            share = min(_USUAL_SHARE, _MOST_CHARACTERS / stats.characters)
            if stats.characters < _FEWEST_CHARACTERS:
                console.notice("the text is too short to hold any out. Give --valid to validate.")
                share = 0
        self._share, self._characters = share, stats.characters
        self._rng = random.Random(f"validation {seed}")
        few_or_long = stats.documents * share < 1 or stats.longest > stats.characters / 10
        self.documents: list[int] | None = None
        """The sorted numbers of the held-out documents, or None if passages are held out."""
        if not (share and few_or_long and stats.names == set(TEXT) and not stats.labels):
            count = min(max(1, round(stats.documents * share)), stats.documents - 1) if share else 0
            self.documents = sorted(self._rng.sample(range(stats.documents), count))

    def split(self, records: Iterable[Record]) -> Iterator[tuple[str, Record]]:
        """Yields each record with its split, "train" or "valid"."""
        if self.documents is None:
            return _stretches(records, self._characters, self._share, self._rng)
        return _documents(records, set(self.documents))

    def split_encoded(self, chunks: Iterable[Encoded]) -> Iterator[tuple[str, Encoded]]:
        """The same for records that are encoded already. It needs whole `documents`."""
        chosen, before = np.array([*(self.documents or ()), np.iinfo(np.int64).max]), 0
        for chunk in chunks:
            numbers = before + np.cumsum(chunk.ends) - chunk.ends
            is_held = chosen[np.searchsorted(chosen, numbers)] == numbers
            before += int(chunk.ends.sum())
            yield "train", chunk.where(~is_held)
            yield "valid", chunk.where(is_held)


def _documents(records: Iterable[Record], chosen: set[int]) -> Iterator[tuple[str, Record]]:
    number = 0
    for record in records:
        yield "valid" if number in chosen else "train", record
        number += record.ends


def _stretches(
    records: Iterable[Record], characters: int, share: float, rng: random.Random
) -> Iterator[tuple[str, Record]]:
    """Cuts up to 16 stretches out of a few long documents. Each part becomes a document."""
    count = max(1, min(16, int(characters * share) // 4096))
    region = characters // count
    length = min(max(1, round(region * share)), region - 1)
    cuts: list[int] = []  # Text after an odd number of cuts is held out.
    for index in range(count):
        start = index * region + 1 + rng.randrange(region - length)
        cuts += [start, start + length]

    position = 0
    for record in records:
        text, starts = record.texts[0], record.starts
        while text:
            passed = bisect.bisect_right(cuts, position)
            to_cut = cuts[passed] - position if passed < len(cuts) else len(text) + 1
            part, text = text[:to_cut], text[to_cut:]
            starts = starts or (passed > 0 and cuts[passed - 1] == position)
            ends = record.ends or len(part) == to_cut
            yield (
                "valid" if passed % 2 else "train",
                record._replace(texts=(part,), starts=starts, ends=ends),
            )
            position += len(part)
