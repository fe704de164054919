import pytest

from tests.launch.bench import Bench


@pytest.fixture(autouse=True)
def bench(tmp_path, monkeypatch):
    """PATH holds only the bench, so no test can run a real gcloud or sbatch."""
    bench = Bench(tmp_path)
    work = tmp_path / "it's a $folder"
    work.mkdir()
    monkeypatch.chdir(work)
    monkeypatch.setenv("PATH", str(bench.bin))
    monkeypatch.setenv("FAKE_JOB", str(bench.notes))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return bench
