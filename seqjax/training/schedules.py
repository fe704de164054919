"""The learning rate of each update. The host computes it, so a new length compiles nothing."""

import math

from seqjax.config.schema import OptimizerConfig


def learning_rate(optimizer: OptimizerConfig, update: int, steps: int) -> float:
    """The rate of `update`, counted from 1, in a run of `steps` updates."""
    peak = optimizer.learning_rate
    warmup = round(optimizer.warmup * steps if optimizer.warmup < 1 else optimizer.warmup)
    if update <= warmup:
        return peak * update / warmup
    if optimizer.schedule == "inverse_sqrt":
        return peak * math.sqrt(max(warmup, 1) / update)
    start = max(warmup, 1, round(steps * (1 - optimizer.decay_share)))
    if optimizer.schedule == "constant" or update <= start:
        return peak
    done = (update - start) / (steps - start)
    left = 1 - done if optimizer.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
    return peak * (optimizer.final_rate + (1 - optimizer.final_rate) * left)
