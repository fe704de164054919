"""Keys that the rest of a config leaves without any effect. They get a notice, not an error."""

from collections.abc import Collection, Iterator

from seqjax import console
from seqjax.config import values
from seqjax.config.registry import OPTIMIZERS
from seqjax.config.schema import ENCODER_TASKS, KEYS, Config


def report_idle(config: Config, chosen: Collection[str]) -> None:
    settings, reported = values.as_flat(config), set()
    for is_idle, keys, reason in _rules(config):
        for key in keys.split() if is_idle else ():
            if key in chosen and settings[key] != KEYS[key].default and key not in reported:
                reported.add(key)
                console.notice(f"{key} has no effect {reason}.")


def _rules(config: Config) -> Iterator[tuple[object, str, str]]:
    """Whether some keys are idle, those keys, and why."""
    model, optimizer, train, batch = config.model, config.optimizer, config.train, config.batch
    if not OPTIMIZERS.entries[optimizer.name].plugin:
        reason = f"with optimizer.name={optimizer.name}"
        yield optimizer.name != "muon", "optimizer.momentum", reason
        yield optimizer.name in ("sgd", "rmsprop"), "optimizer.beta1", reason
        yield optimizer.name == "sgd", "optimizer.beta2 optimizer.epsilon", reason
    yield (
        optimizer.schedule not in ("cosine", "linear"),
        "optimizer.final_rate optimizer.decay_share",
        f"with optimizer.schedule={optimizer.schedule}",
    )
    yield optimizer.decay_steps, "optimizer.decay_share", "beside optimizer.decay_steps"
    yield not optimizer.weight_decay, "optimizer.decay_embeddings", "without optimizer.weight_decay"

    rotary = " ".join(key for key in KEYS if key.startswith("model.") and "rotary" in key)
    positions = f"with model.positions={model.positions}"
    yield model.positions != "rotary", rotary, positions
    yield model.positions != "learned", "model.position_offset", positions
    yield (
        model.rotary_scaling in ("none", "linear"),
        "model.rotary_context model.rotary_slow_turns model.rotary_fast_turns",
        f"with model.rotary_scaling={model.rotary_scaling}",
    )
    yield not model.relative_buckets, "model.relative_distance", "without model.relative_buckets"
    yield not model.lora_rank, "model.lora_alpha", "without model.lora_rank"
    yield not model.towers, "model.tower_activations", "without model.towers"

    yield batch.accumulate, "batch.device_tokens", "beside batch.accumulate"
    is_packed = batch.layout == "packed" and config.task not in ENCODER_TASKS
    yield is_packed, "batch.buckets batch.too_long", "with batch.layout=packed"
    yield train.eval_every, "train.validations", "unless train.eval_every is 0"
    yield not train.epochs, "train.min_steps", "without train.epochs"
