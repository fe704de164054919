"""Loss, perplexity and bits per byte on a data set."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence

from seqjax import console
from seqjax.data.preparation import Request, prepare
from seqjax.data.prepared import Prepared, Split, is_prepared
from seqjax.errors import UserError
from seqjax.evaluation.runtime import Runtime
from seqjax.training.scoring import Scorer


@contextlib.contextmanager
def open_split(runtime: Runtime, paths: Sequence[str]) -> Iterator[Split]:
    """A prepared folder's validation split, or raw files prepared in a temporary folder."""
    config = runtime.config
    if not any(map(is_prepared, paths)):
        with tempfile.TemporaryDirectory(prefix="seqjax-") as scratch:
            request = Request(
                config.task, runtime.task.codec, config.data, 0, paths, (), runtime.tokenizer
            )
            yield prepare(request, scratch).held_out()
        return
    if len(paths) > 1:
        raise UserError(f"give one prepared folder, or only raw files: {', '.join(paths)}.")
    prepared = Prepared(paths[0])
    prepared.require_tokenizer(runtime.tokenizer, runtime.stored.origin)
    if prepared.has("valid"):
        console.notice(f"scoring the validation split of {paths[0]}.")
    yield prepared.held_out()


def evaluate(runtime: Runtime, paths: Sequence[str]) -> dict[str, float]:
    with open_split(runtime, paths) as split:
        scoring = runtime.task.scoring(split, runtime.config.batch.tokens)
        scorer = Scorer(runtime.task, scoring, runtime.mesh)
        with console.progress("scoring", scorer.batches) as show:
            metrics = scorer(runtime.params, lambda done: show(done, ""))
        return metrics | {"examples": split.summary()["records"]}
