"""A Transformer encoder, from exact BERT to a modern block."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from seqjax.layers import embedding, stack
from seqjax.layers.basic import Dense, Layer


class Encoder(Layer):
    vocab_size: int
    gives_logits: bool = False
    """Whether a decoder uses the token table as its output layer."""

    @nn.compact
    def __call__(
        self, tokens: jax.Array, lengths: jax.Array, segments: jax.Array | None = None
    ) -> jax.Array:
        """Tokens [batch, length], of which `lengths` are real, to states [batch, length, width]."""
        positions = jnp.arange(tokens.shape[1])[None]
        table = embedding.token_table(self, "token_table", self.vocab_size, self.gives_logits)
        segments = jnp.zeros_like(positions) if segments is None else segments
        x = embedding.embed(self, table[tokens], positions, segments)
        return stack.run_blocks(self, x, stack.View(positions, lengths))


class Pooling(Layer):
    @nn.compact
    def __call__(self, states: jax.Array, lengths: jax.Array) -> jax.Array:
        """One vector [batch, width] for each row of an encoder's states."""
        model, lengths = self.model, jnp.maximum(lengths, 1)[:, None]
        real = (jnp.arange(states.shape[1]) < lengths)[..., None]
        if model.pooling == "mean":
            return jnp.where(real, states, 0).sum(1) / lengths
        if model.pooling == "max":
            return jnp.where(real, states, -jnp.inf).max(1)
        if model.pooling == "pooler":
            dense = self.child(Dense, "dense", model.width, ("width", "features"))
            return jnp.tanh(dense(states[:, 0]).astype(jnp.float32))
        return states[:, 0]
