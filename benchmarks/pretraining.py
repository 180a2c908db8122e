"""The pre-training presets from launch to downstream accuracy, and the speed of two-view augmentation.

python benchmarks/pretraining.py byol CIFAR10 OUT      kNN, and a linear probe
python benchmarks/pretraining.py mae CIFAR10 OUT       fine-tuning on a tenth of the labels, with and without it
python benchmarks/pretraining.py puzzle CIFAR10 OUT   the same for the puzzle
python benchmarks/pretraining.py views
python benchmarks/pretraining.py listing NEW_FOLDER    write a million empty files there, and list them

Further key=value words go to the pre-training recipe.
"""

import argparse
import json
import resource
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from timing import ROOT, median_seconds
from torchvision.transforms import v2

from toolkit import Noise, RunSettings, make_accelerator
from toolkit.images import ViewSettings, random_view
from toolkit.pretraining import DataSettings, load_data


def train(preset: str, data: Path, out: Path, *words: str) -> dict[str, float]:
    recipe = ROOT / f"recipes/{preset.partition('/')[0]}.py"
    settings = [str(ROOT / f"configs/{preset}.yaml"), f"data.path={data}", f"run.dir={out}", *words]
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes=1"]
    started = time.monotonic()
    subprocess.run([*launcher, str(recipe), *settings], check=True)
    metrics = json.loads((out / "summary.json").read_text())["metrics"]
    kept = {name: value for name, value in metrics.items() if name.startswith(("knn", "test_", "mean_fill"))}
    return {"minutes": (time.monotonic() - started) / 60, **kept}


def byol(data: Path, out: Path, settings: list[str]) -> dict[str, Any]:
    pretraining = train("byol/cifar10", data, out / "byol", *settings)
    return {
        "byol": pretraining,
        "linear": train("classify/linear", data, out / "linear", f"encoder.name={out / 'byol'}"),
    }


def mae(data: Path, out: Path, settings: list[str]) -> dict[str, Any]:
    return fine_tune_after("mae", data, out, settings)


def puzzle(data: Path, out: Path, settings: list[str]) -> dict[str, Any]:
    return fine_tune_after("puzzle", data, out, settings)


def fine_tune_after(recipe: str, data: Path, out: Path, settings: list[str]) -> dict[str, Any]:
    results: dict[str, Any] = {recipe: train(f"{recipe}/cifar10", data, out / recipe, *settings)}
    words = f"encoder.name={out / recipe}", "encoder.pool=mean", "data.train_fraction=0.1", "eval_every=null"

    def tune(start: str, seed: int) -> dict[str, float]:
        own = f"encoder.pretrained={start == 'pretrained'}", f"run.seed={seed}", "run.threads=1"
        return train("classify/finetune", data, out / f"{start}-{seed}", *words, *own)

    with ThreadPoolExecutor(2) as pool:
        pending = {start: pool.map(partial(tune, start), range(3)) for start in ("pretrained", "scratch")}
    for start, finished in pending.items():
        runs = list(finished)
        results[start] = {"runs": runs, "mean_test_accuracy": mean(run["test_accuracy"] for run in runs)}
    return results


def views() -> dict[str, Any]:
    """Pairs per second of the paper's two views at 32 pixels, on one thread. torchvision gets its best input."""
    device, count = make_accelerator(RunSettings(threads=1)).device, 256
    pixels = torch.randint(256, (count, 3, 32, 32), dtype=torch.uint8)
    chances = ((1.0, 0.0), (0.1, 0.2))  # of blur and solarisation
    ours = [
        ViewSettings(crop_area=0.08, jitter=0.8, grey=0.2, blur=blur, solarize=solarize) for blur, solarize in chances
    ]
    theirs = [
        v2.Compose(
            [
                v2.RandomResizedCrop(32, interpolation=v2.InterpolationMode.BICUBIC),
                v2.RandomHorizontalFlip(),
                v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
                v2.RandomGrayscale(0.2),
                v2.RandomApply([v2.GaussianBlur(3)], blur),
                v2.RandomSolarize(128, solarize),
                v2.ToImage(),
                v2.ToDtype(torch.float32, scale=True),
            ]
        )
        for blur, solarize in chances
    ]
    arguments = pixels.to(device), torch.ones(count, device=device), Noise(torch.arange(count, device=device))
    batched = median_seconds(
        lambda: [random_view(*arguments, view, (32, 32), str(i)) for i, view in enumerate(ours)], device
    )

    def one_by_one(images: list[Any]) -> float:
        return median_seconds(lambda: [torch.stack([*map(view, images)]) for view in theirs], device, repeats=3)

    single = min(one_by_one(list(pixels)), one_by_one([v2.functional.to_pil_image(image) for image in pixels]))
    return {"batched": count / batched, "torchvision": count / single, "ratio": single / batched}


def listing(folder: Path) -> dict[str, Any]:
    for group in range(1000):
        (folder / f"class{group}").mkdir(parents=True)
        for index in range(1000):
            (folder / f"class{group}/image_{group}_{index}.jpg").touch()
    before, started = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.monotonic()
    data = load_data(DataSettings(path=folder), (224, 224))
    added = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 / 1e9
    return {"files": sum(map(len, data.splits.values())), "seconds": time.monotonic() - started, "added_gb": added}


def main() -> None:
    jobs = {job.__name__: job for job in (byol, mae, puzzle)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=[*jobs, "views", "listing"])
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("out", type=Path, nargs="?")
    parser.add_argument("settings", nargs="*")
    arguments = parser.parse_args()
    if arguments.job not in jobs:
        print(json.dumps(views() if arguments.job == "views" else listing(arguments.data)))
        return
    if arguments.out is None or arguments.out.exists():
        sys.exit("Name the data and a new folder: a resumed run would not be timed in full")
    results = json.dumps(jobs[arguments.job](arguments.data, arguments.out, arguments.settings))
    (arguments.out / "results.json").write_text(results + "\n")
    print(results)


if __name__ == "__main__":
    main()
