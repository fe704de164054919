"""Examples with inputs and answers, from tables or from line-aligned files."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from seqjax import console
from seqjax.config.schema import DataConfig
from seqjax.data.readers import parallel_text, tables
from seqjax.data.readers.sources import Skipped, open_sources, reading, uncompressed
from seqjax.data.readers.tables import Columns, Row
from seqjax.errors import UserError

ALIGNED: Columns = ("source line", "target line")
"""The columns of a row that comes from two line-aligned files."""

_CONTAINERS = (*tables.SUFFIXES, *tables.SPREADSHEETS, ".zip", ".tar", ".tgz")
_ROLES = {
    "test": re.compile(r"(news|dev)?(test|tst)(a|b|s|set|ing)?"),
    "valid": re.compile(r"(news)?dev|val|valid|validation"),
}


class Located(NamedTuple):
    """Files grouped by the split that their names suggest.

    If all the names suggest the same split, all the files are in `train`.
    """

    train: Sequence[str]
    valid: Sequence[str] = ()
    test: Sequence[str] = ()


def _is_table(path: str) -> bool:
    return uncompressed(path).lower().endswith(_CONTAINERS)


class _Side(str):
    """The path of one of two aligned files. `read_rows` takes any other path for a table."""


def locate(paths: Sequence[str], data: DataConfig) -> Located:
    """Finds the files that `paths` stand for.

    They are either tables, or line-aligned files in the order source, target, source, target and so
    on.
    """
    skipped = Skipped()
    found = [file for path in paths for file in parallel_text.expand(path, skipped)]
    if not found:
        raise UserError(f"there are no files in {', '.join(paths)}.")
    languages = {parallel_text.split_name(file)[1] for file in found}
    has_sides = languages & {data.source_lang.lower() or "src", data.target_lang.lower() or "tgt"}
    are_named = found == list(paths) and not has_sides
    has_tables = any(map(_is_table, found))

    groups: list[tuple[str, ...]]
    if are_named and len(found) == 2 and not has_tables and (any(languages) or not data.columns):
        console.notice(f"{found[0]} is taken as the sources, and {found[1]} as their targets.")
        groups = [tuple(map(_Side, found))]
    elif (has_tables and not has_sides) or (are_named and (data.columns or not any(languages))):
        groups, named = [], set(paths)
        for file in found:
            if _is_table(file) or file in named:
                groups.append((file,))
            else:
                skipped.add("files that are not tables", file)
    else:
        groups = [tuple(map(_Side, pair)) for pair in parallel_text.pair_up(found, data, skipped)]
    skipped.report()
    if isinstance(groups[0][0], _Side) and data.columns:
        console.notice("--columns has no effect on line-aligned files.")
    elif not isinstance(groups[0][0], _Side) and data.source_lang:
        console.notice("--source-lang and --target-lang have no effect on tables. See --columns.")
    return by_role(groups, paths)


def by_role(groups: Sequence[tuple[str, ...]], named: Sequence[str]) -> Located:
    """Sorts files into train, valid and test by their names.

    Only the part of a path that the user did not type counts: "test.de" in data/test.de, if the
    user gave data/.
    """
    roles: dict[str, list[str]] = {"train": [], "valid": [], "test": []}
    paths = set(named)
    for group in groups:
        starts = (group[0][:size] for size in range(len(group[0]), 0, -1))
        typed = next((start for start in starts if start in paths), "")
        words = re.split(r"[\W\d_]+", group[0].removeprefix(typed).lower())
        matches = (role for role, form in _ROLES.items() if any(map(form.fullmatch, words)))
        roles[next(matches, "train")] += group
    if sum(map(bool, roles.values())) == 1:
        roles = {"train": [file for group in groups for file in group]}
    if len(roles["train"]) > len(groups[0]) and not set(roles["train"]) <= paths:
        console.notice(
            f"these files are read as one set: {parallel_text.some(roles['train'], 12)}."
        )
    return Located(**roles)


def are_aligned(paths: Sequence[str]) -> bool:
    return bool(paths) and isinstance(paths[0], _Side)


def read_rows(
    paths: Sequence[str], data: DataConfig, choices: Sequence[Columns], skipped: Skipped
) -> Iterator[Row]:
    """The rows of the files that `locate` found. Blank rows of a table are left out."""
    if are_aligned(paths):
        for source, target in zip(paths[::2], paths[1::2], strict=True):
            for where, *lines in parallel_text.read_aligned(source, target, data.encoding):
                yield Row(where, ALIGNED, tuple(lines))
        return
    for table in open_sources(paths, skipped):
        if not table.named and table.suffix not in tables.SUFFIXES:
            skipped.add("files that are not tables", table.name)
            continue
        with reading(table.name):
            rows = tables.read_table(table, data.encoding, choices, skipped)
            yield from (row for row in rows if any(map(str.strip, row.cells)))
