"""Say what a run needs, and whether it fits, without the hardware."""

import argparse
import json
import os
from typing import Any

from seqjax import console
from seqjax.cli.options import add_config, add_overrides, project_of
from seqjax.config.hardware import parse_machine
from seqjax.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument(
        "--device",
        metavar="NAME",
        help="h100, 8xh100, v5e-16, 2xv5e-256... (default: this machine)",
    )
    parser.add_argument("--vocab-size", type=int, metavar="N", help="default: the tokenizer's")
    parser.add_argument(
        "--mfu", type=float, default=0.4, help="share of peak speed to assume (default: 0.4)"
    )
    parser.add_argument("--no-compile", action="store_true", help="do not ask the TPU compiler")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_overrides(parser, "mesh.fsdp=16")


def run(options: argparse.Namespace) -> None:
    from seqjax.config.loading import load_config
    from seqjax.config.validation import validate

    project = project_of(options)
    project.require_training()
    config = load_config(project.config, project.overrides)
    validate(config)
    if not config.train.steps:
        raise UserError("plan reads no data, so it cannot count epochs. Set --config.train.steps.")
    if not 0 < options.mfu <= 1:
        raise UserError(f"--mfu is a share, above 0 and at most 1, but is {options.mfu}.")
    if options.vocab_size is not None and options.vocab_size < 1:
        raise UserError(f"--vocab-size must be at least 1, but is {options.vocab_size}.")
    machine = parse_machine(options.device) if options.device else None
    if machine:
        # Before JAX is imported: unless told all this, libtpu asks a cloud metadata service.
        os.environ.update(
            JAX_PLATFORMS="cpu",
            TPU_SKIP_MDS_QUERY="1",
            TPU_ACCELERATOR_TYPE=machine.accelerator_type,
            TPU_WORKER_HOSTNAMES="localhost",
        )
    from seqjax.planning.report import make_plan

    plan = make_plan(config, machine, options.vocab_size, options.mfu, not options.no_compile)
    console.result(json.dumps(plan) if options.json else "\n".join(_lines(plan)))


def _gib(size: int) -> str:
    return f"{size / 2**30:7.2f} GiB"


def _lines(plan: dict[str, Any]) -> list[str]:
    layout = ", ".join(f"{name} {value}" for name, value in plan["layout"].items())
    time = "unknown, as is this device's peak speed"
    if plan["seconds"] is not None:
        time = f"{console.duration(plan['seconds'])} at {plan['mfu']:.0%} MFU"
    lines = [
        f"hardware    {plan['device']}: {plan['devices']} device(s)",
        f"parameters  {plan['parameters']:,}, with a vocabulary of {plan['vocab_size']:,}",
        f"work        {console.abbreviate(plan['tokens'])} tokens, {plan['flops']:.3g} FLOPs",
        f"time        {time}",
        f"layout      {layout}",
        f"kernels     {plan['kernels']}",
        "memory per device, estimated",
        *(f"  {kind:<12}{_gib(size)}" for kind, size in plan["memory"].items()),
        f"  {'available':<12}{_gib(plan['memory_limit'])}",
    ]
    if (compiler := plan["compiler"]) and compiler["accepted"]:
        lines.append("memory per device, from the TPU compiler")
        lines += [
            f"  {kind:<12}{_gib(compiler[kind])}" for kind in ("state", "temporaries", "total")
        ]
    elif compiler:
        lines.append(f"the TPU compiler refuses it: {compiler['message']}")
    lines.append(f"fits        {'yes' if plan['fits'] else 'NO'}")
    suggestion = (
        plan["suggestion"]["flags"] if plan["suggestion"] else "no layout fits with room to spare"
    )
    return [*lines, f"for speed   {suggestion}"]
