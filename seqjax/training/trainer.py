"""Putting a task, its batches and an optimizer on a mesh, and compiling the step."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from seqjax.data.loader import DeviceBatch, abstract_batch
from seqjax.data.plans import Batches, Shape
from seqjax.errors import UserError
from seqjax.parallel.devices import memory_bytes
from seqjax.parallel.layout import BatchLayout, fewest_micro_batches
from seqjax.parallel.mesh import replicated, shard_count
from seqjax.tasks.task import Task
from seqjax.training.optimizers import build_optimizer
from seqjax.training.state import State, placed_state
from seqjax.training.step import Dials, Outcome, build_step, jit_step

_DIAL_TYPES = Dials(np.uint32, np.uint32, np.float32)


class Trainer:
    """Building one touches no device, so the mesh may be of hardware that is not here."""

    def __init__(self, task: Task, batches: Batches, mesh: Mesh):
        self.task, self.batches, self.mesh = task, batches, mesh
        batch = task.config.batch
        accumulate = batch.accumulate or fewest_micro_batches(
            batches.plan.shapes, shard_count(mesh, "batch"), batch.device_tokens
        )
        self.layout = BatchLayout(mesh, accumulate)
        self.optimizer = build_optimizer(task.config.optimizer)
        self.placed = placed_state(task, self.optimizer, mesh)
        self.jitted = jit_step(build_step(task, self.optimizer, mesh), self.placed, mesh)
        self._programs: dict[Any, Any] = {}

    @property
    def steps(self) -> int:
        length = self.task.config.train
        return length.steps or math.ceil(length.epochs * self.batches.plan.epoch_steps)

    def abstract_arguments(self, shape: Shape) -> tuple[State, Any, Dials]:
        dials = (jax.ShapeDtypeStruct((), t, sharding=replicated(self.mesh)) for t in _DIAL_TYPES)
        return self.placed, abstract_batch(self.batches, shape, self.layout), Dials(*dials)

    def compile(self, shape: Shape) -> Any:
        arguments = self.abstract_arguments(shape)
        with jax.set_mesh(self.mesh):
            program = self.jitted.lower(*arguments).compile()
        self._programs[_shapes(arguments[1])] = program
        return program

    def compile_all(self) -> None:
        """Refuses a step that cannot fit: on a CPU, the system would kill it without a word."""
        available = memory_bytes(self.mesh.local_devices[0])
        for shape in self.batches.plan.shapes:
            needed = program_bytes(self.compile(shape))
            if available and needed > available:
                raise self._out_of_memory(
                    f"an update needs {needed / 2**30:.1f} GiB per device, and there are "
                    f"{available / 2**30:.1f}"
                )

    def update(
        self, state: State, batch: DeviceBatch, step: int, rate: float
    ) -> tuple[State, Outcome]:
        """Starts update `step` and returns at once. `state` is used up."""
        values = (self.task.config.seed, step, rate)
        dials = Dials(*(kind(value) for kind, value in zip(_DIAL_TYPES, values, strict=True)))
        return self._programs[_shapes(batch)](state, batch, dials)

    @contextlib.contextmanager
    def explaining_memory(self) -> Iterator[None]:
        try:
            yield
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise self._out_of_memory(str(error).partition("\n")[0][:200]) from error

    def _out_of_memory(self, detail: str) -> UserError:
        rows = max(self.layout.cut(shape.rows)[1] for shape in self.batches.plan.shapes)
        others = "--config.performance.remat=full, or --config.mesh.fsdp=-1 on several devices"
        if rows > self.layout.shards:
            remedy = (
                f"Add --config.batch.accumulate={2 * self.layout.accumulate} or more: the result "
                f"is the same, in less memory. Beyond that, try {others}."
            )
        else:
            remedy = f"batch.accumulate is down to one row per device. Try {others}."
        return UserError(f"out of device memory: {detail}.\n{remedy}")


def program_bytes(program: Any) -> int:
    """What the compiler says one device needs to run `program`."""
    memory = program.memory_analysis()
    if memory is None:
        return 0
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + results + memory.temp_size_in_bytes


def _shapes(batch: dict[str, Any]) -> tuple[Any, ...]:
    return tuple(batch[name].shape for name in sorted(batch))
