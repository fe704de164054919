"""Reading safetensors files onto a mesh."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from flax.traverse_util import flatten_dict, unflatten_dict

from seqjax import files
from seqjax.errors import UserError

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"


class TensorFiles:
    """The tensors of a folder's model.safetensors, or of the shards that its index lists."""

    def __init__(self, folder: files.Path, respell: Callable[[str], str] = str):
        """`respell` turns a stored name into the one that it is asked for by."""
        if files.is_remote(folder):
            raise UserError(
                f"the weights of {folder} can be read only from a local disk. Copy them here:\n"
                f"gcloud storage cp --recursive {folder} ."
            )
        self.folder = folder
        names = [WEIGHTS_FILE]
        if not (folder / WEIGHTS_FILE).exists():
            if not (folder / INDEX_FILE).exists():
                raise UserError(
                    f"{folder} has no {WEIGHTS_FILE}. seqjax never loads pickled weights such as "
                    "pytorch_model.bin; save the model again with a recent transformers."
                )
            listed = files.read_json(folder / INDEX_FILE).get("weight_map", {}).values()
            names = sorted({os.path.basename(name) for name in listed})
        self._readers: dict[str, Any] = {}
        self.metadata: dict[str, str] = {}
        for name in names:
            try:
                reader = safetensors.safe_open(os.fspath(folder / name), "numpy")
            except (safetensors.SafetensorError, OSError) as error:
                raise UserError(
                    f"{folder / name} is missing or damaged: {error}.\nDownload or copy it again."
                ) from error
            self.metadata |= reader.metadata() or {}
            self._readers |= dict.fromkeys(reader.keys(), reader)
        self._stored = {respell(name): name for name in self._readers}
        self.names = set(self._stored)

    def check(self, name: str, shape: Sequence[int]) -> None:
        if name not in self.names:
            raise UserError(f"{self.folder} lacks the tensor {name}, which config.json calls for.")
        header = self._readers[self._stored[name]].get_slice(self._stored[name])
        if list(header.get_shape()) != list(shape):
            raise UserError(
                f"the tensor {name} in {self.folder} has the shape {list(header.get_shape())}, but "
                f"config.json calls for {list(shape)}."
            )
        if header.get_dtype() not in ("F64", "F32", "F16", "BF16"):
            raise UserError(
                f"the tensor {name} in {self.folder} is of type {header.get_dtype()}. Quantized "
                "weights cannot be loaded."
            )

    def read(self, name: str) -> np.ndarray:
        return self._readers[self._stored[name]].get_tensor(self._stored[name])


def onto_mesh(abstract: Any, read: Callable[[str], np.ndarray]) -> Any:
    """Reads one parameter at a time, by dotted name. Each device receives only its own part."""
    params = {}
    for name, leaf in flatten_dict(abstract, sep=".").items():
        whole = read(name).astype(leaf.dtype, copy=False)
        if not np.isfinite(whole).all():
            raise UserError(
                f"the weight {name} is not finite, so the model's run had diverged.\n"
                "Use an earlier checkpoint of that run."
            )
        params[name] = jax.make_array_from_callback(leaf.shape, leaf.sharding, whole.__getitem__)
    return unflatten_dict(params, sep=".")


def first_non_finite(params: Any) -> str | None:
    """The dotted name of a parameter on the devices that holds a NaN or an infinity, if any."""
    are_finite = jax.device_get(_are_finite(flatten_dict(params, sep=".")))
    return next((name for name, is_finite in are_finite.items() if not is_finite), None)


@jax.jit
def _are_finite(arrays: dict[str, jax.Array]) -> dict[str, jax.Array]:
    return {name: jnp.isfinite(array).all() for name, array in arrays.items()}
