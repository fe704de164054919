"""A stored model on the devices of this machine."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax

from seqjax.config import values
from seqjax.config.loading import apply_overrides
from seqjax.config.schema import BatchConfig, Config, DataConfig
from seqjax.config.validation import validate
from seqjax.errors import UserError
from seqjax.ops.kernels import choose_kernels
from seqjax.parallel.devices import use_compile_cache
from seqjax.parallel.mesh import build_mesh
from seqjax.storage.models import StoredModel
from seqjax.tasks import TASKS
from seqjax.tasks.task import Params
from seqjax.training.state import placed_params

_ADJUSTABLE = (
    "mesh.",
    "precision.",
    "performance.",
    "batch.tokens",
    "batch.length",
    "data.encoding",
    "data.columns",
    "data.line_documents",
)
_TOKENS_PER_DEVICE = 2048


class Runtime:
    def __init__(self, stored: StoredModel, overrides: Mapping[str, Any]):
        self.stored, self.tokenizer = stored, stored.description.tokenizer
        config = _for_this_machine(stored.description.config, overrides)
        use_compile_cache(config.performance.compile_cache)
        self.mesh = build_mesh(config.mesh)
        kernels = choose_kernels(config, self.mesh.devices.flat[0])
        self.config = config
        self.task: Any = TASKS[config.task](
            config, self.tokenizer.size, stored.description.facts, kernels
        )
        self.placed = placed_params(self.task, self.mesh)

    @functools.cached_property
    def params(self) -> Params:
        return self.stored.read_params(self.placed)


def _for_this_machine(trained: Config, overrides: Mapping[str, Any]) -> Config:
    """Keeps what the model is, and forgets the hardware and the files that it was trained with."""
    overrides = values.flatten(overrides)
    model = dataclasses.replace(trained.model, dropout=0.0, attention_dropout=0.0)
    data = DataConfig(line_documents=trained.data.line_documents, valid_fraction=0)
    config = Config(
        task=trained.task, model=model, data=data, batch=BatchConfig(length=trained.batch.length)
    )
    config = apply_overrides(config, overrides)
    for key in overrides:
        if not key.startswith(_ADJUSTABLE):
            raise UserError(
                f"{key} has no effect on a trained model. These do: {', '.join(_ADJUSTABLE)}."
            )
    if "batch.tokens" not in overrides:
        budget = max(config.row_length, _TOKENS_PER_DEVICE) * jax.device_count()
        config = values.update(config, {"batch.tokens": budget})
    validate(config)
    return config
