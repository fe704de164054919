"""The size of gpt2-124m, with a modern block and Muon, on a hundredth of its tokens."""

from ml_collections import ConfigDict

from . import gpt2_124m


def get_config() -> ConfigDict:
    config = gpt2_124m.get_config()
    config.model.update(positions="rotary", norm="rms", activation="swiglu", qk_norm=True)
    config.model.update(bias=False, init="fan_in")
    config.batch.tokens = 256 * 1024
    config.optimizer.update(name="muon", learning_rate=0.003, warmup=0.02)
    config.optimizer.update(schedule="linear", decay_share=0.8, final_rate=0.02)
    config.train.update(steps=12_000, eval_every=500, checkpoint_every=500)
    return config
