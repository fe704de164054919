"""Starting the devices, what is known about them, and the cache of their compiled programs."""

import ctypes
import os
import pathlib
import platform
import warnings
from typing import Any

import jax
import psutil

from seqjax import console, files
from seqjax.config.hardware import chip_of
from seqjax.parallel import hosts


def start_devices() -> None:
    """Joins the other hosts, if there are any, and starts the backend."""
    # A CPU step frees its scratch memory, and faulting that in again can take a third of the next.
    # glibc can keep it, but only in the main thread's heap, so that is where steps run.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    hosts.join()
    if jax.default_backend() == "cpu" and platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, mmap_max = ctypes.CDLL(None).mallopt, -1, -4
        mallopt(trim_threshold, -1)
        mallopt(mmap_max, 0)


def multiplies_bfloat16(device: Any) -> bool:
    """Whether the hardware has bfloat16 products. Without them float32 is faster."""
    if device.platform == "cpu":
        features = pathlib.Path("/proc/cpuinfo")
        return features.exists() and "avx512_bf16" in features.read_text()
    return device.platform == "tpu" or nvidia_generation(device) >= 8


def nvidia_generation(device: Any) -> float:
    """The compute capability, or 0. AMD reports a name in its place."""
    capability = str(getattr(device, "compute_capability", ""))
    return float(capability) if capability.replace(".", "").isdigit() else 0.0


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
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        if not isinstance(warnings.showwarning, _CacheTrouble):
            warnings.showwarning = _CacheTrouble(setting)


class _CacheTrouble:
    """Shows warnings as before, but makes one notice of JAX's many about its cache.

    JAX never replaces an entry, so one that a full disk or a kill cut short stays unreadable.
    """

    def __init__(self, folder: str):
        self._folder, self._show, self._is_told = folder, warnings.showwarning, False

    def __call__(self, message: Warning | str, *place: Any, **more: Any) -> None:
        _, found, cause = str(message).partition(" persistent compilation cache entry for ")
        if not found:
            self._show(message, *place, **more)
        elif not self._is_told:
            self._is_told = True
            console.notice(
                f"the cache of compiled programs fails, so starting takes longer: {cause}\nDelete "
                f"{self._folder}, or set performance.compile_cache."
            )
