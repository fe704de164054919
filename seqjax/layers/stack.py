"""The Transformer block, and a stack of them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from seqjax.layers.attention import CrossAttention, KeyValues, SelfAttention
from seqjax.layers.basic import PROJECTION, Layer, Norm
from seqjax.layers.feed_forward import FeedForward
from seqjax.parallel.mesh import constrain

_REMAT_POLICIES = {
    "light": jax.checkpoint_policies.save_only_these_names(PROJECTION),
    "full": jax.checkpoint_policies.nothing_saveable,
}


class View(NamedTuple):
    """What the tokens of a stack can see."""

    positions: jax.Array
    lengths: jax.Array | None = None
    """The real tokens of each row, for an encoder. None lets each token see only its past."""
    memory: jax.Array | KeyValues | None = None
    """An encoder's states, for a decoder."""
    memory_lengths: jax.Array | None = None


class Block(Layer):
    """Attention, cross-attention if there is a memory, and feed-forward, on a float32 stream."""

    @nn.compact
    def __call__(
        self, x: jax.Array, view: View, cache: KeyValues | None = None
    ) -> tuple[jax.Array, Any]:
        """With a cache, it also returns that cache and the memory's keys and values."""
        attend, remembered = self.child(SelfAttention, "attention"), None
        y, cache = attend(self.enter(x, "attention"), view.positions, view.lengths, cache)
        x = self.leave(x, y, "attention")
        if view.memory is not None:
            attend = self.child(CrossAttention, "cross")
            y, remembered = attend(self.enter(x, "cross"), view.memory, view.memory_lengths)
            x = self.leave(x, y, "cross")
        x = self.leave(x, self.child(FeedForward, "mlp")(self.enter(x, "mlp")), "mlp")
        return x, None if cache is None else (cache, remembered)

    def enter(self, x: jax.Array, branch: str) -> jax.Array:
        return self.child(Norm, f"{branch}_norm")(x) if self.model.norm_position == "pre" else x

    def leave(self, x: jax.Array, y: jax.Array, branch: str) -> jax.Array:
        x = constrain(x + self.dropout(y, self.model.dropout), "batch", None, None)
        return self.child(Norm, f"{branch}_norm")(x) if self.model.norm_position == "post" else x


def run_blocks(parent: Layer, x: jax.Array, view: View) -> jax.Array:
    """Every block in turn. Their parameters are stacked under "blocks", with layers first."""
    kernels, layers = parent.kernels, parent.model.layers
    looped = kernels.scan_layers or parent.is_initializing()
    block: Any = Block
    if kernels.remat != "none":
        # Inside a loop the compiler cannot undo the recomputation, so it needs no barrier.
        block = nn.remat(Block, policy=_REMAT_POLICIES[kernels.remat], prevent_cse=not looped)
    stack = nn.scan(
        block,
        variable_axes={"params": 0},
        split_rngs={"params": True, "dropout": True},
        in_axes=nn.broadcast,
        length=layers,
        unroll=1 if looped else layers,
        metadata_params={nn.PARTITION_NAME: "layers"},
        check_constancy_invariants=False,  # Saves tracing the block a second time.
    )
    return _finish(parent, parent.child(stack, "blocks")(x, view)[0])


def run_cached_blocks(
    parent: Layer, x: jax.Array, views: Sequence[View], cache: Sequence[KeyValues]
) -> tuple[jax.Array, list[KeyValues], list[KeyValues]]:
    """The same for decoding. Returns x, the new cache, and the memory's keys and values."""
    updated, remembered = [], []
    for index, inputs in enumerate(zip(views, cache, strict=True)):
        x, (own, memory) = parent.child(Block, f"block_{index}")(x, *inputs)
        updated.append(own)
        remembered.append(memory)
    return _finish(parent, x), updated, remembered


def _finish(parent: Layer, x: jax.Array) -> jax.Array:
    return parent.child(Norm, "final_norm")(x) if parent.model.norm_position == "pre" else x


def empty_cache(owner: Layer, rows: int, capacity: int) -> list[KeyValues]:
    model, dtype = owner.model, owner.kernels.for_cache().dtype
    shape = (rows, model.key_heads, capacity, model.head_size)
    return [
        KeyValues(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)) for _ in range(model.layers)
    ]


def for_decoding(params: dict[str, Any], dtype: Any) -> dict[str, Any]:
    """A stack's parameters as `run_cached_blocks` reads them, once for every token.

    Each block gets its own arrays, as slicing a stack would copy them. Each kernel is cast, and
    stored as "rows" [outputs, inputs], which a CPU can multiply without rearranging it.
    """

    def block(stacked: dict[str, Any], index: int) -> dict[str, Any]:
        own: dict[str, Any] = {
            k: block(v, index) if isinstance(v, dict) else v[index] for k, v in stacked.items()
        }
        return {"rows": own.pop("kernel").T.astype(dtype)} | own if "kernel" in own else own

    layers = len(jax.tree.leaves(params["blocks"])[0])
    blocks = {f"block_{index}": block(params["blocks"], index) for index in range(layers)}
    return {name: value for name, value in params.items() if name != "blocks"} | blocks


def block_flops(owner: Layer, length: int, memory_length: int = 0) -> float:
    """Per token, forward and backward. Attention counts in full, as in PaLM, nanoGPT and llm.c."""
    model = owner.model
    attention = 2 * model.width * model.head_size * (model.heads + model.key_heads)
    mlp = (3 if model.activation == "swiglu" else 2) * model.width * model.mlp_size
    weights = attention * (2 if memory_length else 1) + mlp
    return model.layers * (
        6 * weights + 12 * model.heads * model.head_size * (length + memory_length)
    )
