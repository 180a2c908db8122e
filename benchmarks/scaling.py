"""A recipe's throughput and wait for data on 1, 2, 4 and 8 processes, as far as the machine has GPUs or cores.

    python benchmarks/scaling.py recipes/byol.py batch_size=64 [FILE.yaml ...] [key=value ...]

Each process has one GPU, or else one core. `batch_size` here is that of one process, and grows with their number.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import torch

LOG_EVERY = 10


def measure(recipe: Path, words: list[str], processes: int, batch_size: int, steps: int) -> tuple[float, float]:
    """Samples per second, and the share of the time spent waiting for them: medians after the first quarter."""
    with tempfile.TemporaryDirectory() as folder:
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local_addr=127.0.0.1"]
        settings = [f"batch_size={batch_size * processes}", f"run.stop_at_step={steps}", f"run.log_every={LOG_EVERY}"]
        settings += [f"run.dir={folder}"] + ([] if torch.cuda.is_available() else ["run.threads=1"])
        command = [*launcher, f"--nproc_per_node={processes}", str(recipe), *words, *settings]
        if (result := subprocess.run(command, capture_output=True, text=True)).returncode:
            sys.exit(result.stdout + result.stderr)
        rows = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    rows = rows[len(rows) // 4 :]
    return median(row["samples_per_second"] for row in rows), median(row["data_wait_share"] for row in rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe", type=Path)
    parser.add_argument("words", nargs="+", metavar="FILE.yaml | key=value")
    parser.add_argument("--steps", type=int, default=80)
    arguments = parser.parse_args()
    if not (sizes := [word.partition("=")[2] for word in arguments.words if word.startswith("batch_size=")]):
        parser.error("give batch_size=N, for one process")
    most, alone = torch.cuda.device_count() or len(os.sched_getaffinity(0)), None
    for processes in (count for count in (1, 2, 4, 8) if count <= most):
        rate, wait = measure(arguments.recipe, arguments.words, processes, int(sizes[-1]), arguments.steps)
        alone = alone or rate
        print(f"{processes} processes: {rate:.1f} samples/s, {rate / alone:.2f} times one, data wait {wait:.1%}")
