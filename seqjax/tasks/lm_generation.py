"""Generating text with a language model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from seqjax.decoding.generation import Generation, batch_rows
from seqjax.decoding.sampling import Sampling
from seqjax.errors import UserError, suggest
from seqjax.layers.stack import unstack_blocks
from seqjax.models.gpt import GPT
from seqjax.ops import cross_entropy
from seqjax.parallel.mesh import replicated
from seqjax.tasks.task import Params
from seqjax.text.tokenizer import Tokenizer


class DecodingOptions(TypedDict, total=False):
    max_new_tokens: int
    temperature: float
    top_k: int
    top_p: float
    repetition_penalty: float
    stop: str | Sequence[str]
    seed: int


@dataclass(frozen=True)
class Decoding:
    sampling: Sampling
    max_new_tokens: int = 200
    seed: int = 0
    stop: tuple[str, ...] = ()

    def with_options(self, options: Mapping[str, Any]) -> Self:
        known = DecodingOptions.__annotations__
        for name in options.keys() - known:
            raise UserError(f'there is no decoding option "{name}". {suggest(name, known)}')
        own = {name: options[name] for name in ("max_new_tokens", "seed") if name in options}
        stop = options.get("stop", self.stop)
        sampling = {name: options[name] for name in options.keys() - {"stop", *own}}
        if not self.sampling.temperature and sampling.keys() & {"top_k", "top_p"}:
            sampling.setdefault("temperature", 1.0)  # They would do nothing to greedy decoding.
        return replace(
            self,
            sampling=replace(self.sampling, **sampling),
            stop=(stop,) if isinstance(stop, str) else tuple(stop),
            **own,
        )

    def __post_init__(self) -> None:
        if self.max_new_tokens < 0:
            raise UserError(f"--max-new-tokens must be 0 or more, but is {self.max_new_tokens}.")
        if not 0 <= self.seed < 2**32:
            raise UserError(f"--seed must be from 0 to {2**32 - 1}, but is {self.seed}.")
        if "" in self.stop:
            raise UserError("--stop cannot be empty.")


GENERATE = Decoding(Sampling(temperature=0.8))
PREDICT = Decoding(Sampling(temperature=0))


class GPTStepper:
    """The GPT's cached forward pass, compiled once per shape."""

    def __init__(self, model: GPT, params: Params, mesh: Mesh):
        self.context = model.model.context
        self._model, self._mesh = model, mesh
        self._params = jax.jit(unstack_blocks)(params)
        outputs = (replicated(mesh), None)
        self._read = jax.jit(self._read_all, static_argnums=3, out_shardings=outputs)
        self._advance = jax.jit(self._read_one, donate_argnums=1, out_shardings=outputs)

    def read(self, tokens: np.ndarray, lengths: np.ndarray, capacity: int) -> tuple[jax.Array, Any]:
        with jax.set_mesh(self._mesh):
            return self._read(self._params, tokens, lengths, capacity)

    def advance(
        self, cache: Any, tokens: np.ndarray, positions: np.ndarray
    ) -> tuple[jax.Array, Any]:
        with jax.set_mesh(self._mesh):
            return self._advance(self._params, cache, tokens, positions)

    def keep(self, cache: Any, rows: np.ndarray) -> Any:
        return _take_rows(cache, rows)

    def _read_all(
        self, params: Params, tokens: jax.Array, lengths: jax.Array, capacity: int
    ) -> tuple[jax.Array, Any]:
        cache = self._model.empty_cache(len(tokens), capacity)
        positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
        hidden, cache = self._model.forward(params, tokens, positions, cache)
        return self._logits(params, hidden[jnp.arange(len(tokens)), lengths - 1, None]), cache

    def _read_one(
        self, params: Params, cache: Any, tokens: jax.Array, positions: jax.Array
    ) -> tuple[jax.Array, Any]:
        inputs = (tokens[:, None], positions[:, None], cache)
        hidden, cache = self._model.forward(params, *inputs)
        return self._logits(params, hidden), cache

    def _logits(self, params: Params, hidden: jax.Array) -> jax.Array:
        model = self._model
        table = model.output_table(params)
        return cross_entropy.logits(hidden, table, model.vocab_size, model.kernels)[:, 0]


@jax.jit
def _take_rows(cache: Any, rows: jax.Array) -> Any:
    return jax.tree.map(lambda x: x[rows], cache)


class TextGenerator:
    def __init__(self, stepper: GPTStepper, tokenizer: Tokenizer, batch_tokens: int):
        self._stepper, self._tokenizer, self._budget = stepper, tokenizer, batch_tokens

    def complete(
        self, prompts: Mapping[int, list[int]], decoding: Decoding
    ) -> Iterator[tuple[int, str]]:
        """Each numbered prompt's whole continuation, in batches of similar length."""
        order = sorted(prompts, key=lambda number: len(prompts[number]))
        while order:
            rows = self._rows_that_fit([len(prompts[number]) for number in order], decoding)
            numbers, order = order[:rows], order[rows:]
            texts = [""] * len(numbers)
            for row, piece in self.continuations([prompts[n] for n in numbers], decoding, numbers):
                texts[row] += piece
            yield from zip(numbers, texts, strict=True)

    def _rows_that_fit(self, lengths: list[int], decoding: Decoding) -> int:
        """The largest of decoding's batch sizes for which the first prompts fit the budget."""
        rows = 1
        while rows < len(lengths):
            more = batch_rows(rows + 1)
            longest = min(max(lengths[:more]) + decoding.max_new_tokens, self._stepper.context)
            if more * longest > self._budget:
                break
            rows = more
        return rows

    def continuations(
        self, prompts: Sequence[list[int]], decoding: Decoding, row_numbers: Sequence[int]
    ) -> Iterator[tuple[int, str]]:
        """Yields a row and its next piece of text, as soon as that piece is certain."""
        generation = Generation(
            self._stepper,
            prompts,
            decoding.max_new_tokens,
            decoding.sampling,
            decoding.seed,
            row_numbers,
        )
        # A token's text can depend on what precedes it, so the prompt is decoded along with it.
        decode = self._tokenizer.decode
        starts = [len(decode(prompt)) for prompt in prompts]
        shown = [0] * len(prompts)
        while generation.active:
            for row in generation.step():
                text = decode(generation.rows[row])[starts[row] :]
                stops = [text.index(stop) for stop in decoding.stop if stop in text]
                if stops or generation.rows[row][-1] == self._tokenizer.end_id:
                    generation.finish(row)
                    text = text[: min(stops, default=None)]
                elif row in generation.active:
                    text = _settled(text, decoding.stop)
                if len(text) > shown[row]:
                    yield row, text[shown[row] :]
                    shown[row] = len(text)


def _settled(text: str, stops: Sequence[str]) -> str:
    """Holds back an unfinished character, and what may yet become a stop string."""
    text = text.rstrip("\ufffd")
    begun = (n for stop in stops for n in range(1, len(stop)) if text.endswith(stop[:n]))
    return text[: len(text) - max(begun, default=0)]
