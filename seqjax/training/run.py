"""`train`, from a job to its last checkpoint."""

import contextlib

import jax
from jax.sharding import Mesh

from seqjax import console, files
from seqjax.data.prepared import Split
from seqjax.ops.kernels import choose_kernels
from seqjax.parallel.devices import peak_flops, use_compile_cache
from seqjax.parallel.mesh import build_mesh
from seqjax.storage import run_folder
from seqjax.storage.checkpoints import Checkpoint, CheckpointWriter, list_checkpoints
from seqjax.storage.metrics_log import MetricsLog
from seqjax.storage.models import open_model
from seqjax.storage.run_folder import RUN_FILE, Description
from seqjax.tasks import TASKS
from seqjax.training.loop import run_updates
from seqjax.training.reporting import Reporter
from seqjax.training.scoring import Scorer, validation_scope
from seqjax.training.setup import Job, establish, open_splits
from seqjax.training.state import State, check_heads_divide, count, new_params, new_state, trainable
from seqjax.training.stopping import StopRequest
from seqjax.training.trainer import Trainer


def train(job: Job) -> None:
    mesh = build_mesh(job.config.mesh)
    if not job.init:  # What can be refused without the data is refused before preparing it.
        check_heads_divide(job.config.model, mesh)
        choose_kernels(job.config, mesh.devices.flat[0])
    use_compile_cache(job.config.performance.compile_cache)
    run_folder.check_claimable(job.folder)
    with files.locked(job.folder, "train"):
        splits = open_splits(establish(job))
        _train(job, Description.read(job.folder, RUN_FILE), splits, mesh)


def _train(job: Job, run: Description, splits: dict[str, Split], mesh: Mesh) -> None:
    config, device = run.config, mesh.devices.flat[0]
    task = TASKS[config.task](config, run.tokenizer.size, run.facts, choose_kernels(config, device))
    trainer = Trainer(task, task.training_batches(splits["train"]), mesh)
    latest = next(reversed(list_checkpoints(job.folder)), None)
    steps = range(latest.step if latest else 0, trainer.steps)
    if not steps:
        console.say(
            f"{job.folder} has finished {steps.start} updates. Raise train.steps or train.epochs to go on."
        )
        return
    _introduce(trainer, splits, steps)

    validate = None
    if "valid" in splits:
        validate = Scorer(task, task.scoring(splits["valid"], validation_scope(config, mesh)), mesh)
    peak = peak_flops(device)
    mfu_per_token = task.flops_per_token() / (peak * mesh.size) if peak else None

    with contextlib.ExitStack() as stack:
        stack.enter_context(trainer.explaining_memory())
        stop = stack.enter_context(StopRequest())
        trainer.compile_all()
        state = _first_state(trainer, latest, job.init)
        log = stack.enter_context(contextlib.closing(MetricsLog(job.folder, steps.start)))
        writer = CheckpointWriter(
            job.folder, config.train.keep, steps.stop, run.tokenizer.fingerprint
        )
        stack.callback(writer.close)
        show = stack.enter_context(console.progress("training", steps.stop, plain_lines=False))
        reporter = Reporter(steps, latest.tokens if latest else 0, mfu_per_token, show, log.write)
        run_updates(trainer, state, steps, validate, writer, reporter, stop)
    console.say(f"finished {steps.stop:,} updates; saved in {job.folder}")


def _first_state(trainer: Trainer, latest: Checkpoint | None, init: str | None) -> State:
    placed = trainer.placed
    if latest:
        return State(*(latest.restore(part, getattr(placed, part)) for part in State._fields))
    if init:
        start = open_model(init)
        console.say(f"starting from the weights of {start.origin}")
    params = new_params(trainer.task, placed.params, start.read_params if init else None)
    return new_state(params, trainer.optimizer, placed)


def _introduce(trainer: Trainer, splits: dict[str, Split], steps: range) -> None:
    task, mesh, plan = trainer.task, trainer.mesh, trainer.batches.plan
    sizes = ", ".join(
        f"{split.summary()['tokens']:,} {name} tokens" for name, split in splits.items()
    )
    axes = " × ".join(f"{axis} {size}" for axis, size in mesh.shape.items())
    shapes = ", ".join(f"{rows}×{length}" for rows, length in plan.shapes)
    moving = count(trainable(trainer.placed.params))
    adapters = (
        f", of which {console.abbreviate(moving)} train" if task.config.model.lora_rank else ""
    )
    resuming = f", resuming after step {steps.start:,}" if steps.start else ""
    console.say(
        f"data:    {sizes}, vocabulary {task.vocab_size:,}\n"
        f"model:   {console.abbreviate(count(trainer.placed.params))} parameters{adapters}\n"
        f"devices: {mesh.size} × {jax.devices()[0].device_kind} as {axes}\n"
        f"kernels: {task.kernels.describe()}\n"
        f"updates: {steps.stop:,} of {shapes} tokens in {trainer.layout.accumulate} micro-batch(es), "
        f"{steps.stop / plan.epoch_steps:.3g} epochs{resuming}"
    )
    if len(plan.shapes) == 1:
        trainer.layout.report_padding(*plan.shapes[0])
