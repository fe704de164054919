"""The first pass over raw files. It gathers statistics, and finds errors before writing."""

import collections
import hashlib
import heapq
import json
import random
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from seqjax import console
from seqjax.data.records import PAIR, TEXT, Record
from seqjax.errors import UserError
from seqjax.tokenizers.chat import PLAIN_TEMPLATE
from seqjax.tokenizers.words import split_words

SAMPLE_CHARACTERS = 10_000_000
"""A tokenizer is trained on about this many characters, sampled from the whole input."""

_RECORD_OVERHEAD = 50  # Keeps a sample of very short records from filling the memory.


@dataclass
class LabelCount:
    first: str
    count: int = 0


class CorpusStatistics:
    """Sizes, a digest and a seeded sample of a stream of records."""

    def __init__(
        self, records: Iterable[Record], seed: int, kinds: Collection[str] = (), version: int = 2
    ):
        """`kinds` are the kinds of tokenizer to train.

        "word" and "char" need more than a sample. `version` is the format version whose digest is
        wanted: that of version 1 cannot be computed in parallel.
        """
        self.documents = self.characters = self.longest = 0
        self.names: set[str] = set()
        self.alphabet: set[str] = set()
        self.words: dict[str, collections.Counter[str]] = collections.defaultdict(
            collections.Counter
        )
        """Word counts for each text field, such as "source" or "target"."""
        self.labels: dict[str, dict[str, LabelCount]] = {}
        """For each label column, how often each value occurs and where it first does."""
        self._digest, self._document_size = hashlib.sha256(), 0
        draw = random.Random(seed).random
        # A min-heap of the records that drew the highest random numbers so far.
        reservoir: list[tuple[float, int, Record]] = []
        sampled = document_size = 0

        with console.progress(
            "reading", total=None, shown=not isinstance(records, Sequence)
        ) as show:
            for number, record in enumerate(records):
                self._digest.update(_as_bytes(record) if version == 1 else record_digest(record))
                for name, text in zip(record.names, record.texts, strict=True):
                    if "word" in kinds:
                        self.words[name].update(split_words(text))
                    if "char" in kinds:
                        # A chat's roles become text too, in the form "role: text".
                        self.alphabet.update(text, "" if name in TEXT + PAIR else f"{name}: \n")
                if "char" in kinds and record.details:
                    self.alphabet.update(record.details, PLAIN_TEMPLATE, "user: \n")
                if record.labels:
                    self._count_labels(record)
                size = record.size
                document_size = size if record.starts else document_size + size
                self.longest = max(self.longest, document_size)
                self.documents += record.ends
                self.characters += size
                self.names.update(record.names)

                heapq.heappush(reservoir, (draw(), number, record))
                sampled += size + _RECORD_OVERHEAD
                while sampled > SAMPLE_CHARACTERS and len(reservoir) > 1:
                    sampled -= heapq.heappop(reservoir)[2].size + _RECORD_OVERHEAD
                if number % 256 == 0:
                    show(0, f"{console.abbreviate(self.characters)} characters")

        self.sample = [record for _, _, record in sorted(reservoir)]

    def add_documents(self, sizes: np.ndarray, ends: np.ndarray, digests: np.ndarray) -> None:
        """Counts records of plain text that a worker has read. They add nothing to the sample."""
        totals = self._document_size + np.cumsum(sizes)
        bounds = np.concatenate([[0], totals[ends], totals[-1:]])
        self._document_size = int(bounds[-1] - bounds[-2])
        self.longest = max(self.longest, int(np.diff(bounds).max()))
        self.documents += int(ends.sum())
        self.characters += int(sizes.sum())
        self.names.update(TEXT)
        self._digest.update(digests.tobytes())

    def _count_labels(self, record: Record) -> None:
        for name, values in record.labels:
            seen = self.labels.setdefault(name, {})
            for value in values:
                seen.setdefault(value, LabelCount(record.where)).count += 1

    def summary(self) -> dict[str, int | str]:
        digest = self._digest.hexdigest()[:16]
        return {"documents": self.documents, "characters": self.characters, "digest": digest}


def record_digest(record: Record) -> bytes:
    return hashlib.sha256(_as_bytes(record)).digest()[:8]


def _as_bytes(record: Record) -> bytes:
    named = zip(record.names, record.texts, strict=True)
    parts = [part for name, text in named for part in (f"{name} {len(text)} {record.ends} ", text)]
    if record.labels:
        parts.append(json.dumps(record.labels, ensure_ascii=False))
    return _utf8("".join([*parts, record.details]), record.where)


def _utf8(text: str, where: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise UserError(
            f"{where}: {text[error.start]!a} is half of a surrogate pair, not a character.\n"
            "Mend or remove it."
        ) from None
