"""ND-SDF's speed on a CPU beside the released commit and Open3D's fusion, which needs `pip install open3d`.

python benchmarks/headline.py OUT --scene SCENE TRUTH THRESHOLD [--scene ...] [--only PART ...]

help     the time of `ndsdf.py --help`, over that of importing torch and accelerate
step     the time and the operators of a step at the released quick.yaml's sizes, on the first scene
presets  each preset from launch to mesh, and its F-score against that time, drawn into OUT/headline.png

TRUTH and THRESHOLD are as for reconstruction.py. OUT is a new folder. All kernels are compiled before a clock starts.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

from matplotlib.figure import Figure
from paced_training import RESULT
from reconstruction import score
from timing import ROOT

RELEASED = "78721c9"
PARTS = ["help", "step", "presets"]
ROUNDS = 9
Points = dict[str, tuple[float, float]]  # seconds and F-score, by name


class Scene(NamedTuple):
    path: Path
    truth: Path
    threshold: float


def start(checkout: Path, *words: object, cache: Path | None = None) -> subprocess.Popen[str]:
    """Python in a checkout, with its own toolkit."""
    paths = os.pathsep.join([str(checkout), *filter(None, [os.environ.get("PYTHONPATH")])])
    variables = {"PYTHONPATH": paths, "ACCELERATE_USE_CPU": "true"} | ({"XDG_CACHE_HOME": str(cache)} if cache else {})
    command, pipe = [sys.executable, *map(str, words)], subprocess.PIPE
    return subprocess.Popen(command, 1, stdin=pipe, stdout=pipe, cwd=checkout, env=os.environ | variables, text=True)


def seconds_of(checkout: Path, *words: object, cache: Path | None = None) -> float:
    started, process = time.monotonic(), start(checkout, *words, cache=cache)
    output = process.communicate()[0]
    if process.returncode:
        sys.exit(f"{output}\nThis failed in {checkout}: python {' '.join(map(str, words))}")
    return time.monotonic() - started


def compare_help(released: Path) -> None:
    commands = {"imports": (ROOT, "-c", "import torch, accelerate")}
    commands |= {name: (root, "recipes/ndsdf.py", "--help") for name, root in (("released", released), ("now", ROOT))}
    rounds = [{name: seconds_of(*command) for name, command in commands.items()} for _ in range(5)]
    print(f"\n--help, over the {median(each['imports'] for each in rounds):.1f} s of importing torch and accelerate")
    for name in ("released", "now"):
        print(f"{name:28}{median(each[name] - each['imports'] for each in rounds):6.2f} s")


def compare_steps(released: Path, scene: Path, also: list[str], out: Path) -> None:
    """With all levels and mechanisms on. From a sphere, a step has the same terms as the released one."""

    def read(process: subprocess.Popen[str]) -> float:
        assert process.stdout
        return next(float(line.split()[1]) for line in process.stdout if line.startswith(RESULT))

    common = released / "configs/ndsdf/quick.yaml", f"data.path={scene}", "levels_end=0", "deflection.anneal_end=0"
    sphere = "data.fusion.enabled=false", "data.priors.correct=false"
    now = {"now, from a sphere": sphere, "now, from fusion": (), **{f"with {word}": (word,) for word in also}}
    versions: dict[str, tuple[Path, list[str]]] = {"released": (released, [])}
    versions |= {name: (ROOT, ["sampler.min_weight=0.001", *words]) for name, words in now.items()}
    processes = {}
    for index, (name, (root, words)) in enumerate(versions.items()):
        processes[name] = start(root, ROOT / "benchmarks/paced_training.py", *common, *words, f"run.dir={out}/{index}")
        read(processes[name])
    times: dict[str, list[float]] = {name: [] for name in versions}
    for _ in range(ROUNDS):
        for name, process in processes.items():
            print(file=process.stdin)
            times[name].append(read(process))
    print(f"\n{'A step':28}{'ms':>6}{'times as fast':>15}{'operators':>11}")
    for name, process in processes.items():
        assert process.stdin
        process.stdin.close()
        ratio = median(before / after for before, after in zip(times["released"], times[name], strict=True))
        print(f"{name:28}{median(times[name]):6.1f}{ratio:15.2f}{read(process):11.0f}")
        process.wait()


def compare_presets(released: Path, scene: Scene, presets: list[str], out: Path) -> Points:
    def train(root: Path, preset: str, folder: Path, *words: str) -> float:
        launch = "-m", "accelerate.commands.launch", "--num_processes=1", "recipes/ndsdf.py"
        settings = f"configs/ndsdf/{preset}.yaml", f"data.path={scene.path}", f"run.dir={folder}", *words
        shutil.rmtree(out / "cache/plainloop", ignore_errors=True)  # the corrected priors; matplotlib's fonts stay
        return seconds_of(root, *launch, *settings, cache=out / "cache")

    def note(name: str, seconds: float, mesh: Path) -> None:
        points[name] = seconds, score(mesh, scene.truth, scene.threshold)["fscore"]
        share = seconds / points["released quick"][0]
        print(f"{name:28}{seconds:6.1f}{share:15.2f}{points[name][1]:11.3f}", flush=True)

    for index, root in enumerate((released, ROOT)):
        train(root, "quick", out / f"compiling-{index}", "steps=20", "mesh.resolution=32", "mesh.cull=true")
    points: Points = {}
    print(f"\n{scene.path.name:28}{'s':>6}{'of released':>15}{'F-score':>11}")
    note("released quick", train(released, "quick", out / "released"), out / "released/mesh.ply")
    for preset in presets:
        note(preset, train(ROOT, preset, out / preset), out / preset / "mesh.ply")
    voxel = f"--voxel={0.4 * scene.threshold}"
    note("Open3D", seconds_of(ROOT, "benchmarks/fusion.py", scene.path, out / "fused.ply", voxel), out / "fused.ply")
    return points


def draw(results: dict[Scene, Points], path: Path) -> None:
    figure = Figure(figsize=(4.2 * len(results), 3.2), layout="constrained")
    for axes, (scene, points) in zip(figure.subplots(1, len(results), squeeze=False)[0], results.items(), strict=True):
        ours = [point for name, point in points.items() if name not in ("released quick", "Open3D")]
        axes.plot(*zip(*ours, strict=True), marker="o")
        for name, marker in (("released quick", "s"), ("Open3D", "^")):
            axes.plot(*points[name], marker, color="grey")
        for name, point in points.items():
            axes.annotate(name, point, (0, 6), textcoords="offset points", ha="center", fontsize=9)
        axes.set(xlabel="Seconds from launch to mesh", ylabel=f"F-score at {100 * scene.threshold:g} cm", xscale="log")
        axes.set_title(scene.path.name)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.margins(0.15)
        axes.grid(alpha=0.3, which="both")
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--scene", nargs=3, action="append", required=True, metavar=("SCENE", "TRUTH", "THRESHOLD"))
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, metavar="PART")
    parser.add_argument("--presets", nargs="+", default=["draft", "quick", "cpu"], help="(%(default)s)")
    parser.add_argument("--also", nargs="+", default=[], metavar="key=value", help="time a step with each of these too")
    parser.add_argument("--released", default=RELEASED, help="the commit to compare with (%(default)s)")
    arguments = parser.parse_args()
    out = arguments.out.absolute()
    scenes = [Scene(Path(path).absolute(), Path(truth), float(size)) for path, truth, size in arguments.scene]
    if out.exists():
        parser.error(f"{out} exists")
    for scene in scenes if "presets" in arguments.only else ():
        if not (scene.truth / "reference_points.ply").is_file():
            parser.error(f"{scene.truth} holds no reference_points.ply")
    if "presets" in arguments.only:
        seconds_of(ROOT, "-c", "import open3d")

    (released := out / "released").mkdir(parents=True)
    archive = subprocess.run(["git", "archive", arguments.released], cwd=ROOT, stdout=subprocess.PIPE, check=True)
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=released, check=True)
    if "help" in arguments.only:
        compare_help(released)
    if "step" in arguments.only:
        compare_steps(released, scenes[0].path, arguments.also, out / "steps")
    if "presets" in arguments.only:
        folders = (out / f"scene-{index}" for index in range(len(scenes)))
        results = {scene: compare_presets(released, scene, arguments.presets, next(folders)) for scene in scenes}
        (out / "headline.json").write_text(json.dumps({str(scene.path): points for scene, points in results.items()}))
        draw(results, out / "headline.png")


if __name__ == "__main__":
    main()
