"""What every task must do on the one trainer. The language model's own tests cover the same."""

import json
import shutil
import signal
import types

import pytest

import seqjax
from seqjax.tasks import TASKS
from tests.examples import SMALL, write_lines, write_task
from tests.support import assert_same_run, before_update, ends, flags, logged

INPUTS = ["rot hund", "", "klein katze und blau"]


@pytest.fixture(scope="module", params=sorted(set(TASKS) - {"lm"}))
def case(request, tmp_path_factory):
    """20 updates on one device, through more than an epoch."""
    task, folder = request.param, tmp_path_factory.mktemp(request.param)
    data, valid = write_task(task, folder / "train"), write_task(task, folder / "valid", 5, seed=1)
    settings = SMALL | {"task": task, "optimizer.learning_rate": 3e-3, "train.steps": 20}
    settings["batch.buckets"] = 2 if task == "seq2seq" else 1  # Each shape is compiled many times.

    def train(out, **changes):
        seqjax.train(settings | changes, data=data, valid=valid, out=out)
        return out

    inputs = [f"{text}\tund" if text and task == "similarity" else text for text in INPUTS]
    return types.SimpleNamespace(
        task=task,
        data=data,
        valid=valid,
        settings=settings,
        train=train,
        inputs=inputs,
        run=train(folder / "run"),
    )


def assert_agree(run, other):
    for key in ("loss", "valid_loss"):
        assert logged(run, key) == pytest.approx(logged(other, key), abs=1e-3)
    assert logged(run, "tokens") == logged(other, "tokens")


def test_a_mesh_with_accumulation_agrees_with_one_device(case, use_devices, tmp_path, capsys):
    use_devices(8)
    run = case.train(tmp_path / "run", **{"mesh.fsdp": 2, "mesh.tensor": 2, "batch.accumulate": 2})
    updates = next(
        line for line in capsys.readouterr().err.splitlines() if line.startswith("updates:")
    )
    assert updates.count("×") == case.settings["batch.buckets"]
    assert float(updates.split()[-2]) > 1, "the run should pass an epoch's end"
    assert_agree(run, case.run)


def test_two_processes_agree_with_one(case, job, empty_config, tmp_path):
    command = [
        "train",
        empty_config,
        "--data",
        case.data,
        "--valid",
        case.valid,
        "--out",
        tmp_path / "run",
        *flags(case.settings),
    ]
    statuses, _, errors = ends(job(command, command))
    assert statuses == [0, 0], errors
    assert_agree(tmp_path / "run", case.run)


def test_resuming_changes_nothing(case, tmp_path, monkeypatch):
    for stop in (3, 11):
        with monkeypatch.context() as patch, pytest.raises(seqjax.Preempted):
            before_update(
                patch,
                lambda step, _, stop=stop: step == stop and signal.raise_signal(signal.SIGTERM),
            )
            case.train(tmp_path / "run")
    assert_same_run(case.train(tmp_path / "run"), case.run)


def test_an_export_stands_alone_and_predicts_a_line_for_each_line(case, cli, tmp_path):
    copy = shutil.copytree(case.run, tmp_path / "copy")
    assert cli("export", copy, "--out", tmp_path / "export")[0] == 0
    shutil.rmtree(copy)
    inputs = write_lines(tmp_path / "inputs.txt", case.inputs)
    status, out, _ = cli("predict", tmp_path / "export", "--input", inputs)
    assert status == 0 and out.count("\n") == 3 and out.split("\n")[1] == ""
    assert out == cli("predict", case.run, "--input", inputs)[1]
    scores = json.loads(cli("eval", tmp_path / "export", "--data", case.valid, "--json")[1])
    assert scores["examples"] == 5
    assert scores["loss"] == pytest.approx(logged(case.run, "valid_loss")[-1], abs=1e-4)


def test_it_can_be_planned_without_data(case, cli, empty_config):
    status, out, _ = cli("plan", empty_config, *flags(case.settings), "--device", "h100", "--json")
    assert status == 0 and json.loads(out)["fits"]


def test_data_of_one_task_is_refused_by_another(case, tmp_path):
    with pytest.raises(seqjax.UserError, match=f"prepared for the task {case.task}, not lm"):
        seqjax.train(SMALL, data=case.run / "data", out=tmp_path / "run")
