"""What `seqjax.load` returns."""

import functools
from collections.abc import Iterator, Sequence

from seqjax import files
from seqjax.decoding.sampling import Sampling
from seqjax.evaluation import held_out
from seqjax.evaluation.runtime import Runtime
from seqjax.tasks.lm_generation import Decoding, GPTStepper, TextGenerator


class Model:
    def __init__(self, runtime: Runtime):
        self._runtime = runtime

    def generate(self, prompt: str, **decoding: object) -> str:
        """The prompt and its continuation."""
        return "".join(self._stream(prompt, **decoding))

    def _stream(
        self, prompt, max_new_tokens=200, temperature=1.0, top_k=0, top_p=1.0, seed=0
    ) -> Iterator[str]:
        decoding = Decoding(max_new_tokens, Sampling(temperature, top_k, top_p), seed)
        ids = self._generator.encode_prompt(prompt)
        yield prompt
        for _, piece in self._generator.continuations([ids], decoding, [0]):
            yield piece

    def evaluate(self, data: files.PathLike | Sequence[files.PathLike]) -> dict[str, float]:
        return held_out.evaluate(self._runtime, files.as_list(data))

    @functools.cached_property
    def _generator(self) -> TextGenerator:
        runtime = self._runtime
        return TextGenerator(
            GPTStepper(runtime.task.model, runtime.params, runtime.mesh), runtime.tokenizer
        )
