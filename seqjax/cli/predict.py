"""Complete each line of a file."""

import argparse
import os

from seqjax.cli.decoding import add_decoding, decoding_of
from seqjax.cli.options import add_model, add_reading, overrides_of
from seqjax.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument(
        "--input",
        required=True,
        metavar="FILE",
        help='a prompt per line, or JSON Lines with "prompt" or "messages"; - is standard input',
    )
    parser.add_argument("--output", metavar="FILE", help="default: standard output")
    add_decoding(parser, temperature="0, or 1 with --top-k or --top-p")
    add_reading(parser)


def run(options: argparse.Namespace) -> None:
    from seqjax.evaluation.predictions import predict_file
    from seqjax.evaluation.runtime import open_runtime
    from seqjax.tasks.lm_generation import PREDICT

    if options.output and os.path.realpath(options.output) == os.path.realpath(options.input):
        raise UserError("--output would overwrite --input. Name another file.")
    decoding = PREDICT.with_options(decoding_of(options))
    runtime = open_runtime(options.model, overrides_of(options))
    predict_file(runtime, options.input, options.output, decoding, options.chat)
