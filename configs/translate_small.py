"""A translator for tens of thousands of sentence pairs, on a CPU."""

from ml_collections import ConfigDict

from . import base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.task = "seq2seq"
    config.data.vocab_size = 6000
    config.model.update(layers=3, decoder_layers=2, width=192, heads=4, context=256)
    config.model.update(positions="rotary", norm="rms", activation="swiglu", qk_norm=True)
    config.model.update(bias=False, scale_embeddings=True, init="fan_in", dropout=0.1)
    config.batch.update(tokens=4096, buckets=8)
    config.loss.label_smoothing = 0.1
    config.optimizer.update(name="muon", learning_rate=0.005, momentum=0.9)
    config.optimizer.update(schedule="linear", decay_share=0.8, final_rate=0.02)
    config.train.update(steps=0, epochs=6.0, min_steps=300, log_every=50)
    config.train.update(eval_every=0, validations=4, eval_tokens=65536, checkpoint_every=200)
    return config
