"""`train`, from a job to its last checkpoint."""

import contextlib
import secrets
import time

import jax
from jax.sharding import Mesh

from seqjax import console, files
from seqjax.config import values
from seqjax.errors import UserError
from seqjax.ops.kernels import choose_kernels
from seqjax.parallel import hosts
from seqjax.parallel.devices import peak_flops, start_devices, use_compile_cache
from seqjax.parallel.mesh import build_mesh
from seqjax.storage import run_folder
from seqjax.storage.checkpoints import Checkpoint, CheckpointWriter, list_checkpoints
from seqjax.storage.metrics_log import MetricsLog
from seqjax.storage.models import open_model
from seqjax.storage.run_folder import RUN_FILE, Description
from seqjax.tasks import TASKS
from seqjax.training.datasets import Datasets
from seqjax.training.loop import run_updates
from seqjax.training.reporting import Reporter
from seqjax.training.setup import Job, establish
from seqjax.training.state import State, check_heads_divide, count, new_params, new_state, trainable
from seqjax.training.stopping import StopRequest
from seqjax.training.trainer import Trainer

_SHARING_SECONDS = 15  # A network file system may take a moment to show another host's file.


def train(job: Job) -> None:
    start_devices()
    with contextlib.ExitStack() as held, hosts.failing_together():
        command = {"--data": job.data, "--valid": job.valid, "--init": job.init}
        hosts.agree(values.as_flat(job.config) | command)
        mesh = build_mesh(job.config.mesh)
        if not job.init:  # What can be refused without the data is refused before preparing it.
            check_heads_divide(job.config.model, mesh)
            choose_kernels(job.config, mesh.devices.flat[0])
        use_compile_cache(job.config.performance.compile_cache)

        if hosts.is_leader():
            files.require_existing([*job.data, *job.valid])
            run_folder.check_claimable(job.folder)
            held.enter_context(files.locked(job.folder, "train"))
            run_folder.claim(job.folder)
        _require_shared(job.folder)
        folders = hosts.on_leader(lambda: establish(job))
        run = Description.read(job.folder, RUN_FILE)
        datasets = Datasets(folders, run.config)
        hosts.agree(datasets.identify())
        _train(job, run, datasets, mesh)


def _require_shared(folder: files.Path) -> None:
    """Each host writes its part of a checkpoint, so they must all see the one folder."""
    if hosts.is_alone():
        return

    def leave_mark() -> str:
        name = f".seen-by-all-{secrets.token_hex(8)}"
        files.write_whole(folder / name)
        return name

    mark, deadline = folder / hosts.on_leader(leave_mark), time.monotonic() + _SHARING_SECONDS
    while not mark.exists():
        if time.monotonic() > deadline:
            raise UserError(
                f"{folder} here is not the folder that process 0 writes to.\n"
                "Give --out a folder that all hosts share: on a network file system, or gs://."
            )
        time.sleep(0.2)
    hosts.largest(0)
    hosts.on_leader(mark.unlink)


def _train(job: Job, run: Description, datasets: Datasets, mesh: Mesh) -> None:
    config, device = run.config, mesh.devices.flat[0]
    task = TASKS[config.task](config, run.tokenizer.size, run.facts, choose_kernels(config, device))
    trainer = Trainer(task, datasets.batches(task), mesh)
    latest = next(reversed(list_checkpoints(job.folder)), None)
    steps = range(latest.step if latest else 0, trainer.steps)
    hosts.agree({"latest checkpoint": steps.start})
    hosts.on_leader(lambda: run_folder.record_length(job.folder, steps.stop))
    if not steps:
        console.say(
            f"{job.folder} has finished {steps.start} updates. Raise train.steps or train.epochs "
            "to go on."
        )
        return
    _introduce(trainer, datasets, steps)
    validate, peak = datasets.validator(task, mesh), peak_flops(device)
    mfu_per_token = task.flops_per_token() / (peak * mesh.size) if peak else None

    with contextlib.ExitStack() as stack:
        stack.enter_context(trainer.explaining_memory())
        stop = stack.enter_context(StopRequest())
        trainer.compile_all()
        state = _first_state(trainer, latest, job.init)
        log = MetricsLog(job.folder, steps.start) if hosts.is_leader() else None
        if log:
            stack.callback(log.close)
        writer = CheckpointWriter(job.folder, config.train.keep, run.tokenizer.fingerprint)
        stack.callback(writer.close)
        show = stack.enter_context(console.progress("training", steps.stop, plain_lines=False))
        reporter = Reporter(steps, latest.tokens if latest else 0, mfu_per_token, show, log)
        # Innermost too: closing the writer would wait for hosts that do not know of a failure.
        with hosts.failing_together(), trainer.explaining_memory():
            run_updates(trainer, state, steps, validate, writer, reporter, stop)
    console.say(f"finished {steps.stop:,} updates; saved in {job.folder}")


def _first_state(trainer: Trainer, latest: Checkpoint | None, init: str | None) -> State:
    placed, read_start = trainer.placed, None
    if latest:
        return State(*(latest.restore(part, getattr(placed, part)) for part in State._fields))
    if init:
        _, read_start, origin = open_model(init)
        hosts.agree({"starting weights": origin})
        console.say(f"starting from the weights of {origin}")
    return new_state(new_params(trainer.task, placed.params, read_start), trainer.optimizer, placed)


def _introduce(trainer: Trainer, datasets: Datasets, steps: range) -> None:
    task, mesh, plan = trainer.task, trainer.mesh, trainer.batches.plan
    size = f"{console.abbreviate(count(trainer.placed.params))} parameters"
    if task.config.model.lora_rank:
        size += f", of which {console.abbreviate(count(trainable(trainer.placed.params)))} train"
    axes = " × ".join(f"{axis} {size}" for axis, size in mesh.shape.items())
    spread = "" if hosts.is_alone() else f" in {jax.process_count()} processes"
    shapes = ", ".join(f"{rows}×{length}" for rows, length in plan.shapes)
    resuming = f", resuming after step {steps.start:,}" if steps.start else ""
    console.say(
        f"data:    {datasets.describe()}, vocabulary {task.vocab_size:,}\n"
        f"model:   {size}\n"
        f"devices: {mesh.size} × {mesh.devices.flat[0].device_kind}{spread}, as {axes}\n"
        f"kernels: {task.kernels.describe()}\n"
        f"updates: {steps.stop:,} of {shapes} tokens in {trainer.layout.accumulate} "
        f"micro-batch(es), {steps.stop / plan.epoch_steps:.3g} epochs{resuming}"
    )
    if len(plan.shapes) == 1:
        trainer.layout.report_padding(*plan.shapes[0])
