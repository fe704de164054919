"""Refusing an output that would replace an input, or part of a model, a run or prepared data."""

import fnmatch
import os
from collections.abc import Mapping, Sequence

from seqjax import files
from seqjax.errors import UserError

_DESCRIPTION = ("config.json", "tokenizer/*", "origin/*")
_THEIR_TOKENIZER = ("tokenizer*", "*_tokens*.json", "vocab.*", "merges.txt", "*.spm", "*.jinja")
_THEIR_SETTINGS = ("config*.json", "*_config.json", "modules.json", "1_Pooling/*")
_HUGGING_FACE = ("*.safetensors*", "seqjax_checksums.json", *_THEIR_TOKENIZER, *_THEIR_SETTINGS)
_RUN = ("run.json", "metrics.jsonl", "checkpoints/*", "evaluations/*", "tensorboard/*")

_OWNERS = (
    # What the folder is, the files that mark it, and the files that it needs.
    ("run", ("run.json", "tokenizer"), (*_RUN, *_DESCRIPTION)),
    ("online run", ("online.json",), ("online.json",)),
    ("export", ("export.json", "tokenizer"), ("export.json", "*.safetensors", *_DESCRIPTION)),
    (
        "prepared data",
        ("manifest.json", "tokenizer"),
        ("manifest.json", "*.bin", "*.crc", "tokenizer/*"),
    ),
    ("model", ("config.json", "model.safetensors"), _HUGGING_FACE),
    ("model", ("config.json", "model.safetensors.index.json"), _HUGGING_FACE),
)


def require_free(flag: str, output: str, inputs: Mapping[str, Sequence[str]]) -> None:
    """`inputs` are the paths that the command reads, by the flag that gave them."""
    if files.is_remote(output) or os.path.isfile(os.path.expanduser(output)):
        for name, paths in inputs.items():
            if any(files.same_place(output, path) for path in paths):
                raise UserError(f"{flag} would overwrite {name}. Name another file.")
    # In the hub's cache, a model's files are links that lead out of its folder.
    for path in {files.resolve(output), files.Path(files.canonical(output))}:
        for folder in path.parents:
            name = os.path.relpath(path, folder)
            for kind, markers, needed in _OWNERS:
                is_needed = any(_matches(name, pattern) for pattern in needed)
                if is_needed and all(files.exists(folder / marker) for marker in markers):
                    raise UserError(
                        f"{flag} {output} would overwrite part of the {kind} {folder}.\n"
                        "Name another place."
                    )


def _matches(name: str, pattern: str) -> bool:
    return ("/" in name) == ("/" in pattern) and fnmatch.fnmatchcase(name, pattern)
