"""Telling the user how texts and chats are understood, before a model learns from them."""

import itertools
import re
from collections.abc import Iterator, Sequence

from seqjax.config.schema import DataConfig
from seqjax.data.readers import token_files
from seqjax.data.readers.chats import chats_in, is_chat
from seqjax.data.readers.sources import Skipped
from seqjax.data.records import Record
from seqjax.errors import UserError
from seqjax.tokenizers.base import END_OF_TEXT, Tokenizer
from seqjax.tokenizers.chat import ChatFormat

_SHOWN_CHARACTERS = 160
_SHOWN_RUNS = 7


def reviewed(
    records: Iterator[Record],
    tokenizer: Tokenizer | None,
    data: DataConfig,
    skipped: Skipped,
) -> Iterator[Record]:
    """Notes special tokens that are spelled in the text, and what a chat template leaves out."""
    spellings = tokenizer.parsed_spellings if tokenizer else [END_OF_TEXT]
    # The separator is not text: it divides a prompt from its completion.
    spellings = [] if data.special_tokens else [s for s in spellings if s != data.separator]
    special, chat = re.compile("|".join(map(re.escape, spellings))), None
    for record in records:
        if record.details == token_files.IDS and not tokenizer:
            raise UserError(
                f"{record.where} holds token ids, so it needs the tokenizer that made them.\n"
                "Give prepare --tokenizer openai-community/gpt2, for example, or give train "
                "--config.data.tokenizer."
            )
        if count := spellings and sum(len(special.findall(text)) for text in record.texts):
            skipped.note(
                "special tokens that are spelled in the text are read as ordinary text",
                "To read them as those tokens, add --config.data.special_tokens=true.",
                record.where,
                count,
            )
        if tokenizer and tokenizer.chat_template and is_chat(record):
            chat = chat or ChatFormat(tokenizer.chat_template, tokenizer)
            for part in sorted({part for each in chats_in(record) for part in chat.ignored(each)}):
                skipped.note(
                    f"the model's chat template leaves out {part}",
                    "To train on it, start from a model whose template writes it.",
                    record.where,
                )
        yield record


def marked(tokenizer: Tokenizer, ids: Sequence[int], is_scored: Sequence[bool]) -> str:
    """A sequence as one line of text, with its scored parts in ⟦ ⟧."""
    parts = []
    for scored, run in itertools.groupby(zip(ids, is_scored, strict=True), lambda pair: pair[1]):
        text = tokenizer.decode_with_specials([int(token) for token, _ in run])
        if len(text) > _SHOWN_CHARACTERS:
            text = f"{text[: _SHOWN_CHARACTERS // 2]} ... {text[-_SHOWN_CHARACTERS // 2 :]}"
        text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
        parts.append(f"⟦{text}⟧" if scored else text)
    return "".join(parts[:_SHOWN_RUNS]) + " ..." * (len(parts) > _SHOWN_RUNS)
