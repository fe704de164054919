"""A model as decoding sees it: a few compiled functions over a cache."""

import functools
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from seqjax.ops.kernels import Kernels
from seqjax.parallel.mesh import constrain

Cache = tuple[Any, Any]
"""Arrays with a row for each text, and arrays with one for each source.

Those of a text that have four axes are [texts, heads, capacity, size], and grow with it.
"""


class Writer(Protocol):
    """What `models.writer.Writer` describes. It is hashable, and programs are compiled for it."""

    kernels: Kernels

    def head(self) -> Any: ...

    def head_tables(self, params: Any) -> tuple[jax.Array, ...]: ...

    def for_decoding(self, params: Any) -> Any: ...

    def start(self, params: Any, sources: Any, rows: int, capacity: int) -> Cache: ...

    def extend(
        self, params: Any, cache: Cache, tokens: jax.Array, positions: jax.Array, real: Any
    ) -> tuple[Any, Cache]: ...


def round_up(size: int, least: int, most: int, factor: int = 2) -> int:
    """The next of least, least × factor and so on, up to `most`: so few shapes are compiled."""
    while least < size:
        least *= factor
    return min(most, least)


class Stepper:
    """Reading gives next-token logits [rows, vocab] and a cache. An old cache is used up."""

    def __init__(self, model: Writer, params: Any, mesh: Mesh, context: int):
        self.context, self._model, self._mesh = context, model, mesh
        with jax.set_mesh(mesh):
            self._weights = _for_decoding(model, params)

    def read(self, sources: Any, texts: list[list[int]], capacity: int) -> tuple[jax.Array, Cache]:
        """Reads whole texts in one pass. `sources` has a row for each, if the model takes any."""
        lengths = np.array([len(text) for text in texts], np.int32)
        width = 1 if lengths.max() == 1 else round_up(int(lengths.max()), 8, capacity)
        tokens = np.array([text + [0] * (width - len(text)) for text in texts], np.int32)
        with jax.set_mesh(self._mesh):
            return _read(self._model, self._weights, sources, tokens, lengths, capacity)

    def advance(
        self,
        cache: Cache,
        tokens: np.ndarray,
        positions: np.ndarray,
        parents: np.ndarray | None = None,
    ) -> tuple[jax.Array, Cache]:
        """Adds a token to each row. With `parents`, row i first becomes row parents[i]."""
        own, shared = cache
        capacity = next((x.shape[2] for x in jax.tree.leaves(own) if x.ndim == 4), self.context)
        with jax.set_mesh(self._mesh):
            if positions.max() >= capacity:
                own = _grow(own, min(4 * capacity, self.context))
            step = _advance if parents is None else _advance_copies
            logits, own = step(self._model, self._weights, own, shared, tokens, positions, parents)
        return logits, (own, shared)

    def keep(self, cache: Cache, rows: np.ndarray, sources: np.ndarray) -> Cache:
        """The cache of only these rows and their sources."""
        return _take(cache[0], rows), _take(cache[1], sources)


@functools.partial(jax.jit, static_argnums=0)
def _for_decoding(model: Writer, params: Any) -> Any:
    tables = tuple(table.astype(model.kernels.dtype) for table in model.head_tables(params))
    return model.for_decoding(params), tables


def _logits(model: Writer, tables: Any, hidden: Any) -> jax.Array:
    """Whole on every device, so that every host can read what is chosen from them."""
    return constrain(model.head().logits(tables, hidden)[:, 0], None, None)


@functools.partial(jax.jit, static_argnums=(0, 5))
def _read(
    model: Writer, weights: Any, sources: Any, tokens: jax.Array, lengths: jax.Array, capacity: int
) -> tuple[jax.Array, Cache]:
    params, tables = weights
    cache = model.start(params, sources, len(tokens), capacity)
    positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
    hidden, cache = model.extend(params, cache, tokens, positions, lengths)
    last = jax.tree.map(lambda x: x[jnp.arange(len(tokens)), lengths - 1, None], hidden)
    return _logits(model, tables, last), cache


def _one_token(
    model: Writer,
    weights: Any,
    own: Any,
    shared: Any,
    tokens: jax.Array,
    positions: jax.Array,
    parents: jax.Array | None,
) -> tuple[jax.Array, Any]:
    params, tables = weights
    own = own if parents is None else _take(own, parents)
    hidden, cache = model.extend(params, (own, shared), tokens[:, None], positions[:, None], None)
    return _logits(model, tables, hidden), cache[0]


_advance = jax.jit(_one_token, static_argnums=0, donate_argnums=2)
# Rows cannot be reordered in place, and a donated cache would then be copied twice.
_advance_copies = jax.jit(_one_token, static_argnums=0)


@jax.jit
def _take(arrays: Any, rows: jax.Array) -> Any:
    return jax.tree.map(lambda x: x[rows], arrays)


@functools.partial(jax.jit, static_argnums=1)
def _grow(own: Any, capacity: int) -> Any:
    def grown(x: jax.Array) -> jax.Array:
        return (
            jnp.pad(x, ((0, 0), (0, 0), (0, capacity - x.shape[2]), (0, 0))) if x.ndim == 4 else x
        )

    return jax.tree.map(grown, own)
