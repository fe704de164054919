"""What a launcher is asked to run, and the checks that come before it asks for machines."""

import math
import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from seqjax.errors import UserError

# -P keeps a folder named seqjax in the working directory from hiding the installed package.
MODULE = ("-P", "-m", "seqjax")
_COOPERATING = ("train", "eval", "predict")


@dataclass(frozen=True)
class Job:
    arguments: Sequence[str]
    """What follows `seqjax`."""
    config_file: str | None = None
    reads: Sequence[str] = ()
    writes: Sequence[str] = ()
    mesh: Mapping[str, int] = field(default_factory=dict)
    """Axis sizes, where they are known before the job starts."""
    program: Sequence[str] = (sys.executable, *MODULE)

    @property
    def command(self) -> list[str]:
        return [*self.program, *self.arguments]

    def check_cooperates(self) -> None:
        if self.arguments[0] not in _COOPERATING:
            raise UserError(
                f"seqjax {self.arguments[0]} works alone, so every process would repeat it. "
                f"Run it directly, or launch one of: {', '.join(_COOPERATING)}."
            )

    def check_mesh(self, devices_per_slice: int, slices: int = 1) -> None:
        if not self.mesh:
            return
        devices = devices_per_slice * slices
        given = ", ".join(f"mesh.{axis}={size}" for axis, size in self.mesh.items())
        fixed = math.prod(size for size in self.mesh.values() if size > 0)
        if devices % fixed or (-1 not in self.mesh.values() and fixed != devices):
            raise UserError(
                f"the mesh ({given}) does not fit the {devices} devices asked for. Choose sizes "
                f"whose product is {devices}; one axis may be -1, to take what remains."
            )
        data = devices // fixed if self.mesh["data"] == -1 else self.mesh["data"]
        if data % slices:
            raise UserError(
                f"the mesh ({given}) would run more than the data axis between slices. "
                f"Add --config.mesh.data={slices} --config.mesh.fsdp=-1, or another multiple."
            )

    def mounted_paths(self) -> list[str]:
        """The paths that remote hosts must have mounted. Relative ones cannot work there."""
        local = [path for path in (*self.writes, *self.reads) if "://" not in path]
        for path in local:
            if not os.path.isabs(os.path.expanduser(path)):
                raise UserError(
                    f'"{path}" is a path on this machine, which the TPU hosts cannot reach. '
                    "Keep the run folder (--out) and the data in a bucket: gs://BUCKET/PATH."
                )
        return local


def check_name(name: str) -> None:
    """One rule for every scheduler. Kubernetes appends to the name, and stops at 63 characters."""
    if not re.fullmatch(r"[a-z]([-a-z0-9]{0,38}[a-z0-9])?", name):
        raise UserError(
            f'--name "{name}" will not do. Use up to 40 lower-case letters, digits and inner '
            "hyphens, starting with a letter."
        )
