"""Using a language model: continuing prompts, and scoring texts."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jax.sharding import Mesh

from seqjax import console
from seqjax.data.readers import formats, tables
from seqjax.data.readers.documents import read_messages, text_field
from seqjax.data.readers.sources import Source
from seqjax.decoding.options import GREEDY, SAMPLED, Decoding, DecodingOptions, flag
from seqjax.decoding.stepper import Stepper
from seqjax.decoding.texts import Order, TextGenerator
from seqjax.errors import UserError
from seqjax.models.base import LanguageModel
from seqjax.tasks.base import Params, Task
from seqjax.tasks.lm.likelihood import LikelihoodScorer, Query
from seqjax.tasks.lm.prompts import Prompter
from seqjax.tasks.predictor import Input, Options, Prediction, Predictor, text_prediction
from seqjax.tokenizers.base import Tokenizer, continuing

NEW_TOKENS = 200
_SCORING = ("log_probabilities", "per_token")


class Completer(Predictor):
    options = (*DecodingOptions.__annotations__, "chat", *_SCORING)
    blank = Prediction("", (), {"completion": ""})

    def __init__(
        self, task: Task, model: LanguageModel, params: Params, tokenizer: Tokenizer, mesh: Mesh
    ):
        super().__init__(task, params, tokenizer, mesh)
        self.model, config = model, task.config
        self.prompter = Prompter(tokenizer, task.metadata, config.model.context)
        self.likelihoods = LikelihoodScorer(
            model, mesh, config.sequence_length, config.batch.tokens
        )

    @functools.cached_property
    def stepper(self) -> Stepper:
        return Stepper(self.model, self.params, self.mesh, self.config.model.context)

    @functools.cached_property
    def generator(self) -> TextGenerator:
        return TextGenerator(self.stepper, self.tokenizer, self.config.batch.tokens)

    def decoding(self, usual: Decoding, options: Options) -> Decoding:
        return usual.with_model_defaults(self.metadata.get("generation", {})).with_options(options)

    def _suggest_chat(self, options: Options) -> None:
        if (
            "chat" not in options
            and self.prompter.prefers_chat
            and not self.prompter.trained_on_chat
        ):
            console.notice(
                "this model has a chat template, but the prompt is continued as plain text. To ask "
                "it as a user's message, add --chat."
            )

    def orders(self, prompts: Mapping[int, list[int]], decoding: Decoding) -> dict[int, Order]:
        """Gives each prompt its limit of new tokens.

        Sampling slides its window past the model's context, but beam search has to stop there.
        """
        orders = {n: Order(ids, decoding.limit(len(ids), NEW_TOKENS)) for n, ids in prompts.items()}
        if decoding.beam.width > 1:
            room = {n: self.prompter.context + 1 - len(ids) for n, ids in prompts.items()}
            if cut := [order.limit for n, order in orders.items() if room[n] < order.limit]:
                console.notice(
                    f"beam search ends at the model's context, so {len(cut):,} text(s) get fewer "
                    f"than {cut[0]:,} new tokens."
                )
            return {
                n: order._replace(limit=min(order.limit, room[n])) for n, order in orders.items()
            }
        return orders

    def check(self, options: Options, inputs: Iterator[Input]) -> None:
        super().check(options, inputs)
        if options.get("log_probabilities"):
            if others := [name for name in options if name not in _SCORING]:
                raise UserError(f"{flag(others[0])} has no effect with --log-probabilities.")
            return
        if options.get("per_token"):
            raise UserError("--per-token goes with --log-probabilities.")
        self.decoding(GREEDY, options)
        for given in inputs:
            self._ids(given, options)

    def answers(self, given: Input, options: Options) -> bool:
        """An empty line has a log-probability too: that of the end token alone."""
        return bool(options.get("log_probabilities")) or super().answers(given, options)

    def predict(
        self, inputs: Mapping[int, Input], options: Options
    ) -> Iterator[tuple[int, Prediction]]:
        if options.get("log_probabilities"):
            scored = self._scored(list(inputs.values()), bool(options.get("per_token")))
            yield from zip(inputs, scored, strict=True)
            return
        decoding = self.decoding(GREEDY, options)
        orders = self.orders(
            {n: self._ids(given, options) for n, given in inputs.items()}, decoding
        )
        for number, found in self.generator.write(orders, decoding):
            yield number, text_prediction(found, "completion", "n_best" in options)

    def generate(self, prompt: str, options: Options) -> Iterator[str]:
        decoding = self.decoding(SAMPLED, options)
        self._suggest_chat(options)
        shaped = self.prompter.shape(prompt, options.get("chat"))
        orders = self.orders({0: self.prompter.encode(shaped, "the prompt")}, decoding)
        yield shaped if isinstance(shaped, str) else f"{prompt}\n"
        yield from (piece for _, piece in self.generator.stream([orders[0]], decoding, [0]))

    def score(self, inputs: Sequence[Input]) -> list[float]:
        return [found.value for found in self._scored(inputs, per_token=False)]

    def query(self, given: Input) -> Query:
        """The query that scores a text, or a pair's second text given its first.

        The end token is scored too.
        """
        prompter, (where, value, _) = self.prompter, given
        if not isinstance(value, str) and not all(isinstance(text, str) for text in value):
            raise UserError(f"{where}: a chat cannot be scored here. Use seqjax eval.")
        prompt, text = ("", value) if isinstance(value, str) else given.pair()
        shaped = prompter.shape(prompt, chat=None) if prompt else ""
        context, target = prompter.ids(shaped, where), prompter.bare_ids(text, where)
        if prompt and isinstance(shaped, str):
            target = continuing(context, prompter.ids(shaped + text, where), target)
        return Query(context, [*target, self.tokenizer.end_id])

    def _scored(self, inputs: Sequence[Input], per_token: bool) -> Iterator[Prediction]:
        queries = list(map(self.query, inputs))
        results = self.likelihoods(self.params, queries)
        for query, (total, _, each) in zip(queries, results, strict=True):
            fields: dict[str, Any] = {"log_probability": total}
            if per_token:
                fields |= {"tokens": [*map(self.tokenizer.spell, query.target)], "scores": each}
            cells = [f"{total:.4f}"]
            if per_token:
                cells.append(" ".join(f"{x:.4f}" for x in each))
            yield Prediction(fields if per_token else total, cells, fields)

    def read(self, source: Source, options: Options) -> Iterator[Input]:
        column, is_json = self.config.data.columns, source.suffix in formats.JSON_LINES
        usual = "text" if options.get("log_probabilities") else "prompt"
        if not is_json and source.suffix in tables.SUFFIXES + tables.SPREADSHEETS:
            raise UserError(
                f"--input takes one file of text lines or of JSON Lines, unlike {source.name}."
            )
        for where, line in formats.read_lines(source, self.config.data.encoding):
            if not is_json or not line.strip():
                yield Input(where, line)
            elif "messages" in (row := formats.parse_row(where, line)) and not column:
                messages = read_messages(where, row["messages"])
                # A line of training data ends in the reply that is now to be predicted.
                yield Input(where, messages[:-1] if messages[-1][0] == "assistant" else messages)
            else:
                yield Input(where, text_field(where, row, column or usual))

    def _ids(self, given: Input, options: Options) -> list[int]:
        return self.prompter.encode(
            self.prompter.shape(given.value, options.get("chat")), given.where
        )
