"""`plot`: the loss curves of one run or several."""

import io
import os
from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from seqjax import files
from seqjax.errors import UserError
from seqjax.storage.metrics_log import METRICS_FILE, Metrics, read_metrics

_FORMATS = ("png", "svg", "pdf")


def plot(runs: Sequence[str], out: files.PathLike) -> None:
    target = files.resolve(out)
    image_format = target.suffix.lower().lstrip(".")
    if image_format not in _FORMATS:
        raise UserError(f"--out must end in .{', .'.join(_FORMATS)}, but is {os.fspath(out)}.")
    image = io.BytesIO()
    draw(runs).savefig(image, format=image_format, dpi=130)
    target.parent.mkdir(parents=True, exist_ok=True)
    files.write_whole(target, image.getvalue())


def draw(runs: Sequence[str]) -> Figure:
    figure = Figure(figsize=(8, 4.8), layout="constrained")
    axes = figure.subplots()
    names = [files.resolve(run).name for run in runs]
    curves, labels = [], []
    for index, run in enumerate(runs):
        lines = read_metrics(files.resolve(run) / METRICS_FILE)
        if not lines:
            raise UserError(f"{run} has no {METRICS_FILE} with a line in it. Give a run folder.")
        name = names[index] if len(set(names)) == len(names) else run
        for key, title, style in (
            ("loss", "training", {"alpha": 0.5, "linewidth": 1}),
            ("valid_loss", "validation", {"marker": "o", "markersize": 4}),
        ):
            if points := _points(lines, key):
                style = {"marker": "." if len(points) == 1 else ""} | style
                curves += axes.plot(*zip(*points, strict=True), color=f"C{index}", **style)
                labels.append(f"{name}: {title}, last {points[-1][1]:.3f}")
    axes.set(xlabel="update", ylabel="loss (nats per token)")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    for text in axes.legend(curves, labels).get_texts():
        text.set_parse_math(False)  # A $ in a folder's name is not a formula.
    return figure


def _points(lines: list[Metrics], key: str) -> list[tuple[int, float]]:
    return [(line["step"], line[key]) for line in lines if line.get(key) is not None]
