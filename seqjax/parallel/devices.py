"""What is known about the devices, and the cache of programs compiled for them."""

import os
from typing import Any, NamedTuple

import jax
import psutil

from seqjax import files


class Chip(NamedTuple):
    kind: str
    """How JAX's device_kind starts."""
    peak_flops: float
    """Dense bfloat16, from the maker's data sheet."""
    memory_gib: float


CHIPS = {
    "v4": Chip("TPU v4", 275e12, 32),
    "v5e": Chip("TPU v5 lite", 197e12, 16),
    "v5p": Chip("TPU v5", 459e12, 95),
    "v6e": Chip("TPU v6 lite", 918e12, 32),
    "a100": Chip("NVIDIA A100", 312e12, 40),
    "a100-80gb": Chip("NVIDIA A100-SXM4-80GB", 312e12, 80),
    "h100": Chip("NVIDIA H100 80GB HBM3", 989e12, 80),
    "h100-pcie": Chip("NVIDIA H100 PCIe", 756e12, 80),
    "h200": Chip("NVIDIA H200", 989e12, 131),
}


def peak_flops(device: Any) -> float | None:
    matches = [chip for chip in CHIPS.values() if device.device_kind.startswith(chip.kind)]
    return max(matches, key=lambda chip: len(chip.kind)).peak_flops if matches else None


def memory_bytes(device: Any) -> int | None:
    """What one device may use. CPU devices share the machine's memory."""
    if device.platform == "cpu":
        return psutil.virtual_memory().total // jax.local_device_count()
    return (device.memory_stats() or {}).get("bytes_limit")


def use_compile_cache(setting: str) -> None:
    """Keeps compiled programs on disk, so that a resumed or repeated run starts at once."""
    jax.config.update("jax_enable_compilation_cache", setting != "off")
    if setting == "auto":
        setting = os.environ.get("JAX_COMPILATION_CACHE_DIR") or f"{files.cache_folder()}/compiled"
    if setting != "off":
        jax.config.update("jax_compilation_cache_dir", os.fspath(files.resolve(setting)))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
