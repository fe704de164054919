"""What is known about the devices, and the cache of programs compiled for them."""

import os
from typing import Any

import jax
import psutil

from seqjax import files
from seqjax.config.hardware import chip_of


def peak_flops(device: Any) -> float | None:
    chip = chip_of(device.device_kind)
    return chip.peak_flops if chip else None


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
