"""Exports: self-contained folders of weights, config and tokenizer, without optimizer state."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict

from seqjax import checksums, console, files
from seqjax.errors import UserError
from seqjax.storage.huggingface import exporting, peft
from seqjax.storage.huggingface.matching import as_exported, choose_family
from seqjax.storage.run_folder import (
    CHECKSUMS_FILE,
    EXPORT_FILE,
    FORMAT_VERSION,
    Description,
    check_plugins,
    read_marker,
)
from seqjax.storage.stored_model import Adapted, StoredModel
from seqjax.storage.tensors import WEIGHTS_FILE, LazyTensor, TensorFiles, onto_mesh, write_tensors
from seqjax.tasks.frozen import without_frozen

_DRAFT = ".unfinished-"
_REFERENCE_FILE = f"reference/{WEIGHTS_FILE}"


def write_export(
    description: Description,
    read_params: Callable[[], Any],
    out: files.Path,
    hugging_face: bool,
    dtype: str = "float32",
    read_reference: Callable[[], Any] | None = None,
) -> None:
    """The export is written to a temporary folder first, so that `out` never holds half a model."""
    files.require_empty(out)
    match = choose_family(description := as_exported(description)) if hugging_face else None
    # transformers expects the "format" key, and reads "pt" as its own layout.
    header = {"format": "pt" if match else "np", "tokenizer": description.tokenizer.fingerprint}
    with draft_of(out) as draft:
        if match:
            head = exporting.write_description(match, description, dtype, draft)
            params = flatten_dict(without_frozen(read_params()), sep=".")
            tensors = exporting.their_tensors(match, head, description, params)
            write_tensors(draft / WEIGHTS_FILE, tensors, dtype, header)
            write_checksums(draft)
        else:
            readers = {_REFERENCE_FILE: read_reference} if read_reference else {}
            for name, read in (readers := readers | {WEIGHTS_FILE: read_params}).items():
                files.make_folder((draft / name).parent)
                write_tensors(draft / name, _lazy(read()), dtype, header)
            description.write(draft, EXPORT_FILE, *readers)
        files.move_contents(draft, out, last="config.json" if match else EXPORT_FILE)


def write_adapter(adapted: Adapted, params: Any, out: files.Path, dtype: str) -> None:
    files.require_empty(out)
    description = as_exported(adapted.description)
    with draft_of(out) as draft:
        peft.write_adapter(description, adapted.base_model, params, dtype, draft)
        write_checksums(draft, facts=description.metadata)
        files.move_contents(draft, out, last=peft.CONFIG_FILE)


def write_checksums(folder: files.Path, **extra: Any) -> None:
    record = {"format_version": FORMAT_VERSION, "files": checksums.of_folder(folder)}
    checksums.write_sealed(folder / CHECKSUMS_FILE, record | extra)


def _lazy(params: Any) -> dict[str, LazyTensor]:
    return {
        name: LazyTensor(array.shape, functools.partial(np.asarray, array))
        for name, array in flatten_dict(params, sep=".").items()
    }


@contextlib.contextmanager
def draft_of(out: files.Path) -> Iterator[files.Path]:
    """A local folder, on the disk of `out` if it has one."""
    files.make_folder(out)
    beside = tempfile.gettempdir() if files.is_remote(out) else os.fspath(out)
    with files.explaining_writes(beside):
        if not files.is_remote(out):
            for left_by_a_kill in out.glob(f"{_DRAFT}*"):
                left_by_a_kill.rmtree()
        with tempfile.TemporaryDirectory(prefix=_DRAFT, dir=beside) as scratch:
            yield files.Path(scratch)


def open_export(folder: files.Path, origin: str) -> StoredModel:
    check_plugins(folder, EXPORT_FILE)
    description = Description.read(folder, EXPORT_FILE)
    if TensorFiles(folder).metadata.get("tokenizer") not in (
        None,
        description.tokenizer.fingerprint,
    ):
        raise UserError(f"the weights in {folder} are those of a model with another tokenizer.")
    expected = read_marker(folder / EXPORT_FILE).get("files", {})

    def read(file: str, abstract: Any) -> Any:
        if expected:
            checksums.require_intact(folder, checksums.among(expected, [file]))
        else:
            checksums.report_unchecked(folder)
        tensors = TensorFiles((folder / file).parent)
        for name, leaf in flatten_dict(abstract, sep=".").items():
            tensors.check(name, leaf.shape)
        return onto_mesh(abstract, tensors.read)

    reference = functools.partial(read, _REFERENCE_FILE) if _REFERENCE_FILE in expected else None
    return StoredModel(description, functools.partial(read, WEIGHTS_FILE), origin, reference)


def check_hugging_face_export(folder: files.Path) -> None:
    """People edit such a folder, and save over it with transformers, so a change gets a notice.

    Only weights that differ within the same size are taken for damaged. Saving them anew changes
    the size of their header.
    """
    if not files.exists(folder / CHECKSUMS_FILE):
        return
    expected, sizes = read_marker(folder / CHECKSUMS_FILE)["files"], files.sizes(folder)
    for fault in checksums.faults(folder, expected):
        name = os.path.basename(fault.path)
        if name in (WEIGHTS_FILE, peft.WEIGHTS_FILE) and sizes.get(name) == expected[name][0]:
            raise UserError(f"{fault}\nIf you changed it on purpose, remove {CHECKSUMS_FILE}.")
        console.notice(f"{fault.path} has changed since it was exported.")
