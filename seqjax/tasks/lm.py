"""Language modelling: predict each token from those before it."""

import functools
import math

import jax
import jax.numpy as jnp

from seqjax.data.loader import DeviceBatch
from seqjax.data.plans import Batches
from seqjax.data.prepared import Split
from seqjax.data.shards import Noise
from seqjax.errors import UserError
from seqjax.models.gpt import GPT
from seqjax.ops import cross_entropy
from seqjax.ops.kernels import Kernels
from seqjax.tasks import lm_batches
from seqjax.tasks.lm_records import DocumentCodec
from seqjax.tasks.task import Params, Scope, Scoring, Task


class LanguageModelling(Task):
    codec = DocumentCodec()

    @functools.cached_property
    def model(self) -> GPT:
        return GPT(self.config.model, self.kernels, self.vocab_size)

    def init(self, key: jax.Array) -> Params:
        # Parameters do not depend on the kernels, and the plain ones take any shape.
        plain = self.model.clone(kernels=Kernels())
        return plain.init(key, jnp.zeros((1, 1), jnp.int32))["params"]

    def training_batches(self, split: Split) -> Batches:
        layout, prompted = self.config.batch.layout, split.facts["prompted"]
        if layout == "packed" and prompted:
            raise UserError(
                "batch.layout is packed, which would part prompts from their completions. "
                "Set it to auto."
            )
        if layout == "bucketed" or prompted:
            return lm_batches.bucketed(split, self.config)
        return lm_batches.packed(split.column("tokens"), self.config)

    def stand_in_batches(self) -> Batches:
        return lm_batches.packed(Noise(self.vocab_size), self.config)

    def scoring(self, split: Split, scope: Scope) -> Scoring:
        batches, is_whole = lm_batches.scored_once(split, self.config.row_length, scope)
        ends = split.ends("bytes")[: scope.limit]
        text_bytes = int(split.column("bytes").read(0, ends[-1]).sum()) if is_whole else 0

        def metrics(totals: dict[str, float], weights: dict[str, float]) -> dict[str, float]:
            nats, tokens = totals["loss"], weights["loss"]
            loss = nats / tokens if tokens else math.nan
            found = {"loss": loss, "perplexity": perplexity(loss)}
            if text_bytes:
                found["bits_per_byte"] = nats / math.log(2) / text_bytes
            return found | {"tokens": round(tokens)} | ({"examples": len(ends)} if is_whole else {})

        return Scoring(batches, metrics)

    def weights(self, batch: DeviceBatch) -> dict[str, jax.Array]:
        return {"loss": batch["weights"].sum()}

    def losses(
        self, params: Params, batch: DeviceBatch, dropout_key: jax.Array | None
    ) -> dict[str, jax.Array]:
        rngs = {} if dropout_key is None else {"dropout": dropout_key}
        hidden, _ = self.model.forward(params, batch["inputs"], rngs=rngs)
        table = self.model.output_table(params)
        loss = cross_entropy.summed_loss(
            hidden, table, batch["targets"], batch["weights"], self.vocab_size, self.kernels
        )
        return {"loss": loss}

    def flops_per_token(self) -> float:
        return self.model.flops_per_token(self.config.row_length)


def perplexity(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)
