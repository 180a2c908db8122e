"""ND-SDF from posed photos alone, beside OpenCV's SGBM with Open3D, and how its stereo and fusion scale.

python benchmarks/stereo.py race SCENE TRUTH THRESHOLD OUT [--presets draft quick] [--peer "--side 768" ...]
python benchmarks/stereo.py start SCENE MESH.ply [key=value ...]
python benchmarks/stereo.py scaling SCENE

TRUTH and THRESHOLD are as for reconstruction.py, and OUT is a new folder. Each --peer holds options of stereo_peer.py.
race times from launch to mesh. start writes draft.yaml's fused surface, untrained, and prints the CPU seconds of that.
scaling needs photos of at least 1,100 pixels.
"""

import argparse
import json
import subprocess
import sys
import time
import tracemalloc
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from reconstruction import score
from timing import ROOT, timed_training

import toolkit
from toolkit.meshes.export import seen_surface
from toolkit.recipes import ndsdf
from toolkit.scenes import SceneSettings, load_scene
from toolkit.scenes.fusion.whole_scene import fuse_scene


def race(scene: Path, truth: Path, threshold: float, out: Path, presets: list[str], peer: list[str]) -> None:
    results = {}
    out.mkdir(parents=True)
    for preset in presets:
        minutes = timed_training(scene, out / preset, [str(ROOT / f"configs/ndsdf/{preset}.yaml")])["minutes"]
        results[preset] = 60 * minutes, out / preset / "mesh.ply"
    for index, options in enumerate(peer):
        started, mesh = time.monotonic(), out / f"peer-{index}.ply"
        subprocess.run([sys.executable, ROOT / "benchmarks/stereo_peer.py", scene, mesh, *options.split()], check=True)
        results[f"SGBM {options}"] = time.monotonic() - started, mesh
    for name, (seconds, mesh) in results.items():
        scores = ", ".join(f"{key} {value:.3f}" for key, value in score(mesh, truth, threshold).items())
        print(f"{name}: {seconds:.0f} s, {scores}")


def start(scene: Path, mesh: Path, settings: list[str]) -> None:
    """With all frames, as the peer has them."""
    cfg = toolkit.load_config(ndsdf.Config, ["draft.yaml", f"data.path={scene}", "data.held_out=0", *settings])
    toolkit.make_accelerator(cfg.run)
    started, fused = time.process_time(), fuse_scene(load_scene(cfg.data), cfg.data)
    surface = seen_surface(ndsdf.build_model(cfg, fused).field(), fused, cfg.mesh, None)[0]
    surface.apply_transform(fused.to_world).export(mesh)
    print(json.dumps({"cpu_seconds": round(time.process_time() - started, 1)}))


def scaling(scene: Path) -> None:
    """More frames are copies of the capture side by side, as a longer walk would be."""
    given = load_scene(SceneSettings(path=scene, held_out=0))
    assert given.points is not None
    at_320 = sum(320**2 * min(frame.size) / max(frame.size) for frame in given.frames) / 1e6
    for name, copies, zoom in (("compiling", 1, 1), ("once", 1, 1), ("10 x frames", 10, 1), ("10 x pixels", 1, 10)):
        shifts = [np.array([0, 0, 3.0 * copy - 1.5 * (copies - 1)]) for copy in range(copies)]
        moves = [np.block([[np.eye(3), shift[:, None]], [0, 0, 0, 1]]) for shift in shifts]
        frames = [replace(f, camera_to_world=move @ f.camera_to_world) for move in moves for f in given.frames]
        points = given.points._replace(positions=np.vstack([given.points.positions + shift for shift in shifts]))
        box = given.box + np.array([shifts[0], shifts[-1]])
        longer = replace(given, frames=frames, training_frames=frames, points=points, box=box)
        budgets = {"stereo": {"megapixels": at_320 * copies * zoom}, "fusion": {"max_cells": 20_000_000}}
        tracemalloc.start()
        started = time.process_time()
        fuse_scene(longer, SceneSettings.model_validate(budgets))
        seconds, peak = time.process_time() - started, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(f"{name}: {seconds:.1f} CPU s, and at most {peak / 2**20:.0f} MiB of arrays")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parts = parser.add_subparsers(dest="part", required=True)
    racing = parts.add_parser("race")
    for name, kind in (("scene", Path), ("truth", Path), ("threshold", float), ("out", Path)):
        racing.add_argument(name, type=kind)
    racing.add_argument("--presets", nargs="*", default=["draft", "quick"])
    racing.add_argument("--peer", nargs="*", default=["--side 768"])
    starting = parts.add_parser("start")
    starting.add_argument("scene", type=Path)
    starting.add_argument("mesh", type=Path)
    starting.add_argument("settings", nargs="*")
    parts.add_parser("scaling").add_argument("scene", type=Path)
    arguments = vars(parser.parse_args())
    commands: dict[str, Callable[..., None]] = {"race": race, "start": start, "scaling": scaling}
    commands[arguments.pop("part")](**arguments)


if __name__ == "__main__":
    main()
