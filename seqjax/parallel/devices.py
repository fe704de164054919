"""Starting the devices, and what is known about them."""

import contextlib
import ctypes
import logging
import os
import pathlib
import platform
from collections.abc import Iterator
from typing import Any

import jax
import psutil

from seqjax.hardware.chips import chip_of
from seqjax.parallel import hosts


def start_devices(tune_process: bool = False) -> None:
    """Joins the other hosts, if there are any, and starts the backend.

    `tune_process` makes a CPU faster with settings that hold for the whole process. Training and
    the commands ask for that. A program that only loads a model keeps its own.
    """
    # A CPU step frees its scratch memory, and faulting that in again can take a third of the next.
    # glibc can keep it, but only in the main thread's heap, so that is where steps run.
    if tune_process:
        jax.config.update("jax_cpu_enable_async_dispatch", False)
    with _without_cuda_complaints():
        hosts.join()
        jax.devices()
    if tune_process and _is_cpu_with_glibc():
        mallopt, trim_threshold, mmap_max = ctypes.CDLL(None).mallopt, -1, -4
        mallopt(trim_threshold, -1)
        mallopt(mmap_max, 0)


def return_free_memory() -> None:
    """Gives back what compiling or saving has freed in other threads, where no step can use it."""
    if _is_cpu_with_glibc():
        ctypes.CDLL(None).malloc_trim(0)


def _is_cpu_with_glibc() -> bool:
    return jax.default_backend() == "cpu" and platform.libc_ver()[0] == "glibc"


@contextlib.contextmanager
def _without_cuda_complaints() -> Iterator[None]:
    """The gpu-compiler extra brings JAX's CUDA plugin, which logs a traceback if it has no GPU."""
    has_gpu = any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg")))  # The second is WSL's.

    def is_shown(record: logging.LogRecord) -> bool:
        return has_gpu or "xla_cuda" not in record.getMessage()

    logger = logging.getLogger("jax._src.xla_bridge")
    logger.addFilter(is_shown)
    try:
        yield
    finally:
        logger.removeFilter(is_shown)


def multiplies_bfloat16(device: Any) -> bool:
    """Whether the hardware has bfloat16 matmuls. Without them float32 is faster."""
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
