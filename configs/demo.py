"""A small modern GPT that learns Python's own documentation, or --data, in about a minute."""

from ml_collections import ConfigDict

from . import base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.data.update(builtin="pydoc", vocab_size=1024)
    config.model.update(layers=3, width=128, heads=4, context=128)
    config.model.update(positions="rotary", norm="rms", activation="relu2", qk_norm=True)
    config.model.update(bias=False, tie_embeddings=False, init="fan_in")
    config.batch.tokens = 2048
    config.optimizer.update(name="muon", learning_rate=0.01, schedule="linear", decay_share=0.6)
    config.train.update(steps=300, eval_every=50, eval_tokens=65536, checkpoint_every=100)
    return config
