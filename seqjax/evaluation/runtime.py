"""A stored model on the devices at hand."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax

from seqjax import console, files
from seqjax.config import values
from seqjax.config.loading import apply_overrides
from seqjax.config.schema import BatchConfig, Config, DataConfig
from seqjax.config.validation import validate, validate_data, validate_mesh
from seqjax.errors import UserError
from seqjax.ops.kernels import choose_kernels
from seqjax.parallel import hosts
from seqjax.parallel.devices import start_devices, use_compile_cache
from seqjax.parallel.mesh import build_mesh, shard_count
from seqjax.storage.models import StoredModel, open_model
from seqjax.tasks.lm import LanguageModelling
from seqjax.tasks.lm_generation import Decoding, GPTStepper, TextGenerator
from seqjax.tasks.lm_likelihood import LikelihoodScorer
from seqjax.tasks.lm_prompts import Prompt, Prompter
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
    "data.separator",
)
_TOKENS_PER_DEVICE = 4096
_PROMPTS_AT_ONCE = 512  # These are sorted by length into batches, and then put back in order.


class Runtime:
    def __init__(self, stored: StoredModel, overrides: Mapping[str, Any]):
        overrides, facts = values.flatten(overrides), stored.description.facts
        config = _for_this_machine(stored.description.config, overrides)
        use_compile_cache(config.performance.compile_cache)
        self.mesh = build_mesh(config.mesh)
        if "batch.tokens" not in overrides:
            budget = max(config.row_length, _TOKENS_PER_DEVICE) * shard_count(self.mesh, "batch")
            config = values.update(config, {"batch.tokens": budget})
        validate(config)
        self.stored, self.config, self.tokenizer = stored, config, stored.description.tokenizer
        kernels = choose_kernels(config, self.mesh.devices.flat[0])
        self.task = LanguageModelling(config, self.tokenizer.size, facts, kernels)
        self.placed = placed_params(self.task, self.mesh)
        self.prompter = Prompter(self.tokenizer, facts, config.model.context)
        self.likelihoods = LikelihoodScorer(
            self.task.model, self.mesh, config.row_length, config.batch.tokens
        )

    @functools.cached_property
    def params(self) -> Params:
        return self.stored.read_params(self.placed)

    @functools.cached_property
    def generator(self) -> TextGenerator:
        stepper = GPTStepper(self.task.model, self.params, self.mesh)
        return TextGenerator(stepper, self.tokenizer, self.config.batch.tokens)

    def complete(
        self, prompts: Iterable[tuple[str, Prompt]], decoding: Decoding, chat: bool | None
    ) -> Iterator[str]:
        """Each prompt's completion, in order, for any number of prompts with their places."""
        numbered, prompter = enumerate(prompts), self.prompter
        with console.progress("predicting", None) as show:
            while window := list(itertools.islice(numbered, _PROMPTS_AT_ONCE)):
                encoded = {
                    number: prompter.encode(prompter.shape(prompt, chat), where)
                    for number, (where, prompt) in window
                    if not isinstance(prompt, str) or prompt.strip()
                }
                hosts.agree({"prompts": files.fingerprint([encoded, repr(decoding)])})
                found = {}
                for number, text in self.generator.complete(encoded, decoding):
                    found[number] = text
                    show(0, f"{window[0][0] + len(found):,} done")
                yield from (found.get(number, "") for number, _ in window)


def open_runtime(model: files.PathLike, overrides: Mapping[str, Any]) -> Runtime:
    start_devices()
    with hosts.failing_together():
        stored = open_model(model)
        hosts.agree({"model": stored.origin} | values.flatten(overrides))
        return Runtime(stored, overrides)


def _for_this_machine(trained: Config, overrides: dict[str, Any]) -> Config:
    """Keeps what the model is, and forgets the hardware and the files that it was trained with."""
    config = Config(
        task=trained.task,
        model=dataclasses.replace(trained.model, dropout=0.0, attention_dropout=0.0),
        data=DataConfig(
            line_documents=trained.data.line_documents,
            separator=trained.data.separator,
            valid_fraction=0,
        ),
        batch=BatchConfig(length=trained.batch.length),
    )
    # Scores are compared with other programs' to several digits, which is worth a CPU's time.
    exact = {"precision.compute": "float32"} if jax.default_backend() == "cpu" else {}
    # Without a backward pass, unrolling gains less than it takes to compile.
    config = apply_overrides(config, {"performance.layers": "scanned"} | exact | overrides)
    for key in overrides:
        if not key.startswith(_ADJUSTABLE):
            raise UserError(
                f"{key} has no effect on a trained model. These do: "
                f"{', '.join(name + '*' * name.endswith('.') for name in _ADJUSTABLE)}."
            )
    validate_data(config.data, (), has_valid=False)
    validate_mesh(config.mesh)
    return config
