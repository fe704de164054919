"""What a job would refuse, found by a launcher before it asks for machines."""

import contextlib
import dataclasses
import tempfile
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from seqjax import console, files, outages
from seqjax.config import values
from seqjax.config.axes import axis_sizes
from seqjax.config.project import Project
from seqjax.config.registry import TASKS
from seqjax.config.schema import Config
from seqjax.config.validation import validate
from seqjax.data.batching.plans import Shape
from seqjax.data.prepared import open_if_prepared
from seqjax.data.readers import sources
from seqjax.data.readers.parallel_text import expand
from seqjax.errors import UserError
from seqjax.hardware.chips import Machine
from seqjax.inference.runtime import for_this_machine
from seqjax.storage import branches, run_folder
from seqjax.storage.checkpoints import checkpoint_folders
from seqjax.storage.models import describe_model
from seqjax.storage.run_folder import RUN_FILE, Description
from seqjax.tasks.base import Task
from seqjax.tokenizers.hub import HubUnreachable
from seqjax.tokenizers.loading import TRAINED_KINDS, open_tokenizer
from seqjax.training.control.length import Length
from seqjax.training.control.validation import ValidationPolicy
from seqjax.training.datasets import Datasets
from seqjax.training.inheriting import inherit_config
from seqjax.training.job import Job
from seqjax.training.setup import establish, inputs_of, settled_config, with_stored_data
from seqjax.training.sizing.estimates import Layout, StepEstimate
from seqjax.training.workload import Workload


class Target(NamedTuple):
    devices: int
    """0 if the launcher does not know."""
    machine: Machine | None
    """A TPU, or None for devices whose kind the launcher does not know."""
    can_see: Callable[[str], bool]
    """Whether a path can be read from here. One that cannot is left unchecked."""


def check_training(project: Project, config: Config, target: Target) -> None:
    with _on_paper(), tempfile.TemporaryDirectory(prefix="seqjax-") as scratch:
        # The job gets an empty folder of its own, so that nothing is written to the real one.
        job = Job(
            config,
            frozenset(project.overrides),
            project.data,
            project.valid,
            files.resolve(scratch),
            project.init,
            has_stored_data=project.has_stored_data,
        )
        if workload := _workload(job, _continued_run(job, project, target), target):
            task = _check_on_devices(workload, target, trains=True)
            has_valid = not workload.datasets or workload.datasets.valid
            ValidationPolicy(task, (lambda _: {}) if has_valid else None, Length(1), [])


def check_inference(
    model: str, overrides: Mapping[str, Any], inputs: Sequence[str], target: Target
) -> None:
    with _on_paper():
        for path in inputs:  # A path that does not exist may be the prefix of parallel files.
            if path != "-" and target.can_see(path) and not files.exists(files.resolve(path)):
                expand(path, sources.Skipped())
        if target.can_see(model):
            stored = describe_model(model)
            config = for_this_machine(stored.config, values.flatten(overrides))
            config = values.update(config, {"batch.tokens": config.sequence_length})
            workload = Workload(config, stored.tokenizer.size, stored.metadata)
            _check_on_devices(workload, target, trains=False)


@contextlib.contextmanager
def _on_paper() -> Iterator[None]:
    try:
        with console.quiet():  # The job gives the notices.
            yield
    except HubUnreachable as error:
        console.notice(f"the job is not checked in full, since {outages.first_line(error)}")


def _continued_run(job: Job, project: Project, target: Target) -> files.Path | None:
    """The run that the job resumes or branches from, once its config is seen to fit."""
    if not target.can_see(project.out):
        return None
    run_folder.check_claimable(run := files.resolve(project.out))
    if project.branch and (source := branches.source_of(project.branch, run)):
        branches.require_fitting(source, settled_config(_visible(job, target), source.run)[0])
        return source.run
    if not (kept := checkpoint_folders(run)):
        return None
    also_free = branches.SCHEDULE_KEYS if branches.is_at_fork(run, int(kept[-1].name)) else ()
    run_folder.require_same_config(run, settled_config(_visible(job, target), run)[0], also_free)
    return run


def _visible(job: Job, target: Target) -> Job:
    unseen = [path for path in (*job.data, *job.valid) if not target.can_see(path)]
    return dataclasses.replace(job, data=(), valid=()) if unseen else job


def _workload(job: Job, run: files.Path | None, target: Target) -> Workload | None:
    job = _visible(with_stored_data(job, run) if run else job, target)
    given = [paths for paths in (job.data, job.valid) if paths]
    raw = [paths for paths in given if not open_if_prepared(paths)]
    for paths in raw:  # They are found, but not read, which may take hours.
        sources.signature(TASKS[job.config.task].codec.find(paths, job.config.data).train)
    if run:
        stored = Description.read(run, RUN_FILE)
        config, datasets = settled_config(job, run)[0], None
        if given and not raw:
            datasets = Datasets({"train": list(job.data), "valid": list(job.valid)}, config)
            tokenizer = next(iter(datasets.train.values())).tokenizer
            run_folder.require_same_inputs(run, inputs_of(job, datasets, tokenizer))
        return Workload(config, stored.tokenizer.size, stored.metadata, datasets)
    if job.init:
        if not target.can_see(job.init):
            return None
        start = describe_model(job.init)
        for prepared in (each for paths in given for each in open_if_prepared(paths)):
            prepared.require_tokenizer(start.tokenizer, job.init)
        validate(config := inherit_config(job, start))
        return Workload(config, start.tokenizer.size, start.metadata)
    if given and not raw:
        run_folder.claim(job.folder)
        datasets = establish(job)
        stored = Description.read(job.folder, RUN_FILE)
        return Workload(stored.config, stored.tokenizer.size, stored.metadata, datasets)
    data = job.config.data
    is_opened = raw and data.tokenizer not in TRAINED_KINDS
    size = open_tokenizer(data.tokenizer).size if is_opened else data.vocab_size
    return Workload(job.config, size, {})


def _check_on_devices(workload: Workload, target: Target, trains: bool) -> Task:
    machine, mesh = target.machine, workload.config.mesh
    device = types.SimpleNamespace(platform="tpu")
    if not machine and workload.config.performance.attention != "splash":  # Assume what suits it.
        device = types.SimpleNamespace(platform="gpu", compute_capability="9.0")
    task = workload.task(device)
    sizes = tuple(max(size, 1) for size in dataclasses.astuple(mesh))
    sizes = axis_sizes(mesh, target.devices) if target.devices else sizes
    shapes = (
        workload.batches(task).plan.shapes if trains else [Shape(1, task.config.sequence_length)]
    )
    estimate = StepEstimate(task, max(shapes, key=lambda shape: shape.tokens))
    estimate.check_mesh(sizes)
    if machine and trains:
        memory = estimate.memory(Layout(sizes[0], sizes[1], sizes[2], 1, "full"))
        if (
            state := (memory["parameters"] + memory["optimizer"]) / 2**30
        ) > machine.chip.memory_gib:
            raise UserError(
                f"the parameters and the optimizer state take {state:.1f} GiB on each device, and "
                f"one of {machine.name} has {machine.chip.memory_gib:g}.\nTry "
                f"--config.mesh.fsdp=-1, or see `seqjax plan --device {machine.name}`."
            )
    return task
