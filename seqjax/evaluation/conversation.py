"""`generate` without a prompt: an interactive loop."""

import contextlib
import sys
from collections.abc import Iterator

from seqjax import console
from seqjax.errors import UserError
from seqjax.evaluation.runtime import Runtime
from seqjax.tasks.lm_generation import Decoding
from seqjax.tasks.lm_prompts import Prompt
from seqjax.text.chat import Message


def converse(runtime: Runtime, decoding: Decoding, chat: bool | None) -> None:
    """Answers each line of standard input. A chat remembers its earlier turns."""
    prompter = runtime.prompter
    chat = prompter.prefers_chat if chat is None else chat
    history: list[Message] = []
    console.say(f"Type a {'message' if chat else 'prompt'} and press Enter. Ctrl-D ends.")
    for turn, line in enumerate(_typed_lines()):
        try:
            prompt: Prompt = prompter.complete(line)
            if chat:
                history = _fitting(runtime, history, line, decoding.max_new_tokens)
                prompt = [*history, ("user", line)]
            ids = prompter.encode(prompt, "the prompt")
        except UserError as error:
            if not sys.stdin.isatty():
                raise
            console.say(f"error: {error}")
            continue
        reply = ""
        for _, piece in runtime.generator.continuations([ids], decoding, [turn]):
            reply += piece
            print(piece, end="", flush=True)
        print(flush=True)
        history += [("user", line), ("assistant", reply.strip())]


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(EOFError):
        while True:
            if sys.stdin.isatty():
                print("> ", end="", file=sys.stderr, flush=True)
            if (line := input()).strip():
                yield line


def _fitting(
    runtime: Runtime, history: list[Message], line: str, reply_tokens: int
) -> list[Message]:
    """The latest exchanges that leave room for `line` and a reply."""
    prompter, kept = runtime.prompter, history
    room = prompter.context - min(reply_tokens, prompter.context // 2)
    while kept and len(prompter.ids([*kept, ("user", line)], "the prompt")) > room:
        kept = kept[2:]
    if len(kept) < len(history):
        console.notice("the earliest turns no longer fit the model's context, and are forgotten.")
    return kept
