"""`dpo` with LoRA: the model is frozen, and adapters train at a higher learning rate."""

from ml_collections import ConfigDict

from . import dpo


def get_config() -> ConfigDict:
    config = dpo.get_config()
    config.model.lora_rank = 16
    config.optimizer.learning_rate = 5e-5
    return config
