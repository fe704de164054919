"""Tokens that give a text structure: [SEP] between segments, and tags such as <X> ... </X>."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np


class SpecialTokens(NamedTuple):
    """The ids of each kind."""

    separators: tuple[int, ...] = ()
    opening: tuple[int, ...] = ()
    closing: tuple[int, ...] = ()

    @classmethod
    def of(cls, metadata: Mapping[str, Any]) -> Self:
        return cls(*map(tuple, metadata.get("marks", ())))

    def segments(self, tokens: jax.Array) -> jax.Array:
        """For tokens [batch, length], the number of separators before each."""
        is_separator = _among(tokens, self.separators)
        return jnp.cumsum(is_separator, 1) - is_separator

    def tag_vectors(
        self, tokens: jax.Array, vectors: jax.Array, positions: jax.Array | None = None
    ) -> jax.Array:
        """For each ordinary token, the sum of the `vectors` of the tags that are open there.

        `positions` [batch or 1, length] picks some of the tokens.
        """
        opens, closes = _among(tokens, self.opening), _among(tokens, self.closing)
        depth, places = jnp.cumsum(opens - closes, 1), jnp.arange(tokens.shape[1])
        positions = places[None] if positions is None else positions
        # [batch, token, tag]: a tag is open until the depth first falls below its own.
        is_earlier = places <= positions[:, :, None]
        lowest = jax.lax.cummin(jnp.where(is_earlier, depth[:, None], len(places)), 2, reverse=True)
        is_ordinary = jnp.take_along_axis(opens + closes == 0, positions, 1)[..., None]
        applies = is_earlier & (lowest >= depth[:, None]) & (opens[:, None] > 0) & is_ordinary
        return jnp.matmul(applies.astype(vectors.dtype), vectors, precision="highest")


NO_SPECIAL_TOKENS = SpecialTokens()


def _among(tokens: jax.Array, ids: tuple[int, ...]) -> jax.Array:
    return jnp.isin(tokens, np.array(ids, np.int32)).astype(jnp.int32)
