"""An estimate of the memory that one device needs for an update."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh

from seqjax.config.axes import AXES, axis_sizes, within_slice
from seqjax.config.schema import MeshConfig
from seqjax.errors import UserError
from seqjax.layers.basic import padded_rows
from seqjax.parallel.layout import fewest_micro_batches
from seqjax.parallel.mesh import place
from seqjax.tasks.task import Task
from seqjax.training.optimizers import build_optimizer
from seqjax.training.parts import trainable
from seqjax.training.state import check_heads_divide, count

_BUSY_TOKENS = 4096  # Below this many tokens per micro-batch, an accelerator starts to idle.
_LIVE_SHARE = 0.5  # Of one block's activations, what its backward pass holds at once.


class Layout(NamedTuple):
    data: int
    fsdp: int
    tensor: int
    accumulate: int
    remat: str

    def flags(self) -> str:
        keys = ("mesh.data", "mesh.fsdp", "mesh.tensor", "batch.accumulate", "performance.remat")
        return " ".join(f"--config.{key}={value}" for key, value in zip(keys, self, strict=True))


class MemoryModel:
    def __init__(self, task: Task, devices: int, slices: int):
        self._task, self._devices, self._slices = task, devices, slices
        self._rows, self._length, _ = task.stand_in_batches().plan.shapes[0]
        self._boxed = jax.eval_shape(lambda: task.init(jax.random.key(0)))
        params = place(self._boxed, AbstractMesh((1, 1, 1), AXES))
        moving = trainable(params, task.config.optimizer)
        self.parameters, self._trained = count(params), count(moving)
        optimizer = build_optimizer(task.config.optimizer, task.kernels)
        self._moments = count(jax.eval_shape(optimizer.init, moving))

    def configured(self) -> Layout:
        config = self._task.config
        data, fsdp, tensor = self._checked(config.mesh)
        accumulate = config.batch.accumulate or fewest_micro_batches(
            [(self._rows, self._length)], data * fsdp, config.batch.device_tokens
        )
        return Layout(data, fsdp, tensor, accumulate, config.performance.remat)

    def estimate(self, layout: Layout) -> dict[str, int]:
        """Bytes by kind. docs/measurements.md sets the totals beside a compiler's."""
        model, kernels = self._task.config.model, self._task.kernels
        narrow, shards, tensor = kernels.dtype.itemsize, layout.fsdp * layout.tensor, layout.tensor
        tokens = self._micro_tokens(layout)

        # Bytes per token and block: the projections' outputs, and all that the backward pass reads.
        heads = model.head_size * (model.heads + 2 * model.key_heads) / tensor
        mlp = model.mlp_size * (2 if model.activation == "swiglu" else 1) / tensor
        mlp *= model.experts_per_token
        projections = narrow * (heads + mlp + model.width)
        everything = 24 * model.width + narrow * (2 * heads + 5 * mlp)
        if kernels.attention == "plain":
            everything += 10 * model.heads * self._length / tensor
        stream = 4 * model.width
        kept = {"none": everything, "light": stream + projections, "full": stream}[layout.remat]

        rows = padded_rows(self._task.vocab_size) / tensor
        block_weights = (self.parameters - rows * tensor * model.width) / model.layers / tensor
        logits = min(tokens, kernels.loss_chunk) * rows * (4 + narrow)
        in_block = tokens * everything * _LIVE_SHARE + 2 * narrow * block_weights
        in_loss = logits + (4 + narrow) * rows * model.width
        sizes = {
            "parameters": (4 + narrow % 4) * self.parameters / shards,  # With their narrow copy.
            "optimizer": 4 * self._moments / shards,
            "gradients": 4 * self._trained / shards * (2 if layout.accumulate > 1 else 1),
            "activations": tokens * model.layers * kept,
            "workspace": max(in_block, in_loss),
        }
        return {kind: round(size) for kind, size in sizes.items()}

    def suggest(self, limit: float) -> Layout | None:
        """What fits and should be fastest: busy devices, little recomputation, little splitting."""

        def cost(layout: Layout) -> tuple[Any, ...]:
            slots = self._micro_tokens(layout) * layout.accumulate * layout.data * layout.fsdp
            is_idle = self._micro_tokens(layout) < _BUSY_TOKENS
            remat = ("none", "light", "full").index(layout.remat)
            return slots, layout.tensor, is_idle, remat, layout.fsdp, layout.accumulate

        fitting = (x for x in self._layouts() if sum(self.estimate(x).values()) <= limit)
        return min(fitting, key=cost, default=None)

    def _layouts(self) -> Iterator[Layout]:
        sizes = [n for n in range(1, self._devices + 1) if self._devices % n == 0]
        for fsdp, tensor in itertools.product(sizes, sizes):
            with contextlib.suppress(UserError):
                mesh = self._checked(MeshConfig(-1, fsdp, tensor))
                rows = -(-self._rows // (mesh[0] * fsdp))
                for accumulate in (n for n in range(1, rows + 1) if rows % n == 0):
                    yield from (
                        Layout(*mesh, accumulate, remat) for remat in ("none", "light", "full")
                    )

    def _checked(self, config: MeshConfig) -> tuple[int, int, int]:
        data, fsdp, tensor = sizes = axis_sizes(config, self._devices)
        within_slice(sizes, self._slices)
        mesh: Any = AbstractMesh(sizes, AXES)
        check_heads_divide(self._task.config, mesh)
        place(self._boxed, mesh)
        return data, fsdp, tensor

    def _micro_tokens(self, layout: Layout) -> int:
        return -(-self._rows // (layout.data * layout.fsdp * layout.accumulate)) * self._length
