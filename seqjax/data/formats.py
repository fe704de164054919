"""File formats: a byte stream as text, as lines or as rows."""

import codecs
import json
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from seqjax.data.sources import Source, seekable
from seqjax.errors import UserError, import_extra

BYTE_ORDER_MARK = "\ufeff"
JSON_LINES = (".jsonl", ".json", ".ndjson")

Row = tuple[str, dict[str, Any]]
"""Where a row stands, for messages, and its fields."""


def read_text(source: Source, encoding: str) -> Iterator[str]:
    """The file's text in chunks, with Windows line ends as plain newlines."""
    decoder = codecs.getincrementaldecoder(encoding)()
    lines, held, data = 1, "", b"?"
    while data:
        data = source.stream.read(1 << 18)
        try:
            text = held + decoder.decode(data, final=not data)
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                lines += error.object[: error.start].count(b"\n")
            raise _not_text(source, lines, encoding, str(error).split(":")[0]) from None
        if text.count("\0") > len(text) / 4:  # UTF-16 without its mark is valid UTF-8.
            raise _not_text(source, lines, encoding, "it is full of zero bytes")
        # A carriage return at the end may belong to a newline in the next chunk.
        text, held = (text[:-1], "\r") if data and text.endswith("\r") else (text, "")
        lines += text.count("\n")
        yield text.replace("\r\n", "\n")


def _not_text(source: Source, line: int, encoding: str, cause: str) -> UserError:
    return UserError(
        f"{source.name}, line {line}: this is not {encoding} text ({cause}).\n"
        "Name its encoding with --encoding (cp1252 or utf-16, for example), or save it as UTF-8."
    )


def lone_returns(where: str) -> UserError:
    return UserError(
        f"{where}: the lines end in a lone carriage return. Save the file with Unix or Windows "
        "line ends."
    )


def read_lines(source: Source, encoding: str) -> Iterator[tuple[str, str]]:
    return split_lines(read_text(source, encoding), source.name)


def split_lines(chunks: Iterable[str], name: str) -> Iterator[tuple[str, str]]:
    """Each line with where it stands. Only a newline ends a line."""
    number = 0
    unfinished: list[str] = []
    for chunk in chunks:
        *whole, rest = chunk.split("\n")
        if whole:
            whole[0] = "".join([*unfinished, whole[0]])
            unfinished = []
        unfinished.append(rest)
        for line in whole:
            number += 1
            # Files joined with cat carry a byte-order mark in the middle.
            yield f"{name}, line {number}", line.lstrip(BYTE_ORDER_MARK)
    if last := "".join(unfinished).lstrip(BYTE_ORDER_MARK):
        yield f"{name}, line {number + 1}", last


def read_json_lines(source: Source, encoding: str) -> Iterator[Row]:
    for where, line in read_lines(source, encoding):
        if line and not line.isspace():
            yield where, parse_row(where, line)


def parse_row(where: str, line: str) -> dict[str, Any]:
    form = 'JSON Lines has one whole object on each line, such as {"text": "..."}.'
    try:
        row = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = str(error).replace("line 1 column", "column")
        raise UserError(f"{where}: not valid JSON ({cause}).\n{form}") from None
    if not isinstance(row, dict):
        raise UserError(f"{where}: found a JSON {type(row).__name__}.\n{form}")
    return row


def read_parquet(source: Source, wanted: Collection[str]) -> Iterator[Row]:
    """Reads only the `wanted` columns, if it has any of them."""
    arrow = import_extra("pyarrow", "parquet", f"reading {source.name}")
    parquet = import_extra("pyarrow.parquet", "parquet", f"reading {source.name}")
    number = 0
    try:
        with seekable(source) as stream:
            table = parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            columns = [name for name in table.schema_arrow.names if name in wanted] or None
            for batch in table.iter_batches(256, columns=columns, use_threads=False):
                for row in batch.to_pylist():
                    number += 1
                    yield f"{source.name}, row {number}", row
    except (arrow.ArrowException, UnicodeError) as error:
        raise UserError(f"{source.name} is not a readable Parquet file: {error}") from error
