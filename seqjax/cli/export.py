"""Write a model as a self-contained folder, without optimizer state."""

import argparse

from seqjax import console
from seqjax.cli.options import add_model, overrides_of
from seqjax.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, "mesh.fsdp=-1")
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument(
        "--format",
        choices=("seqjax", "hf", "peft"),
        default="seqjax",
        help="hf writes a folder that transformers loads, and peft a LoRA run's adapters alone "
        "(default: seqjax)",
    )
    parser.add_argument(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        default="float32",
        help="how the weights are stored (default: float32)",
    )
    parser.add_argument(
        "--average",
        type=int,
        metavar="N",
        help="export the mean of the weights of a run's last N checkpoints",
    )
    parser.add_argument(
        "--pruned", action="store_true", help="export only the query tower of a retrieval model"
    )


def run(options: argparse.Namespace) -> None:
    from seqjax import files
    from seqjax.inference.runtime import open_runtime

    for key in options.overrides:
        if not key.startswith("mesh."):
            raise UserError(f"{key} has no effect on export. For narrower weights, give --dtype.")
    if options.average is not None and options.average < 1:
        raise UserError(f"--average must be at least 1, but is {options.average}.")
    runtime = open_runtime(options.model, overrides_of(options), options.average or 0)
    out = files.resolve(options.out)
    if options.format == "peft":
        if options.pruned or options.average:
            raise UserError("--format peft takes neither --pruned nor --average.")
        runtime.export_adapter(out, options.dtype)
    else:
        runtime.export(out, options.format == "hf", options.pruned, options.dtype)
    console.say(f"exported {runtime.stored.origin} to {out}")
