"""Prompts to tokens, in the form that the model was trained on."""

import functools

from seqjax.data.readers.chats import as_json
from seqjax.data.records import Metadata
from seqjax.errors import UserError
from seqjax.tasks.lm.records import located
from seqjax.tokenizers.base import Tokenizer
from seqjax.tokenizers.chat import Chat, ChatFormat

Prompt = str | Chat


class Prompter:
    def __init__(self, tokenizer: Tokenizer, metadata: Metadata, context: int):
        self.tokenizer, self.context = tokenizer, context
        self._ending = metadata.get("prompt_ending", "")
        self.template = metadata.get("chat_template") or tokenizer.chat_template
        self.parses_specials = metadata.get("parses_specials", False)
        self.trained_on_chat = "chat_template" in metadata
        self.prefers_chat = self.trained_on_chat or bool(
            self.template and not metadata.get("prompted")
        )
        """Whether an interactive session is a chat.

        It is not if the model was fine-tuned on plain prompts, even though it has a template.
        """

    def complete(self, text: str) -> str:
        """Appends the ending that all training prompts had, such as a newline or " [SEP]"."""
        if not text or text.endswith(self._ending):
            return text
        return text.rstrip().removesuffix(self._ending.strip()).rstrip() + self._ending

    def bare_ids(self, text: str, where: str) -> list[int]:
        with located(where):
            text.encode()  # Half a surrogate pair would crash a tokenizer.
            if self.parses_specials:
                return self.tokenizer.encode_with_specials(text)
            return self.tokenizer.encode([text])[0].tolist()

    def ids(self, prompt: Prompt, where: str) -> list[int]:
        """The prompt's token ids. Unlike `encode`, it does not check that they fit the context."""
        if isinstance(prompt, str):
            ids, prefix = self.bare_ids(prompt, where), list(self.tokenizer.prefix)
            ids = ids if self.parses_specials and ids[: len(prefix)] == prefix else prefix + ids
        else:
            with located(where):
                as_json([prompt], where).encode()
                ids = self.chat_format.prompt(prompt)
        return ids or [self.tokenizer.end_id]  # What stands before every document.

    def encode(self, prompt: Prompt, where: str) -> list[int]:
        ids = self.ids(prompt, where)
        if len(ids) > self.context:
            raise UserError(
                f"{where} has {len(ids):,} tokens, but the model reads at most {self.context:,}. "
                "Shorten it."
            )
        return ids

    def shape(self, prompt: Prompt, chat: bool | None) -> Prompt:
        """A user's prompt as the model should see it.

        If `chat` is None, it is a chat if the model was trained on chats.
        """
        if not isinstance(prompt, str):
            return prompt
        as_chat = self.trained_on_chat if chat is None else chat
        return Chat.of(("user", prompt)) if as_chat else self.complete(prompt)

    @functools.cached_property
    def chat_format(self) -> ChatFormat:
        if not self.template:
            raise UserError("this model has no chat template, so it takes plain prompts only.")
        return ChatFormat(self.template, self.tokenizer, self.parses_specials)
