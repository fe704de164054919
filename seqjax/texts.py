"""Data that a Python program holds in memory."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from seqjax.arguments import wrong_type
from seqjax.errors import UserError


class Texts:
    """Stands wherever `data` or `valid` takes paths.

    Each item is a document, or a dictionary with the fields that a line of JSON Lines would have,
    such as {"prompt": ..., "completion": ...} or {"text": ..., "label": ...}.
    """

    def __init__(self, items: Iterable[str | Mapping[str, Any]]):
        if isinstance(items, str | Mapping):
            raise UserError("Texts takes a list of texts, but got one item. Put it in a list.")
        self._items = list(items)

    def _lines(self) -> Iterator[str]:
        for number, item in enumerate(self._items, 1):
            if not isinstance(item, str | Mapping):
                kind = type(item).__name__
                raise UserError(f"item {number} of Texts is a {kind}, not a text or a dictionary.")
            try:
                yield json.dumps({"text": item} if isinstance(item, str) else dict(item)) + "\n"
            except (TypeError, ValueError) as error:
                raise UserError(f"item {number} of Texts cannot be stored: {error}.") from None


@contextlib.contextmanager
def as_paths(data: Any) -> Iterator[Any]:
    """`Texts` as a temporary file, in which line n is item n. Paths pass through as they are."""
    if not isinstance(data, Texts):
        paths = data if isinstance(data, list | tuple) else ()
        are_paths = all(isinstance(path, str | os.PathLike) for path in paths)
        if not (are_paths and isinstance(data, Iterable | os.PathLike | None)):
            raise wrong_type("the data", "a path, a list of paths or seqjax.Texts", data)
        yield data
        return
    with tempfile.TemporaryDirectory(prefix="seqjax-") as folder:
        path = os.path.join(folder, "texts.jsonl")
        with open(path, "w", encoding="ascii") as file:
            file.writelines(data._lines())
        yield path
