"""MLPerf's big Transformer, whose target is 25 uncased BLEU from English to German."""

from ml_collections import ConfigDict

from . import transformer_base


def get_config() -> ConfigDict:
    config = transformer_base.get_config()
    config.model.update(width=1024, heads=16, mlp_width=4096)
    config.batch.tokens = 2 * 4096
    config.optimizer.learning_rate = 2 / (1024 * 16000) ** 0.5
    return config
