"""Aligns the model of --init with pairs of a chosen and a rejected answer."""

from ml_collections import ConfigDict

from . import finetune


def get_config() -> ConfigDict:
    config = finetune.get_config()
    config.task = "dpo"
    config.data.separator = ""
    config.optimizer.update(learning_rate=5e-6, warmup=0.1, weight_decay=0.0)
    return config
