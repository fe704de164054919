"""Draw the loss curves of one run or several."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN")
    parser.add_argument("--out", required=True, metavar="FILE.png", help="also .svg or .pdf")


def run(options: argparse.Namespace) -> None:
    from seqjax import console
    from seqjax.evaluation.plots import plot

    plot(options.runs, options.out)
    console.say(f"wrote {options.out}")
