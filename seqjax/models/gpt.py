"""A decoder-only Transformer, from exact GPT-2 to a modern block."""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from seqjax.layers.attention import KeyValues
from seqjax.layers.basic import Layer, Norm, padded_rows
from seqjax.layers.stack import run_blocks, run_cached_blocks
from seqjax.parallel.mesh import constrain


class GPT(Layer):
    vocab_size: int

    @nn.compact
    def __call__(
        self,
        tokens: jax.Array,
        positions: jax.Array | None = None,
        cache: Sequence[KeyValues] | None = None,
    ) -> tuple[jax.Array, list[KeyValues] | None]:
        """Tokens [batch, length] to hidden states [batch, length, width].

        For decoding, `positions` [batch, length] say where the tokens go in `cache`.
        """
        model = self.model
        if positions is None:
            positions = jnp.arange(tokens.shape[1])[None]

        table_shape = {"vocab": padded_rows(self.vocab_size), "width": model.width}
        free_standing = model.init == "fan_in" and not model.tie_embeddings
        deviation = 1.0 if free_standing else 0.02
        x = self.normal("token_table", deviation, **table_shape)[tokens]
        if not model.tie_embeddings:
            self.normal("output_table", 0.0 if free_standing else 0.02, **table_shape)
        if model.positions == "learned":
            shape = {"positions": model.context, "width": model.width}
            x += self.normal("position_table", deviation, **shape)[positions]
        x = constrain(self.dropout(x.astype(jnp.float32), model.dropout), "batch", None, None)

        if cache is None:
            x, updated = run_blocks(self, x, positions), None
        else:
            x, updated = run_cached_blocks(self, x, positions, cache)
        return self.child(Norm, "final_norm")(x), updated

    @nn.nowrap
    def forward(self, params: dict[str, Any], *inputs: Any, **options: Any) -> Any:
        return self.apply({"params": params}, *inputs, **options)

    @nn.nowrap
    def output_table(self, params: dict[str, Any]) -> jax.Array:
        """[padded vocabulary, width]: multiplied with hidden states, it gives the logits."""
        return params["token_table" if self.model.tie_embeddings else "output_table"]

    @nn.nowrap
    def empty_cache(self, batch: int, capacity: int) -> list[KeyValues]:
        shape = (batch, self.model.key_heads, capacity, self.model.head_size)
        return [
            KeyValues(jnp.zeros(shape, self.kernels.dtype), jnp.zeros(shape, self.kernels.dtype))
            for _ in range(self.model.layers)
        ]

    @nn.nowrap
    def flops_per_token(self, length: int) -> float:
        """Forward and backward, counting attention in full, as PaLM, nanoGPT and llm.c do."""
        model = self.model
        attention = 2 * model.width * model.head_size * (model.heads + model.key_heads)
        mlp = (3 if model.activation == "swiglu" else 2) * model.width * model.mlp_size
        weights = model.layers * (attention + mlp) + model.width * self.vocab_size
        return 6 * weights + 12 * model.layers * model.heads * model.head_size * length
