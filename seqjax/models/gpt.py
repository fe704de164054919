"""A decoder-only Transformer, from exact GPT-2 to a modern block."""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from seqjax.layers import embedding, stack
from seqjax.layers.attention import KeyValues
from seqjax.models.writer import Cache, Params, Writer


class GPT(Writer):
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
        if positions is None:
            positions = jnp.arange(tokens.shape[1])[None]
        tied = self.model.tie_embeddings
        table = embedding.token_table(self, "token_table", self.vocab_size, gives_logits=tied)
        if not tied:
            embedding.output_table(self, self.vocab_size)
        x, view = embedding.embed(self, table[tokens], positions), stack.View(positions)
        if cache is None:
            return stack.run_blocks(self, x, view), None
        return stack.run_cached_blocks(self, x, [view] * len(cache), cache)[:2]

    @nn.nowrap
    def output_table(self, params: Params) -> jax.Array:
        return params["token_table" if self.model.tie_embeddings else "output_table"]

    @nn.nowrap
    def flops_per_token(self, length: int) -> float:
        return stack.block_flops(self, length) + 6 * self.model.width * self.vocab_size

    @nn.nowrap
    def for_decoding(self, params: Params) -> Params:
        return stack.for_decoding(params, self.kernels.dtype)

    @nn.nowrap
    def start(self, params: Params, sources: Any, rows: int, capacity: int) -> Cache:
        return stack.empty_cache(self, rows, capacity), None

    @nn.nowrap
    def extend(
        self, params: Params, cache: Cache, tokens: jax.Array, positions: jax.Array
    ) -> tuple[jax.Array, Cache]:
        hidden, own = self.forward(params, tokens, positions, cache[0])
        return hidden, (own, None)
