"""Putting a plan together, and asking the TPU compiler where it is installed."""

import importlib.util
import types
from typing import Any

import jax

from seqjax import console
from seqjax.config.hardware import Machine
from seqjax.config.registry import TASKS
from seqjax.config.schema import Config
from seqjax.ops.kernels import choose_kernels
from seqjax.parallel.devices import memory_bytes, peak_flops
from seqjax.parallel.mesh import build_mesh
from seqjax.planning.memory import MemoryModel
from seqjax.tasks.task import Task
from seqjax.text.loading import TRAINED_KINDS, open_tokenizer
from seqjax.training.trainer import Trainer, program_bytes

_HEADROOM = 0.8  # A suggestion should still fit if the estimate is a fifth too low.
_USABLE = {"gpu": 0.75, "tpu": 0.98}  # JAX takes three quarters of a GPU; a TPU keeps a little.
_TYPICAL_CHARACTERS = 256


def make_plan(
    config: Config, machine: Machine | None, vocab_size: int | None, mfu: float, compiling: bool
) -> dict[str, Any]:
    """For `machine`, or else for the devices that are here."""
    if machine:
        platform = "tpu" if machine.topology else "gpu"
        device: Any = types.SimpleNamespace(
            platform=platform, compute_capability=machine.chip.generation
        )
        name, devices, slices = machine.name, machine.devices, machine.slices
        peak, limit = machine.chip.peak_flops, machine.chip.memory_gib * 2**30 * _USABLE[platform]
    else:
        device, devices, slices = jax.devices()[0], jax.device_count(), 1
        name, peak, limit = device.device_kind, peak_flops(device) or 0, memory_bytes(device) or 0
    vocab_size = vocab_size or _vocab_size(config)
    task = TASKS[config.task](config, vocab_size, {}, choose_kernels(config, device))
    model = MemoryModel(task, devices, slices)
    layout, suggestion = model.configured(), model.suggest(limit * _HEADROOM)
    memory = model.estimate(layout)
    tokens = config.train.steps * config.batch.tokens
    flops = tokens * task.flops_per_token()
    plan: dict[str, Any] = {
        "device": name,
        "devices": devices,
        "vocab_size": vocab_size,
        "parameters": model.parameters,
        "tokens": tokens,
        "flops_per_token": task.flops_per_token(),
        "flops": flops,
        "mfu": mfu,
        "seconds": flops / (devices * peak * mfu) if peak else None,
        "kernels": task.kernels.describe(),
        "layout": layout._asdict(),
        "memory": memory | {"total": sum(memory.values())},
        "memory_limit": round(limit),
        "fits": sum(memory.values()) <= limit,
        "suggestion": suggestion and suggestion._asdict() | {"flags": suggestion.flags()},
        "compiler": None,
    }
    if machine and machine.topology and compiling:
        if importlib.util.find_spec("libtpu"):
            plan["compiler"] = _ask_compiler(task, machine)
            plan["fits"] = plan["compiler"]["accepted"]
        else:
            console.notice(
                'with the "tpu" extra installed, the TPU compiler would check this plan.'
            )
    return plan


def _vocab_size(config: Config) -> int:
    if config.data.tokenizer not in TRAINED_KINDS:
        return open_tokenizer(config.data.tokenizer).size
    return _TYPICAL_CHARACTERS if config.data.tokenizer == "char" else config.data.vocab_size


def _ask_compiler(task: Task, machine: Machine) -> dict[str, Any]:
    """Compiles the real training step for devices that exist only as a description."""
    from jax.experimental import topologies

    console.say(f"compiling the training step for {machine.name}")
    is_cubic = machine.topology.count("x") == 2  # These chips have two cores, joined as one device.
    described = topologies.get_topology_desc(
        platform="tpu",
        topology_name=machine.topology,
        chip_config_name="megacore" if is_cubic else "default",
        chips_per_host_bounds=(1, 1, 1) if machine.devices == machine.slices else (2, 2, 1),
        num_slices=machine.slices,
    )
    trainer = Trainer(
        task, task.stand_in_batches(), build_mesh(task.config.mesh, described.devices)
    )
    try:
        program = trainer.compile(trainer.batches.plan.shapes[0])
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return {"accepted": False, "message": str(error).partition("\n")[0]}
    memory = program.memory_analysis()
    return {
        "accepted": True,
        "state": memory.argument_size_in_bytes,
        "temporaries": memory.temp_size_in_bytes,
        "total": program_bytes(program),
        "splash_attention": "splash" in program.as_text(),
    }
