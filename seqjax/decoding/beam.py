"""Beam search. The model's step and the choice among its tokens are compiled; the tally is NumPy.

Each prompt keeps `width` unfinished paths. At every step:
1. Each path is extended by every token, and the prompt's 2 × width likeliest extensions are kept.
   A path has only one way to end, so at least `width` of these go on.
2. Those among the first `width` that end, by the end token or at the limit, are finished. Their
   log-probability is divided by the length penalty.
3. The `width` likeliest of the others are the new paths.
4. A prompt is done when none of its paths could still beat its n-best list. It leaves the batch.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.decoding.generation import Prompts, fill_batch, mark_seen
from seqjax.decoding.sampling import penalise
from seqjax.decoding.stepper import Stepper
from seqjax.errors import UserError


@dataclass(frozen=True)
class Beam:
    width: int = 1
    length_penalty: float = 1.0
    n_best: int = 1

    def __post_init__(self) -> None:
        if self.width < 1:
            raise UserError(f"--beam must be at least 1, but is {self.width}.")
        if not 0 <= self.length_penalty <= 10:
            raise UserError(f"--length-penalty must be from 0 to 10, but is {self.length_penalty}.")
        if not 1 <= self.n_best <= self.width:
            raise UserError(
                f"--n-best must be from 1 to --beam ({self.width}), but is {self.n_best}."
            )

    def divisor(self, length: int) -> float:
        """The length penalty of Wu et al. (2016). The length counts the end token."""
        return ((5 + length) / 6) ** self.length_penalty


class Hypothesis(NamedTuple):
    score: float
    tokens: list[int]
    """The new ones, with the end token if the limit did not come first."""


def beam_search(
    stepper: Stepper, prompts: Prompts, beam: Beam, end_id: int, repetition_penalty: float = 1
) -> list[list[Hypothesis]]:
    """Each prompt's n-best list, best first. A prompt and its limit must fit the context."""
    width, count = beam.width, len(prompts.texts)
    finished = [[] if limit else [Hypothesis(0.0, [])] for limit in prompts.limits]
    if not (active := [n for n in range(count) if prompts.limits[n]]):
        return finished
    starts = np.array([len(text) for text in prompts.texts], np.int32)
    paths = np.zeros((count, width, 0), np.int32)
    # All paths begin alike, so only the first may be extended.
    totals = np.tile(np.where(np.arange(width), -np.inf, 0).astype(np.float32), (count, 1))

    slots = fill_batch(active)  # The prompt that each group of `width` rows belongs to.
    texts = [list(prompts.texts[n]) for n in slots]
    logits, cache = stepper.read(prompts.sources_of(slots), texts, prompts.capacity)
    cache = stepper.keep(cache, np.arange(len(slots)).repeat(width), np.arange(len(slots)))
    while True:
        seen = None
        if repetition_penalty != 1:
            so_far = [[*prompts.texts[n], *path] for n in slots for path in paths[n].tolist()]
            seen = mark_seen(so_far, logits.shape[1]) & (np.arange(logits.shape[1]) != end_id)
        # Each is [slots, 2 × width], likeliest first.
        scores, parents, tokens = jax.device_get(
            _extend(logits, totals[slots], seen, repetition_penalty)
        )
        extended = np.concatenate([paths[np.array(slots)[:, None], parents], tokens[..., None]], -1)
        length = extended.shape[2]

        ends = (tokens == end_id) | (np.array(prompts.limits)[slots, None] == length)
        for slot, rank in np.argwhere((ends & np.isfinite(scores))[:, :width]).tolist():
            if slots[slot] in active and slots.index(slots[slot]) == slot:
                score = float(scores[slot, rank]) / beam.divisor(length)
                finished[slots[slot]].append(Hypothesis(score, extended[slot, rank].tolist()))

        going_on = np.arange(len(slots))[:, None], np.argsort(ends, 1, kind="stable")[:, :width]
        paths = np.zeros((count, width, length), np.int32)
        paths[slots], totals[slots] = extended[going_on], np.where(ends, -np.inf, scores)[going_on]
        # A total can only fall, so its best hope is the largest divisor.
        hopes = {n: totals[n].max() / beam.divisor(prompts.limits[n]) for n in active}
        active = [n for n in active if hopes[n] > _to_beat(finished[n], beam.n_best)]
        if not active:
            return [sorted(found, key=lambda h: -h.score)[: beam.n_best] for found in finished]

        parents = parents[going_on]
        if len(fewer := fill_batch(active, slots)) < len(slots):
            kept = np.array([slots.index(n) for n in fewer])
            cache = stepper.keep(cache, (kept[:, None] * width + np.arange(width)).ravel(), kept)
            slots, parents = fewer, parents[kept]
        # Prompts that are done may still fill the batch. They stay at their first position.
        positions = np.where(np.isin(slots, active), starts[slots] + length - 1, 0).repeat(width)
        rows = (parents + width * np.arange(len(slots))[:, None]).ravel()
        logits, cache = stepper.advance(cache, paths[slots, :, -1].ravel(), positions, rows)


def _to_beat(finished: list[Hypothesis], n_best: int) -> float:
    scores = sorted((hypothesis.score for hypothesis in finished), reverse=True)
    return scores[n_best - 1] if len(scores) >= n_best else -np.inf


@functools.partial(jax.jit, static_argnums=3)
def _extend(
    logits: jax.Array, totals: jax.Array, seen: jax.Array | None, penalty: float
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The best extensions of paths whose log-probabilities are `totals` [prompts, width].

    `logits` has a row for each path or, at the start, for each prompt.
    """
    prompts, width = totals.shape
    logits = logits.reshape(prompts, -1, logits.shape[1])
    if seen is not None:
        logits = penalise(logits, seen.reshape(prompts, width, -1), penalty)
    scores = totals[..., None] + jax.nn.log_softmax(logits)
    best, flat = jax.lax.top_k(scores.reshape(prompts, -1), 2 * width)
    return best, *jnp.divmod(flat, logits.shape[2])
