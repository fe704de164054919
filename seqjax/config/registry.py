"""The tasks and models that a config can name. A new one is a file, and a line here.

Each is named by its import path, so that a config is checked without importing JAX.
"""

import pkgutil
from collections.abc import Iterator, Mapping
from typing import Any


class Registry(Mapping[str, Any]):
    """Names to classes, each imported when it is first asked for."""

    def __init__(self, paths: dict[str, str]):
        self.paths = paths

    def __getitem__(self, name: str) -> Any:
        return pkgutil.resolve_name(self.paths[name])

    def __contains__(self, name: object) -> bool:
        return name in self.paths

    def __iter__(self) -> Iterator[str]:
        return iter(self.paths)

    def __len__(self) -> int:
        return len(self.paths)


TASKS = Registry(
    {
        "lm": "seqjax.tasks.lm:LanguageModelling",
        "seq2seq": "seqjax.tasks.seq2seq:Seq2Seq",
        "tag-text": "seqjax.tasks.tag_text:TagText",
        "classify": "seqjax.tasks.classify:Classification",
        "label": "seqjax.tasks.label:Labelling",
        "similarity": "seqjax.tasks.similarity:Similarity",
        "retrieval": "seqjax.tasks.retrieval:Retrieval",
    }
)
LANGUAGE_MODELS = Registry(
    {
        "transformer": "seqjax.models.gpt:GPT",
        "lstm": "seqjax.models.recurrent_lm:LSTMLanguageModel",
        "rnn": "seqjax.models.recurrent_lm:SigmoidLanguageModel",
    }
)
ENCODERS = Registry(
    {
        "transformer": "seqjax.models.encoder:Encoder",
        "lstm": "seqjax.models.lstm_encoder:LSTMEncoder",
    }
)
DECODERS = Registry(
    {
        "transformer": "seqjax.models.decoder:Decoder",
        "lstm": "seqjax.models.lstm_decoder:LSTMDecoder",
    }
)
