"""The output layer and its loss, a chunk of tokens at a time.

The logits of a batch are the largest array of a training step, so they never exist all at once.
`hidden` is [batch, length, width], and `table` is [rows, width], where rows past `vocab_size`
only pad the table to a size that shards and multiplies well.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from seqjax.ops.kernels import Kernels
from seqjax.ops.products import contract
from seqjax.parallel.mesh import constrain, local_size


def logits(hidden: jax.Array, table: jax.Array, vocab_size: int, kernels: Kernels) -> jax.Array:
    """[batch, length, rows] in float32. Padding rows take no probability."""
    batch, length, width = hidden.shape
    scores = contract("td,vd->tv", hidden.reshape(-1, width), table, kernels)
    scores = constrain(scores.reshape(batch, length, -1), "batch", None, "vocab")
    return jnp.where(jnp.arange(len(table)) < vocab_size, scores, -jnp.inf)


def token_scores(
    hidden: jax.Array, table: jax.Array, targets: jax.Array, vocab_size: int, kernels: Kernels
) -> tuple[jax.Array, jax.Array]:
    """Each target's log-probability, and whether it is the likeliest token: [batch, length]."""

    def one_chunk(chunk: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        scores = logits(chunk[0], table, vocab_size, kernels)
        return _pick(scores, chunk[1]) - jax.nn.logsumexp(scores, -1), scores.argmax(-1) == chunk[1]

    log_probs, is_best = jax.lax.map(one_chunk, _chunks(kernels, hidden, targets))
    return _join(log_probs, targets.shape[1]), _join(is_best, targets.shape[1])


@functools.partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def summed_loss(
    hidden: jax.Array,
    table: jax.Array,
    targets: jax.Array,
    weights: jax.Array,
    vocab_size: int,
    kernels: Kernels,
) -> jax.Array:
    """The weighted sum of the targets' cross-entropies, differentiable in `hidden` and `table`."""
    return -(token_scores(hidden, table, targets, vocab_size, kernels)[0] * weights).sum()


def _loss_and_gradients(
    hidden: jax.Array,
    table: jax.Array,
    targets: jax.Array,
    weights: jax.Array,
    vocab_size: int,
    kernels: Kernels,
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    """Takes each chunk's gradient while its logits are at hand, so nothing is recomputed."""
    narrow_table = table.astype(kernels.dtype)

    def one_chunk(table_grad: jax.Array, chunk: tuple[jax.Array, ...]) -> tuple[jax.Array, Any]:
        hidden, targets, weights = chunk
        scores = logits(hidden, narrow_table, vocab_size, kernels)
        log_total = jax.nn.logsumexp(scores, -1)
        loss = ((log_total - _pick(scores, targets)) * weights).sum()
        error = jnp.exp(scores - log_total[..., None]) - _is_target(scores, targets)
        error = (error * weights[..., None]).reshape(-1, len(table))
        table_grad += contract("tv,td->vd", error, hidden.reshape(len(error), -1), kernels)
        hidden_grad = contract("tv,vd->td", error, narrow_table, kernels).reshape(hidden.shape)
        return table_grad, (loss, hidden_grad.astype(hidden.dtype))

    chunks = _chunks(kernels, hidden, targets, weights)
    table_grad, (losses, hidden_grad) = jax.lax.scan(one_chunk, jnp.zeros_like(table), chunks)
    return losses.sum(), (_join(hidden_grad, targets.shape[1]), table_grad)


def _scale_gradients(
    vocab_size: int, kernels: Kernels, gradients: tuple[jax.Array, jax.Array], scale: jax.Array
) -> tuple[jax.Array | None, ...]:
    return *((scale * grad).astype(grad.dtype) for grad in gradients), None, None


summed_loss.defvjp(_loss_and_gradients, _scale_gradients)


def _is_target(scores: jax.Array, targets: jax.Array) -> jax.Array:
    return jnp.arange(scores.shape[-1]) == targets[..., None]


def _pick(scores: jax.Array, targets: jax.Array) -> jax.Array:
    # A sum rather than a gather, which would collect a vocabulary that is split among devices.
    return jnp.where(_is_target(scores, targets), scores, 0).sum(-1)


def _chunks(kernels: Kernels, *arrays: jax.Array) -> tuple[jax.Array, ...]:
    """[batch, length, ...] as [chunks, batch, part, ...]. No mesh axis splits the length."""
    batch, length = arrays[0].shape[:2]
    fewest = min(length, -(-local_size(batch, "batch") * length // kernels.loss_chunk))
    count = min(range(fewest, 2 * fewest), key=lambda count: -length % count)

    def cut(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, 0), (0, -length % count)] + [(0, 0)] * (x.ndim - 2))
        return x.reshape(batch, count, -1, *x.shape[2:]).swapaxes(0, 1)

    return tuple(map(cut, arrays))


def _join(chunks: jax.Array, length: int) -> jax.Array:
    return chunks.swapaxes(0, 1).reshape(chunks.shape[1], -1, *chunks.shape[3:])[:, :length]
