"""`plan`'s memory estimate beside the CPU compiler's figure, on 16 simulated devices.

python benchmarks/plan_accuracy.py

The CPU compiler stands in for a TPU's, in float32 and with plain attention. With the `tpu` extra,
`seqjax plan --device v5e-16` prints the real comparison.
"""

import jax

from seqjax.config.loading import load_config
from seqjax.config.registry import TASKS
from seqjax.ops.kernels import Kernels
from seqjax.parallel.mesh import build_mesh
from seqjax.planning.memory import MemoryModel
from seqjax.training.trainer import Trainer, program_bytes

CASES = (
    ("gpt2-124m", {}),
    ("gpt2-774m", {}),
    ("gpt2-1558m", {}),
    ("gpt-7b", {"model.context": 1024}),
)


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 16)
    for preset, overrides in CASES:
        config = load_config(preset, overrides)
        task = TASKS[config.task](config, 50257, {}, Kernels(remat=config.performance.remat))
        model = MemoryModel(task, 16, 1)
        estimate = sum(model.estimate(model.configured()).values())
        trainer = Trainer(task, task.stand_in_batches(), build_mesh(config.mesh))
        compiled = program_bytes(trainer.compile(trainer.batches.plan.shapes[0]))
        print(
            f"{preset}, remat {config.performance.remat}: estimate {estimate / 2**30:.1f} GiB, "
            f"compiler {compiled / 2**30:.1f} GiB ({estimate / compiled - 1:+.0%})"
        )


if __name__ == "__main__":
    main()
