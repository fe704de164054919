"""A decoder's attention to the states of an encoder."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from seqjax.layers.attention import Attention, AttentionInputs, KVCache
from seqjax.ops.attention import first_keys
from seqjax.ops.plain_attention import Scores


class CrossAttention(Attention):
    @nn.compact
    def __call__(  # type: ignore[override]
        self,
        x: jax.Array,
        memory: jax.Array | KVCache,
        lengths: jax.Array,
        cap: float,
        with_weights: bool,
    ) -> tuple[jax.Array, KVCache, jax.Array | None]:
        """`memory` is the encoder's states, or the keys and values that an earlier call returned.

        With those, x may have several sequences for each source, such as a beam's hypotheses. The
        last result is the attention weights [batch, length, keys], averaged over the heads.
        """
        q = self.project(x, "query", self.heads)
        by_source = q.reshape(len(lengths), -1, *q.shape[2:])
        inputs = AttentionInputs(
            jnp.arange(q.shape[1])[None], lengths, causal=False, scores=Scores(cap=cap)
        )
        if isinstance(memory, KVCache):
            cache, (k, v) = memory, (y.swapaxes(1, 2) for y in memory)
            mixed = self.attend(by_source, k, v, inputs, is_cached=True).reshape(q.shape)
        else:
            k = self.project(memory, "key", self.kv_heads)
            v = self.project(memory, "value", self.kv_heads)
            dtype = self.kernels.for_cache().dtype
            cache = KVCache(*(y.swapaxes(1, 2).astype(dtype) for y in (k, v)))
            mixed = self.attend(q, k, v, inputs, is_cached=False)
        weights = None
        if with_weights:
            weights = _mean_weights(by_source, cache.keys, lengths).reshape(*x.shape[:2], -1)
        return self.project_out(mixed, x.shape[-1]), cache, weights


def _mean_weights(q: jax.Array, keys: jax.Array, lengths: jax.Array) -> jax.Array:
    """Fused kernels do not give out their weights, so these are computed beside them."""
    keys = keys.repeat(q.shape[2] // keys.shape[1], 1).astype(jnp.float32)
    scores = jnp.einsum("bqhd,bhkd->bhqk", q * q.shape[-1] ** -0.5, keys, precision="highest")
    visible = first_keys(jnp.maximum(lengths, 1), keys.shape[2])[:, None]
    return jax.nn.softmax(scores, where=visible).mean(1)
