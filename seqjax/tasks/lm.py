"""Language modelling: predict each token from those before it.

A row is a span of the token ring. Its inputs are the same span one token earlier, so the first
token of a document is predicted from the end token of the one before.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from seqjax import console
from seqjax.data.loader import DeviceBatch
from seqjax.data.plans import Batch, Batches, Selection, Shape, SinglePass, WindowPlan
from seqjax.data.prepared import Split
from seqjax.data.shards import Noise, Ring
from seqjax.errors import UserError
from seqjax.models.gpt import GPT
from seqjax.ops import cross_entropy
from seqjax.tasks.lm_records import DocumentCodec
from seqjax.tasks.task import Params, Scoring, Task


class LanguageModelling(Task):
    codec = DocumentCodec()

    @functools.cached_property
    def model(self) -> GPT:
        return GPT(self.config.model, self.kernels, self.vocab_size)

    def init(self, key: jax.Array) -> Params:
        # Parameters do not depend on the kernels, and the plain ones take any shape.
        plain = self.model.clone(kernels=type(self.kernels)())
        return plain.init(key, jnp.zeros((1, 1), jnp.int32))["params"]

    def training_batches(self, split: Split) -> Batches:
        return self._windows(split.column("tokens"))

    def stand_in_batches(self) -> Batches:
        return self._windows(Noise(self.vocab_size))

    def _windows(self, tokens: Ring) -> Batches:
        budget, length = self.config.batch.tokens, self.config.row_length
        if budget % length:
            below = budget - budget % length
            raise UserError(
                f"batch.tokens ({budget}) does not divide into rows of {length} tokens.\n"
                f"{below} or {below + length} would."
            )
        if len(tokens) < length:
            console.notice(
                f"the training text has {len(tokens)} tokens, fewer than a row of {length}, so "
                "each row is padded."
            )

        def fill(starts: np.ndarray, length: int) -> Batch:
            spans = np.stack([starts, starts, starts + min(length, len(tokens))], axis=1)
            return _rows(tokens, spans, length)

        plan = WindowPlan(len(tokens), Shape(budget // length, length), self.config.seed)
        return Batches(plan, fill)

    def scoring(self, split: Split, batch_tokens: int, most_tokens: int = 0) -> Scoring:
        tokens, length = split.column("tokens"), self.config.row_length
        starts = np.arange(0, len(tokens), length)
        spans = np.stack([starts, starts, np.minimum(starts + length, len(tokens))], axis=1)
        text_bytes = 0
        if 0 < most_tokens < len(tokens):
            spans = spans[np.linspace(0, len(spans) - 1, max(1, most_tokens // length), dtype=int)]
            console.notice(
                f"each validation scores {min(len(tokens), len(spans) * length):,} of the "
                f"{len(tokens):,} held-out tokens (train.eval_tokens)."
            )
        else:
            sizes = split.column("bytes")
            text_bytes = int(sizes.read(0, len(sizes)).sum())
        shape = Shape(min(len(spans), max(1, batch_tokens // length)), length)
        batches = Batches(SinglePass([Selection(spans, shape)]), functools.partial(_rows, tokens))
        return Scoring(batches, functools.partial(_metrics, text_bytes))

    def weights(self, batch: DeviceBatch) -> dict[str, jax.Array]:
        return {"loss": batch["weights"].sum()}

    def losses(
        self, params: Params, batch: DeviceBatch, dropout_key: jax.Array | None
    ) -> dict[str, jax.Array]:
        rngs = {} if dropout_key is None else {"dropout": dropout_key}
        hidden, _ = self.model.apply({"params": params}, batch["inputs"], rngs=rngs)
        table = self.model.output_table(params)
        loss = cross_entropy.summed_loss(
            hidden, table, batch["targets"], batch["weights"], self.vocab_size, self.kernels
        )
        return {"loss": loss}

    def flops_per_token(self) -> float:
        return self.model.flops_per_token(self.config.row_length)


def _rows(tokens: Ring, spans: np.ndarray, length: int) -> Batch:
    """Each span is (start, first scored, stop): positions of the targets in the ring."""
    text = np.zeros((len(spans), length + 1), np.int32)
    for row, (start, _, stop) in zip(text, spans.tolist(), strict=True):
        row[: stop - start + 1] = tokens.read(start - 1, stop)
    positions = spans[:, :1] + np.arange(length)
    return {
        "inputs": text[:, :-1],
        "targets": text[:, 1:],
        "weights": ((positions >= spans[:, 1:2]) & (positions < spans[:, 2:])).astype(np.float32),
        "real": (spans[:, 2] - spans[:, 0]).astype(np.int32),
    }


def _metrics(
    text_bytes: int, totals: dict[str, float], weights: dict[str, float]
) -> dict[str, float]:
    loss = totals["loss"] / weights["loss"]
    metrics = {"loss": loss, "perplexity": math.inf if loss > 700 else math.exp(loss)}
    if text_bytes:
        metrics["bits_per_byte"] = totals["loss"] / math.log(2) / text_bytes
    return metrics | {"tokens": round(weights["loss"])}
