"""Score a model on data or a benchmark, or score every checkpoint of a run."""

import argparse
from typing import Any

from seqjax import console
from seqjax.cli.options import add_model, add_paths, add_reading, overrides_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_paths(parser, "--data", "raw files, or a prepared folder's validation split", required=True)
    parser.add_argument("--benchmark", choices=("lambada", "hellaswag"), help="what --data holds")
    parser.add_argument("--limit", type=int, metavar="N", help="only the first N examples")
    parser.add_argument(
        "--stride",
        type=int,
        metavar="N",
        help="how far the window moves through a long document (default: its whole length)",
    )
    parser.add_argument(
        "--all-checkpoints", action="store_true", help="score each that is not scored yet"
    )
    parser.add_argument("--follow", action="store_true", help="the same, until the run ends")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_reading(parser)


def run(options: argparse.Namespace) -> None:
    from seqjax import files
    from seqjax.evaluation.exams import Syllabus, open_exam
    from seqjax.evaluation.jobs import score_checkpoints
    from seqjax.evaluation.runtime import open_runtime
    from seqjax.storage.metrics_log import to_json

    syllabus = Syllabus(
        files.as_list(options.data), options.benchmark, options.limit, options.stride
    )
    if options.all_checkpoints or options.follow:
        results = score_checkpoints(options.model, syllabus, overrides_of(options), options.follow)
        if options.json:
            console.result(to_json({"checkpoints": sorted(results, key=lambda line: line["step"])}))
            return
        for metrics in results:
            console.result("  ".join(f"{name} {_number(value)}" for name, value in metrics.items()))
        return
    runtime = open_runtime(options.model, overrides_of(options))
    with open_exam(runtime, syllabus) as exam:
        metrics = exam.score(runtime.params)
    lines = (f"{name:<14} {_number(value)}" for name, value in metrics.items())
    console.result(to_json(metrics) if options.json else "\n".join(lines))


def _number(value: Any) -> str:
    return f"{value:.4f}" if isinstance(value, float) else str(value)
