"""Causal self-attention, with rotary positions and the key/value cache."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from seqjax.layers.basic import Dense, Layer, Norm
from seqjax.ops.attention import causal_attention, plain_attention
from seqjax.parallel.mesh import constrain


class KeyValues(NamedTuple):
    """One layer's cache: [batch, key heads, capacity, head size], indexed by position."""

    keys: jax.Array
    values: jax.Array


def rotate(x: jax.Array, positions: jax.Array, base: float) -> jax.Array:
    """Turns feature i with feature i + size/2 of x [batch, length, heads, size], as Llama does."""
    half = x.shape[-1] // 2
    angles = positions[:, :, None, None] * base ** (-jnp.arange(half) / half)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = x[..., :half], x[..., half:]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


class SelfAttention(Layer):
    @nn.compact
    def __call__(
        self, x: jax.Array, positions: jax.Array, cache: KeyValues | None
    ) -> tuple[jax.Array, KeyValues | None]:
        """x is [batch, length, width], and positions [batch or 1, length]."""
        model = self.model
        batch, length, _ = x.shape

        def project(name: str, heads: int) -> jax.Array:
            y = self.child(Dense, name, heads * model.head_size, ("width", "heads"))(x)
            return constrain(y.reshape(batch, length, heads, -1), "batch", None, "heads", None)

        q = project("query", model.heads)
        k = project("key", model.key_heads)
        v = project("value", model.key_heads)
        if model.qk_norm:
            q = self.child(Norm, "query_norm", "head_width", True)(q)
            k = self.child(Norm, "key_norm", "head_width", True)(k)
        if model.positions == "rotary":
            q, k = rotate(q, positions, model.rotary_base), rotate(k, positions, model.rotary_base)

        if cache is None:
            mixed = causal_attention(
                q,
                k,
                v,
                self.kernels,
                lambda weights: self.dropout(weights, model.attention_dropout),
            )
        else:
            cache = KeyValues(_store(cache.keys, k, positions), _store(cache.values, v, positions))
            visible = jnp.arange(cache.keys.shape[2]) <= positions[:, :, None]
            mixed = plain_attention(q, cache.keys, cache.values, visible, self.kernels)

        mixed = mixed.reshape(batch, length, -1)
        return self.child(Dense, "output", model.width, ("heads", "width"))(mixed), cache


def _store(cached: jax.Array, new: jax.Array, positions: jax.Array) -> jax.Array:
    """Writes new [batch, length, heads, size] at each row's own first position."""

    def one_row(cached: jax.Array, new: jax.Array, start: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice_in_dim(cached, new, start, axis=1)

    return jax.vmap(one_row)(cached, new.swapaxes(1, 2).astype(cached.dtype), positions[:, 0])
