"""Hugging Face's tokenizer.json."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import tokenizers

from seqjax import console, files
from seqjax.text.tokenizer import Ids, Tokenizer

_USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]")


class JsonTokenizer(Tokenizer):
    kind = "tokenizer.json"
    file_name = "tokenizer.json"

    def __init__(self, payload: bytes, end_token: str | None = None):
        super().__init__(payload)
        self._engine = _Engine(payload.decode())
        vocabulary = self._engine.vocabulary
        self._tokens = max(vocabulary.values()) + 1  # Not the count: ids may have gaps.
        candidates = (end_token, *_USUAL_END_TOKENS)
        self.end_token = next((token for token in candidates if token in vocabulary), None)
        self.end_id = vocabulary[self.end_token] if self.end_token else self._tokens
        self.size = max(self._tokens, self.end_id + 1)
        self.unknown_id = vocabulary.get("[UNK]", vocabulary.get("<unk>"))
        bare, framed = self._engine.encode(["a"])[0], self._engine.frame("a")
        self.prefix = tuple(framed[: framed.index(bare[0])]) if bare else ()

    @classmethod
    def from_file(cls, path: files.Path) -> Self:
        """Reads the file, and the settings that Hugging Face keeps beside it."""
        beside = path.parent / "tokenizer_config.json"
        settings = files.read_json(beside) if beside.exists() else {}
        tokenizer = cls(path.read_bytes(), _token_text(settings.get("eos_token")))
        if tokenizer.end_token is None:
            console.notice(
                f"{path} has no end-of-text token; id {tokenizer.end_id} is added as one."
            )
        return tokenizer

    def options(self) -> dict[str, object]:
        return {"end_token": self.end_token}

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        return [np.array(ids, np.int32) for ids in self._engine.encode(texts)]

    def decode(self, ids: Sequence[int]) -> str:
        return self._engine.decode([int(i) for i in ids if i < self._tokens])


def _token_text(entry: str | dict[str, Any] | None) -> str | None:
    return entry["content"] if isinstance(entry, dict) else entry


class _Engine:
    """The tokenizers library, never padding or truncating.

    Its 1.0 changed the interface, while transformers, often installed beside us, needs 0.x.
    """

    def __init__(self, text: str):
        engine: Any = tokenizers.Tokenizer.from_str(text)
        self._as_text: dict[str, bool] = {}
        if hasattr(engine, "compile"):
            engine.padding = engine.truncation = None
            engine = engine.compile()
            self._as_text = {"encode_special_tokens": True}
        else:
            engine.no_padding()
            engine.no_truncation()
            engine.encode_special_tokens = True
        self._engine = engine
        self.vocabulary: dict[str, int] = engine.get_vocab()

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        encoded = self._engine.encode_batch(list(texts), add_special_tokens=False, **self._as_text)
        return [encoding.ids for encoding in encoded]

    def frame(self, text: str) -> list[int]:
        """The ids with whatever special tokens the tokenizer puts around a text."""
        return self._engine.encode(text).ids

    def decode(self, ids: list[int]) -> str:
        return self._engine.decode(ids, skip_special_tokens=True)
