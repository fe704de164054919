"""`predict`: one line of output for each line of a file of prompts."""

import collections
import contextlib
import json
import sys
from collections.abc import Iterable, Iterator
from typing import IO

from seqjax import console, files
from seqjax.data import formats
from seqjax.data.documents import read_messages, text_field
from seqjax.data.sources import Skipped, Source, open_sources, reading
from seqjax.errors import UserError
from seqjax.evaluation.runtime import Runtime
from seqjax.parallel import hosts
from seqjax.tasks.lm_generation import Decoding
from seqjax.tasks.lm_prompts import Prompt


def predict_file(
    runtime: Runtime, path: str, output: str | None, decoding: Decoding, chat: bool | None
) -> None:
    data, prompter = runtime.config.data, runtime.prompter
    with hosts.failing_together():
        if path != "-":  # A faulty line is found before any time is spent on the others.
            for where, prompt in read_prompts(path, data.encoding, data.columns):
                prompter.encode(prompter.shape(prompt, chat), where)
        elif not hosts.is_alone():
            raise UserError("several processes cannot share standard input. Give --input a file.")
        completions = runtime.complete(
            read_prompts(path, data.encoding, data.columns), decoding, chat
        )
        if hosts.is_leader():
            write_predictions(completions, output)
        else:
            collections.deque(completions, maxlen=0)


def read_prompts(path: str, encoding: str, column: str) -> Iterator[tuple[str, Prompt]]:
    """Each line's place and prompt. "-" is standard input."""
    if path == "-":
        sources: Iterable[Source] = [Source("standard input", "", sys.stdin.buffer, True, False)]
    else:
        sources = open_sources([path], Skipped())
    for source in sources:
        if not source.named or source.suffix in (".parquet", ".csv", ".tsv", ".xlsx"):
            raise UserError(
                f"--input takes one file of text lines or of JSON Lines, unlike {path}."
            )
        if column and source.suffix not in formats.JSON_LINES:
            raise UserError(f"--columns has no effect on {source.name}, which is not JSON Lines.")
        with reading(source.name):
            for where, line in formats.read_lines(source, encoding):
                if source.suffix not in formats.JSON_LINES or not line.strip():
                    yield where, line
                    continue
                row = formats.parse_row(where, line)
                if "messages" in row and not column:
                    messages = read_messages(where, row["messages"])
                    # A line of training data ends in the reply that is now to be predicted.
                    yield where, messages[:-1] if messages[-1][0] == "assistant" else messages
                else:
                    yield where, text_field(where, row, column or "prompt")


def write_predictions(completions: Iterable[str], output: str | None) -> None:
    """A .jsonl file gets each completion exactly. Elsewhere, line breaks become spaces."""
    as_json = output is not None and output.lower().endswith(".jsonl")
    joined = 0
    with _opened(output) as stream:
        for completion in completions:
            lines = completion.strip().splitlines()
            joined += len(lines) > 1
            line = json.dumps({"completion": completion}) if as_json else " ".join(lines)
            stream.write(f"{line}\n".encode())
            stream.flush()
    if joined and not as_json:
        console.notice(
            f"{joined:,} completion(s) had line breaks, which became spaces. An --output that ends "
            "in .jsonl keeps them."
        )


def _opened(output: str | None) -> contextlib.AbstractContextManager[IO[bytes]]:
    if output is None:
        return contextlib.nullcontext(sys.stdout.buffer)
    target = files.resolve(output)
    if target.is_dir():
        raise UserError(f"--output {output} is a folder. Name a file.")
    target.parent.mkdir(parents=True, exist_ok=True)
    return files.writing_whole(target)
