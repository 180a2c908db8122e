"""Each recipe's step and verbs beside a plain loop in benchmarks/peers, from the command line and from Python.

python benchmarks/beside_peers.py OUT [--only RECIPE ...] [--sizes small large] [--workers 0]

Both sides get the same network, batch and generated files. No library offers the puzzle or GLOBER, so those are timed
alone, and overhead.py times the template. OUT is a new folder. It needs the benchmarks, onnx and video extras.
"""

import argparse
import importlib
import io
import itertools
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from timing import ROOT, now

RESNET, VIT = "resnet18.a1_in1k", "vit_tiny_patch16_224"


class Workload(NamedTuple):
    photo: tuple[int, int]  # width and height of the files
    side: int  # of the network's input
    images: int  # in each split
    batch_size: int
    steps: int


SIZES = {"small": Workload((32, 32), 32, 512, 32, 16), "large": Workload((1024, 768), 224, 64, 16, 6)}
MASKS_AND_CLIPS = {"small": Workload((64, 64), 64, 64, 8, 16), "large": Workload((256, 256), 256, 16, 4, 6)}
# The data, the verbs after train, and the recipe's settings.
RECIPES = {
    "classify": ("classes", "evaluate predict embed export", f"encoder.name={RESNET} encoder.size={{side}}"),
    "segment": ("masks", "evaluate predict export", "model.kind=unet"),
    "mae": ("photos", "evaluate embed export", f"encoder.name={VIT} encoder.size={{side}}"),
    "byol": ("photos", "embed export", "encoder.name=resnet18 encoder.stem_stride=4 encoder.size={side}"),
    "puzzle": ("photos", "evaluate embed export", f"encoder.name={VIT} encoder.size={{side}}"),
    "frame_vae": ("clips", "export", "clip.size={half}"),
    "video_decoder": ("clips", "evaluate reconstruct", "clip.size={half} auxiliary_warmup_fraction=0"),
    "video_generator": ("clips", "evaluate generate", "decoder={decoder}"),
}
Commands = dict[str, list[str]]  # the words after each verb


def write_data(folder: Path, kind: str, work: Workload) -> None:
    from toolkit.images.video import write_video

    generator = np.random.default_rng(0)

    def picture() -> np.ndarray:
        coarse = Image.fromarray(generator.integers(0, 240, (12, 16, 3), np.uint8)).resize(work.photo)
        return np.array(coarse) + generator.integers(0, 8, (*work.photo[::-1], 3), np.uint8)

    for split, index in itertools.product(("train", "val" if kind == "masks" else "test"), range(work.images)):
        own = folder / split / {"classes": f"class{index % 4}", "photos": "all"}.get(kind, "")
        if kind != "clips":
            own.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels := picture()).save(own / f"{split}{index}.jpg", quality=90)
        elif split == "train" and index < 10:
            write_video(
                folder / f"class{index % 2}/{index}.mp4", (np.roll(p, t, 1) for p in [picture()] for t in range(24)), 8
            )
        if kind == "masks":
            (folder / f"{split}annot").mkdir(exist_ok=True)
            Image.fromarray(pixels[..., 0] // 64).save(folder / f"{split}annot/{split}{index}.png")


def own_commands(recipe: str, data: Path, run: Path, work: Workload, workers: int) -> Commands:
    kind, verbs, settings = RECIPES[recipe]
    decoder = run.parents[1] / "video_decoder" / run.name
    training = settings.format(side=work.side, half=work.side // 2, decoder=decoder).split()
    training += [f"data.path={data}", f"steps={work.steps}", f"batch_size={work.batch_size}", f"run.workers={workers}"]
    training += [f"data.cache_dir={run}-cache"] * (kind in ("masks", "clips"))  # so that decoding is timed too
    images = [f"images={data / ('val' if recipe == 'segment' else 'test')}"]
    fewer = ["clips=2"] if recipe.startswith("video") else []
    more = {"train": training, "predict": images, "embed": images, "evaluate": fewer, "reconstruct": fewer}
    return {verb: [*more.get(verb, []), f"run.dir={run}"] for verb in ("train", *verbs.split())}


def peer_commands(recipe: str, data: Path, run: Path, work: Workload, workers: int) -> Commands:
    side = work.side // 2 if recipe == "frame_vae" else work.side
    options = {"model": RESNET, "size": side, "steps": work.steps, "batch_size": work.batch_size, "workers": workers}
    words = [str(data), str(run), *(f"--{name}={value}" for name, value in options.items())]
    return dict.fromkeys(("train", *RECIPES[recipe][1].split()), words)


def seconds_of(action: Callable[..., object], *arguments: Any, **named: Any) -> float:
    started = time.perf_counter()
    action(*arguments, **named)
    return time.perf_counter() - started


def from_shell(module: str, commands: Commands) -> dict[str, float]:
    options = {"cwd": ROOT / "benchmarks", "check": True, "stdout": subprocess.DEVNULL}
    return {
        verb: seconds_of(subprocess.run, [sys.executable, "-m", module, verb, *words], **options)
        for verb, words in commands.items()
    }


def from_python(module: str, warm_up: Commands, commands: Commands) -> dict[str, float]:
    """In a process of its own, since a recipe sets the allocator and kernels. A first round does the imports."""
    verbs, ticks = importlib.import_module(module), []
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if is_peer := module.startswith("peers."):
        owner, name = importlib.import_module("peers.common"), "batches"
    else:
        owner, name = verbs.Run, "steps"

    steps = getattr(owner, name)

    def call(verb: str, words: list[str]) -> None:
        cfg = (
            verbs.parse([verb, *words]) if is_peer else verbs.toolkit.load_config(verbs.Config, words, verb != "train")
        )
        getattr(verbs, verb)(cfg)

    def ticking(*arguments: Any) -> Iterator[Any]:
        for each in steps(*arguments):
            ticks.append(now(device))
            yield each

    with redirect_stdout(io.StringIO()), patch.object(owner, name, ticking):
        for each in (warm_up, commands):
            ticks.clear()
            seconds = {verb: seconds_of(call, verb, words) for verb, words in each.items()}
    return {"step": median(np.diff(ticks)), **seconds}


def measure(recipe: str, size: str, out: Path, workers: int) -> None:
    kind = RECIPES[recipe][0]
    work, data = (MASKS_AND_CLIPS if kind in ("masks", "clips") else SIZES)[size], out / size / kind
    if not data.exists():
        write_data(data, kind, work)
    sides = {f"toolkit.recipes.{recipe}": own_commands}
    if (ROOT / f"benchmarks/peers/{recipe}.py").exists():
        sides[f"peers.{recipe}"] = peer_commands
    found: dict[str, list[dict[str, float]]] = {"Python": [], "shell": []}
    for module, commands in sides.items():
        warm_up, python, shell = (
            commands(recipe, data, out / size / recipe / f"{commands.__name__}-{name}", amount, workers)
            for name, amount in (("warm", work._replace(steps=2)), ("python", work), ("shell", work))
        )
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            found["Python"].append(pool.submit(from_python, module, warm_up, python).result())
        found["shell"].append(from_shell(module, shell))
    for interface, (own, *peers) in found.items():
        cells = (
            f"{verb} {seconds:.3g} s" + "".join(f" / {peer[verb]:.3g} = {seconds / peer[verb]:.2f}" for peer in peers)
            for verb, seconds in own.items()
        )
        print(f"{recipe}, {size}, {interface}: {'; '.join(cells)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", nargs="+", choices=RECIPES, default=RECIPES, metavar="RECIPE")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES)
    parser.add_argument("--workers", type=int, default=0, help="loader processes on both sides")
    arguments = parser.parse_args()
    if arguments.out.exists():
        parser.error(f"{arguments.out} exists")
    if "video_generator" in arguments.only and "video_decoder" not in arguments.only:
        parser.error("video_generator needs the run of video_decoder")
    for recipe, size in itertools.product(RECIPES, arguments.sizes):
        if recipe in arguments.only:
            measure(recipe, size, arguments.out.absolute(), arguments.workers)


if __name__ == "__main__":
    main()
