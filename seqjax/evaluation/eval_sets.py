"""An eval set is data that is prepared once, to score any number of a model's checkpoints on."""

import contextlib
import functools
import itertools
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from seqjax import console, files
from seqjax.config import plugins
from seqjax.data.prepare.preparation import Request, prepare
from seqjax.data.prepared import Prepared, Split, open_if_prepared
from seqjax.decoding.options import flag
from seqjax.errors import UserError, suggest
from seqjax.evaluation import core
from seqjax.evaluation.benchmarks import BENCHMARKS, read_questions, split_query
from seqjax.inference.runtime import Runtime
from seqjax.parallel import hosts
from seqjax.tasks.base import EvalOptions, Params, Scorer
from seqjax.tasks.reference import wanted_by

_SHAPES = 4


@dataclass(frozen=True)
class EvalRequest:
    """The arguments of `seqjax eval`."""

    paths: Sequence[str]
    benchmark: str | None = None
    limit: int | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    """The options that only some tasks take, such as stride and beam."""

    def __post_init__(self) -> None:
        if not self.paths:
            raise UserError("there is nothing to evaluate on. Give --data.")
        for name, value in (("limit", self.limit), ("stride", self.options.get("stride"))):
            if value is not None and value < 1:
                raise UserError(f"{flag(name)} must be at least 1, but is {value}.")
        if self.benchmark and self.benchmark not in (names := [*BENCHMARKS, "core"]):
            hint = suggest(self.benchmark, names)
            raise UserError(f'there is no benchmark "{self.benchmark}". {hint}')
        if self.benchmark and self.options:
            name = next(iter(self.options))
            raise UserError(f"{flag(name)} has no effect on a benchmark. Leave it out.")

    def check(self, runtime: Runtime) -> None:
        if unknown := [name for name in self.options if name not in runtime.task.scoring_options]:
            name = unknown[0]
            raise UserError(
                f"{flag(name)} has no effect on the scores of a {runtime.config.task} model."
            )
        if "data.columns" in runtime.chosen and (self.benchmark or open_if_prepared(self.paths)):
            raise UserError("--columns has no effect on a benchmark or on prepared data.")


class EvalSet(NamedTuple):
    name: str
    """Identifies the data and the settings: it changes whenever either does."""
    score: Scorer


@contextlib.contextmanager
def open_eval_set(runtime: Runtime, request: EvalRequest) -> Iterator[EvalSet]:
    with contextlib.ExitStack() as stack, hosts.failing_together():
        request.check(runtime)
        if request.benchmark == "core":
            eval_set = _core_set(runtime, request)
        elif request.benchmark:
            eval_set = _benchmark_set(runtime, request, request.benchmark)
        else:
            split = stack.enter_context(_open_split(runtime, request.paths))
            eval_set = _held_out_set(runtime, request, split)
        hosts.agree({"data to score": eval_set.name})
        yield eval_set


def _name(title: str, runtime: Runtime, *contents: object) -> str:
    settings = (runtime.config.sequence_length, runtime.task.kernels.precision)
    return f"{title}-{files.fingerprint([contents, settings])[:8]}"


def _benchmark_set(runtime: Runtime, request: EvalRequest, name: str) -> EvalSet:
    files.require_existing(request.paths)
    completer = runtime.completer("a benchmark", params={})  # Each call below brings its own.
    questions = read_questions(name, request.paths, runtime.config.data.encoding, request.limit)
    queries = [
        split_query(completer.prompter, question.context, f" {choice}", question.where)
        for question in questions
        for choice in question.choices
    ]
    length = runtime.config.sequence_length
    if cut := sum(len(query.context) + len(query.target) > length + 1 for query in queries):
        console.notice(
            f"{cut:,} of {len(queries):,} texts lose their start, to fit {length:,} tokens."
        )

    def score(params: Params) -> dict[str, float]:
        found = iter(completer.likelihoods(params, queries, all_at_once=True))
        results = [list(itertools.islice(found, len(question.choices))) for question in questions]
        return BENCHMARKS[name].metrics(questions, results) | {"examples": len(questions)}

    return EvalSet(_name(name, runtime, [question[1:] for question in questions]), score)


def _core_set(runtime: Runtime, request: EvalRequest) -> EvalSet:
    completer = runtime.completer("a benchmark", params={})
    items = core.read_items(request.paths, runtime.config.data.encoding, request.limit)
    benchmark = core.Core(items, completer.prompter, runtime.config.sequence_length)

    def score(params: Params) -> dict[str, Any]:
        return benchmark.score(functools.partial(completer.likelihoods, params, all_at_once=True))

    contents = {task.name: [item[1:] for item in items[task]] for task in items}
    return EvalSet(_name("core", runtime, contents), score)


def _held_out_set(runtime: Runtime, request: EvalRequest, split: Split) -> EvalSet:
    limit, options = request.limit, dict(request.options)
    eval_options = EvalOptions(
        runtime.config.batch.tokens, _SHAPES, 0, limit, options, offline=True
    )
    title = files.resolve(request.paths[0]).name.lstrip(".").partition(".")[0]
    name = _name(title, runtime, split.summary(), limit, options)
    score = runtime.task.scorer(split, eval_options, runtime.mesh)
    for scores in wanted_by([split]):
        scores.compute(runtime.task, runtime.read_reference(), runtime.mesh)
    return EvalSet(name, score)


@contextlib.contextmanager
def _open_split(runtime: Runtime, paths: Sequence[str]) -> Iterator[Split]:
    """A prepared folder's validation split, or raw files prepared in a temporary folder."""
    config = runtime.config
    if sets := open_if_prepared(paths):
        if len(sets) > 1:
            raise UserError("eval scores one prepared folder at a time.")
        prepared = Prepared(paths[0], config.performance.data_cache_gib)
        prepared.require_task(plugins.data_format(config.task))
        prepared.require_tokenizer(runtime.tokenizer, runtime.stored.origin)
        yield prepared.held_out()
        return
    with tempfile.TemporaryDirectory(prefix="seqjax-") as scratch:
        request = Request(
            plugins.data_format(config.task),
            runtime.task.codec,
            config.data,
            0,
            paths,
            (),
            runtime.tokenizer,
            to_score=True,
        )
        yield prepare(request, scratch).held_out()
