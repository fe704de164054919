"""Complete each line of a file."""

import argparse
import os

from seqjax.cli.decoding import add_decoding, decoding_of
from seqjax.cli.options import add_model, add_reading, open_runtime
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
    from seqjax.evaluation.predictions import read_prompts, write_predictions
    from seqjax.tasks.lm_generation import PREDICT

    if options.output and os.path.realpath(options.output) == os.path.realpath(options.input):
        raise UserError("--output would overwrite --input. Name another file.")
    decoding = PREDICT.with_options(decoding_of(options))
    runtime = open_runtime(options)
    data = runtime.config.data
    if options.input != "-":  # A faulty line is found before any time is spent on the others.
        for where, prompt in read_prompts(options.input, data.encoding, data.columns):
            runtime.prompter.encode(runtime.prompter.shape(prompt, options.chat), where)
    prompts = read_prompts(options.input, data.encoding, data.columns)
    write_predictions(runtime.complete(prompts, decoding, options.chat), options.output)
