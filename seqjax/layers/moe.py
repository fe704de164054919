"""A mixture of experts in the place of the MLP."""

from typing import Self

import flax.linen as nn
import jax
import jax.numpy as jnp

from seqjax.config.schema import ModelConfig
from seqjax.layers.linear import Init, param
from seqjax.ops import grouped
from seqjax.ops.activations import Activation
from seqjax.ops.kernels import Kernels
from seqjax.parallel.mesh import spec

BALANCE = "balance"
"""The collection in which each layer leaves its load-balancing loss."""

_TILES_PER_EXPERT = 4


class MoE(nn.Module):
    """Each token gets Σ p × expert(x) over its likeliest experts."""

    experts: int
    experts_per_token: int
    normalizes: bool
    """Whether the chosen p are rescaled to sum to 1."""
    hidden_size: int
    activation: Activation
    weight_init: Init
    kernels: Kernels

    @classmethod
    def from_config(cls, config: ModelConfig, kernels: Kernels, name: str | None) -> Self:
        return cls(
            experts=config.experts,
            experts_per_token=config.experts_per_token,
            normalizes=config.normalize_experts,
            hidden_size=config.expert_size,
            activation=Activation.named(config.activation),
            weight_init=Init(config.init, config.layers),
            kernels=kernels,
            name=name,
        )

    @nn.compact
    def __call__(self, x: jax.Array, lengths: jax.Array | None) -> jax.Array:
        """[batch, length, width] -> the same. `lengths` [batch] keep padding out of the balance."""
        experts, width, hidden, init = self.experts, x.shape[-1], self.hidden_size, self.weight_init
        router = param(self, "router", init.normal(0.02), (width, experts), ("width", "experts"))
        # In full precision, so that rounding rarely changes a token's route.
        shares = jax.nn.softmax(jnp.matmul(x, router, precision="highest"))
        chosen_shares, chosen = jax.lax.top_k(shares, self.experts_per_token)
        if self.normalizes:
            chosen_shares /= chosen_shares.sum(-1, keepdims=True)
        if lengths is not None:
            self.sow(BALANCE, "loss", _imbalance(shares, chosen, lengths))

        weights, specs = {}, {}
        names = ("gate", "up", "down") if self.activation.is_gated else ("up", "down")
        for name in names:
            is_down = name == "down"
            shape = (hidden, width) if is_down else (width, hidden)
            axes = ("mlp", "width") if is_down else ("width", "mlp")
            weights[name] = param(
                self,
                f"{name}_kernels",
                init.matrix(*shape, feeds_residual=is_down),
                (experts, *shape),
                ("experts", *axes),
                is_hidden_matrix=True,
            )
            specs[name] = spec(None, "mlp", None) if is_down else spec(None, None, "mlp")
        return grouped.on_own_rows(self._mix, (x, chosen, chosen_shares), weights, specs)

    @nn.nowrap
    def _mix(self, routed: tuple[jax.Array, ...], weights: dict[str, jax.Array]) -> jax.Array:
        x, chosen, shares = routed
        tiles = grouped.tile(chosen.ravel(), self.experts, _TILES_PER_EXPERT)
        inputs = tiles.spread(x.reshape(-1, x.shape[-1]).repeat(self.experts_per_token, 0))
        names = ("gate", "up") if self.activation.is_gated else ("up",)
        hidden = self.activation(*(tiles.times(inputs, weights[n], self.kernels) for n in names))
        outputs = tiles.collect(tiles.times(hidden, weights["down"], self.kernels))
        return (outputs.reshape(*chosen.shape, -1) * shares[..., None]).sum(2)


def _imbalance(shares: jax.Array, chosen: jax.Array, lengths: jax.Array) -> jax.Array:
    """The Switch Transformer's loss, 1 for each token when the load is even.

    It is taken within each sequence, so that it does not depend on how a batch is cut up.
    """
    experts = shares.shape[-1]
    is_token = (jnp.arange(shares.shape[1]) < lengths[:, None])[..., None]
    routed = (jax.nn.one_hot(chosen, experts).mean(2) * is_token).sum(1)
    load = routed / jnp.maximum(lengths, 1)[:, None]
    return experts * (load * (shares * is_token).sum(1)).sum()
