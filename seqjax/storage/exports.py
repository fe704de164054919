"""Exports: self-contained folders of weights, config and tokenizer, without optimizer state."""

import os
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict

from seqjax import files
from seqjax.errors import SeqjaxError
from seqjax.storage import hf_export
from seqjax.storage.run_folder import Description
from seqjax.storage.tensors import WEIGHTS_FILE, TensorFiles, onto_mesh

EXPORT_FILE = "export.json"


def write_export(
    description: Description, read_params: Callable[[], Any], out: files.Path, hugging_face: bool
) -> None:
    """The folder is put together aside, so that `out` never holds half a model."""
    files.require_empty(out)
    family = hf_export.choose_family(description.config) if hugging_face else None
    out.mkdir(parents=True, exist_ok=True)
    beside = None if files.is_remote(out) else os.fspath(out)
    with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=beside) as scratch:
        draft = files.Path(scratch)
        if family:
            hf_export.write_description(family, description, draft)
        else:
            description.write(draft, EXPORT_FILE)
        tensors = {name: np.asarray(x) for name, x in flatten_dict(read_params(), sep=".").items()}
        if family:
            tensors = hf_export.their_tensors(family, tensors, description.tokenizer.size)
        # transformers expects the "format" key, and reads "pt" as its own layout.
        header = {
            "format": "pt" if family else "np",
            "tokenizer": description.tokenizer.fingerprint,
        }
        try:
            safetensors.numpy.save_file(tensors, os.fspath(draft / WEIGHTS_FILE), header)
        except safetensors.SafetensorError as error:
            raise SeqjaxError(f"the weights could not be written to {out}: {error}") from error
        # save_file makes the file private; give it the permissions of its neighbours.
        os.chmod(draft / WEIGHTS_FILE, os.stat(draft / "config.json").st_mode)
        files.move_contents(draft, out, last="config.json" if family else EXPORT_FILE)


def open_export(folder: files.Path) -> tuple[Description, Callable[[Any], Any]]:
    description, tensors = Description.read(folder, EXPORT_FILE), TensorFiles(folder)

    def read_params(placed: Any) -> Any:
        for name, leaf in flatten_dict(placed, sep=".").items():
            tensors.check(name, leaf.shape)
        return onto_mesh(placed, tensors.read)

    return description, read_params
