"""Reading documents for language models, from any format that holds them."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from seqjax.config.schema import DataConfig
from seqjax.data.readers import formats, tables
from seqjax.data.readers.sources import Skipped, Source, open_sources, reading
from seqjax.data.records import PAIR, TEXT, Record, pieces
from seqjax.errors import UserError

_KNOWN = (".txt", ".snt", ".parquet", *formats.JSON_LINES)
_TABLES = (".csv", ".tsv", *tables.SPREADSHEETS)
_FIELDS = (*TEXT, *PAIR, "messages")


def read_documents(paths: Sequence[str], data: DataConfig, skipped: Skipped) -> Iterator[Record]:
    for source in open_sources(paths, skipped):
        yield from documents_in(source, data, skipped)


def documents_in(source: Source, data: DataConfig, skipped: Skipped) -> Iterator[Record]:
    with reading(source.name):
        for record in _read(source, data, skipped):
            if record.starts and record.ends and not any(map(str.strip, record.texts)):
                skipped.add("empty documents", record.where)
            else:
                yield record


def _read(source: Source, data: DataConfig, skipped: Skipped) -> Iterator[Record]:
    columns = tuple(name.strip() for name in data.columns.split(",")) if data.columns else ()
    if not source.named and source.suffix not in _KNOWN:
        skipped.add(f"files that are not {', '.join(_KNOWN)} or archives", source.name)
    elif source.suffix in _TABLES:
        raise UserError(
            f"{source.name} is a table, and language models read .txt, .snt, JSON Lines and "
            'Parquet.\nSave it as JSON Lines, with "text" or with "prompt" and "completion".'
        )
    elif source.suffix == ".parquet":
        for where, row in formats.read_parquet(source, columns or _FIELDS):
            yield from _from_row(where, row, columns)
    elif source.suffix in formats.JSON_LINES:
        for where, row in formats.read_json_lines(source, data.encoding):
            yield from _from_row(where, row, columns)
    else:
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


def _from_row(where: str, row: dict[str, Any], columns: tuple[str, ...]) -> Iterator[Record]:
    if len(columns) > 2:
        raise UserError("--columns takes one field of text, or two: the prompt and the completion.")
    row = _respelled(row, columns or _FIELDS)
    if not columns:
        if row.get("messages") is not None:
            columns = ("messages",)
        else:
            # A "prompt" without a "completion", or the reverse, is ignored if the row has "text".
            # Otherwise the row is read as a pair, so that the missing field is reported.
            halves = sum(name in row for name in PAIR)
            columns = PAIR if halves == 2 or (halves and "text" not in row) else TEXT
    if len(columns) == 2:
        yield Record(PAIR, tuple(text_field(where, row, name) for name in columns), where)
    elif isinstance(row.get(columns[0]), list):
        roles, texts = zip(*read_messages(where, row[columns[0]]), strict=True)
        if "assistant" not in roles:
            raise UserError(
                f'{where}: no message has the role "assistant", so nothing can be learned.'
            )
        yield Record(roles, texts, where)
    else:
        yield from pieces([text_field(where, row, columns[0])], where)


def _respelled(row: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """Renames fields that match one of `names` but for case or spaces, such as "Text".

    A field is not renamed if the row already has a field with the exact name.
    """
    missing = {formats.field_key(name): name for name in names if name not in row}
    return {missing.pop(formats.field_key(key), key): value for key, value in row.items()}


def read_messages(where: str, messages: Any) -> list[tuple[str, str]]:
    if not (messages and isinstance(messages, list) and all(isinstance(m, dict) for m in messages)):
        raise UserError(f'{where}: "messages" must be a list of {{"role": ..., "content": ...}}.')
    return [
        (
            text_field(f"{where}, message {n}", m, "role", ""),
            text_field(f"{where}, message {n}", m, "content", ""),
        )
        for n, m in enumerate(messages, 1)
    ]


def text_field(
    where: str,
    row: dict[str, Any],
    name: str,
    remedy: str = ", or name other fields with --columns",
) -> str:
    """A field's text, with line ends and byte-order marks treated as in a text file."""
    if name not in row:
        found = ", ".join(key[:40] for key in itertools.islice(row, 20)) or "none"
        raise UserError(f'{where}: there is no "{name}" field; found {found}.\nAdd it{remedy}.')
    text = row[name]
    if not isinstance(text, str):
        found = "null" if text is None else f"of type {type(text).__name__}"
        raise UserError(
            f'{where}: "{name}" should be text, but is {found}. Mend or remove the row.'
        )
    return text.replace("\r\n", "\n").lstrip(formats.BYTE_ORDER_MARK)
