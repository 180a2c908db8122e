"""The shared memory that loading takes at the size of MAE's paper.yaml, with a model slower than the workers.

python benchmarks/prefetch.py
"""

import argparse
import shutil
import threading
import time

import torch
from torch import Tensor
from torch.utils.data import Dataset

import toolkit

BATCH_SIZE, MICROBATCH_SIZE, WORKERS, SHAPE = 4096, 64, 8, (3, 448, 448)


class Pictures(Dataset):
    def __len__(self) -> int:
        return 1_281_167

    def __getitem__(self, index: int) -> Tensor:
        return torch.full(SHAPE, index % 256, dtype=torch.uint8)


def peak_bytes(prefetch_gb: float) -> int:
    settings = toolkit.RunSettings(workers=WORKERS, prefetch_gb=prefetch_gb)
    cfg = toolkit.RecipeConfig(batch_size=BATCH_SIZE, microbatch_size=MICROBATCH_SIZE, run=settings)
    loader = toolkit.StepLoader(Pictures(), toolkit.make_accelerator(settings), cfg)
    used, done = [shutil.disk_usage("/dev/shm").used], threading.Event()

    def watch() -> None:
        while not done.wait(0.005):
            used.append(shutil.disk_usage("/dev/shm").used)

    threading.Thread(target=watch).start()
    try:
        for step in range(2):
            for _ in loader.microbatches(loader.batch(step)):
                time.sleep(0.1)
    finally:
        done.set()
    return max(used) - used[0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--prefetch-gb", type=float, nargs="+", default=[1, 0.1])
    for limit in parser.parse_args().prefetch_gb:
        print(f"run.prefetch_gb={limit}: at most {peak_bytes(limit) / 1e9:.3f} GB of shared memory")
