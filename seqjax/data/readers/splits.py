"""The one rule by which the names of files and folders give their splits."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from seqjax import console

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


def role_of(name: str) -> str:
    words = re.split(r"[\W\d_]+", name.lower())
    return next((role for role, form in _ROLES.items() if any(map(form.fullmatch, words))), "train")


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
        roles[role_of(group[0].removeprefix(typed))] += group
    if sum(map(bool, roles.values())) == 1:
        roles = {"train": [file for group in groups for file in group]}
    if len(roles["train"]) > len(groups[0]) and not set(roles["train"]) <= paths:
        console.notice(f"these files are read as one set: {some(roles['train'])}.")
    return Located(**roles)


def some(paths: Sequence[str], most: int = 12) -> str:
    """The first `most` paths, for a message."""
    listed = ", ".join(paths[:most])
    return f"{listed} and {len(paths) - most:,} more" if len(paths) > most else listed
