"""Reading chosen columns from CSV, TSV, JSON Lines and Parquet."""

import csv
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from seqjax.data import formats
from seqjax.data.sources import Source
from seqjax.errors import UserError

SUFFIXES = (".csv", ".tsv", ".parquet", *formats.JSON_LINES)
SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")

Columns = tuple[str, ...]
"""Names in a header, or numbers from 1 for a file without one."""

csv.field_size_limit(1 << 24)


class Row(NamedTuple):
    where: str
    columns: Columns
    cells: tuple[str, ...]
    """All empty for a blank row."""


def read_table(source: Source, encoding: str, choices: Sequence[Columns]) -> Iterator[Row]:
    """The first of `choices` that the file has. Text under any other name is read as TSV."""
    if source.suffix in SPREADSHEETS:
        raise UserError(f"{source.name} is a spreadsheet. Save it as CSV in UTF-8.")
    if source.suffix == ".parquet":
        return _by_key(formats.read_parquet(source, ()), choices)
    lines = formats.read_lines(source, encoding)
    if source.suffix in formats.JSON_LINES:
        rows = (
            (where, formats.parse_row(where, line) if line.strip() else None)
            for where, line in lines
        )
        return _by_key(rows, choices)
    return _delimited(lines, source, choices)


def is_numbered(columns: Columns) -> bool:
    return all(name.isascii() and name.isdecimal() for name in columns)


def _find(names: Iterable[str], choices: Sequence[Columns]) -> tuple[Columns, list[int]] | None:
    """Names match whatever their case and the spaces around them."""
    known = [name.strip().casefold() for name in names]
    for columns in choices:
        if all(known.count(name.casefold()) == 1 for name in columns):
            return columns, [known.index(name.casefold()) for name in columns]
    return None


def _missing(
    where: str, found: Iterable[str], choices: Sequence[Columns], has_header: bool
) -> UserError:
    names = [name.strip() for name in found]
    wanted = " or ".join(f'"{",".join(columns)}"' for columns in choices)
    listed = ", ".join(f'"{name[:40]}"' for name in names[:20])
    example = ",".join(names[: len(choices[0])])
    is_apt = all(names) and len(set(names)) >= len(choices[0]) and len(example) < 60
    remedy = f"Name yours with --columns, in that order{f': --columns {example}' * is_apt}."
    if has_header:
        numbers = ",".join(str(n + 1) for n in range(len(choices[0])))
        remedy += f" If the first line is no header, number them: --columns {numbers}."
        remedy += " Remove any title above the header."
    return UserError(
        f"{where}: expected the columns {wanted}, once each, but found {listed}.\n{remedy}"
    )


def _by_key(
    rows: Iterable[tuple[str, dict[str, Any] | None]], choices: Sequence[Columns]
) -> Iterator[Row]:
    for where, row in rows:
        if row is None:
            yield Row(where, choices[0], ("",) * len(choices[0]))
            continue
        if not (found := _find(row, choices)):
            raise _missing(where, row, choices, has_header=False)
        values = list(row.values())
        yield Row(
            where,
            found[0],
            tuple(_cell(where, name, values[n]) for name, n in zip(*found, strict=True)),
        )


def _cell(where: str, name: str, value: Any) -> str:
    if isinstance(value, str):
        return value.replace("\r\n", "\n")
    if value is None or value != value:  # pandas writes a missing value as NaN.
        return ""
    if isinstance(value, int | float):
        return json.dumps(value).removesuffix(".0")
    raise UserError(
        f'{where}: "{name}" should be text or a number, but is of type {type(value).__name__}.'
    )


def _delimited(
    lines: Iterator[tuple[str, str]], source: Source, choices: Sequence[Columns]
) -> Iterator[Row]:
    if source.suffix == ".csv":  # Excel's "CSV (Macintosh)" ends its lines in a carriage return.
        lines = ((where, part) for where, line in lines for part in line.split("\r"))
    lines = itertools.dropwhile(lambda line: not line[1].strip(" \t,;"), lines)
    if not (first := next(lines, None)):
        return
    where, numbered = first[0], is_numbered(choices[0])
    if "\r" in first[1].strip():
        raise formats.lone_returns(where)

    def pick(header: list[str]) -> tuple[Columns, list[int]] | None:
        return _find([str(n + 1) for n in range(len(header))] if numbered else header, choices)

    # Spreadsheets write semicolons in many countries. Only one separator gives the wanted columns.
    separators = ",;\t" if source.suffix == ".csv" else "\t"
    headers = {s: next(csv.reader([first[1]], delimiter=s)) for s in separators}
    separator = max(headers, key=lambda s: (pick(headers[s]) is not None, len(headers[s])))
    rows = _split(itertools.chain([first], lines), separator, source)
    where, header = head = next(rows)
    if not (found := pick(header)):
        if numbered:
            raise UserError(
                f"{where}: --columns asks for {','.join(choices[0])}, but the columns here are 1 "
                f"to {len(header)}."
            )
        raise _missing(where, header, choices, has_header=True)
    columns, places = found
    for where, cells in itertools.chain([head] * numbered, rows):
        if not any(map(str.strip, cells)):
            cells = [""] * len(header)
        elif len(cells) <= max(places) or len(cells) > len(header):
            raise UserError(
                f"{where}: found {len(cells)} cell(s), but the first row has {len(header)}.\n"
                f"Mend the row. A cell that holds {separator!r} or a line break needs quotes, in "
                "a .csv file."
            )
        yield Row(where, columns, tuple(cells[place] for place in places))


def _split(
    lines: Iterator[tuple[str, str]], separator: str, source: Source
) -> Iterator[tuple[str, list[str]]]:
    if source.suffix != ".csv":
        yield from _tab_separated(lines)
        return
    places: list[str] = []  # Of the lines of the row that is being read.

    def feed() -> Iterator[str]:
        for where, line in lines:
            places.append(where)
            yield f"{line}\n"

    try:
        for cells in csv.reader(feed(), delimiter=separator, strict=True, skipinitialspace=True):
            yield places[0], cells
            places.clear()
    except csv.Error as error:
        raise UserError(
            f"{places[0]}: this is not valid CSV ({error}).\nLook for a quote that is not closed, "
            'or one inside a quoted cell that is not doubled ("").'
        ) from None


def _tab_separated(lines: Iterator[tuple[str, str]]) -> Iterator[tuple[str, list[str]]]:
    """A line is a row. Corpora leave quotes as they are, so only a spreadsheet's are undone."""
    all_quoted = None
    for where, line in lines:
        cells = line.split("\t")
        quoted = [
            len(cell) > 1 and cell[0] == cell[-1] == '"' and '"' not in cell[1:-1].replace('""', "")
            for cell in cells
        ]
        all_quoted = all(quoted) if all_quoted is None else all_quoted
        yield (
            where,
            [
                cell[1:-1].replace('""', '"')
                if is_quoted and (all_quoted or '""' in cell)
                else cell
                for cell, is_quoted in zip(cells, quoted, strict=True)
            ],
        )
