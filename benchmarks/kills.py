"""Kills training at random moments, inside saves too, and compares each run with its uninterrupted twin.

    python benchmarks/kills.py
    python benchmarks/kills.py --script examples/shards.py --settings "data=/full/path classes=10"

The shipped recipes use their built-in data; a script runs on one process and on two. All is on the CPU.
The exit status is 1 if a run differs or has logged a step twice.
"""

import argparse
import functools
import importlib
import json
import os
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.numpy import load_file

import toolkit
from toolkit.commands.ranks import Ranks, import_for_later_forks
from toolkit.training.checkpoints.store import checkpoint_step, list_checkpoints, partial_path

STEPS = 30
COMMON = f"steps={STEPS} batch_size=8 run.log_every=1 run.checkpoint_every=3 run.threads=1"
VIDEO = "eval_every=10 monitor.clips=4 monitor.previews=0 ema_decay=0.9"
RECIPES = {
    "template": "eval_every=10",
    "ndsdf": "rays_per_image=16 grid.log2_rows=12 mesh.resolution=24 eval_every=10 preview_downscale=8",
    "segment": "model.width=0.1 eval_every=15 run.workers=1",
    "mae": "eval_every=15",
    "puzzle": "eval_every=15 curriculum.sizes=loss_back curriculum.ratios=loss_back",
    "byol": "eval_every=15",
    "classify": "eval_every=10",
    "frame_vae": "eval_every=10 monitor.clips=4 monitor.previews=0",
    "video_decoder": f"{VIDEO} auxiliary_warmup_fraction=0.3 adversarial.weight=0.1",
    "video_generator": f"{VIDEO} decoder=video_decoder-twin",
}
MOMENTS = ("at the start", "in training", "in training", "in a save", "in a save")


def train(recipe: str, folder: Path) -> None:
    module = importlib.import_module(recipe.partition("-on-")[0] if "-on-" in recipe else f"toolkit.recipes.{recipe}")
    sys.argv = [recipe, *COMMON.split(), *RECIPES[recipe].split(), f"run.dir={folder}"]
    toolkit.main(module.train)
    Path("modules.txt").write_text("\n".join(sys.modules))


def start(recipe: str, folder: Path, processes: int) -> Ranks:
    return Ranks(functools.partial(train, recipe, folder), processes, Path(f"{recipe}.log"), ACCELERATE_USE_CPU="true")


def finish(recipe: str, folder: Path, processes: int) -> None:
    with start(recipe, folder, processes) as ranks:
        if ranks.wait() != [0] * processes:
            sys.exit(Path(f"{recipe}.log").read_text())


def logged_rows(folder: Path) -> list[dict[str, float]]:
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def kill_once(recipe: str, folder: Path, processes: int, step_seconds: float, chance: random.Random) -> str | None:
    """Where the kill fell, or None if the run ended first. On two processes it may strike one or both."""
    moment, began = chance.choice(MOMENTS), time.time()
    saved = max(map(checkpoint_step, list_checkpoints(folder)), default=0)
    with start(recipe, folder, processes) as ranks:

        def wait_until(condition: Callable[[], bool]) -> None:
            while all(process.is_alive() for process in ranks.processes) and not condition():
                time.sleep(0.0005)

        def is_new(path: Path) -> bool:
            try:
                return path.stat().st_mtime >= began
            except FileNotFoundError:
                return False

        wait_until(lambda: is_new(folder / "summary.json"))
        if moment != "at the start":
            target = saved + chance.randint(1, 5)
            metrics = folder / "metrics.jsonl"
            wait_until(lambda: is_new(metrics) and metrics.read_text().count("\n") >= target)
        if moment == "in a save":
            wait_until(lambda: is_new(partial_path(folder)))
        time.sleep(chance.uniform(0, {"at the start": 0.2, "in training": step_seconds, "in a save": 0.02}[moment]))
        if any(process.exitcode for process in ranks.processes):
            sys.exit(Path(f"{recipe}.log").read_text())
        if not all(process.is_alive() for process in ranks.processes):
            ranks.wait()
            return None
        for process in chance.sample(ranks.processes, chance.randint(1, processes)):
            process.kill()
        ranks.wait(0.3)
    if is_new(partial_path(folder)):
        return "in a save"
    return moment if moment == "at the start" else "in training"


def equals_twin(folder: Path, twin: Path) -> bool:
    ours, theirs = (
        {name: values.tobytes() for name, values in load_file(run / "model.safetensors").items()}
        for run in (folder, twin)
    )
    curves = [[(row["step"], row["loss"]) for row in logged_rows(run)] for run in (folder, twin)]
    return ours == theirs and curves[0] == curves[1] and [step for step, _ in curves[0]] == [*range(1, STEPS + 1)]


def torment(recipe: str, kills: int, processes: int, chance: random.Random) -> tuple[Counter[str], list[bool]]:
    twin, folder = Path(f"{recipe}-twin"), Path(recipe)
    finish(recipe, twin, processes)
    import_for_later_forks(Path("modules.txt").read_text().split())
    step_seconds = 1 / logged_rows(twin)[-1]["steps_per_second"]
    moments: Counter[str] = Counter()
    verdicts = []
    while moments.total() < kills:
        if moment := kill_once(recipe, folder, processes, step_seconds, chance):
            moments[moment] += 1
        if not moment or moments.total() == kills:
            if moment:
                finish(recipe, folder, processes)
            verdicts.append(equals_twin(folder, twin))
            shutil.rmtree(folder)
    return moments, verdicts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=10, help="for each recipe")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--script", type=Path, help="a recipe of your own, in place of the shipped ones")
    parser.add_argument("--settings", default="", help="for the script, with full paths")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.kills < 1:
        parser.error("--kills must be at least 1")
    if "video_generator" in arguments.recipes and "video_decoder" not in arguments.recipes:
        parser.error("video_generator needs video_decoder before it")
    if script := arguments.script:
        sys.path.insert(0, str(script.absolute().parent))
        arguments.recipes = [f"{script.stem}-on-{processes}" for processes in (1, 2)]
        RECIPES.update(dict.fromkeys(arguments.recipes, arguments.settings))
    torch.set_num_threads(1)  # the runs are forks of this process
    chance, total, identical = random.Random(arguments.seed), Counter[str](), list[bool]()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for index, recipe in enumerate(arguments.recipes):
            processes = 1 + index % 2
            moments, verdicts = torment(recipe, arguments.kills, processes, chance)
            total, identical = total + moments, identical + verdicts
            print(f"{recipe:16}on {processes}: {dict(moments)}, identical: {verdicts}", flush=True)
    print(f"{total.total()} kills {dict(total)}; {sum(identical)} of {len(identical)} runs equal their twins")
    sys.exit(not all(identical))
