"""Checks that involve several settings. Each setting's own range is in the schema."""

import dataclasses
import math
from collections.abc import Collection

from seqjax.config import values
from seqjax.config.schema import KEYS, Config, DataConfig, MeshConfig, ModelConfig
from seqjax.errors import UserError


def validate(config: Config) -> None:
    validate_model(config.model)
    validate_mesh(config.mesh)
    if bool(config.train.steps) == bool(config.train.epochs):
        raise UserError(
            f"train.steps is {config.train.steps} and train.epochs is {config.train.epochs:g}. "
            "Give the run's length in one of them, and set the other to 0."
        )
    if config.model.lora_rank and config.optimizer.name == "muon":
        raise UserError("Muon trains the matrices that LoRA freezes. Set optimizer.name to adamw.")
    if config.row_length > config.model.context:
        raise UserError(
            f"batch.length ({config.batch.length}) exceeds model.context "
            f"({config.model.context}). Lower it, or set it to 0 for the whole context."
        )
    if config.batch.tokens < config.row_length:
        raise UserError(
            f"batch.tokens ({config.batch.tokens}) cannot hold one row of {config.row_length} "
            f"tokens.\nRaise it to {config.row_length}, or shorten the rows with batch.length."
        )


def validate_for_task(config: Config, chosen: Collection[str]) -> None:
    """Refuses a key that the user set, and that this task would ignore."""
    settings = values.as_flat(config)
    for key in chosen:
        tasks = KEYS[key].metadata.get("tasks")
        if tasks and config.task not in tasks and settings[key] != KEYS[key].default:
            raise UserError(
                f"{key} has no effect on the task {config.task}, only on {', '.join(tasks)}.\n"
                "Leave it out, or choose a preset or a task that takes it."
            )


def validate_data(data: DataConfig, chosen: Collection[str], has_valid: bool) -> None:
    """`chosen` are the keys that the user set, which must not go without effect."""
    trains = "sentencepiece" in (data.tokenizer, data.source_tokenizer)
    if "data.lowercase" in chosen and data.lowercase and not trains:
        raise UserError(f'data.lowercase has no effect on the tokenizer "{data.tokenizer}".')
    if "data.vocab_size" in chosen and not trains:
        raise UserError(
            f'the vocabulary size cannot be set for the tokenizer "{data.tokenizer}", which '
            "has its own.\nLeave out --vocab-size (data.vocab_size)."
        )
    if "data.valid_fraction" in chosen and data.valid_fraction > 0 and has_valid:
        raise UserError("data.valid_fraction has no effect with --valid. Give one of the two.")
    try:
        "".encode(data.encoding)
    except LookupError:
        raise UserError(
            f'"{data.encoding}" is not a text encoding. Try utf-8, utf-16, cp1252 or latin-1.'
        ) from None
    try:
        is_valid = not data.weights or all(0 < float(w) < math.inf for w in data.weights.split(","))
    except ValueError:
        is_valid = False
    if not is_valid:
        raise UserError(
            f'data.weights must be positive numbers, such as 3,1, but is "{data.weights}".'
        )
    if -1 < data.valid_fraction < 0:
        raise UserError(f"data.valid_fraction must be -1 or a share, but is {data.valid_fraction}.")


def validate_model(model: ModelConfig) -> None:
    if not model.head_width and model.width % model.heads:
        raise UserError(
            f"model.heads ({model.heads}) does not divide model.width ({model.width}).\n"
            f"These would: {divisors(model.width)}."
        )
    if model.heads % model.key_heads:
        raise UserError(
            f"model.kv_heads ({model.kv_heads}) does not divide model.heads ({model.heads}).\n"
            f"These would: {divisors(model.heads)}."
        )
    if model.positions == "rotary" and model.head_size % 2:
        raise UserError(
            f"rotary positions need an even head size, but it is {model.head_size}.\n"
            "Change model.heads or model.width."
        )
    if model.positions == "sinusoidal" and model.width % 2:
        raise UserError(f"sinusoidal positions need an even model.width, but it is {model.width}.")


def validate_mesh(mesh: MeshConfig) -> None:
    sizes = dataclasses.asdict(mesh)
    for axis, size in sizes.items():
        if size < 1 and size != -1:
            raise UserError(f"mesh.{axis} must be -1 or at least 1, but is {size}.")
    if len(open_axes := [f"mesh.{axis}" for axis, size in sizes.items() if size == -1]) > 1:
        raise UserError(
            f"{' and '.join(open_axes)} are -1, but only one axis can take the devices that "
            f"remain.\nAdd --config.{open_axes[0]}=1, for example."
        )


def divisors(number: int) -> str:
    return ", ".join(str(n) for n in range(1, number + 1) if number % n == 0)
