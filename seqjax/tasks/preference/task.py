"""What every way of learning from preferences needs: the data, and each answer's score."""

import abc
import functools
from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Mesh

from seqjax.data.batching.buckets import single_pass
from seqjax.data.batching.loader import DeviceBatch
from seqjax.data.batching.plans import Batch, Batches, Plan, Shape
from seqjax.data.prepared import TOKEN_COLUMNS, Split
from seqjax.parallel.mesh import constrain
from seqjax.tasks.base import EvalOptions, Losses, Metrics, Params, Scorer
from seqjax.tasks.examples import Examples, report_cut, stand_in, synthetic_ids, training_plan
from seqjax.tasks.lm.batches import report_unscored
from seqjax.tasks.lm.review import marked
from seqjax.tasks.lm.task import LanguageModelling
from seqjax.tasks.preference.records import PreferenceCodec
from seqjax.tasks.reference import ReferenceScores
from seqjax.tasks.summing import LossSums, other_means
from seqjax.tokenizers.base import Ids


class PreferenceLearning(LanguageModelling):
    """A language model that learns from pairs. A subclass gives the `losses`.

    A batch has a row for each pair, with the chosen answer first:

      inputs, targets, weights   [pairs, 2, length]; the weights are 1 for the answer's tokens
      reference                  [pairs, 2], the `answer_scores` of the starting model
      is_pair                    [pairs], 0 for the rows that only pad a batch
    """

    codec = PreferenceCodec()
    scoring_options = ()
    sequences_per_row = 2
    has_reference = True
    exported_as = "lm"

    @abc.abstractmethod
    def losses(self, params: Params, batch: DeviceBatch, dropout_key: jax.Array | None) -> Losses:
        """They are divided by the number of pairs."""

    def answer_scores(
        self, params: Params, batch: DeviceBatch, dropout_key: jax.Array | None = None
    ) -> jax.Array:
        """[pairs, 2]: the log-probability of each answer, given its prompt."""
        inputs, targets = (
            constrain(batch[name].reshape(-1, batch[name].shape[-1]), "batch", None)
            for name in ("inputs", "targets")
        )
        hidden, _ = self.model.forward(params, inputs, batch["sizes"].ravel(), key=dropout_key)
        scores = self.model.lm_head(params).log_probabilities(hidden, targets)
        return (scores.reshape(batch["weights"].shape) * batch["weights"]).sum(-1)

    def reference_scores(self, params: Params, batch: DeviceBatch) -> jax.Array:
        return self.answer_scores(params, batch)

    def weights(self, batch: DeviceBatch) -> dict[str, jax.Array]:
        return {"loss": batch["is_pair"].sum()}

    def metric_names(self) -> tuple[str, ...]:
        return ("loss",)

    def training_batches(self, split: Split) -> Batches:
        examples, longest = Examples(split), self.config.sequence_length
        numbers = np.arange(len(examples))
        starts = split.column("starts").read(0, 2 * len(numbers)).reshape(-1, 2)
        budget = max(self.config.batch.tokens // 2, longest)
        plan = training_plan(numbers[:, None], _lengths(examples), longest, self.config, budget)
        if self.config.batch.too_long == "truncate":
            report_unscored(int((starts.min(1) > longest).sum()), len(numbers), longest)
        return _batches(split, examples, plan)

    def synthetic_batches(self) -> Batches:
        length = self.config.sequence_length

        def fill(items: np.ndarray, shape: Shape) -> Batch:
            ids = synthetic_ids(items, length + 1, self.vocab_size)
            batch = _as_batch(
                ids, [each[::-1] for each in ids], [np.ones(2, int)] * len(ids), length
            )
            return batch | {"reference": np.zeros((len(ids), 2), np.float32)}

        return stand_in(Shape(max(self.config.batch.tokens // (2 * length), 1), length), fill)

    def scorer(self, split: Split, eval_options: EvalOptions, mesh: Mesh) -> Scorer:
        examples, longest = Examples(split), self.config.sequence_length
        numbers = examples.to_score(eval_options)
        report_cut(lengths := _lengths(examples)[numbers], longest)
        budget = max(eval_options.batch_tokens // 2, longest)
        plan = single_pass(
            numbers[:, None], np.minimum(lengths, longest), budget, longest, eval_options.shapes
        )
        sums = LossSums(self, _batches(split, examples, plan), mesh, eval_options.offline)

        def score(params: Params) -> Metrics:
            totals, weights = sums(params)
            loss = {"loss": totals["loss"] / weights["loss"]}
            return loss | other_means(totals, weights) | {"examples": len(numbers)}

        return score

    def describe(self, split: Split, pretrained: bool) -> list[str]:
        examples, first = Examples(split), np.zeros(1, int)
        lines = []
        for title, name, start in zip(
            ("chosen:  ", "rejected:"),
            TOKEN_COLUMNS,
            examples.read("starts", first)[0],
            strict=True,
        ):
            ids = examples.read(name, first)[0].tolist()
            is_scored = [position >= start for position in range(len(ids))]
            lines.append(f"{title} {marked(split.tokenizer, ids, is_scored)}")
        return [*lines, "          (⟦this⟧ is scored)"]


def _lengths(examples: Examples) -> np.ndarray:
    """The targets of each pair's longer sequence."""
    return np.maximum(*map(examples.lengths, TOKEN_COLUMNS)) - 1


def _batches(split: Split, examples: Examples, plan: Plan) -> Batches:
    bare = Batches(plan, functools.partial(_fill, examples), examples.reads)
    return ReferenceScores(split, bare, shape=(2,)).batches


def _fill(examples: Examples, items: np.ndarray, shape: Shape) -> Batch:
    chosen, rejected, starts = (examples.read(n, items[:, 0]) for n in (*TOKEN_COLUMNS, "starts"))
    return _as_batch(chosen, rejected, starts, shape.length)


def _as_batch(
    chosen: Sequence[Ids], rejected: Sequence[Ids], starts: Sequence[Ids], length: int
) -> Batch:
    text = np.zeros((len(chosen), 2, length + 1), np.int32)
    weights, sizes = np.zeros((len(chosen), 2, length), np.float32), np.zeros((len(chosen), 2), int)
    for row, pair in enumerate(zip(chosen, rejected, strict=True)):
        for side, ids in enumerate(pair):
            sizes[row, side] = size = min(len(ids) - 1, length)
            text[row, side, : size + 1] = ids[: size + 1]
            weights[row, side, starts[row][side] - 1 : size] = 1
    return {
        "inputs": text[..., :-1],
        "targets": text[..., 1:],
        "weights": weights,
        "sizes": sizes.astype(np.int32),
        "lengths": sizes.sum(1, np.int32),
        "is_pair": np.ones(len(chosen), np.float32),
    }
