"""F-score against time, for the fast preset and for the paper's configuration on the plain grid."""

import json
import math
from pathlib import Path

import torch
from matplotlib.figure import Figure
from reconstruction import score
from timing import ROOT, timed_training

from toolkit.recipes import ndsdf
from toolkit.training.config.layers import load_config

SNAPSHOTS = 4
Curve = list[tuple[float, float]]  # minutes of training, without start-up and meshing, and the F-score then


def curve(run: Path, truth: Path | None) -> Curve:
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    points, minutes, step = [], 0.0, 0
    for row in rows:
        minutes, step = minutes + (row["step"] - step) / row["steps_per_second"] / 60, row["step"]
        mesh = run / ("mesh.ply" if row is rows[-1] else f"previews/step-{step:08d}.ply")
        if mesh.exists():
            points.append((minutes, score(mesh, truth)["fscore"] if truth else row["fscore"]))
    return points


def race(
    fast: list[str], scene: Path | None, truth: Path | None, out: Path, minutes: float | None, device: torch.device
) -> None:
    def run(name: str, words: list[str], steps: int) -> tuple[Curve, float]:
        words = [*words, f"steps={steps}", f"mesh_every={math.ceil(steps / SNAPSHOTS)}", "eval_every=null"]
        total = timed_training(scene, out / name, words)["minutes"]
        return curve(out / name, truth), total

    cfg = load_config(ndsdf.Config, fast)
    fast_curve, fast_minutes = run("fast", fast, cfg.steps)

    paper = [str(ROOT / "configs/ndsdf/scannet.yaml"), "grid.kernels=plain", "preview_downscale=16"]
    paper.append("microbatch_size=null")
    if device.type != "cuda":
        paper.append("rays_per_image=64")  # the published 1,024 would leave it a few dozen steps
    elif torch.cuda.mem_get_info(device)[0] < 40e9:
        paper.append("microbatch_size=1")  # a step differentiates two million points
    timed_training(scene, out / "probe", [*paper, "steps=8", "mesh.resolution=16", "mesh.cull=false"])
    rate = json.loads((out / "probe/summary.json").read_text())["metrics"]["steps_per_second"]
    steps = max(math.ceil(60 * (minutes or 10 * fast_minutes) * rate), SNAPSHOTS)  # its schedules shrink to fit
    paper_curve, _ = run("paper", [*paper, f"mesh.resolution={min(cfg.mesh.resolution, 192)}"], steps)

    curves = {f"{Path(fast[0]).name}, {cfg.steps} steps": fast_curve, f"The paper's, {steps} steps": paper_curve}
    print(f"\nF-score by minutes of training. The fast run took {fast_minutes:.1f} with start-up and all its meshes.")
    figure = Figure(figsize=(6, 3.2), layout="constrained")
    axes = figure.add_subplot(xlabel="Minutes of training", ylabel="F-score at 5 cm", xscale="log", ylim=(0, 1.02))
    for name, points in curves.items():
        print(f"{name:28}", "  ".join(f"{time:.1f}: {fscore:.3f}" for time, fscore in points))
        axes.plot(*zip(*points, strict=True), marker="o", label=name)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.legend()
    axes.grid(alpha=0.3, which="both")
    figure.savefig(out / "race.png", dpi=130)
