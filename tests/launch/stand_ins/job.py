"""One process of a job. It notes how it was started, then does as $FAKE_JOB/plan.json says.

The plan has an entry for each start, and that has a step for each process: an exit status, the
name of a signal to die of, "train" (until a signal, then end as seqjax does) or "hang".
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

folder = Path(os.environ["FAKE_JOB"])
index = int(os.environ.get("FAKE_WORKER") or os.environ["SEQJAX_PROCESS_ID"])
who = f"{os.environ.get('FAKE_NODE', 'process')}.{index}"
start = len(list(folder.glob(f"*-{who}.json")))
step = json.loads((folder / "plan.json").read_text())[start][index]


def save(number, _):
    os.write(2, b"saved\n")
    os._exit(75 if number == signal.SIGTERM else 130)


if step == "train":
    signal.signal(signal.SIGTERM, save)
    signal.signal(signal.SIGINT, save)
os.write(1, f"start {start} of {who}\n".encode())
note = {
    "arguments": sys.argv[1:],
    "environment": {k: v for k, v in os.environ.items() if k.startswith(("SEQJAX", "JAX", "MY"))},
    "configs": {word: Path(word).read_text() for word in sys.argv[1:] if word.endswith(".py")},
    "pid": os.getpid(),
}
(folder / who).write_text(json.dumps(note))
(folder / who).rename(folder / f"{start}-{who}.json")

if isinstance(step, int):
    sys.exit(step)
if step.startswith("SIG"):
    os.kill(os.getpid(), signal.Signals[step])
time.sleep(120)
sys.exit("nothing ended this process")
