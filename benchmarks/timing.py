"""Clocks for the benchmarks."""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch

ROOT = Path(__file__).parents[1]


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def median_seconds(action: Callable[[], object], device: torch.device, repeats: int = 9) -> float:
    times = []
    for _ in range(2 + repeats):
        started = now(device)
        action()
        times.append(now(device) - started)
    return median(times[2:])


def timed_training(scene: Path | None, out: Path, settings: list[str]) -> dict[str, float]:
    """One ND-SDF run through the launcher, from launch to mesh."""
    if out.exists():
        sys.exit(f"{out} exists, and a resumed run would not be timed in full")
    recipe = ROOT / "recipes/ndsdf.py"
    words = [*settings, f"data.path={scene or 'null'}", f"run.dir={out}"]
    started = time.monotonic()
    subprocess.run(
        [sys.executable, "-m", "accelerate.commands.launch", "--num_processes=1", recipe, *words], check=True
    )
    figures = {"minutes": (time.monotonic() - started) / 60}
    metrics = json.loads((out / "summary.json").read_text())["metrics"]
    return figures | {name: metrics[name] for name in ("peak_memory_gb", "val_psnr", "fscore") if name in metrics}
