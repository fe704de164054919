"""The record: what a reader yields and a task encodes."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from seqjax.config.schema import DataConfig
from seqjax.data.sources import Skipped
from seqjax.text.tokenizer import Tokenizer

PIECE = 1 << 16
"""A longer document travels in pieces of at most this many characters, to keep memory flat."""

TEXT = ("text",)
PAIR = ("prompt", "completion")

_LAST_WORD_END = re.compile(r".*\S(?= \S)", re.DOTALL)
_LAST_LINE_END = re.compile(r".*\S(?=\s)", re.DOTALL)


class Record(NamedTuple):
    """Named texts, such as TEXT, PAIR or a chat's roles; or a piece of one long text."""

    names: tuple[str, ...]
    texts: tuple[str, ...]
    where: str
    starts: bool = True
    ends: bool = True

    @property
    def size(self) -> int:
        return sum(map(len, self.texts))


Facts = dict[str, Any]
"""What a task learns about its data. It is stored with the data, and with models trained on it."""


class Codec(Protocol):
    """A task's part in preparing data."""

    def read(self, paths: Sequence[str], data: DataConfig, skipped: Skipped) -> Iterator[Record]:
        """The records of raw files, in an order that depends on nothing else."""

    def facts(
        self, sample: Sequence[Record], names: set[str], data: DataConfig, tokenizer: Tokenizer
    ) -> Facts:
        """Given a sample of the records, and every text name that occurs in any of them."""

    def limits(self, tokenizer: Tokenizer, facts: Facts) -> dict[str, int]:
        """The columns to store, tokens first, each with one more than its largest value."""

    def encode(
        self, records: Sequence[Record], tokenizer: Tokenizer, facts: Facts
    ) -> dict[str, list[np.ndarray]]:
        """For each column, one array per record."""


def pieces(chunks: Iterable[str], where: str) -> Iterator[Record]:
    """One document, cut where tokenizers cut anyway. The cuts depend on the text alone."""
    text, starts = "", True
    for chunk in chunks:
        text, start = text + chunk, 0
        while len(text) - start > PIECE:
            span = (text, start + PIECE // 2, start + PIECE)
            boundary = _LAST_WORD_END.match(*span) or _LAST_LINE_END.match(*span)
            cut = boundary.end() if boundary else start + PIECE
            yield Record(TEXT, (text[start:cut],), where, starts, False)
            start, starts = cut, False
        text = text[start:]
    yield Record(TEXT, (text,), where, starts, True)
