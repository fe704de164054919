"""Which tokens end a text, and which may not or must come next."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Constraints(NamedTuple):
    """Lengths count the prompt, which for an encoder-decoder is its start token."""

    end_ids: tuple[int, ...] = ()
    min_length: int = 0
    min_new_tokens: int = 0
    no_repeat_ngram: int = 0
    banned: tuple[int, ...] = ()
    forced_first: int | None = None
    """The token that must follow a prompt of one token."""
    forced_last: int | None = None
    """The token that a text must end with if it reaches its limit."""
    renormalize: bool = False
    """Whether the probability of what is banned goes to the other tokens."""
    penalizes_ends: bool = False
    """Whether a repetition penalty applies to the end tokens in a prompt, as in transformers."""

    def ends(self, tokens: Any) -> jax.Array:
        return jnp.isin(tokens, np.array(self.end_ids, np.int32))

    def apply(
        self, scores: jax.Array, lengths: Any, generated: Any, remaining: Any, history: Any
    ) -> jax.Array:
        """Scores [rows, vocab] with -inf for what may not come next, and 0 for what must.

        `lengths`, `generated` and `remaining` [rows] count each text's tokens. `history`
        [rows, context] starts with its latest tokens, and is needed only against repeats.
        """
        ids = jnp.arange(scores.shape[1])
        if self.banned:
            scores = jnp.where(jnp.isin(ids, np.array(self.banned)), -jnp.inf, scores)
        if self.min_length or self.min_new_tokens:
            is_short = (lengths < self.min_length) | (generated < self.min_new_tokens)
            scores = jnp.where(is_short[:, None] & self.ends(ids), -jnp.inf, scores)
        if self.no_repeat_ngram:
            held = jnp.minimum(lengths, history.shape[1])
            scores = jax.vmap(self._without_repeats)(scores, history, held)
        for token, is_due in (
            (self.forced_first, lengths == 1),
            (self.forced_last, remaining == 1),
        ):
            if token is not None:
                scores = jnp.where(is_due[:, None], jnp.where(ids == token, 0, -jnp.inf), scores)
        return jax.nn.log_softmax(scores) if self.renormalize else scores

    def _without_repeats(self, scores: jax.Array, text: jax.Array, length: jax.Array) -> jax.Array:
        """Bans each token that has followed the text's last n - 1 tokens before."""
        places = jnp.arange(len(text))
        follows = (places >= self.no_repeat_ngram - 1) & (places < length)
        for back in range(1, self.no_repeat_ngram):
            follows &= jnp.roll(text, back) == text[length - back]
        return scores.at[jnp.where(follows, text, len(scores))].set(-jnp.inf, mode="drop")
