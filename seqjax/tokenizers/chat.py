"""Conversations to tokens, through a model's chat template."""

import datetime
import json
import re
from collections.abc import Sequence, Sized
from typing import Any, NoReturn

import jinja2.sandbox
from jinja2 import nodes
from jinja2.runtime import Context

from seqjax.errors import UserError
from seqjax.tokenizers.base import Tokenizer, continuing

Message = tuple[str, str]
"""A role and its text."""

PLAIN_TEMPLATE = (
    "{% for m in messages %}{{ m.role + ':' }}{{ ' ' + m.content }}"
    "{{ eos_token if m.role == 'assistant' else '\\n' }}{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt else '' }}"
)
"""The chat template for models that have none of their own."""

_QUOTE = "\U0010fffd"  # A private-use character, which marks text that must stay text.

# A template is untrusted code, so each rendering has a budget of work, counted in characters.
# The budget is _ALLOWANCE, plus _ALLOWANCE_PER_CHARACTER for each character of the conversation.
# Each loop iteration or call costs _OPERATION_COST, plus the size of the values that it handles.
_ALLOWANCE = 50_000_000
_ALLOWANCE_PER_CHARACTER = 1000
_OPERATION_COST = 100
_BUDGET = "the budget"  # The space keeps templates from using this name.


class ChatFormat:
    def __init__(self, template: str, tokenizer: Tokenizer):
        # A generation block only marks the reply, which `encode` finds by itself.
        template = re.sub(
            r"(\{%-?\s*)(end)?generation\b",
            lambda m: m[1] + ("endif" if m[2] else "if true"),
            template,
        )
        try:
            self._template = _Sandbox().compile_metered(template)
        except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
            raise UserError(f"the model's chat template cannot be read: {error}") from None
        self._tokenizer = tokenizer
        self._spellings = sorted(tokenizer.special_spellings, key=len, reverse=True)

    def encode(self, messages: Sequence[Message], for_reply: bool) -> list[tuple[list[int], bool]]:
        """Encodes a conversation as runs of ids, each with whether it is an assistant's reply.

        Every reply has an end token. With `for_reply`, the last run ends in the generation prompt.
        """
        messages = [(role, self._quote(text)) for role, text in messages]
        # Where each run ends: (number of messages, add a generation prompt, is a reply).
        cuts = [
            (count, not is_reply, is_reply)
            for index, (role, _) in enumerate(messages)
            if role == "assistant"
            for count, is_reply in ((index, False), (index + 1, True))
        ]
        if for_reply:
            cuts.append((len(messages), True, False))
        runs, before = [], ""
        before_ids: list[int] = []
        for count, add_generation_prompt, is_reply in cuts:
            text = self._render(messages[:count], add_generation_prompt)
            if not text.startswith(before):
                if for_reply:  # A prompt has nothing to score, so it can be taken whole.
                    return [(self._encode(self._render(messages, True)), False)]
                raise UserError(
                    "the chat template rewrites earlier turns, so the replies cannot be told apart."
                )
            joined = self._encode(text)
            ids = continuing(before_ids, joined, self._encode(text[len(before) :]))
            if is_reply and set(self._tokenizer.end_ids).isdisjoint(ids):
                ids.append(self._tokenizer.end_id)
            runs.append((ids, is_reply))
            before, before_ids = text, joined
        return runs

    def _render(self, messages: Sequence[Message], add_generation_prompt: bool) -> str:
        size = sum(len(text) for _, text in messages)
        try:
            return self._template.render(
                {_BUDGET: [_ALLOWANCE + _ALLOWANCE_PER_CHARACTER * size]},
                messages=[{"role": role, "content": text} for role, text in messages],
                add_generation_prompt=add_generation_prompt,
                **{"bos_token": "", "eos_token": ""} | self._tokenizer.special_tokens,
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise UserError(f"the chat template refuses this conversation: {error}") from None

    def _quote(self, text: str) -> str:
        """Hides the spellings of special tokens in a message, so that they are encoded as text."""
        for number, spelling in enumerate([_QUOTE, *self._spellings]):
            text = text.replace(spelling, f"{_QUOTE}{number}{_QUOTE}")
        return text

    def _encode(self, rendered: str) -> list[int]:
        ids: list[int] = []
        for index, part in enumerate(rendered.split(_QUOTE)):
            if index % 2:
                ids += self._tokenizer.encode([[_QUOTE, *self._spellings][int(part)]])[0].tolist()
            else:
                ids += self._tokenizer.encode_with_specials(part)
        return ids


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """Runs chat templates, which come with downloaded models and so cannot be trusted.

    Jinja's sandbox keeps a template away from Python, and a budget of work stops one that runs too
    long. The settings and functions are those of transformers, which templates are written for.
    """

    intercepted_binops = frozenset(("*", "**"))

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        self.filters[_BUDGET] = _metered
        self.filters["tojson"] = lambda value, **how: json.dumps(
            value, **{"ensure_ascii": False} | how
        )
        self.globals |= {"raise_exception": _refuse, "strftime_now": datetime.date.today().strftime}
        del self.globals["lipsum"]

    def compile_metered(self, source: str) -> jinja2.Template:
        """Compiles a template so that it spends its budget as it runs.

        It pays for each loop iteration, and for each value that it assigns, outputs or passes to a
        filter.
        """

        def meter(value: nodes.Expr) -> nodes.Expr:
            return nodes.Filter(value, _BUDGET, [], [], None, None, lineno=value.lineno)

        tree = self.parse(source)
        for node in list(tree.find_all(nodes.Node)):
            if isinstance(node, nodes.For):
                node.test = meter(node.test or nodes.Const(True, lineno=node.lineno))  # type: ignore[arg-type]
            elif isinstance(node, nodes.Assign):
                node.node = meter(node.node)  # type: ignore[arg-type]
            elif isinstance(node, nodes.Output):
                node.nodes = list(map(meter, node.nodes))
            elif isinstance(node, nodes.Filter):
                node.args = list(map(meter, node.args))
            elif isinstance(node, nodes.Keyword):
                node.value = meter(node.value)
        return self.from_string(tree.set_environment(self))  # type: ignore[arg-type]

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _spend(context, sum(map(_size, args)))
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        a, b = _size(left), _size(right)
        _spend(context, a * b if operator == "*" else a ** min(b, 64))
        return super().call_binop(context, operator, left, right)


@jinja2.pass_context
def _metered(context: Context, value: Any) -> Any:
    _spend(context, _size(value))
    return value


def _size(value: Any) -> int:
    """The cost of a value. An integer costs its magnitude, since it may be a width or a count."""
    if isinstance(value, int):
        return abs(value)
    return len(value) if isinstance(value, Sized) else 1


def _spend(context: Context, size: int) -> None:
    budget = context[_BUDGET]
    budget[0] -= _OPERATION_COST + size
    if budget[0] < 0:
        _refuse("it loops or grows far beyond any need. Mend the template in the model's folder.")


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
