"""How long a user of ND-SDF waits on a CPU, beside an earlier commit and the peers.

python benchmarks/headline.py OUT --sensor KITCHEN --photos SCENE TRUTH THRESHOLD [--photos ...] [--only PART ...]

draft   the sensor's scene with draft.yaml: a first run, a later one and its export, beside Open3D's fusion
busy    a step of quick.yaml, alone and beside one busy process
large   nine of the sensor's frames, with photos of 12 megapixels and as they are
stereo  stereo, fusion and marching cubes on the first --photos, beside OpenCV's SGBM with Open3D
quick   quick.yaml on each --photos, beside the commit --longer, whose quick.yaml takes three times the steps
demo    make demo after its install, with no compiled kernel

KITCHEN holds RGB-D frames and their reference points. TRUTH and THRESHOLD are as for reconstruction.py. OUT is a new
folder. The peers need `pip install open3d opencv-python-headless`. Times are from launch to file, unless they say CPU.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from functools import cache
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
from paced_training import RESULT
from PIL import Image
from reconstruction import score
from timing import ROOT

PARTS = ["draft", "busy", "large", "stereo", "quick", "demo"]
# The draft without what Open3D does not do either, and in its voxels.
BARE = "steps=1 data.priors.adjust_poses=false data.fusion.planes=false data.fusion.thin_parts=false "
BARE += "data.fusion.cell_size=0.02 mesh.guesses=false"
ROUNDS = 3  # the versions take turns, as a shared machine's speed drifts


class Photos(NamedTuple):
    path: Path
    truth: Path
    threshold: float


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    gigabytes: float
    output: str


class Checkout(NamedTuple):
    name: str
    root: Path
    out: Path  # for its runs and its caches

    def start(self, *command: object, kernels: str = "kernels") -> subprocess.Popen[str]:
        paths = os.pathsep.join([str(self.root), *filter(None, [os.environ.get("PYTHONPATH")])])
        own = {"PYTHONPATH": paths, "NUMBA_CACHE_DIR": self.out / kernels, "XDG_CACHE_HOME": self.out / "cache"}
        unset = "OMP_WAIT_POLICY", "PYTHONDONTWRITEBYTECODE"  # as on a user's machine
        variables = {name: str(value) for name, value in (os.environ | own).items() if name not in unset}
        variables["ACCELERATE_USE_CPU"], pipe = "true", subprocess.PIPE
        shutil.rmtree(self.out / "cache/plainloop", ignore_errors=True)  # matplotlib's fonts stay
        return subprocess.Popen([*map(str, command)], 1, None, pipe, pipe, cwd=self.root, env=variables, text=True)

    def run(self, *command: object, kernels: str = "kernels") -> Cost:
        started, process = time.monotonic(), self.start(*command, kernels=kernels)
        assert process.stdout
        output, (_, status, usage) = process.stdout.read(), os.wait4(process.pid, 0)
        if status:
            sys.exit(f"{output}\nThis failed in {self.root}: {' '.join(map(str, command))}")
        return Cost(time.monotonic() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9, output)

    def recipe(self, run: str, *words: object) -> Cost:
        return self.run(sys.executable, "recipes/ndsdf.py", *words, f"run.dir={self.out / run}")

    @cache  # noqa: B019
    def compile(self, scene: Path) -> Cost:
        """The first call also gives the cost of a first run."""
        self.recipe("imports", "--help")  # which writes the bytecode, as an install does
        return self.recipe(f"first-{len(list(self.out.glob('first-*')))}", "draft.yaml", f"data.path={scene}")


def check_out(commit: str, out: Path) -> Checkout:
    (root := out / commit / "source").mkdir(parents=True, exist_ok=True)
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, stdout=subprocess.PIPE, check=True)
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=root, check=True)
    return Checkout(commit, root, root.parent)


def say(part: str, name: str, **figures: float) -> None:
    print(f"{part:7}{name:18}", ", ".join(f"{key} {value:.4g}" for key, value in figures.items()), flush=True)


def draft(versions: list[Checkout], scene: Path) -> None:
    now, first = versions[-1], [version.compile(scene).seconds for version in versions]
    fuse = sys.executable, "benchmarks/fusion.py", scene, now.out / "fused.ply", "--min-views=2"
    for version in versions:
        version.recipe("first-0", "export")  # which has kernels of its own
    peer, runs, exports = [], [], []
    for turn in range(ROUNDS):
        peer.append(now.run(*fuse).seconds)
        runs.append([each.recipe(f"draft-{turn}", "draft.yaml", f"data.path={scene}").seconds for each in versions])
        exports.append([each.recipe(f"draft-{turn}", "export").seconds for each in versions])
    say("draft", "Open3D", seconds=median(peer), fscore=score(now.out / "fused.ply", scene)["fscore"])
    bare = now.recipe("bare", "draft.yaml", f"data.path={scene}", *BARE.split()).seconds
    say("draft", "bare", seconds=bare, over_peer=bare / median(peer), **score(now.out / "bare/mesh.ply", scene))
    for version, cold, warm, export in zip(versions, first, np.median(runs, 0), np.median(exports, 0), strict=True):
        fscore = score(version.out / "draft-0/mesh.ply", scene)["fscore"]
        say("draft", version.name, seconds=warm, over_peer=warm / median(peer), fscore=fscore)
        say("draft", version.name, first_run_adds=cold - warm, export=export)


def busy(version: Checkout, scene: Path) -> None:
    def milliseconds() -> float:
        assert training.stdout
        print(file=training.stdin)
        return next(float(line.split()[1]) for line in training.stdout if line.startswith(RESULT))

    version.compile(scene)
    words = "quick.yaml", f"data.path={scene}", "levels_end=0", "steps=1000", f"run.dir={version.out / 'busy'}"
    with version.start(sys.executable, ROOT / "benchmarks/paced_training.py", *words) as training:
        milliseconds()
        alone, beside = [], []
        for _ in range(ROUNDS):
            alone.append(milliseconds())
            with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
                beside.append(milliseconds())
                other.kill()
            time.sleep(1)
    say("busy", version.name, alone_ms=median(alone), beside_ms=median(beside), ratio=median(beside) / median(alone))


def large(versions: list[Checkout], scene: Path, out: Path) -> None:
    photos = sorted(scene.glob("*.color.jpg"))
    for width in (Image.open(photos[0]).width, 4000):
        (folder := out / f"nine-{width}").mkdir()
        shutil.copyfile(scene / "camera-intrinsics.txt", folder / "camera-intrinsics.txt")
        for photo in photos[:: len(photos) // 9][:9]:
            zoom = width / (image := Image.open(photo)).width
            image.resize((width, round(zoom * image.height)), Image.Resampling.BICUBIC).save(folder / photo.name)
            for name in (photo.name.replace("color.jpg", kind) for kind in ("depth.png", "pose.txt")):
                shutil.copyfile(scene / name, folder / name)
        intrinsics, shift = np.loadtxt(scene / "color-intrinsics.txt"), (zoom - 1) / 2
        np.savetxt(
            folder / "color-intrinsics.txt", np.array([[zoom, 0, shift], [0, zoom, shift], [0, 0, 1]]) @ intrinsics
        )
        for version in versions:
            version.compile(scene)
            cost = version.recipe(folder.name, "draft.yaml", f"data.path={folder}")
            fscore = score(version.out / folder.name / "mesh.ply", scene)["fscore"]
            say(
                "large",
                f"{version.name}, {width}",
                cpu_seconds=cost.cpu_seconds,
                gigabytes=cost.gigabytes,
                fscore=fscore,
            )


def stereo(now: Checkout, scene: Photos) -> None:
    """The CPU seconds leave out the imports, for both."""
    now.compile(scene.path)
    mesh = now.out / "stereo.ply"
    commands: dict[str, tuple[object, ...]] = {
        f"{size} megapixels": ("benchmarks/stereo.py", "start", scene.path, mesh, f"data.stereo.megapixels={size}")
        for size in (1, 2, 4)
    }
    commands |= {
        f"SGBM at {side}": ("benchmarks/stereo_peer.py", scene.path, mesh, "--side", side) for side in (640, 768)
    }
    for name, command in commands.items():
        seconds = json.loads(now.run(sys.executable, *command).output.splitlines()[-1])["cpu_seconds"]
        say("stereo", name, cpu_seconds=seconds, fscore=score(mesh, scene.truth, scene.threshold)["fscore"])


def quick(versions: list[Checkout], scenes: list[Photos]) -> None:
    for index, scene in enumerate(scenes):
        for version in versions:
            version.compile(scenes[0].path)
            seconds = version.recipe(f"quick-{index}", "quick.yaml", f"data.path={scene.path}").seconds
            fscore = score(version.out / f"quick-{index}/mesh.ply", scene.truth, scene.threshold)["fscore"]
            say("quick", f"{version.name}, {scene.path.name}", seconds=seconds, fscore=fscore)


def demo(version: Checkout) -> None:
    words = "make", "demo", f"BIN={Path(sys.executable).parent}", f"DEMO={version.out / 'demo'}"
    say("demo", version.name, seconds=version.run(*words, kernels="demo-kernels").seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--sensor", type=Path, required=True, metavar="KITCHEN")
    parser.add_argument("--photos", nargs=3, action="append", required=True, metavar=("SCENE", "TRUTH", "THRESHOLD"))
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, metavar="PART")
    parser.add_argument("--released", default="abc685d", help="the commit to compare with (%(default)s)")
    parser.add_argument("--longer", default="36164cb", help="that for quick, which needs stereo (%(default)s)")
    arguments = parser.parse_args()
    out, sensor, parts = arguments.out.absolute(), arguments.sensor.absolute(), arguments.only
    scenes = [Photos(Path(path).absolute(), Path(truth), float(size)) for path, truth, size in arguments.photos]
    if out.exists():
        parser.error(f"{out} exists")
    for truth in (sensor, *(scene.truth for scene in scenes)):
        if not (truth / "camera-intrinsics.txt").is_file():
            parser.error(f"{truth} holds no camera-intrinsics.txt")

    versions = [check_out(arguments.released, out), now := Checkout("now", ROOT, out / "now")]
    if {"draft", "stereo"} & {*parts}:
        now.run(sys.executable, "-c", "import open3d, cv2")
    if "draft" in parts:
        draft(versions, sensor)
    for version in versions if "busy" in parts else ():
        busy(version, sensor)
    if "large" in parts:
        large(versions, sensor, out)
    if "stereo" in parts:
        stereo(now, scenes[0])
    if "quick" in parts:
        quick([check_out(arguments.longer, out), now], scenes)
    for version in versions if "demo" in parts else ():
        demo(version)


if __name__ == "__main__":
    main()
