"""How language modelling stores its records.

"tokens" holds each record, ending in the end token, and "bytes" the UTF-8 size of its scored text.
Data with prompts or chats also has "scored", a 0 or 1 for each token.

`Metadata` explains its keys "prompted", "lead", "prompt_ending" and "chat_template".
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from seqjax import console
from seqjax.config.schema import DataConfig
from seqjax.data.prepare.codec import FileCodec
from seqjax.data.prepare.corpus_statistics import CorpusStatistics
from seqjax.data.readers.documents import documents_in
from seqjax.data.readers.sources import Skipped, Source
from seqjax.data.records import PAIR, TEXT, Metadata, Record
from seqjax.errors import UserError
from seqjax.tokenizers.base import Tokenizer, UnencodableText, continuing
from seqjax.tokenizers.chat import PLAIN_TEMPLATE, ChatFormat

Runs = list[tuple[Sequence[int] | np.ndarray, bool]]
"""Runs of ids, each with whether it is scored."""


class DocumentCodec(FileCodec):
    remembered = ("line_documents", "separator")

    def read_source(self, source: Source, data: DataConfig, skipped: Skipped) -> Iterator[Record]:
        return documents_in(source, data, skipped)

    def metadata(
        self, split_stats: Mapping[str, CorpusStatistics], data: DataConfig, tokenizer: Tokenizer
    ) -> Metadata:
        names = set().union(*(stats.names for stats in split_stats.values()))
        prompted = names != set(TEXT)
        metadata: Metadata = {"prompted": prompted, "lead": int(prompted or bool(tokenizer.prefix))}
        prompts = [
            record.texts[0] for record in split_stats["train"].sample if record.names == PAIR
        ]
        marker = f" {data.separator}" if data.separator else ""
        endings = {
            marker if marker and p.endswith(marker) else p[len(p.rstrip()) :] for p in prompts
        }
        if prompts:
            metadata["prompt_ending"] = endings.pop() if len(endings) == 1 else ""
        if "assistant" in names:
            metadata["chat_template"] = tokenizer.chat_template or PLAIN_TEMPLATE
            if not tokenizer.chat_template:
                console.notice(
                    'the model has no chat template, so turns are written as "user: ...".'
                )
        return metadata

    def limits(self, tokenizer: Tokenizer, metadata: Metadata) -> dict[str, int]:
        scored = {"scored": 2} if metadata["prompted"] else {}
        return {"tokens": tokenizer.size, "bytes": 2**32} | scored

    def encode(
        self, records: Sequence[Record], tokenizer: Tokenizer, metadata: Metadata
    ) -> dict[str, list[np.ndarray]]:
        columns: dict[str, list[np.ndarray]] = {"tokens": [], "bytes": [], "scored": []}
        for record, runs in zip(records, _runs(records, tokenizer, metadata), strict=True):
            runs = [run for run in runs if len(run[0])]
            if metadata["lead"] and record.starts and runs[0][1]:
                runs.insert(0, ([tokenizer.end_id], False))
            columns["tokens"].append(np.concatenate([ids for ids, _ in runs] or [np.zeros(0, int)]))
            if metadata["prompted"]:
                columns["scored"].append(
                    np.repeat([int(s) for _, s in runs], [len(i) for i, _ in runs])
                )
            texts = zip(record.names, record.texts, strict=True)
            size = sum(len(text.encode()) for name, text in texts if name in _SCORED)
            columns["bytes"].append(np.array([size]))
        return columns


_SCORED = ("text", "completion", "assistant")


def _runs(records: Sequence[Record], tokenizer: Tokenizer, metadata: Metadata) -> Iterator[Runs]:
    plain = [(r, text) for r in records if r.names in (TEXT, PAIR) for text in _texts_to_encode(r)]
    try:
        encoded = iter(tokenizer.encode([text for _, text in plain]))
    except UnencodableText as error:
        raise UserError(f"{plain[error.index][0].where}: {error}") from None
    chat = ChatFormat(metadata["chat_template"], tokenizer) if "chat_template" in metadata else None
    for record in records:
        if chat and record.names not in (TEXT, PAIR):
            try:
                yield [
                    *chat.encode(
                        list(zip(record.names, record.texts, strict=True)), for_reply=False
                    )
                ]
            except (UserError, UnencodableText) as error:
                raise UserError(f"{record.where}: {error}") from None
        else:
            runs: Runs = [(next(encoded), record.names == TEXT)]
            if record.names == PAIR:
                joined, alone = next(encoded).tolist(), next(encoded).tolist()
                runs.append((continuing(list(runs[0][0]), joined, alone), True))
            yield [
                (tokenizer.prefix if record.starts else (), False),
                *runs,
                ([tokenizer.end_id] if record.ends else [], True),
            ]


def _texts_to_encode(record: Record) -> tuple[str, ...]:
    if record.names == PAIR:
        prompt, completion = record.texts
        return prompt, prompt + completion, completion
    return record.texts
