"""metrics.jsonl: one line per logged update."""

import json
import math
import tempfile
import time
from typing import Any

from seqjax import files

METRICS_FILE = "metrics.jsonl"
EVALUATIONS = "evaluations"
"""The folder where each evaluation job keeps a file of the same form."""
_EVENTS = "tensorboard"
_PUBLISH_SECONDS = 60

Metrics = dict[str, Any]


def to_json(metrics: Metrics) -> str:
    """JSON has no NaN or infinity, so they are written as null."""
    return json.dumps(json.loads(json.dumps(metrics), parse_constant=lambda _: None))


def read_metrics(path: files.Path) -> list[Metrics]:
    """The whole lines. The last may be torn, by a kill or by a writer that is still at work."""
    if not path.exists():
        return []
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1] if line.strip()]


def write_metrics(path: files.Path, lines: list[Metrics]) -> None:
    files.write_whole(path, *(f"{to_json(line)}\n".encode() for line in lines))


class MetricsLog:
    """Appends to the file and to TensorBoard, after dropping what a resumed run will redo.

    An object store cannot append, so there the logs grow in a local folder and are copied over.
    """

    def __init__(self, run: files.Path, resumed_step: int):
        from tensorboardX import SummaryWriter

        self._run, self._published = run, time.monotonic()
        self._scratch = (
            tempfile.TemporaryDirectory(prefix="seqjax-") if files.is_remote(run) else None
        )
        self._folder = files.Path(self._scratch.name) if self._scratch else run
        kept = [line for line in read_metrics(run / METRICS_FILE) if line["step"] <= resumed_step]
        write_metrics(self._folder / METRICS_FILE, kept)
        self._events = SummaryWriter(
            str(self._folder / _EVENTS), purge_step=resumed_step + 1, flush_secs=10
        )

    def write(self, metrics: Metrics) -> None:
        with open(self._folder / METRICS_FILE, "a") as file:
            file.write(f"{to_json(metrics)}\n")
        for name, value in metrics.items():
            if name != "step" and math.isfinite(value):
                self._events.add_scalar(name, value, metrics["step"])
        if time.monotonic() - self._published > _PUBLISH_SECONDS:
            self.publish()

    def publish(self) -> None:
        """Call it before a checkpoint, whose lines a resumed run will not write again."""
        self._published = time.monotonic()
        if self._scratch:
            events = [f"{_EVENTS}/{path.name}" for path in (self._folder / _EVENTS).iterdir()]
            for name in (METRICS_FILE, *events):
                files.write_whole(self._run / name, (self._folder / name).read_bytes())

    def close(self) -> None:
        self._events.close()
        self.publish()
        if self._scratch:
            self._scratch.cleanup()
