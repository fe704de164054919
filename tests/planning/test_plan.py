import json
import os
import re
import types

import jax
import pytest
from jax.experimental import topologies

from seqjax.config.axes import within_slice
from seqjax.config.hardware import parse_machine
from seqjax.errors import UserError
from seqjax.parallel.mesh import build_mesh
from seqjax.planning import report
from seqjax.training.trainer import Trainer
from tests.support import make_task, random_params


@pytest.fixture
def plan(cli, monkeypatch):
    monkeypatch.setattr("os.environ", dict(os.environ))  # plan sets variables for libtpu.

    def call(*arguments):
        status, out, errors = cli(
            "plan", *arguments, "--vocab-size", 50257, "--no-compile", "--json"
        )
        assert status == 0, errors
        return json.loads(out)

    return call


@pytest.mark.parametrize(
    ("name", "devices", "topology"),
    [
        ("8xH100", 8, ""),
        ("a100-80gb", 1, ""),
        ("v5litepod-16", 16, "v5e:4x4"),
        ("2xv6e-32", 64, "v6e:4x8"),
        ("v4-8", 4, "v4:2x2x1"),
        ("v5p-256", 128, "v5p:4x4x8"),
    ],
)
def test_machine_names(name, devices, topology):
    assert (parse_machine(name).devices, parse_machine(name).topology) == (devices, topology)


@pytest.mark.parametrize("name", ["v5e", "v5e-12", "h100-8", "rtx"])
def test_unknown_machines_are_refused(name):
    with pytest.raises(UserError, match=r"not known|are 1, 4, 8"):
        parse_machine(name)


def test_the_time_is_that_of_nanogpt_s_own_run(plan):
    """nanoGPT reports about four days on eight A100s, at an MFU of 37%."""
    found = plan("gpt2-124m", "--device", "8xa100", "--mfu", 0.37)
    assert found["fits"] and 3 < found["seconds"] / 86400 < 4
    assert found["memory"]["optimizer"] == pytest.approx(8 * found["parameters"], rel=1e-6)


def test_what_does_not_fit_gets_a_layout_that_does(plan):
    command = ["gpt2-1558m", "--device", "2xv5e-16", "--config.mesh.data=-1"]
    found = plan(*command)
    assert not found["fits"] and found["suggestion"]["data"] % 2 == 0
    assert plan(*command, *found["suggestion"]["flags"].split())["fits"]
    assert plan("gpt-7b", "--device", "v5e-4")["suggestion"] is None


@pytest.mark.parametrize(
    ("preset", "device"), [("gpt2-1558m-pod", "v5e-16"), ("gpt-7b", "v5e-256")]
)
def test_the_pod_presets_are_estimated_to_fit(plan, preset, device):
    found = plan(preset, "--device", device)
    assert found["fits"] and "splash" in found["kernels"]


def test_only_the_data_axis_spans_slices():
    assert within_slice((4, 8, 1), 2) == (2, 8, 1)
    with pytest.raises(UserError, match=r"mesh\.data=2"):
        within_slice((1, 32, 1), 2)


def test_the_compiler_is_asked_about_the_real_step(monkeypatch):
    """The CPU and its compiler stand in for the TPU's."""
    described = types.SimpleNamespace(devices=jax.local_devices()[:4])
    monkeypatch.setattr(topologies, "get_topology_desc", lambda **_: described)
    found = report._ask_compiler(make_task({"mesh.fsdp": -1}), parse_machine("v5e-4"))
    assert found["accepted"] and not found["splash_attention"]
    weights = sum(x.nbytes for x in jax.tree.leaves(random_params(make_task())))
    assert found["state"] == pytest.approx(3 * weights / 4, rel=0.1)  # With Adam's two moments.


def compiled(settings):
    task = make_task(settings | {"batch.tokens": 512})
    trainer = Trainer(task, task.stand_in_batches(), build_mesh(task.config.mesh))
    return trainer.compile(trainer.batches.plan.shapes[0])


def test_fsdp_divides_the_state_s_memory_by_its_size(use_devices):
    use_devices(4)
    whole, split = (
        compiled({"mesh.fsdp": n}).memory_analysis().alias_size_in_bytes for n in (1, 4)
    )
    assert whole / split == pytest.approx(4, rel=0.06)  # Biases along other axes stay whole.


@pytest.mark.parametrize("accumulate", [1, 4])
def test_data_parallelism_reduces_gradients_once_per_update(use_devices, accumulate):
    use_devices(4)
    program = compiled({"batch.accumulate": accumulate}).as_text()
    loops, entry = program.split("\nENTRY ")
    assert " all-reduce(" not in loops
    reductions = "".join(re.findall(r"= (.*) all-reduce\(", entry))
    assert reductions.count("f32[2,32,128]") == 1, "the stacked kernels of mlp.up"
