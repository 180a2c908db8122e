"""One ND-SDF run through the launcher, timed from launch to mesh."""

import json
import subprocess
import sys
import time
from pathlib import Path


def timed_training(scene: Path, out: Path, settings: list[str]) -> dict[str, float]:
    if out.exists():
        sys.exit(f"{out} exists, and a resumed run would not be timed in full")
    recipe = Path(__file__).parents[1] / "recipes/ndsdf.py"
    words = [*settings, f"data.path={scene}", f"run.dir={out}"]
    started = time.monotonic()
    subprocess.run([sys.executable, "-m", "accelerate.commands.launch", recipe, *words], check=True)
    figures = {"minutes": (time.monotonic() - started) / 60}
    metrics = json.loads((out / "summary.json").read_text())["metrics"]
    return figures | {name: metrics[name] for name in ("peak_memory_gb", "psnr") if name in metrics}
