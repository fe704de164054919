"""The Transformer block, and a stack of them."""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax

from seqjax.layers.attention import KeyValues, SelfAttention
from seqjax.layers.basic import PROJECTION, Layer, Norm
from seqjax.layers.feed_forward import FeedForward
from seqjax.parallel.mesh import constrain

_REMAT_POLICIES = {
    "light": jax.checkpoint_policies.save_only_these_names(PROJECTION),
    "full": jax.checkpoint_policies.nothing_saveable,
}


class Block(Layer):
    """Pre-norm attention and feed-forward, each added to a float32 residual stream."""

    @nn.compact
    def __call__(
        self, x: jax.Array, positions: jax.Array, cache: KeyValues | None = None
    ) -> tuple[jax.Array, KeyValues | None]:
        normed = self.child(Norm, "attention_norm")(x)
        mixed, cache = self.child(SelfAttention, "attention")(normed, positions, cache)
        x = constrain(x + self.dropout(mixed, self.model.dropout), "batch", None, None)
        fed = self.child(FeedForward, "mlp")(self.child(Norm, "mlp_norm")(x))
        return constrain(x + self.dropout(fed, self.model.dropout), "batch", None, None), cache


def run_blocks(parent: Layer, x: jax.Array, positions: jax.Array) -> jax.Array:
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
    return parent.child(stack, "blocks")(x, positions)[0]


def run_cached_blocks(
    parent: Layer, x: jax.Array, positions: jax.Array, cache: Sequence[KeyValues]
) -> tuple[jax.Array, list[KeyValues]]:
    """The same for decoding, on parameters from `unstack_blocks`."""
    updated = []
    for index, layer_cache in enumerate(cache):
        x, layer_cache = parent.child(Block, f"block_{index}")(x, positions, layer_cache)
        updated.append(layer_cache)
    return x, updated


def unstack_blocks(params: dict[str, Any]) -> dict[str, Any]:
    """Gives each block its own arrays. Slicing a stack would copy every weight for every token."""
    stacked = params["blocks"]
    layers = len(jax.tree.leaves(stacked)[0])
    blocks = {f"block_{i}": jax.tree.map(lambda x, i=i: x[i], stacked) for i in range(layers)}
    return {name: value for name, value in params.items() if name != "blocks"} | blocks
