"""Training tokens per second of a config, on random tokens.

python benchmarks/step_speed.py gpt2-124m --vocab-size 50257 --config.batch.tokens=65536
"""

import argparse
import contextlib
import itertools
import json
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax

from seqjax.cli.options import split_overrides
from seqjax.config.loading import load_config
from seqjax.config.registry import TASKS
from seqjax.config.schema import Config
from seqjax.data.loader import load
from seqjax.ops.kernels import choose_kernels
from seqjax.parallel.devices import peak_flops, start_devices
from seqjax.parallel.mesh import build_mesh
from seqjax.training.state import new_params, new_state
from seqjax.training.trainer import Trainer, program_bytes


@contextlib.contextmanager
def training(config: Config, vocab_size: int) -> Iterator[tuple[Callable[[], int], dict[str, Any]]]:
    """A function that takes one update and returns its tokens, and facts about the step."""
    start_devices()
    mesh, device = build_mesh(config.mesh), jax.devices()[0]
    task = TASKS[config.task](config, vocab_size, {}, choose_kernels(config, device))
    trainer = Trainer(task, task.stand_in_batches(), mesh)
    started = time.perf_counter()
    program = trainer.compile(trainer.batches.plan.shapes[0])
    facts = {
        "device": f"{mesh.size} x {device.device_kind}",
        "kernels": task.kernels.describe(),
        "compile_seconds": round(time.perf_counter() - started, 1),
        "step_mib": program_bytes(program) >> 20,
        "flops_per_token": task.flops_per_token(),
        "peak_flops": (peak_flops(device) or 0) * mesh.size,
    }
    state = new_state(
        task, new_params(task, trainer.placed.params), trainer.optimizer, trainer.placed
    )
    previous = None

    def update() -> int:
        nonlocal state, previous
        state, outcome = trainer.update(state, next(batches), 1, 1e-4)
        jax.block_until_ready(previous)  # One update behind, as the training loop is.
        previous = outcome
        return config.batch.tokens

    with load(trainer.batches, range(10**6), trainer.layout) as batches:
        yield update, facts


def measure(config: Config, vocab_size: int, seconds: float) -> dict[str, Any]:
    marks: list[float] = []
    with training(config, vocab_size) as (update, facts):
        while len(marks) < 5 or marks[-1] - marks[1] < seconds:
            update()
            marks.append(time.perf_counter())
    times = [after - before for before, after in itertools.pairwise(marks[1:])]
    rate = config.batch.tokens / statistics.median(times)
    flops, peak = rate * facts.pop("flops_per_token"), facts.pop("peak_flops")
    return facts | {
        "tokens_per_second": round(rate),
        "gflops": round(flops / 1e9),
        "mfu": round(flops / peak, 3) if peak else None,
        "process_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10,
    }


def main() -> None:
    arguments, overrides = split_overrides(sys.argv[1:])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("--vocab-size", type=int, default=50257)
    parser.add_argument("--seconds", type=float, default=10)
    options = parser.parse_args(arguments)
    config = load_config(options.config, overrides)
    print(json.dumps(measure(config, options.vocab_size, options.seconds)))


if __name__ == "__main__":
    main()
