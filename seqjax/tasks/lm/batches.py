"""Language-modelling batches.

Each sequence is a span (start, first scored, stop) of the token ring, which holds its targets. The
inputs are the same span one token earlier. So a document's first token is predicted from the end
token of the document before it.
"""

import functools
from collections.abc import Iterator

import numpy as np

from seqjax import console
from seqjax.config.schema import Config
from seqjax.data.batching.buckets import single_pass
from seqjax.data.batching.plans import Batch, Batches, Plan, Shape, WindowPlan
from seqjax.data.prepared import Split
from seqjax.data.shards import Column, Read, Ring
from seqjax.errors import UserError
from seqjax.tasks.base import EvalOptions
from seqjax.tasks.examples import training_plan


def packed(tokens: Ring, config: Config) -> Batches:
    """Full sequences that run on from one document into the next."""
    budget, length = config.batch.tokens, config.sequence_length
    if budget % length:
        below = budget - budget % length
        raise UserError(
            f"batch.tokens ({budget}) does not divide into sequences of {length} tokens.\n"
            f"{below} or {below + length} would."
        )
    if len(tokens) < length:
        console.notice(
            f"the training text has {len(tokens)} tokens, fewer than a sequence of {length}, so "
            "each sequence is padded."
        )

    plan = WindowPlan(len(tokens), Shape(budget // length, length), config.seed)
    return _of_spans(plan, tokens, None)


def bucketed(split: Split, config: Config) -> Batches:
    """One sequence for each example, in batches of similar length."""
    (starts, stops), longest = sequences(split), config.sequence_length
    spans = np.stack([starts, starts, np.minimum(stops, starts + longest)], axis=1)
    plan = training_plan(spans, stops - starts, longest, config)
    if split.metadata["prompted"]:
        is_cut = stops - starts > longest
        kept = spans[is_cut] if config.batch.too_long == "truncate" else spans[:0]
        scored = split.column("scored").read_many(kept[:, 0].tolist(), kept[:, 2].tolist())
        unscored = sum(not each.any() for each in scored)
        report_unscored(unscored, len(spans), longest)
    return _of_spans(plan, *_columns(split))


def report_unscored(count: int, total: int, longest: int) -> None:
    report = (
        f"{count:,} of {total:,} examples have nothing to score, as their prompts fill all "
        f"{longest:,} tokens. Raise batch.length, or shorten the prompts."
    )
    if count == total:
        raise UserError(report)
    if count:
        console.notice(report)


def scored_once(split: Split, length: int, eval_options: EvalOptions) -> tuple[Batches, bool]:
    """The batches of an evaluation, and whether they cover all the text rather than a sample.

    Each record is scored on its own or, with the option "joined", packed into full sequences.
    """
    starts, stops = sequences(split, eval_options.limit)
    if eval_options.options.get("joined"):
        if split.metadata["prompted"]:
            raise UserError(
                "--joined is for documents. It would separate prompts from completions."
            )
        starts, stops = starts[:1], stops[-1:]
    spans = windows(starts, stops, length, eval_options.options.get("stride", length))
    total = (stops - starts).sum()
    if sampled := 0 < eval_options.most_tokens < total:
        count = -(-len(spans) * eval_options.most_tokens // total)
        spans = spans[np.linspace(0, len(spans) - 1, count, dtype=int)]
        console.notice(
            f"each validation reads {(spans[:, 2] - spans[:, 1]).sum():,} of the {total:,} "
            "held-out tokens (train.eval_tokens)."
        )
    plan = single_pass(
        spans, spans[:, 2] - spans[:, 0], eval_options.batch_tokens, length, eval_options.shapes
    )
    return _of_spans(plan, *_columns(split)), not sampled


def windows(starts: np.ndarray, stops: np.ndarray, length: int, stride: int) -> np.ndarray:
    """Spans of at most `length` that score each position from `starts` to `stops` exactly once."""
    if not 0 < stride <= length:
        raise UserError(
            f"--stride must be from 1 to the sequence length, {length}, but is {stride}."
        )
    counts = 1 - (-np.maximum(stops - starts - length, 0) // stride)
    record = np.repeat(np.arange(len(starts)), counts)
    number = np.arange(len(record)) - (np.cumsum(counts) - counts)[record]
    begins = starts[record] + number * stride
    first_scored = begins + (number > 0) * (length - stride)
    return np.stack([begins, first_scored, np.minimum(begins + length, stops[record])], axis=1)


def fill_spans(tokens: Ring, scored: Ring | None, spans: np.ndarray, shape: Shape) -> Batch:
    length = shape.length
    positions = spans[:, :1] + np.arange(length)
    weights = ((positions >= spans[:, 1:2]) & (positions < spans[:, 2:])).astype(np.float32)
    text = np.zeros((len(spans), length + 1), np.int32)
    starts, stops = spans[:, 0], spans[:, 2].tolist()
    for row, ids in enumerate(tokens.read_many((starts - 1).tolist(), stops)):
        text[row, : len(ids)] = ids
    if scored is not None:
        for row, is_scored in enumerate(scored.read_many(starts.tolist(), stops)):
            weights[row, : len(is_scored)] *= is_scored
    lengths = (spans[:, 2] - spans[:, 0]).astype(np.int32)
    return {"inputs": text[:, :-1], "targets": text[:, 1:], "weights": weights, "lengths": lengths}


def sequences(split: Split, limit: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Where the targets of each sequence of the first `limit` records start and stop."""
    stops = split.ends("tokens")[:limit]
    if "breaks" in split.limits and (ends := split.ends("breaks")[:limit])[-1]:
        firsts = np.repeat(np.concatenate([[0], stops[:-1]]), np.diff(ends, prepend=0))
        stops = np.sort(np.concatenate([stops, firsts + split.column("breaks").read(0, ends[-1])]))
    return np.concatenate([[0], stops[:-1]]) + split.metadata["lead"], stops


def _columns(split: Split) -> tuple[Ring, Ring | None]:
    return split.column("tokens"), split.column("scored") if split.metadata["prompted"] else None


def _of_spans(plan: Plan, tokens: Ring, scored: Ring | None) -> Batches:
    def reads(spans: np.ndarray) -> Iterator[Read]:
        for column, earlier in ((tokens, 1), (scored, 0)):
            if isinstance(column, Column):
                yield Read(column, spans[:, 0] - earlier, spans[:, 2])

    return Batches(plan, functools.partial(fill_spans, tokens, scored), reads)
