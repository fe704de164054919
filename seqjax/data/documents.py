"""Reading documents for language models, from any format that holds them."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from seqjax.config.schema import DataConfig
from seqjax.data import formats
from seqjax.data.records import TEXT, Record, pieces
from seqjax.data.sources import Skipped, Source, open_sources, reading
from seqjax.errors import UserError

_JSON_LINES = (".jsonl", ".json", ".ndjson")
_KNOWN = (".txt", ".snt", ".parquet", *_JSON_LINES)
_TABLES = (".csv", ".tsv", ".xlsx")


def read_documents(paths: Sequence[str], data: DataConfig, skipped: Skipped) -> Iterator[Record]:
    for source in open_sources(paths, skipped):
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
            'Parquet.\nSave it as JSON Lines with a "text" field.'
        )
    elif source.suffix == ".parquet":
        for where, row in formats.read_parquet(source, columns or TEXT):
            yield from _from_row(where, row, columns)
    elif source.suffix in _JSON_LINES:
        for where, row in formats.read_json_lines(source, data.encoding):
            yield from _from_row(where, row, columns)
    elif source.suffix == ".snt" or data.line_documents:
        for where, line in formats.read_lines(source, data.encoding):
            yield from pieces([line], where)
    else:
        chunks = formats.read_text(source, data.encoding)
        first = next(chunks).lstrip(formats.BYTE_ORDER_MARK)
        yield from pieces(itertools.chain([first], chunks), source.name)


def _from_row(where: str, row: dict[str, Any], columns: tuple[str, ...]) -> Iterator[Record]:
    if len(columns) > 1:
        raise UserError(f"--columns takes the one field that holds the text, but got {columns}.")
    yield from pieces([_field(where, row, (columns or TEXT)[0])], where)


def _field(where: str, row: dict[str, Any], name: str) -> str:
    """A field's text, as it would be read from a file of its own."""
    if name not in row:
        raise UserError(
            f'{where}: there is no "{name}" field; found {", ".join(row) or "none"}.\n'
            "Name the field to read with --columns."
        )
    text = row[name]
    if not isinstance(text, str):
        found = "null" if text is None else f"of type {type(text).__name__}"
        raise UserError(
            f'{where}: "{name}" should be text, but is {found}. Mend or remove the row.'
        )
    return text.replace("\r\n", "\n").lstrip(formats.BYTE_ORDER_MARK)
