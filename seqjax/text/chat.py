"""Conversations to tokens, through a model's chat template."""

import datetime
import json
import re
from collections.abc import Sequence
from typing import NoReturn

import jinja2.sandbox

from seqjax.errors import UserError
from seqjax.text.tokenizer import Tokenizer, continuing

Message = tuple[str, str]
"""A role and its text."""

PLAIN_TEMPLATE = (
    "{% for m in messages %}{{ m.role + ':' }}{{ ' ' + m.content }}"
    "{{ eos_token if m.role == 'assistant' else '\\n' }}{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt else '' }}"
)
"""For models that have no template of their own."""

_QUOTE = "\U0010fffd"  # A private-use character, which marks text that must stay text.


class ChatFormat:
    def __init__(self, template: str, tokenizer: Tokenizer):
        # The template comes with a downloaded model, so it runs in a sandbox. Templates are written
        # for the settings and functions of transformers.
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = lambda value, **how: json.dumps(
            value, ensure_ascii=False, **how
        )
        sandbox.globals |= {
            "raise_exception": _refuse,
            "strftime_now": datetime.date.today().strftime,
        }
        # A generation block only marks the reply, which `encode` finds by itself.
        template = re.sub(
            r"(\{%-?\s*)(end)?generation\b",
            lambda m: m[1] + ("endif" if m[2] else "if true"),
            template,
        )
        try:
            self._template = sandbox.from_string(template)
        except jinja2.TemplateError as error:
            raise UserError(f"the model's chat template cannot be read: {error}") from None
        self._tokenizer = tokenizer
        self._spellings = sorted(tokenizer.special_spellings, key=len, reverse=True)

    def encode(self, messages: Sequence[Message], for_reply: bool) -> list[tuple[list[int], bool]]:
        """Runs of ids, each with whether the assistant wrote it. Each reply has the end token.

        With `for_reply`, the last run invites the next reply.
        """
        messages = [(role, self._quote(text)) for role, text in messages]
        cuts = [
            (count, not is_reply, is_reply)
            for index, (role, _) in enumerate(messages)
            if role == "assistant"
            for count, is_reply in ((index, False), (index + 1, True))
        ]
        runs, before = [], ""
        before_ids: list[int] = []
        for count, inviting, is_reply in cuts + [(len(messages), True, False)] * for_reply:
            text = self._render(messages[:count], inviting)
            if not text.startswith(before):
                raise UserError(
                    "the chat template rewrites earlier turns, so the replies cannot be told apart."
                )
            joined = self._encode(text)
            ids = continuing(before_ids, joined, self._encode(text[len(before) :]))
            if is_reply and self._tokenizer.end_id not in ids:
                ids.append(self._tokenizer.end_id)
            runs.append((ids, is_reply))
            before, before_ids = text, joined
        return runs

    def _render(self, messages: Sequence[Message], inviting: bool) -> str:
        try:
            return self._template.render(
                messages=[{"role": role, "content": text} for role, text in messages],
                add_generation_prompt=inviting,
                **{"bos_token": "", "eos_token": ""} | self._tokenizer.special_tokens,
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise UserError(f"the chat template refuses this conversation: {error}") from None

    def _quote(self, text: str) -> str:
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


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
