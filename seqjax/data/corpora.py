"""Examples with inputs and answers, from tables or from line-aligned files."""

import os
import re
from collections.abc import Iterator, Sequence

from seqjax import console
from seqjax.config.schema import DataConfig
from seqjax.data import parallel_text, tables
from seqjax.data.codec import Located
from seqjax.data.sources import Skipped, open_sources, reading, uncompressed
from seqjax.data.tables import Columns, Row
from seqjax.errors import UserError

ALIGNED: Columns = ("source line", "target line")
"""The columns of a row that comes from two line-aligned files."""

_CONTAINERS = (*tables.SUFFIXES, *tables.SPREADSHEETS, ".zip", ".tar", ".tgz")


def _is_table(path: str) -> bool:
    return uncompressed(path).lower().endswith(_CONTAINERS)


def locate(paths: Sequence[str], data: DataConfig, wants_valid: bool) -> Located:
    """Tables, or else aligned files as source, target, source, target..."""
    skipped = Skipped()
    found = [parallel_text.expand(path, skipped) for path in paths]
    everything = [file for files in found for file in files]
    languages = {parallel_text.split_name(file)[1] for file in everything}
    wanted = {data.source_lang.lower() or "src", data.target_lang.lower() or "tgt"}
    are_named = everything == list(paths) and not languages & wanted
    two_sides = are_named and len(paths) == 2 and not (data.source_lang and any(languages))
    if two_sides and not any(map(_is_table, paths)) and not data.columns:
        console.notice(f"{paths[0]} is taken as the sources, and {paths[1]} as their targets.")
        return Located([_Side(path) for path in paths])
    if are_named and (data.columns or not any(languages)):
        return Located(paths)  # Tab-separated text, whatever its name.

    groups: list[tuple[str, ...]]
    if any(map(_is_table, everything)) and not languages & wanted:
        groups = [(file,) for file in everything if _is_table(file) or file in paths]
        for file in (file for file in everything if (file,) not in groups):
            skipped.add("files that are not tables", file)
    elif everything:
        groups = [
            tuple(map(_Side, pair)) for pair in parallel_text.pair_up(everything, data, skipped)
        ]
    else:
        raise UserError(f"there are no files in {', '.join(paths)}.")
    skipped.report()
    return by_role(groups, paths, wants_valid)


class _Side(str):
    """The path of one of two aligned files."""


def by_role(groups: Sequence[tuple[str, ...]], named: Sequence[str], wants_valid: bool) -> Located:
    """A folder often holds validation and test files too. Those are not trained on."""

    def role(group: tuple[str, ...]) -> str:
        folder = next((path for path in named if group[0].startswith(os.path.join(path, ""))), None)
        words = (
            set(re.split(r"[\W\d_]+", os.path.relpath(group[0], folder).lower()))
            if folder
            else set()
        )
        return (
            "test"
            if "test" in words
            else "valid"
            if words & {"val", "valid", "validation", "dev"}
            else "train"
        )

    roles = {
        name: [file for group in groups if role(group) == name for file in group]
        for name in ("train", "valid", "test")
    }
    if sum(map(bool, roles.values())) == 1:
        return Located([file for group in groups for file in group])
    if not roles["train"]:
        raise UserError(
            f"{', '.join(named)} holds both validation and test files. Name the ones that you mean."
        )
    valid = roles["valid"] if wants_valid else []
    if valid:
        console.notice(f"going by their names, these files are for validation: {', '.join(valid)}.")
    if unused := roles["test"] + roles["valid"][len(valid) :]:
        console.notice(f"going by their names, these files are left out: {', '.join(unused)}.")
    return Located(roles["train"], valid)


def read_rows(
    paths: Sequence[str], data: DataConfig, choices: Sequence[Columns], skipped: Skipped
) -> Iterator[Row]:
    """The rows of what `locate` found. A table's blank rows are left out."""
    if paths and isinstance(paths[0], _Side):
        for source, target in zip(paths[::2], paths[1::2], strict=True):
            for where, *lines in parallel_text.read_aligned(source, target, data.encoding):
                yield Row(where, ALIGNED, tuple(lines))
        return
    for table in open_sources(paths, skipped):
        if not table.named and table.suffix not in tables.SUFFIXES:
            skipped.add("files that are not tables", table.name)
            continue
        with reading(table.name):
            rows = tables.read_table(table, data.encoding, choices)
            yield from (row for row in rows if any(map(str.strip, row.cells)))
