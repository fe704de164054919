"""The evaluation job: it scores each checkpoint of a run, and writes only under evaluations/."""

import time
from collections.abc import Iterator, Mapping
from typing import Any

from seqjax import console, files
from seqjax.errors import UserError
from seqjax.evaluation.exams import Syllabus, open_exam
from seqjax.evaluation.runtime import Runtime
from seqjax.storage.checkpoints import Checkpoint, list_checkpoints
from seqjax.storage.metrics_log import EVALUATIONS, Metrics, read_metrics, write_metrics
from seqjax.storage.models import open_checkpoint
from seqjax.storage.run_folder import RUN_FILE, read_config

_POLL_SECONDS = 2


def score_checkpoints(
    run: files.PathLike, syllabus: Syllabus, overrides: Mapping[str, Any], follow: bool
) -> Iterator[Metrics]:
    """Yields earlier results, then each new one. With `follow`, it waits for the run to end."""
    folder = files.resolve(run)
    runtime = Runtime(open_checkpoint(_first_checkpoint(folder, follow)), overrides)
    with (
        open_exam(runtime, syllabus) as exam,
        files.locked(folder / EVALUATIONS, "eval", exam.name),
    ):
        path = folder / EVALUATIONS / f"{exam.name}.jsonl"
        results = read_metrics(path)
        if results:
            console.notice(f"{len(results):,} checkpoint(s) are scored already in {path}.")
        yield from results
        passed = {line["step"] for line in results}
        while True:
            kept = list_checkpoints(folder)
            # The oldest first, as it is the next to be pruned.
            if waiting := next((c for c in kept if c.step not in passed), None):
                passed.add(waiting.step)
                if params := _read_unless_pruned(waiting, runtime, folder):
                    results.append({"step": waiting.step} | exam.score(params))
                    write_metrics(path, sorted(results, key=lambda line: line["step"]))
                    yield results[-1]
            elif follow and not (kept and kept[-1].step >= _run_length(folder, kept[-1])):
                time.sleep(_POLL_SECONDS)
            else:
                return


def _first_checkpoint(folder: files.Path, follow: bool) -> Checkpoint:
    if follow and not (folder / RUN_FILE).exists():
        files.require_empty(folder, "a seqjax run")
    elif not (folder / RUN_FILE).exists():
        raise UserError(f"{folder} is not a run folder, so it has no checkpoints to go through.")
    if not list_checkpoints(folder):
        if not follow:
            raise UserError(f"{folder} has no checkpoint yet. Add --follow to wait for them.")
        console.say(f"waiting for the first checkpoint of {folder}")
    while not (kept := list_checkpoints(folder)):
        time.sleep(_POLL_SECONDS)
    return kept[-1]


def _read_unless_pruned(checkpoint: Checkpoint, runtime: Runtime, folder: files.Path) -> Any:
    try:
        return open_checkpoint(checkpoint).read_params(runtime.placed)
    except UserError:
        time.sleep(_POLL_SECONDS)  # Deleting a checkpoint takes a moment.
        if checkpoint in list_checkpoints(folder):
            raise
    console.notice(f"step {checkpoint.step} was pruned before it could be read. Raise train.keep.")
    return None


def _run_length(folder: files.Path, latest: Checkpoint) -> int:
    """A run that was just extended has said so in its config, but not yet in a checkpoint."""
    return read_config(folder).train.steps or latest.run_length
