"""The decoding flags of `generate` and `predict`."""

import argparse
from typing import Any

_FLAGS: dict[str, dict[str, Any]] = {
    "max_new_tokens": {"type": int, "metavar": "N", "help": "default: 200"},
    "temperature": {"type": float, "metavar": "T", "help": "0 is greedy (default: {temperature})"},
    "top_k": {"type": int, "metavar": "K", "help": "sample among the K likeliest tokens"},
    "top_p": {"type": float, "metavar": "P", "help": "sample among the fewest tokens that reach P"},
    "repetition_penalty": {"type": float, "metavar": "R", "help": "above 1, seen tokens lose out"},
    "stop": {"action": "append", "metavar": "TEXT", "help": "end before this text; repeatable"},
    "seed": {"type": int, "metavar": "S", "help": "default: 0"},
}


def add_decoding(parser: argparse.ArgumentParser, temperature: str) -> None:
    for name, settings in _FLAGS.items():
        doc = settings["help"].format(temperature=temperature)
        parser.add_argument(f"--{name.replace('_', '-')}", **settings | {"help": doc})
    parser.add_argument(
        "--chat",
        action=argparse.BooleanOptionalAction,
        help="put prompts in the model's chat template (default: as the model was fine-tuned)",
    )


def decoding_of(options: argparse.Namespace) -> Any:
    return {name: value for name in _FLAGS if (value := getattr(options, name)) is not None}
