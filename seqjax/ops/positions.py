"""Position encodings that have no parameters. Positions are [batch or 1, length]."""

import math
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.config.schema import ModelConfig


@dataclass(frozen=True)
class Rotary:
    """Rotary positions (RoPE): for each block, its frequencies and the length of its rotation."""

    frequencies: tuple[tuple[float, ...], ...]
    amplitudes: tuple[float, ...]

    @classmethod
    def from_config(cls, config: ModelConfig) -> Self | None:
        if config.positions != "rotary":
            return None
        blocks = [_block_rotation(config, layer) for layer in range(config.layers)]
        return cls(*zip(*(blocks[:1] if len(set(blocks)) == 1 else blocks), strict=True))

    def __call__(self, x: jax.Array, positions: jax.Array, layer: Any) -> jax.Array:
        """Turns feature i with feature i + half of x [batch, length, heads, size], as Llama does.

        Features past twice the number of frequencies stay as they are.
        """
        layer = layer if len(self.frequencies) > 1 else 0
        frequencies, amplitude = (
            jnp.array(self.frequencies)[layer],
            jnp.array(self.amplitudes)[layer],
        )
        half = len(frequencies)
        if 2 * half < x.shape[-1]:
            return jnp.concatenate(
                [self(x[..., : 2 * half], positions, layer), x[..., 2 * half :]], -1
            )
        angles = positions[:, :, None, None] * frequencies
        cos, sin = amplitude * jnp.cos(angles), amplitude * jnp.sin(angles)
        # Without the barrier, the sines would be computed again for every sequence and head.
        cos, sin = jax.lax.optimization_barrier(
            (jnp.stack([cos, cos], -2), jnp.stack([-sin, sin], -2))
        )
        halves = x.reshape(*x.shape[:-1], 2, half)
        turned = (halves * cos + jnp.flip(halves, -2) * sin).astype(x.dtype)
        return jax.lax.optimization_barrier(turned).reshape(x.shape)


def _block_rotation(config: ModelConfig, layer: int) -> tuple[tuple[float, ...], float]:
    half, factor = config.rotary_size // 2, config.rotary_factor
    if not config.rotated_blocks[layer]:
        return (0.0,) * half, 1.0
    has_own_base = config.window_rotary_base and config.windowed_blocks[layer]
    base = config.window_rotary_base if has_own_base else config.rotary_base
    scaling = "none" if has_own_base else config.rotary_scaling
    frequencies = base ** (-np.arange(half) / half)
    slow, fast, context = config.rotary_slow_turns, config.rotary_fast_turns, config.rotary_context

    # For each pair of features, how far it is slowed down: 1 divides its frequency by the factor.
    slowed: Any = float(scaling == "linear")
    if scaling == "llama3":
        turns = context * frequencies / (2 * math.pi)
        slowed = 1 - np.clip((turns - slow) / (fast - slow), 0, 1)
    elif scaling == "yarn":
        first, last = (half * math.log(context / (2 * math.pi * n), base) for n in (fast, slow))
        first, last = max(math.floor(first), 0), min(math.ceil(last), 2 * half - 1)
        slowed = np.clip((np.arange(half) - first) / (last - first or 0.001), 0, 1)
    amplitude = 1 + 0.1 * math.log(factor) if scaling == "yarn" else 1.0
    return tuple((frequencies * (1 - slowed + slowed / factor)).tolist()), amplitude


def sinusoids(positions: jax.Array, width: int, kind: str) -> jax.Array:
    """[..., width]: sines, then cosines, with wavelengths from 2π to about 10,000 × 2π.

    Those of the kind "sinusoidal" end at that wavelength, and those of "vaswani" a step before it.
    """
    half = width // 2
    steps = half if kind == "vaswani" else max(half - 1, 1)
    angles = positions[..., None] * 10000.0 ** (-jnp.arange(half) / steps)
    return jax.lax.optimization_barrier(jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1))


def relative_buckets(
    positions: jax.Array, keys: int, causal: bool, buckets: int, distance: int
) -> jax.Array:
    """T5's bucket of each key as seen from each query: [batch or 1, length, keys].

    Near keys have a bucket each, and farther ones share buckets that widen up to `distance`. Unless
    it is causal, half of the buckets are for keys that come after the query.
    """
    side = buckets if causal else buckets // 2
    exact, gaps = side // 2, np.arange(distance + 1)
    # A table, since a device's logarithm could round a gap into the neighbouring bucket.
    wide = np.log(np.maximum(gaps, 1) / exact) / math.log(distance / exact) * (side - exact)
    table = np.where(gaps < exact, gaps, np.minimum(exact + (wide + 1e-9).astype(int), side - 1))
    ahead = jnp.arange(keys) - positions[:, :, None]
    if causal:
        return jnp.asarray(table)[jnp.clip(-ahead, 0, distance)]
    return jnp.asarray(table)[jnp.minimum(jnp.abs(ahead), distance)] + side * (ahead > 0)
