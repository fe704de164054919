"""Queries with their documents: from PaddleRec's vector lines, lines of text, or tables."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from seqjax.config.schema import DataConfig
from seqjax.data.readers import formats, tables
from seqjax.data.readers.sources import Skipped, Source
from seqjax.data.readers.tables import Columns, Line, Row
from seqjax.errors import UserError

_JUDGEMENTS = ("label", "score")
_COLUMNS: Sequence[Columns] = (
    ("query", "positive", "negative"),
    ("query", "positive"),
    *(
        (*pair, *judgement)
        for pair in (("query", "document"), ("text1", "text2"))
        for judgement in (("label",), ("score",), ())
    ),
    ("source", "target"),
)
_NO_NUMBER = re.compile(r"[^-+.,0-9eE ]")


class Query(NamedTuple):
    where: str
    texts: tuple[str, ...]
    """The query, its positive, and any negatives. A vector is its comma-separated numbers."""
    are_vectors: bool = False
    names: tuple[str, ...] = ()
    """The instance id and the content, if the line has them."""


def read_queries(source: Source, data: DataConfig, skipped: Skipped) -> Iterator[Query]:
    choices = [tuple(map(str.strip, data.columns.split(",")))] if data.columns else _COLUMNS
    if source.suffix != ".tsv" and source.suffix in tables.SUFFIXES:
        yield from _from_rows(tables.read_table(source, data.encoding, choices, skipped), skipped)
        return
    filled = (line for line in formats.read_lines(source, data.encoding) if line[1].strip(" \t\r,"))
    if not (first := next(filled, None)):
        return
    lines, cells = itertools.chain([first], filled), split_cells(first[1])
    if _is_vector(cells[-1]):
        yield from _vector_lines(lines, cells, data.vector_width)
    elif source.suffix == ".tsv" or data.columns or cells[0].casefold() in ("query", "text1"):
        yield from _from_rows(tables.read_delimited(lines, source, choices, skipped), skipped)
    else:
        for where, line in lines:
            if len(texts := split_cells(line)) < 2 or not all(texts):
                raise UserError(
                    f"{where}: expected a query, its positive and any negatives, with a tab "
                    "between them."
                )
            yield Query(where, texts)


def split_cells(line: str) -> tuple[str, ...]:
    return tuple(cell.strip() for cell in line.rstrip().split("\t"))


def _is_vector(cell: str) -> bool:
    """Whether most of a cell's values are numbers.

    A vector with a few bad values or the wrong separator still counts, so that the user gets an
    error about the vector.
    """
    values = re.split(r"[,;]", cell[:1000].replace('"', ""))
    numbers = sum(formats.finite(value) is not None for value in values)
    return len(values) > 1 and 2 * numbers > len(values)


def without_names(cells: Sequence[str]) -> tuple[str, ...]:
    """The vectors of a line, without the instance id and content fields that may come first."""
    return tuple(cells if len(cells) < 3 or _is_vector(cells[0]) else cells[2:])


def _vector_lines(lines: Iterable[Line], first: Sequence[str], width: int) -> Iterator[Query]:
    start = len(first) - len(without_names(first))
    expected = f"{width:,} are expected (data.vector_width)"
    if not width:
        width = first[-1].rstrip(",").count(",") + 1
        expected = f"the last on the first line has {width:,}"
    for where, line in lines:
        cells = split_cells(line)
        if len(vectors := tuple(cell.rstrip(",") for cell in cells[start:])) < 2:
            leading = "an id, a content, " if start else ""
            raise UserError(
                f"{where}: expected {leading}a query and its positive, "
                f"with a tab between them, but found {len(cells)} field(s)."
            )
        for number, vector in enumerate(vectors, start + 1):
            if _NO_NUMBER.search(vector):
                value = next(filter(_NO_NUMBER.search, vector.split(",")))
                raise UserError(
                    f'{where}: field {number} holds "{value[:40]}", which is no number.'
                )
            if (found := vector.count(",") + 1) != width:
                raise UserError(f"{where}: field {number} has {found:,} numbers, but {expected}.")
        yield Query(where, vectors, are_vectors=True, names=cells[:start])


def _from_rows(rows: Iterable[Row], skipped: Skipped) -> Iterator[Query]:
    """Turns the rows of a table into queries.

    In a table with a label or score column, each document graded above 0 is a positive. Its
    negatives are the documents with a lower grade for the same query.
    """
    judged: dict[str, list[tuple[float, str, str]]] = {}
    for where, columns, cells in rows:
        if len(columns) < 2:
            raise UserError("--columns should name a query, its positive and any negatives.")
        query, document, *others = (cell.strip() for cell in cells)
        if not (query and document):
            if any(map(str.strip, cells)):
                skipped.add("rows without a query or a document", where)
        elif len(columns) != 3 or columns[2].casefold() not in _JUDGEMENTS:
            yield Query(where, (query, document, *filter(None, others)))
        elif (grade := formats.finite(others[0])) is None:
            raise UserError(f'{where}: the {columns[2]} "{others[0][:40]}" is no number.')
        else:
            judged.setdefault(query, []).append((grade, document, where))
    for query, documents in judged.items():
        for grade, document, where in documents:
            worse = [other for lower, other, _ in documents if lower < grade]
            if grade > 0:
                yield Query(where, (query, document, *worse))
        if max(documents)[0] <= 0:
            skipped.add("queries without a document judged above 0", documents[0][2])
