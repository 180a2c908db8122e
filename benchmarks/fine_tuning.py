"""Test accuracy of classify's default settings, beside a plain timm loop at three rates. Three seeds each.

python benchmarks/fine_tuning.py DATA... [--size 224] [--jobs 1]

Each DATA has class folders in train/ and test/. Both sides get the same steps, batch, crops and flips.
"""

import argparse
import io
import json
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from statistics import mean, stdev

import torch
from peers import classify as peer

import toolkit
from toolkit.recipes import classify

RATES = {"resnet18.a1_in1k": (3e-4, 1e-3, 3e-3), "vit_tiny_patch16_224.augreg_in21k_ft_in1k": (3e-5, 1e-4, 3e-4)}


def accuracy(data: Path, model: str, rate: float | None, size: int, seed: int, *settings: str) -> float:
    """Of the peer at `rate`, or else of the recipe."""
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        if rate:
            torch.set_num_threads(1)
            torch.set_float32_matmul_precision("high")  # as in the recipe
            words = ["train", str(data), folder, f"--model={model}", f"--lr={rate}", f"--size={size}", f"--seed={seed}"]
            return peer.train(peer.parse(words))
        words = [f"data.path={data}", f"encoder.name={model}", f"encoder.size={size}", f"run.dir={folder}"]
        words += [f"run.seed={seed}", "run.threads=1", "eval_every=null", *settings]
        classify.train(toolkit.load_config(classify.Config, words))
        return json.loads(Path(folder, "summary.json").read_text())["metrics"]["test_accuracy"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time, each on one core")
    arguments = parser.parse_args()
    arms: dict[str, tuple[float | None, list[str]]] = {"classify": (None, []), "half the steps": (None, ["steps=150"])}
    with ProcessPoolExecutor(arguments.jobs, get_context("spawn")) as pool:
        pending = {}
        for data, model in product(arguments.data, RATES):
            for side, (rate, words) in (arms | {f"timm at {rate:g}": (rate, []) for rate in RATES[model]}).items():
                runs = [pool.submit(accuracy, data, model, rate, arguments.size, seed, *words) for seed in (1, 2, 3)]
                pending[f"{data.name}, {model}, {side}"] = runs
        for name, runs in pending.items():
            scores = [100 * run.result() for run in runs]
            print(f"{name}: {mean(scores):.1f} ± {stdev(scores):.1f}", flush=True)


if __name__ == "__main__":
    main()
