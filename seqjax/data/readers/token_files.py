"""The files of token ids that nanoGPT and llm.c train on.

Such a file is one long document. Its ids travel as text, a character for each, so that they are
counted, held out and stored as any other document is.
"""

from collections.abc import Iterator

import numpy as np

from seqjax.data.readers.sources import Source
from seqjax.data.records import TEXT, Record, pieces
from seqjax.errors import UserError
from seqjax.tokenizers.characters import code_points

SUFFIX = ".bin"
IDS = "token ids"
"""The `details` of such a record."""

_FIRST = 0x10000  # The character of id 0. From there on, none is a space or a surrogate.
_MOST_IDS = 0x110000 - _FIRST
_HEADER_BYTES = 1024
_LLM_C = {20240520: "<u2", 20240801: "<u4"}  # By the number that its header starts with.


def read_tokens(source: Source) -> Iterator[Record]:
    for record in pieces(_chunks(source), source.name):
        yield Record(TEXT, record.texts, source.name, record.starts, record.ends, details=IDS)


def ids_of(record: Record) -> np.ndarray:
    return code_points(record.texts[0]).astype(np.int32) - _FIRST


def _chunks(source: Source) -> Iterator[str]:
    data, kind, promised, count = source.stream.read(_HEADER_BYTES), "<u2", None, 0
    if len(data) == _HEADER_BYTES and (header := np.frombuffer(data, "<i4"))[0] in _LLM_C:
        data, kind, promised = source.stream.read(_HEADER_BYTES), _LLM_C[header[0]], header[2]
    while data:
        if (
            len(data) % np.dtype(kind).itemsize
            or (ids := np.frombuffer(data, kind)).max() >= _MOST_IDS
        ):
            raise UserError(
                f"{source.name} is cut short, or is not a token file of nanoGPT (uint16) or llm.c."
            )
        count += len(ids)
        yield (ids.astype("<u4") + _FIRST).tobytes().decode("utf-32-le")
        data = source.stream.read(1 << 18)
    if promised not in (None, count):
        raise UserError(
            f"{source.name} has {count:,} tokens, but its header says {promised:,}. Fetch it again."
        )
