"""Fine-tunes the encoder-decoder of --init, such as T5 or BART, on pairs of texts."""

from ml_collections import ConfigDict

from . import base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.task = "seq2seq"
    config.model.update(context=512, dropout=0.1)
    config.batch.update(tokens=1024, buckets=3)
    config.performance.remat = "auto"
    config.optimizer.update(learning_rate=3e-4, schedule="linear", warmup=0.05, weight_decay=0.01)
    config.train.update(needs_init=True, steps=0, epochs=1.0, log_every=20)
    config.train.update(
        eval_every=0, validations=2, eval_tokens=16384, checkpoint_every=200, keep=1
    )
    return config
