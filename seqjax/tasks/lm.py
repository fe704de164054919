"""Language modelling: predict each token from those before it."""

import functools
import math

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from seqjax.data.loader import DeviceBatch
from seqjax.data.plans import Batches
from seqjax.data.prepared import Split
from seqjax.data.shards import Noise
from seqjax.errors import UserError
from seqjax.models.gpt import GPT
from seqjax.ops import cross_entropy
from seqjax.ops.kernels import Kernels
from seqjax.tasks import lm_batches
from seqjax.tasks.lm_predictor import Completer
from seqjax.tasks.lm_records import DocumentCodec
from seqjax.tasks.summing import LossSums, token_metrics
from seqjax.tasks.task import Metrics, Params, Scope, Scorer, Task
from seqjax.text.tokenizer import Tokenizer


class LanguageModelling(Task):
    codec = DocumentCodec()
    family = "GPT"
    scoring_options = ("stride",)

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

    def scorer(self, split: Split, scope: Scope, mesh: Mesh) -> Scorer:
        batches, is_whole = lm_batches.scored_once(split, self.config.row_length, scope)
        ends, sums = (
            split.ends("bytes")[: scope.limit],
            LossSums(self, batches, mesh, scope.offline),
        )
        text_bytes = int(split.column("bytes").read(0, ends[-1]).sum()) if is_whole else 0

        def score(params: Params) -> Metrics:
            totals, weights = sums(params)
            found = token_metrics(totals["loss"], weights["loss"])
            if text_bytes:
                found["bits_per_byte"] = totals["loss"] / math.log(2) / text_bytes
            return found | ({"examples": len(ends)} if is_whole else {})

        return score

    def headlines(self) -> tuple[str, ...]:
        return "loss", "perplexity"

    def predictor(self, params: Params, tokenizer: Tokenizer, mesh: Mesh) -> Completer:
        return Completer(self, self.model, params, tokenizer, mesh)

    def weights(self, batch: DeviceBatch) -> dict[str, jax.Array]:
        return {"loss": batch["weights"].sum()}

    def losses(
        self, params: Params, batch: DeviceBatch, dropout_key: jax.Array | None
    ) -> dict[str, jax.Array]:
        hidden, _ = self.model.forward(params, batch["inputs"], key=dropout_key)
        table = self.model.output_table(params)
        output = cross_entropy.Output(self.vocab_size, self.kernels, self.smoothing(dropout_key))
        return {
            "loss": cross_entropy.summed_loss(
                hidden, table, batch["targets"], batch["weights"], output
            )
        }

    def flops_per_token(self) -> float:
        return self.model.flops_per_token(self.config.row_length)
