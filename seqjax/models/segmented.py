"""A GPT whose input has segment and tag embeddings, as Seq2SeqSharp's has."""

import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from seqjax.layers.attention import KVCache
from seqjax.layers.special_tokens import NO_SPECIAL_TOKENS, SpecialTokens
from seqjax.models.base import Cache, Params
from seqjax.models.decoding import write_history
from seqjax.ops.embedding import look_up


class SegmentedCache(NamedTuple):
    blocks: list[KVCache]
    history: jax.Array


@functools.cache
def with_segments_and_tags(model_type: Any) -> Any:
    """A subclass of a `GPT`. A token's segment and tags depend only on the tokens before it."""

    class Segmented(model_type):
        special_tokens: SpecialTokens = NO_SPECIAL_TOKENS

        @nn.compact
        def __call__(
            self,
            tokens: jax.Array,
            lengths: jax.Array | None = None,
            positions: jax.Array | None = None,
            cache: SegmentedCache | None = None,
        ) -> tuple[jax.Array, Any]:
            config, history, caches = self.config, tokens, cache.blocks if cache else None
            if positions is None:
                positions = jnp.arange(tokens.shape[1])[None]
            if cache:
                history = write_history(cache.history, tokens, positions)
            x = self.add_positions(self.embed_tokens(tokens), positions)
            if config.segments:
                table = self.table(
                    "segment_table", config.segments, "positions", config.position_std
                )
                segments = jnp.take_along_axis(self.special_tokens.segments(history), positions, 1)
                x += table[jnp.minimum(segments, config.segments - 1)]
            if config.tag_embeddings:
                vectors = look_up(nn.unbox(self.get_variable("params", "token_table")), history)
                x += self.special_tokens.tag_vectors(history, vectors, positions)
            inputs = self.attention_inputs(positions, lengths, caches=caches)
            hidden, caches = self.run_blocks(self.finish_embedding(x), inputs, caches)
            return hidden, SegmentedCache(caches, history[:, None, :, None]) if cache else None

        @nn.nowrap
        def init_cache(self, params: Params, sources: Any, batch: int, capacity: int) -> Cache:
            caches, _ = super().init_cache(params, sources, batch, capacity)
            return SegmentedCache(caches, jnp.zeros((batch, 1, capacity, 1), jnp.int32)), None

    return Segmented
