"""A SentencePiece model whose pieces get their ids from a vocabulary beside it, as in OPUS-MT."""

import base64
import json
import re
from collections.abc import Sequence
from typing import Self

import numpy as np
import sentencepiece

from seqjax.tokenizers.base import END_SPELLING, Ids, Tokenizer, cores

_LANGUAGE_CODE = re.compile(r">>.+?<<")  # At the start of a source, it names the target's language.


class MappedPieceTokenizer(Tokenizer):
    kind = "mapped-pieces"
    file_name = "pieces.json"

    def __init__(self, payload: bytes, size: int = 0):
        super().__init__(payload)
        stored = json.loads(payload)
        self._processor = sentencepiece.SentencePieceProcessor()
        self._processor.LoadFromSerializedProto(base64.b64decode(stored["model"]))
        self._ids: dict[str, int] = stored["vocabulary"]
        self._pieces = {token_id: piece for piece, token_id in self._ids.items()}
        self.end_id, self.unknown_id = self._ids["</s>"], self._ids["<unk>"]
        self.size = max(size, max(self._pieces) + 1)
        self.special_spellings = [name for name in ("</s>", "<unk>", "<pad>") if name in self._ids]

    @classmethod
    def of(cls, model: bytes, vocabulary: dict[str, int], size: int = 0) -> Self:
        stored = {"model": base64.b64encode(model).decode(), "vocabulary": vocabulary}
        return cls(json.dumps(stored).encode(), size)

    def options(self) -> dict[str, object]:
        return {"size": self.size}

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        codes = [[found[0]] if (found := _LANGUAGE_CODE.match(text)) else [] for text in texts]
        rests = [text.removeprefix("".join(code)) for text, code in zip(texts, codes, strict=True)]
        pieces = self._processor.encode(rests, out_type=str, num_threads=cores())
        return [
            np.array([self._ids.get(piece, self.unknown_id) for piece in code + rest], np.int32)
            for code, rest in zip(codes, pieces, strict=True)
        ]

    def spell(self, token_id: int) -> str:
        return self._pieces.get(token_id, END_SPELLING)

    def decode(self, ids: Sequence[int]) -> str:
        pieces = (self._pieces.get(int(token_id), "") for token_id in ids)
        text = "".join(piece for piece in pieces if piece not in self.special_spellings)
        return text.replace("\u2581", " ").removeprefix(" ")
