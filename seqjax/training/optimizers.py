"""Optimizers, at a rate of 1: the step multiplies their updates by the scheduled rate.

They see the parameters as one flat dictionary, with keys such as "blocks.mlp.up.kernel".
"""

from typing import Any

import optax

from seqjax.config.schema import OptimizerConfig
from seqjax.ops.kernels import Kernels
from seqjax.ops.orthogonal import orthogonalise


def _is_block_matrix(name: str) -> bool:
    return "blocks" in name.split(".") and name.endswith(".kernel")


def _decays(params: dict[str, Any]) -> dict[str, bool]:
    return {name: not name.endswith((".bias", ".scale")) for name in params}


def _adamw(config: OptimizerConfig, kernels: Kernels) -> optax.GradientTransformation:
    return optax.scale_by_adam(config.beta1, config.beta2, config.epsilon)


def _muon(config: OptimizerConfig, kernels: Kernels) -> optax.GradientTransformation:
    """Optax's own Muon multiplies in float32, which a small model's step would feel."""

    def orthogonal(update: Any, _: Any) -> Any:
        # With the RMS of Adam's updates, about 0.2, so that one rate suits both.
        return orthogonalise(update, kernels) * 0.2 * max(update.shape[1:]) ** 0.5

    muon = optax.chain(
        optax.trace(config.momentum, nesterov=True), optax.stateless_with_tree_map(orthogonal)
    )
    return optax.partition(
        {"muon": muon, "adam": _adamw(config, kernels)},
        lambda params: {name: "muon" if _is_block_matrix(name) else "adam" for name in params},
    )


_DIRECTIONS = {"adamw": _adamw, "muon": _muon}


def build_optimizer(config: OptimizerConfig, kernels: Kernels) -> optax.GradientTransformation:
    return optax.chain(
        optax.clip_by_global_norm(config.clip_norm) if config.clip_norm else optax.identity(),
        _DIRECTIONS[config.name](config, kernels),
        optax.add_decayed_weights(config.weight_decay, _decays),
        optax.scale(-1),
    )
