"""Accelerators, and the names of machines built from them."""

import re
from typing import NamedTuple

from seqjax.config.slices import parse_slice
from seqjax.errors import UserError


class Chip(NamedTuple):
    kind: str
    """How JAX's device_kind starts."""
    peak_flops: float
    """Dense bfloat16, from the maker's data sheet."""
    memory_gib: float
    generation: str = ""
    """NVIDIA's compute capability."""


CHIPS = {
    "v4": Chip("TPU v4", 275e12, 32),
    "v5e": Chip("TPU v5 lite", 197e12, 16),
    "v5p": Chip("TPU v5", 459e12, 95),
    "v6e": Chip("TPU v6 lite", 918e12, 32),
    "a100": Chip("NVIDIA A100", 312e12, 40, "8.0"),
    "a100-80gb": Chip("NVIDIA A100-SXM4-80GB", 312e12, 80, "8.0"),
    "h100": Chip("NVIDIA H100 80GB HBM3", 989e12, 80, "9.0"),
    "h100-pcie": Chip("NVIDIA H100 PCIe", 756e12, 80, "9.0"),
    "h200": Chip("NVIDIA H200", 989e12, 140, "9.0"),
}


def chip_of(device_kind: str) -> Chip | None:
    matches = [chip for chip in CHIPS.values() if device_kind.startswith(chip.kind)]
    return max(matches, key=lambda chip: len(chip.kind), default=None)


class Machine(NamedTuple):
    name: str
    chip: Chip
    devices: int
    slices: int = 1
    topology: str = ""
    """Of one TPU slice, as the TPU compiler names it: "v5e:4x4"."""
    accelerator_type: str = ""
    """Of one TPU slice, as Cloud TPU names it: "v5litepod-16"."""


def parse_machine(name: str) -> Machine:
    """h100, 8xh100, v5e-16, or 2xv5e-256 for two slices."""
    spelled = name.lower().replace("v5litepod", "v5e")
    parts = re.fullmatch(r"(?:([1-9]\d*)x)?(.+?)(?:-([1-9]\d*))?", spelled)
    chip = CHIPS.get(parts[2]) if parts else None
    if not (parts and chip) or bool(parts[3]) == bool(chip.generation):
        raise UserError(
            f'the device "{name}" is not known. Name GPUs as h100 or 8xh100, '
            "a TPU slice as v5e-16, "
            f"and several slices as 2xv5e-256.\nThe chips are: {', '.join(CHIPS)}."
        )
    copies, family = int(parts[1] or 1), parts[2]
    if chip.generation:
        return Machine(name, chip, copies)
    one = parse_slice(f"{family}-{parts[3]}")
    topology = f"{family}:{one.topology}"
    return Machine(name, chip, copies * one.chips, copies, topology, one.accelerator_type)
