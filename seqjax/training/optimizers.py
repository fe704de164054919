"""Optimizers, at a rate of 1: the step multiplies their updates by the scheduled rate.

They see the parameters as one flat dictionary, with keys such as "blocks.mlp.up.kernel".
"""

from typing import Any

import optax

from seqjax.config.schema import OptimizerConfig


def _is_block_matrix(name: str) -> bool:
    return name.startswith("blocks.") and name.endswith(".kernel")


def _decays(params: dict[str, Any]) -> dict[str, bool]:
    return {name: not name.endswith((".bias", ".scale")) for name in params}


def _adamw(config: OptimizerConfig) -> optax.GradientTransformation:
    return optax.scale_by_adam(config.beta1, config.beta2, config.epsilon)


def _muon(config: OptimizerConfig) -> optax.GradientTransformation:
    def matrix_axes(updates: Any) -> Any:
        axes = optax.contrib.MuonDimensionNumbers(1, 2)  # Axis 0 runs over the layers.
        return {name: axes if _is_block_matrix(name) else value for name, value in updates.items()}

    def to_adam_size(update: Any, _: Any) -> Any:
        # Orthogonal updates get the RMS of Adam's, about 0.2, so that one rate suits both.
        return update * 0.2 * max(update.shape[1:]) ** 0.5

    muon = optax.chain(
        optax.contrib.scale_by_muon(beta=config.momentum, weight_dimension_numbers=matrix_axes),
        optax.stateless_with_tree_map(to_adam_size),
    )
    return optax.partition(
        {"muon": muon, "adam": _adamw(config)},
        lambda params: {name: "muon" if _is_block_matrix(name) else "adam" for name in params},
    )


_DIRECTIONS = {"adamw": _adamw, "muon": _muon}


def build_optimizer(config: OptimizerConfig) -> optax.GradientTransformation:
    return optax.chain(
        optax.clip_by_global_norm(config.clip_norm) if config.clip_norm else optax.identity(),
        _DIRECTIONS[config.name](config),
        optax.add_decayed_weights(config.weight_decay, _decays),
        optax.scale(-1),
    )
