"""Causal attention: cuDNN on a GPU, splash on a TPU, and two products anywhere.

Queries are [batch, length, heads, size]. Keys and values may have fewer heads, each shared by a
group of query heads.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from seqjax.ops.kernels import Kernels
from seqjax.ops.products import product
from seqjax.parallel.mesh import is_partitioned, spec

_SPLASH_UNIT = 128


def causal_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    kernels: Kernels,
    dropout: Callable[[jax.Array], jax.Array] | None = None,
) -> jax.Array:
    if kernels.attention == "plain":
        causal = jnp.tri(q.shape[1], dtype=bool)[None]
        return plain_attention(q, k.swapaxes(1, 2), v.swapaxes(1, 2), causal, kernels, dropout)
    kernel: Callable[..., jax.Array] = _cudnn
    if kernels.attention == "splash":
        kernel = functools.partial(_splash, interpret=kernels.platform != "tpu")
    if is_partitioned():
        # The compiler cannot split a fused kernel, so each device runs it on its rows and heads.
        split = spec("batch", None, "heads", None)
        kernel = jax.shard_map(kernel, in_specs=split, out_specs=split, check_vma=False)
    return kernel(*(x.astype(kernels.dtype) for x in (q, k, v)))


def plain_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    visible: jax.Array,
    kernels: Kernels,
    dropout: Callable[[jax.Array], jax.Array] | None = None,
) -> jax.Array:
    """Keys and values are [batch, heads, keys, size] here; `visible` is [batch, length, keys]."""
    batch, length, heads, size = q.shape
    key_heads, keys = k.shape[1:3]
    # A group's query heads are stacked along the length, so that its keys are not repeated.
    q = (q * size**-0.5).swapaxes(1, 2).reshape(batch, key_heads, -1, size)
    scores = product("bhqd,bhkd->bhqk", q, k, kernels).reshape(batch, heads, length, keys)
    weights = jax.nn.softmax(jnp.where(visible[:, None], scores.astype(jnp.float32), -1e30))
    if dropout:
        weights = dropout(weights)
    mixed = product("bhqk,bhkd->bhqd", weights.reshape(batch, key_heads, -1, keys), v, kernels)
    return mixed.reshape(batch, heads, length, size).swapaxes(1, 2)


def _cudnn(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn")


def _splash(q: jax.Array, k: jax.Array, v: jax.Array, interpret: bool) -> jax.Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, length, heads, size = q.shape
    # Padding comes after the real tokens, where a causal mask hides it.
    padded = length + -length % _SPLASH_UNIT
    block = next(block for block in (512, 256, _SPLASH_UNIT) if padded % block == 0)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([splash.CausalMask((padded, padded))] * heads),
        block_sizes=splash.BlockSizes(
            block_q=block,
            block_kv=block,
            block_q_dkv=block,
            block_kv_dkv=block,
            use_fused_bwd_kernel=True,
        ),
        interpret=interpret,
    )
    padding = ((0, 0), (0, 0), (0, padded - length), (0, 0))
    inputs = (jnp.pad(x.swapaxes(1, 2), padding) for x in (q * size**-0.5, k, v))
    mixed: jax.Array = jax.vmap(kernel)(*inputs)
    return mixed[:, :, :length].swapaxes(1, 2)
