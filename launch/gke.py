"""A JobSet for TPUs on Google Kubernetes Engine, and the build folder of its image."""

import pathlib
import re
from collections.abc import Sequence
from dataclasses import dataclass

from seqjax import console
from seqjax.errors import Exit, UserError
from seqjax.files import make_folder, resolve, write_whole
from seqjax.hardware import cluster
from seqjax.hardware.slices import parse_slice

from . import bundle, shell
from .job import MAX_RESTARTS, MODULE, Job, check_name

_CHIPS_PER_HOST = 4


@dataclass(frozen=True)
class Workload:
    name: str
    device: str
    image: str
    slices: int = 1
    spot: bool = False
    service_account: str | None = None
    max_restarts: int = MAX_RESTARTS


def launch(job: Job, workload: Workload, out: str | None = None, dry_run: bool = False) -> None:
    _check(job, workload)
    folder = pathlib.Path(out or f"{workload.name}-gke")
    files, arguments = bundle.pack(job)
    manifest = _manifest(workload, arguments)
    dockerfile = shell.fill(
        "Dockerfile",
        python=bundle.PYTHON,
        wheel=bundle.WHEEL,
        constraints=bundle.CONSTRAINTS,
        requirement=bundle.REQUIREMENT,
    )
    files |= {"Dockerfile": dockerfile.encode(), "jobset.yaml": manifest.encode()}
    steps = [
        ["docker", "build", "--platform=linux/amd64", f"--tag={workload.image}", str(folder)],
        ["docker", "push", workload.image],
        ["kubectl", "apply", f"--filename={folder / 'jobset.yaml'}"],
    ]
    commands = "\n".join(map(shell.join, steps))
    if dry_run:
        console.say(f"{folder} would hold {', '.join(files)}. Dockerfile:\n\n{dockerfile}")
        console.say(f"You would then run:\n\n{commands}\n\njobset.yaml:\n")
        print(manifest, end="")
        return
    _write(folder, files)
    console.say(f"Wrote {folder}. These commands start the job:")
    print(commands)


def _check(job: Job, workload: Workload) -> None:
    check_name(workload.name)
    job.check_cooperates()
    chips = parse_slice(workload.device).chips
    job.check_mesh(chips, workload.slices)
    if workload.slices > 1 and chips <= _CHIPS_PER_HOST:
        raise UserError(
            f"GKE joins only slices of several hosts, and {workload.device} is one. "
            "Ask for a larger slice in place of --slices."
        )
    if not re.fullmatch(r"[a-z0-9][-\w./:]*", workload.image, re.ASCII):
        raise UserError(f'--image "{workload.image}" is not of the form REGISTRY/PATH:TAG.')
    if not re.fullmatch(r"[a-z0-9][-a-z0-9.]*", workload.service_account or "default"):
        raise UserError(
            f'--service-account "{workload.service_account}" must name a Kubernetes service '
            "account, as `kubectl get serviceaccounts` lists them."
        )
    for path in job.mounted_paths():
        console.notice(f"add a volume to jobset.yaml for {path}: a pod's own disk ends with it.")
    job.check_for_tpu(workload.device, workload.slices)


def _manifest(workload: Workload, arguments: Sequence[str]) -> str:
    tpu = parse_slice(workload.device)
    chips_per_host = min(tpu.chips, _CHIPS_PER_HOST)
    labels = {"gke-tpu-accelerator": tpu.gke_label, "gke-tpu-topology": tpu.topology}
    if workload.spot:
        labels["gke-spot"] = "true"
    selector = [f"cloud.google.com/{key}: {_text(value)}" for key, value in labels.items()]
    return shell.fill(
        "jobset.yaml",
        name=_text(workload.name),
        max_restarts=workload.max_restarts,
        slices=workload.slices,
        hosts=tpu.chips // chips_per_host,
        chips_per_host=chips_per_host,
        user_error=int(Exit.USER_ERROR),
        service_account=_text(workload.service_account or "default"),
        host_network="false" if workload.service_account else "true",
        node_selector=("\n" + " " * 16).join(selector),
        image=_text(workload.image),
        command=_words(["python", *MODULE]),
        arguments=_words(arguments),
        coordinator=cluster.COORDINATOR,
        auto=cluster.AUTO_TPU,
        join_seconds=cluster.JOIN_SECONDS,
    )


def _words(words: Sequence[str]) -> str:
    """A YAML list of arguments. Each $ is doubled, since Kubernetes would expand $(NAME)."""
    return f"[{', '.join(_text(word.replace('$', '$$')) for word in words)}]"


def _text(text: str) -> str:
    """A YAML string. Always quoted, since parsers differ on whether 1e-3 and y are text."""
    if re.search("[\ud800-\udfff]", text):
        raise UserError(f"{text!r} is not UTF-8, which a manifest must be. Rename it.")
    escaped = text.replace("\\", "\\\\").replace('"', '\\"')
    return '"' + "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in escaped) + '"'


def _write(folder: pathlib.Path, files: dict[str, bytes]) -> None:
    """Writes the build folder, and refuses one that holds anything else.

    The user may have edited the manifest there, and everything in the folder goes into the image.
    """
    if folder.is_file():
        raise UserError(f"{folder} is a file. Give --out a new folder.")
    for path in folder.rglob("*"):
        ours = files.get(path.relative_to(folder).as_posix())
        if path.is_file() and (ours is None or ours != path.read_bytes()):
            raise UserError(
                f"{path} is not what this launch would write. "
                f"Remove {folder}, or give another --out."
            )
    for name, data in files.items():
        target = resolve(folder / name)
        make_folder(target.parent)
        write_whole(target, data)
