"""The encoder-decoder Transformer."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from seqjax.layers import embedding, stack
from seqjax.layers.attention import KeyValues
from seqjax.layers.basic import Layer
from seqjax.models.encoder import Encoder
from seqjax.models.writer import Cache, Params, Writer


class Decoder(Layer):
    @nn.compact
    def __call__(
        self,
        vectors: jax.Array,
        positions: jax.Array,
        memory: jax.Array | Sequence[KeyValues],
        lengths: jax.Array,
        cache: Sequence[KeyValues] | None = None,
    ) -> Any:
        """Token vectors [batch, length, width] to hidden states, given the encoder's `memory`."""
        x = embedding.embed(self, vectors, positions)
        if cache is None:
            assert isinstance(memory, jax.Array)
            return stack.run_blocks(self, x, stack.View(positions, None, memory, lengths))
        memories = [memory] * len(cache) if isinstance(memory, jax.Array) else memory
        views = [stack.View(positions, None, each, lengths) for each in memories]
        return stack.run_cached_blocks(self, x, views, cache)


class EncoderDecoder(Writer):
    """Its parameters are "encoder", "decoder", and any table that is not the encoder's."""

    source_vocab_size: int = 0
    """0 if both sides share one vocabulary, and so one table."""

    @nn.compact
    def __call__(
        self, source: jax.Array, lengths: jax.Array, tokens: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The states of the encoder, and those of the decoder after each of `tokens`."""
        tied = self.model.tie_embeddings
        memory = self.encoder(name="encoder")(source, lengths)
        if self.source_vocab_size:
            embedding.token_table(self, "token_table", self.vocab_size, gives_logits=tied)
        if not tied:
            embedding.output_table(self, self.vocab_size)
        vectors = self.target_table(nn.unbox(self.variables["params"]))[tokens]
        positions = jnp.arange(tokens.shape[1])[None]
        return memory, self.decoder(name="decoder")(vectors, positions, memory, lengths)

    @nn.nowrap
    def encoder(self, **place: Any) -> Encoder:
        gives_logits = self.model.tie_embeddings and not self.source_vocab_size
        size = self.source_vocab_size or self.vocab_size
        return Encoder(self.model, self.kernels, size, gives_logits, **place)

    @nn.nowrap
    def decoder(self, **place: Any) -> Decoder:
        layers = self.model.decoder_layers or self.model.layers
        return Decoder(dataclasses.replace(self.model, layers=layers), self.kernels, **place)

    @nn.nowrap
    def target_table(self, params: Params) -> jax.Array:
        return (params if self.source_vocab_size else params["encoder"])["token_table"]

    @nn.nowrap
    def output_table(self, params: Params) -> jax.Array:
        return self.target_table(params) if self.model.tie_embeddings else params["output_table"]

    @nn.nowrap
    def flops_per_token(self, length: int) -> float:
        """The mean over a source and a target of `length` tokens each."""
        reading = stack.block_flops(self, length)
        writing = stack.block_flops(self.decoder(parent=None), length, length)
        return (reading + writing + 6 * self.model.width * self.vocab_size) / 2

    @nn.nowrap
    def for_decoding(self, params: Params) -> Params:
        return params | {"decoder": stack.for_decoding(params["decoder"], self.kernels.dtype)}

    @nn.nowrap
    def start(self, params: Params, sources: Any, rows: int, capacity: int) -> Cache:
        """`sources` are tokens [rows, length] and their lengths."""
        memory = self.encoder(parent=None).forward(params["encoder"], *sources)
        own = stack.empty_cache(self.decoder(parent=None), rows, capacity)
        return own, (memory, sources[1])

    @nn.nowrap
    def extend(
        self, params: Params, cache: Cache, tokens: jax.Array, positions: jax.Array
    ) -> tuple[jax.Array, Cache]:
        """The first call turns the encoder's states into each layer's keys and values."""
        vectors, (own, (memory, lengths)) = self.target_table(params)[tokens], cache
        hidden, own, memory = self.decoder(parent=None).forward(
            params["decoder"], vectors, positions, memory, lengths, own
        )
        return hidden, (own, (memory, lengths))
