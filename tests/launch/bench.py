"""A machine for launchers to work on: stand-in programs, and no way to reach the real ones."""

import contextlib
import json
import resource
import shutil
import sys
import time
from pathlib import Path

STAND_INS = Path(__file__).parent / "stand_ins"
AWKWARD = [
    *("two words", "it's", '"quoted"', "$HOME", "$(touch injected)", "`id`", "$$", "100%j"),
    *("a\nb", "c\r\nd", "back\\slash", "", "{{command}}", "1e-3", "y", "é😀\u2028", "#SBATCH -x"),
]
_TOOLS = (
    "bash sh cat date dirname grep gzip head mkdir mv nohup rm seq setsid sleep stat tail tar "
    "touch base64 cp"
)


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found


@contextlib.contextmanager
def full_disk(size=600):
    """No file grows beyond `size` bytes."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


class Bench:
    def __init__(self, root: Path):
        self.root, self.bin, self.notes = root, root / "bin", root / "notes"
        self.bin.mkdir()
        self.notes.mkdir()
        for tool in _TOOLS.split():
            if found := shutil.which(tool):
                (self.bin / tool).symlink_to(found)
        self.job = self.add_stand_in("job")

    def add(self, name: str, text: str) -> str:
        (self.bin / name).write_text(text)
        (self.bin / name).chmod(0o755)
        return str(self.bin / name)

    def add_stand_in(self, name: str) -> str:
        return self.add(name, f"#!{sys.executable} -S\n{(STAND_INS / f'{name}.py').read_text()}")

    def plan(self, *starts: list) -> None:
        (self.notes / "plan.json").write_text(json.dumps(starts))

    def started(self, start: int = 0) -> list[dict]:
        return [json.loads(p.read_text()) for p in sorted(self.notes.glob(f"{start}-*.json"))]

    def wait_for_start(self, start: int = 0, processes: int = 2) -> list[dict]:
        wait_for(lambda: len(self.started(start)) == processes)
        return self.started(start)
