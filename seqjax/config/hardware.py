"""Accelerators, and the names of machines built from them."""

import re
from typing import NamedTuple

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
_TWO_CORE_TPUS = (
    "v4",
    "v5p",
)  # Their slices are named by cores, two to a chip, in three dimensions.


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
    size, two_cores = int(parts[3]), family in _TWO_CORE_TPUS
    sizes = [2**n for n in (range(3, 14) if two_cores else range(2, 9))]
    if size not in sizes:
        raise UserError(
            f"{family} slices can be planned in the sizes {', '.join(map(str, sizes))}."
        )
    chips, sides = size // (1 + two_cores), [1] * (2 + two_cores)
    for _ in range(chips.bit_length() - 1):  # Slices are as near to a square or cube as can be.
        sides = sorted([2 * sides[0], *sides[1:]])
    topology = "x".join(map(str, [2, 2, 1] if sides == [1, 2, 2] else sides))
    cloud_name = f"{family.replace('v5e', 'v5litepod')}-{size}"
    return Machine(name, chip, copies * chips, copies, f"{family}:{topology}", cloud_name)
