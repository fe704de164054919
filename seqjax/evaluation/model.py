"""What `seqjax.load` returns."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar, Unpack

from seqjax import files
from seqjax.errors import UserError
from seqjax.evaluation.exams import Syllabus, open_exam
from seqjax.evaluation.runtime import Runtime
from seqjax.tasks.lm_generation import GENERATE, PREDICT, DecodingOptions
from seqjax.tasks.lm_likelihood import Query
from seqjax.text.tokenizer import continuing

T = TypeVar("T")


class Model:
    """A trained language model.

    `generate` and `predict` take max_new_tokens, temperature (0 is greedy), top_k, top_p,
    repetition_penalty, stop (strings) and seed. With `chat`, a prompt is a user's message in the
    model's chat template; by default that is so if the model was fine-tuned on chats.
    """

    def __init__(self, runtime: Runtime):
        self._runtime = runtime
        # Read now: a live run may prune this checkpoint later.
        self._params = runtime.params

    def generate(
        self,
        prompt: str,
        *,
        chat: bool | None = None,
        on_text: Callable[[str], object] | None = None,
        **decoding: Unpack[DecodingOptions],
    ) -> str:
        """The prompt and its sampled continuation. `on_text` gets each piece as it is made."""
        runtime, settings = self._runtime, GENERATE.with_options(decoding)
        shaped = runtime.prompter.shape(prompt, chat)
        ids = runtime.prompter.encode(shaped, "the prompt")
        opening = shaped if isinstance(shaped, str) else f"{prompt}\n"
        pieces = (piece for _, piece in runtime.generator.continuations([ids], settings, [0]))
        text = ""
        for piece in itertools.chain([opening], pieces):
            text += piece
            if on_text:
                on_text(piece)
        return text

    def predict(
        self,
        prompts: Iterable[str],
        *,
        chat: bool | None = None,
        **decoding: Unpack[DecodingOptions],
    ) -> list[str]:
        """Each prompt's completion, in order; greedy by default. An empty prompt gets none."""
        located = ((f"prompt {n}", prompt) for n, prompt in enumerate(_several(prompts), 1))
        return list(self._runtime.complete(located, PREDICT.with_options(decoding), chat))

    def score(self, texts: Iterable[str | Sequence[str]]) -> list[float]:
        """The log-probability, in nats, of each text or each (prompt, completion) pair.

        As in training and `evaluate`, the end of the text is scored too.
        """
        prompter, queries = self._runtime.prompter, []
        for number, item in enumerate(_several(texts), 1):
            prompt, text = ("", item) if isinstance(item, str) else item
            shaped = prompter.shape(prompt, None) if prompt else ""
            context = prompter.ids(shaped, f"text {number}")
            target = prompter.bare_ids(text, f"text {number}")
            if prompt and isinstance(shaped, str):
                target = continuing(context, prompter.ids(shaped + text, f"text {number}"), target)
            queries.append(Query(context, [*target, prompter.tokenizer.end_id]))
        return [found.log_probability for found in self._runtime.likelihoods(self._params, queries)]

    def evaluate(
        self,
        data: files.Paths,
        *,
        benchmark: str | None = None,
        limit: int | None = None,
        stride: int | None = None,
    ) -> dict[str, float]:
        """The metrics of `seqjax eval --json`."""
        syllabus = Syllabus(files.as_list(data), benchmark, limit, stride)
        with open_exam(self._runtime, syllabus) as exam:
            return exam.score(self._params)


def _several(items: Iterable[T]) -> Iterable[T]:
    if isinstance(items, str):
        raise UserError("expected a list of texts, but got one text. Put it in a list.")
    return items
