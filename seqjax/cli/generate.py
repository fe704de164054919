"""Continue a prompt or, without one, converse."""

import argparse

from seqjax import api, console
from seqjax.cli.decoding import add_decoding, decoding_of
from seqjax.cli.options import add_model, overrides_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--prompt", metavar="TEXT", help="default: read prompts as they are typed")
    add_decoding(parser, temperature="0.8")


def run(options: argparse.Namespace) -> None:
    from seqjax.evaluation.conversation import converse
    from seqjax.evaluation.runtime import open_runtime
    from seqjax.tasks.lm_generation import GENERATE

    decoding = decoding_of(options)
    settings = GENERATE.with_options(decoding)  # A wrong flag is refused before the model loads.
    if options.prompt is None:
        converse(open_runtime(options.model, overrides_of(options)), settings, options.chat)
        return
    model = api.load(options.model, overrides=overrides_of(options))
    model.generate(
        options.prompt,
        chat=options.chat,
        on_text=lambda text: console.result(text, end=""),
        **decoding,
    )
    console.result("")
