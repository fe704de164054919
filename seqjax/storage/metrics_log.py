"""metrics.jsonl: one line per logged update."""

import json
import math
from typing import Any

from seqjax import files

METRICS_FILE = "metrics.jsonl"
EVALUATIONS = "evaluations"
"""The folder where each evaluation job keeps a file of the same form."""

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
    """Appends to the file and to TensorBoard, after dropping what a resumed run will redo."""

    def __init__(self, run: files.Path, resumed_step: int):
        from tensorboardX import SummaryWriter

        self._path = run / METRICS_FILE
        kept = [line for line in read_metrics(self._path) if line["step"] <= resumed_step]
        write_metrics(self._path, kept)
        self._events = SummaryWriter(
            str(run / "tensorboard"), purge_step=resumed_step + 1, flush_secs=10
        )

    def write(self, metrics: Metrics) -> None:
        with open(self._path, "a") as file:
            file.write(f"{to_json(metrics)}\n")
        for name, value in metrics.items():
            if name != "step" and math.isfinite(value):
                self._events.add_scalar(name, value, metrics["step"])

    def close(self) -> None:
        self._events.close()
