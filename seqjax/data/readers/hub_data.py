"""Data sets on the Hugging Face hub: OWNER/NAME, or OWNER/NAME:FOLDER for one of its subsets."""

import os

from seqjax.data.readers import tables
from seqjax.data.readers.sources import inner_suffix
from seqjax.errors import UserError
from seqjax.tokenizers import hub

_DATA = (*tables.SUFFIXES, ".txt", ".snt", ".conll", ".conllu", ".tmx", ".bin", ".tar", ".zip")
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst")


def local_path(path: str) -> str:
    """The path itself, or the folder to which the data set that it names is downloaded."""
    name, _, subset = path.partition(":")
    if not hub.is_hub_id(name) or inner_suffix(name) in _DATA:
        return path
    start = f"{subset.strip('/')}/" if subset else ""
    root = hub.download(name, [f"{start}*{suffix}" for suffix in _DATA + _COMPRESSED], "dataset")
    if ".." in start.split("/") or not (os.path.isdir(root / start) and os.listdir(root / start)):
        where = f"its folder {subset}" if subset else "it"
        raise UserError(
            f"the data set {name} has no files of data in {where}. Its loading script, if it has "
            "one, is never run."
        )
    return os.fspath(root / start)
