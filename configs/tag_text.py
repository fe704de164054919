"""A tag and a written answer for each text, from scratch or from the encoder of --init."""

from ml_collections import ConfigDict

from . import _encoder


def get_config(pretrained: bool = False) -> ConfigDict:
    config = _encoder.get_config("tag-text", pretrained)
    config.data.lowercase = False  # Answers are written in their own case.
    config.model.decoder_layers = 2
    config.batch.update(tokens=2048, buckets=3)
    config.loss.label_smoothing = 0.1
    config.train.update(epochs=12.0, min_steps=300, validations=4)
    config.decode.beam = 1
    if pretrained:
        config.optimizer.learning_rate = 5e-4  # The decoder is new.
        config.train.epochs = 5.0
    return config
