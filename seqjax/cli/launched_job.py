"""Reading the command that `launch` is given, and checking it before machines are asked for."""

import argparse
import contextlib
import functools
import os
import threading
from collections.abc import Callable, Sequence

from seqjax import console, files
from seqjax.cli.options import overrides_of, project_of
from seqjax.config import plugins
from seqjax.errors import SeqjaxError, UserError
from seqjax.hardware.chips import Machine
from seqjax.launch.job import Job

_BUCKET_SECONDS = 10


def read_job(
    words: list[str], parse: Callable[[list[str]], argparse.Namespace], dry_run: bool
) -> Job:
    """Parses the job's arguments here, so that a mistake is not found after hours in a queue."""
    from seqjax.config.loading import is_preset

    if len(words) < 2 or words[0] != "--" or words[1] in ("launch", "seqjax"):
        raise UserError('give the command to launch after "--", as in: -- train demo --out RUN')
    options = parse(words[1:])
    given = {key: value for key, value in vars(options).items() if value is not None}
    for plugin in given.get("plugin", ()):
        plugins.load(plugin)
    plugin_files = list(filter(plugins.is_file, given.get("plugin", ())))
    # A model that is no path may be a hub id.
    models = [given[key] for key in ("init", "model") if os.path.exists(given.get(key, ""))]
    config_file = given.get("config")
    if config_file and (is_preset(config_file) or files.is_remote(config_file)):
        config_file = None
    reads = [*given.get("data", ()), *([given["input"]] if "input" in given else []), *models]
    writes, project, config = [given["output"]] if "output" in given else [], None, None
    if options.command == "train":
        project = project_of(options)
        config, writes = project.training_config(), [project.out]
        reads = [*project.data, *project.valid, *models, *files.as_list(project.branch)]

    def preflight(devices: int, machine: Machine | None, is_here: Callable[[str], bool]) -> None:
        from seqjax.planning.preflight import Target, check_inference, check_training

        named = [*reads, *writes, *(given[key] for key in ("init", "model") if key in given)]
        can_see = _sight(named, is_here, dry_run)
        target = Target(devices, machine, can_see)
        if project and config and not config.online.days:
            check_training(project, config, target)
        elif "model" in given and not given.get("follow"):  # A run to follow may be yet to start.
            check_inference(given["model"], overrides_of(options), target)
            if "input" in given and can_see(given["input"]):
                files.require_existing([given["input"]] if given["input"] != "-" else [])

    mesh = config.mesh if config else None
    return Job(words[1:], config_file, plugin_files, reads, writes, mesh, preflight)


def _sight(
    paths: Sequence[str], is_here: Callable[[str], bool], dry_run: bool
) -> Callable[[str], bool]:
    """A test of whether this machine sees a path as the job will. A dry run asks no bucket."""
    from seqjax.tokenizers.hub import is_hub_id

    def can_see(path: str) -> bool:
        if files.is_remote(path):
            return not dry_run and _answers("/".join(path.split("/")[:3]))
        return is_here(path) or (is_hub_id(path) and not os.path.exists(path))

    if unseen := [path for path in paths if not can_see(path)]:
        console.notice(f"these are not looked into from here: {', '.join(unseen)}.")
    return can_see


@functools.cache
def _answers(bucket: str) -> bool:
    """The job's machines have credentials of their own, so no answer here is no mistake."""
    answered = threading.Event()

    def ask() -> None:
        with contextlib.suppress(SeqjaxError):
            files.resolve(bucket)
            answered.set()

    asker = threading.Thread(target=ask, daemon=True)
    asker.start()
    asker.join(_BUCKET_SECONDS)
    return answered.is_set()
