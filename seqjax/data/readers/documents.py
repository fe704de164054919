"""Reading documents for language models, from any format that holds them."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from seqjax import console
from seqjax.config.schema import DataConfig
from seqjax.data.readers import chats, formats, tables, token_files
from seqjax.data.readers.fields import (
    named_columns,
    note_unused,
    read_fields,
    text_field,
    text_or_number,
)
from seqjax.data.readers.sources import (
    Found,
    Skipped,
    Source,
    inner_suffix,
    list_files,
    may_be_archive,
    open_sources,
    reading,
)
from seqjax.data.readers.splits import Located, by_role
from seqjax.data.records import PAIR, TEXT, Record, pieces
from seqjax.errors import UserError
from seqjax.tokenizers.dialect import Message

_KNOWN = (".txt", ".snt", *tables.SUFFIXES)
_OTHER_FILES = f"files that are not {', '.join(_KNOWN)} or archives"
_FORMS = (
    *((name,) for name in chats.LISTS),
    PAIR,
    ("instruction", "output"),
    ("instruction", "response"),
    TEXT,
)
_FIELDS = frozenset(itertools.chain(*_FORMS, chats.INSTRUCTION, chats.AROUND))
"""Every field that bears on training."""


def locate_documents(paths: Sequence[str]) -> Located:
    """Token files in a folder count only if it has no text, which they were probably made from."""
    listed = list(list_files(paths, skipped := Skipped()))
    readable = [
        file if named else Found(file)
        for file, named in listed
        if named or inner_suffix(file) in _KNOWN or may_be_archive(file)
    ]
    tokens = [file for file, _ in listed if inner_suffix(file) == token_files.SUFFIX]
    if not (taken := readable or tokens):
        return Located(paths)
    with console.quiet():  # A corpus is expected to be many files.
        found = by_role([(file,) for file in taken], paths)
    if readable and not (found.valid or found.test):
        return Located(paths)
    for file in sorted({file for file, _ in listed} - set(taken)):
        skipped.add(_OTHER_FILES, file)
    skipped.report()
    return found


def read_documents(paths: Sequence[str], data: DataConfig, skipped: Skipped) -> Iterator[Record]:
    for source in open_sources(paths, skipped):
        yield from documents_in(source, data, skipped)


def documents_in(source: Source, data: DataConfig, skipped: Skipped) -> Iterator[Record]:
    with reading(source.name):
        for record in _read(source, data, skipped):
            is_empty = not (record.details or any(map(str.strip, record.texts)))
            if record.starts and record.ends and is_empty:
                skipped.add("empty documents", record.where)
            else:
                yield record


def _read(source: Source, data: DataConfig, skipped: Skipped) -> Iterator[Record]:
    if not source.named and source.suffix not in _KNOWN:
        skipped.add(_OTHER_FILES, source.name)
    elif source.suffix == token_files.SUFFIX:
        yield from token_files.read_tokens(source)
    elif source.suffix in tables.SUFFIXES:
        if len(columns := named_columns(data)) > 2:
            raise UserError(
                "--columns takes one field of text, or two: the prompt and the completion."
            )
        forms, others = [columns] if columns else _FORMS, tuple(sorted(_FIELDS))
        for where, row in read_fields(source, data.encoding, forms, others, skipped):
            yield from _from_row(where, row, columns, skipped)
    else:
        if data.columns:
            skipped.note("--columns has no effect on text files", "", source.name)
        rest = formats.read_text(source, data.encoding)
        first = next(rest).lstrip(formats.BYTE_ORDER_MARK)
        chunks = itertools.chain([first], rest)
        if data.separator and data.separator in first:
            yield from _separated(formats.split_lines(chunks, source.name), data.separator)
        elif source.suffix == ".snt" or data.line_documents:
            for where, line in formats.split_lines(chunks, source.name):
                yield from pieces([line], where)
        else:
            yield from pieces(chunks, source.name)


def _separated(lines: Iterable[tuple[str, str]], separator: str) -> Iterator[Record]:
    for where, line in lines:
        question, found, answer = line.partition(separator)
        if separator in answer:
            cause = " Its lines end in a lone carriage return." if "\r" in line else ""
            raise UserError(
                f"{where}: {separator} occurs more than once, so the answer's start is unclear."
                f'{cause}\nGive one pair to a line, or use JSON Lines: "prompt" and "completion".'
            )
        if found:
            yield Record(PAIR, (f"{question.strip()} {separator}", f" {answer.strip()}"), where)
        elif line.strip():
            raise UserError(
                f'{where}: expected "question {separator} answer", as on other lines, but found no '
                f"{separator}.\nMend the line or, if this is plain text, add "
                "--config.data.separator="
            )


def _from_row(
    where: str, row: dict[str, Any], columns: tuple[str, ...], skipped: Skipped
) -> Iterable[Record]:
    form = columns or _form_of(row)
    if messages := _messages_of(where, row, form, is_named=bool(columns)):
        chat = chats.chat_of(where, row, messages)
        if not chat.replies:
            raise UserError(
                f'{where}: no message has the role "assistant" (without "weight": 0), so nothing '
                "can be learned."
            )
        records = [chats.as_record(chat, where)]
        form += chats.AROUND[1:]  # A "system" that is used is among the texts.
        form += chats.INSTRUCTION if form[0] == "instruction" and not columns else ()
    elif len(form) == 2:
        records = [Record(PAIR, tuple(text_or_number(where, row, name) for name in form), where)]
    else:
        records = list(pieces([text_field(where, row, form[0])], where))
    if unused := sorted(_FIELDS.intersection(row).difference(form, TEXT)):
        note_unused(where, row, unused, records[0].texts, skipped)
    return records


def _form_of(row: dict[str, Any]) -> tuple[str, ...]:
    """The fields that are read. If the row has half of a form, the other half will be missed."""
    if row.get("messages") is not None:
        return ("messages",)
    if all(name in row for name in PAIR):
        return PAIR
    if "text" in row:
        return TEXT
    whole = (form for form in _FORMS if all(row.get(name) is not None for name in form))
    halves = (form for form in _FORMS if len(form) == 2 and not row.keys().isdisjoint(form))
    return next(itertools.chain(whole, halves), TEXT)


def _messages_of(
    where: str, row: dict[str, Any], form: tuple[str, ...], is_named: bool
) -> list[Message]:
    """No messages, if the row is a document or a plain prompt and completion."""
    has_list = any(isinstance(row.get(name), list) for name in form)
    if len(form) == 1:
        is_chat = has_list or (form[0] in chats.LISTS and not is_named)
        return chats.messages_in(where, row, form[0]) if is_chat else []
    if form[0] == "instruction" and not is_named:
        prompt = chats.instruction_in(where, row)
    elif has_list:
        prompt = chats.unscored(chats.messages_in(where, row, form[0], "user"))
    else:
        return []
    return prompt + chats.messages_in(where, row, form[1], "assistant")
