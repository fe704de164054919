"""Score a model on data."""

import argparse

from seqjax import api
from seqjax.cli.options import add_model, add_paths, add_reading, overrides_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_paths(parser, "--data", "raw files, or a prepared folder's validation split", required=True)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_reading(parser)


def run(options: argparse.Namespace) -> None:
    from seqjax.storage.metrics_log import to_json

    metrics = api.load(options.model, overrides=overrides_of(options)).evaluate(options.data)
    if options.json:
        print(to_json(metrics))
        return
    for name, value in metrics.items():
        print(f"{name:<14}", f"{value:.4f}" if isinstance(value, float) else f"{value:,}")
