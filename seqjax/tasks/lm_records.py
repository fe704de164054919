"""How language modelling stores its records.

"tokens" holds each document followed by the end token. "bytes" holds its size in UTF-8.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from seqjax.config.schema import DataConfig
from seqjax.data.documents import read_documents
from seqjax.data.records import Facts, Record
from seqjax.data.sources import Skipped
from seqjax.errors import UserError
from seqjax.text.tokenizer import Tokenizer, UnencodableText


class DocumentCodec:
    def read(self, paths: Sequence[str], data: DataConfig, skipped: Skipped) -> Iterator[Record]:
        return read_documents(paths, data, skipped)

    def facts(self, sample: Sequence[Record], names: set[str], data: DataConfig) -> Facts:
        return {}

    def limits(self, tokenizer: Tokenizer, facts: Facts) -> dict[str, int]:
        return {"tokens": tokenizer.size, "bytes": 2**32}

    def encode(
        self, records: Sequence[Record], tokenizer: Tokenizer, facts: Facts
    ) -> dict[str, list[np.ndarray]]:
        try:
            encoded = tokenizer.encode([record.texts[0] for record in records])
        except UnencodableText as error:
            raise UserError(f"{records[error.index].where}: {error}") from None
        prefix, end = np.array(tokenizer.prefix, np.int32), np.array([tokenizer.end_id], np.int32)
        return {
            "tokens": [
                np.concatenate([prefix[: len(prefix) * record.starts], ids, end[: record.ends]])
                for record, ids in zip(records, encoded, strict=True)
            ],
            "bytes": [np.array([len(record.texts[0].encode())]) for record in records],
        }
