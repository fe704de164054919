"""samples/v1 was written at format version 1. It must open in every later seqjax, unchanged.

Its text is made up by rule. outputs.json has what the model gave when it was written.
"""

import json
import pathlib
import shutil

import pytest

import seqjax
from tests.support import documents, logged

SAMPLES = pathlib.Path(__file__).with_name("samples") / "v1"
KNOWN = json.loads((SAMPLES / "outputs.json").read_text())


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(SAMPLES, tmp_path / "samples")


def test_prepared_data_holds_its_texts():
    assert documents(SAMPLES / "prepared") == KNOWN["documents"]


@pytest.mark.parametrize("name", ["run", "export"])
def test_a_model_gives_its_scores_and_its_text(name):
    model = seqjax.load(SAMPLES / name)
    assert model.score(KNOWN["documents"]) == pytest.approx(KNOWN["scores"], abs=1e-3)
    assert model.generate("a ", max_new_tokens=8, temperature=0) == KNOWN["text"]


def test_a_run_resumes_with_the_same_batches_and_moments(copy):
    config = json.loads((copy / "run" / "config.json").read_text())
    seqjax.train(config, data=copy / "prepared", out=copy / "run", overrides={"train.steps": 24})
    assert logged(copy / "run", "loss")[-4:] == pytest.approx(KNOWN["later losses"], abs=1e-3)


def test_an_online_run_opens_at_its_newest_pass():
    vector = seqjax.load(SAMPLES / "online").embed(["1,0,2"])[0]
    assert vector.tolist() == pytest.approx(KNOWN["query vector"], abs=1e-5)


@pytest.mark.parametrize(
    ("marker", "command"),
    [
        ("prepared/manifest.json", "eval {0}/export --data {0}/prepared"),
        ("run/run.json", "generate {0}/run --prompt a"),
        ("run/checkpoints/20/meta/metadata", "generate {0}/run --prompt a"),
        ("export/export.json", "generate {0}/export --prompt a"),
        ("online/online.json", "generate {0}/online --prompt a"),
    ],
)
def test_a_newer_version_is_refused(marker, command, copy, cli):
    record = json.loads((copy / marker).read_text())
    (copy / marker).write_text(json.dumps(record | {"format_version": 99}))
    status, _, errors = cli(*(word.format(copy) for word in command.split()))
    assert status == 2 and "format version 99" in errors and "Upgrade seqjax" in errors
