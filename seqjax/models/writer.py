"""What a model offers if it writes text a token at a time."""

from typing import Any

import flax.linen as nn
import jax

from seqjax.layers.basic import Layer

Params = dict[str, Any]
"""Plain nested dictionaries of arrays."""


Cache = tuple[Any, Any]
"""Arrays with a row for each text that is being written, and arrays with one for each source.

A source's texts, such as the paths of a beam, lie side by side.
"""


class Writer(Layer):
    vocab_size: int

    @nn.nowrap
    def output_table(self, params: Params) -> jax.Array:
        """[padded vocabulary, width]: multiplied with hidden states, it gives the logits."""
        raise NotImplementedError

    @nn.nowrap
    def for_decoding(self, params: Params) -> Params:
        """The parameters as `start` and `extend` take them."""
        raise NotImplementedError

    @nn.nowrap
    def start(self, params: Params, sources: Any, rows: int, capacity: int) -> Cache:
        """A cache with room for `capacity` tokens in each row."""
        raise NotImplementedError

    @nn.nowrap
    def extend(
        self, params: Params, cache: Cache, tokens: jax.Array, positions: jax.Array
    ) -> tuple[jax.Array, Cache]:
        """Reads tokens [rows, length] into their `positions`, and gives their hidden states."""
        raise NotImplementedError
