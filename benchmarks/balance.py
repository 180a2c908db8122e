"""classify.py with and without `balance`, on a long-tailed cut of class folders whose test split is even.

python benchmarks/balance.py CIFAR10 NEW_FOLDER [key=value ...]

The first class keeps all its training images and the last a fiftieth. Further words go to the recipe.
"""

import argparse
import contextlib
import io
import json
import shutil
from pathlib import Path
from statistics import mean

from toolkit.recipes import classify
from toolkit.training.config.layers import load_config

IMBALANCE, SEEDS = 50, 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    arguments, words = parser.parse_known_args()
    shutil.copytree(arguments.data, cut := arguments.out / "data")
    classes = sorted((cut / "train").iterdir())
    for rank, folder in enumerate(classes):
        files = sorted(folder.iterdir())
        for file in files[round(len(files) / IMBALANCE ** (rank / (len(classes) - 1))) :]:
            file.unlink()

    for balance in (0, 0.5, 1):
        recalls = []
        for seed in range(SEEDS):
            run = f"run.dir={arguments.out}/{balance}-{seed}"
            own = [run, f"data.path={cut}", f"balance={balance}", f"run.seed={seed}", "eval_every=null"]
            with contextlib.redirect_stdout(io.StringIO()):
                classify.train(load_config(classify.Config, [*own, "run.trackers=[]", *words]))
                scores = classify.evaluate(load_config(classify.Config, [run], trained=True))
            recalls.append([scores.classes[folder.name]["recall"] for folder in classes])
        ends = {"commonest_3": mean(mean(r[:3]) for r in recalls), "rarest_3": mean(mean(r[-3:]) for r in recalls)}
        print(json.dumps({"balance": balance, "mean_recall": list(map(mean, recalls)), **ends}), flush=True)


if __name__ == "__main__":
    main()
