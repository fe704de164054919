"""Looking up token embeddings on any mesh."""

import jax

from seqjax.parallel.mesh import constrain


def look_up(embedding: jax.Array, tokens: jax.Array) -> jax.Array:
    """embedding[tokens]: [batch, length, width].

    Under FSDP, each device looks up its columns for every token, and the devices exchange the
    results. That moves far less than the matrix, whose gradient then needs no reduction.
    """
    vectors = constrain(embedding[constrain(tokens, "replica", None)], "replica", None, "width")
    return constrain(vectors, "batch", None, None).astype("float32")
